"""Whether halving and PBT find a better model than random search does in as many epochs.

The model is in digits.py. Its space and these settings were tried only with seeds from 1000 on.
"""

import asyncio
import json
import math
import shutil
import statistics
from contextlib import aclosing
from pathlib import Path

import refloat
from benchmarks.harness import scratch
from benchmarks.installation import embedded

MODEL = Path(__file__).with_name("digits.py")
SEEDS = range(12)
EPOCHS, BUDGET = 27, 8 * 27
"""Random search trains eight models for 27 epochs each, and the others get as many epochs."""
PAUSE = 0.4
"""Seconds that are added to each of halving's epochs.

Reports are read four times a second, and this model trains for about ten epochs in that time. A
model that is worth stopping early has longer ones.
"""
SEARCHES = {
    "random": ({"algorithm": "random", "trials": BUDGET // EPOCHS}, EPOCHS, 0),
    "halving": (
        {"algorithm": "random", "early_stopping": "halving", "trials": BUDGET},
        EPOCHS,
        PAUSE,
    ),
    "pbt": ({"algorithm": {"name": "pbt", "population": 8}, "trials": BUDGET // 3}, 3, 0),
}
"""For each, its fields, the epochs of a trial, and the pause."""
AT_ONCE = 4
"""How many seeds run side by side. Each search runs one trial at a time."""


async def trials_within_budget(client, run_id, epochs):
    """Each epoch that was begun counts, also in a trial that is stopped, and all of a failed one's."""
    trials, spent = [], 0
    async with aclosing(client.events(run_id)) as events:
        async for event in events:
            if isinstance(event, refloat.NodeFinished) and event.trial:
                if spent + (used := event.trial.metrics.get("epochs", epochs)) > BUDGET:
                    await client.cancel(run_id)
                    break
                trials.append(event.trial)
                spent += used
    run = await client.wait(run_id)
    assert run.state != "failed", (run.problems, run.cause)
    return trials, spent


async def best_of(client, name, seed):
    """The metrics of the trial that the search would choose when its budget is spent."""
    search, epochs, pause = SEARCHES[name]
    written = [search | {"seed": seed}, {"epochs": epochs, "pause": pause}]
    with scratch() as folder:
        (folder / "search.json").write_text(json.dumps(written))
        run_id = await client.submit(shutil.copy(MODEL, folder), reuse=True)
    trials, spent = await trials_within_budget(client, run_id, epochs)
    ended = [each.metrics for each in trials if each.state == "succeeded"]
    best = min(ended, key=lambda metrics: metrics["loss"])
    print(
        f"  seed {seed}, {name}: loss {best['loss']:.4f}, test loss {best['test_loss']:.4f}, "
        f"{spent:.0f} epochs, {len(trials)} trials, {sum(t.state == 'failed' for t in trials)} failed",
        flush=True,
    )
    return best


def compare(own, random):
    """The chance is the two-sided sign test's."""
    pairs = list(zip(own, random, strict=True))
    wins, losses = sum(a < b for a, b in pairs), sum(a > b for a, b in pairs)
    tail = sum(math.comb(wins + losses, n) for n in range(min(wins, losses) + 1))
    chance = min(2 * tail / 2 ** (wins + losses), 1)
    return f"{wins} better, {len(pairs) - wins - losses} equal, {losses} worse, p = {chance:.3f}"


async def measure(url, seeds):
    turns = asyncio.Semaphore(AT_ONCE)

    async def with_seed(seed):
        async with turns:
            return {name: await best_of(client, name, seed) for name in SEARCHES}

    async with refloat.Client(url) as client:
        results = await asyncio.gather(*map(with_seed, seeds))
    for metric in ("loss", "test_loss"):
        found = {name: [each[name][metric] for each in results] for name in SEARCHES}
        for name, own in found.items():
            print(
                f"{name}: median {metric} {statistics.median(own):.3f}, "
                f"from {min(own):.3f} to {max(own):.3f}. {compare(own, found['random'])}"
            )


def main(_rounds, seeds=SEEDS):
    with scratch() as folder, embedded(folder / "home", OMP_NUM_THREADS="1") as installation:
        asyncio.run(measure(installation.url, seeds))
