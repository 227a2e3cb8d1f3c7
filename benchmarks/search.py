"""What a search costs as it grows, and how halving and PBT do for the same compute."""

import asyncio
import json
import shutil
import statistics
import time
from pathlib import Path

import optuna

import refloat
from benchmarks.harness import scratch
from benchmarks.installation import embedded

SPACE = {name: {"min": -5.0, "max": 5.0} for name in "xyz"}
BOWL = """awk "BEGIN { print \\"loss=\\" ($X - 2)^2 + ($Y + 1)^2 + ($Z)^2 }" """
MODEL = Path(__file__).with_name("digits.py")
EPOCHS, BUDGET = 27, 8 * 27
"""Random search trains eight models for 27 epochs each, and the others get as many epochs."""
SEARCHES = {
    "random": ({"algorithm": "random", "trials": BUDGET // EPOCHS}, EPOCHS),
    "halving": ({"algorithm": "random", "early_stopping": "halving", "trials": 60}, EPOCHS),
    "pbt": ({"algorithm": {"name": "pbt", "population": 8}, "trials": BUDGET // 3}, 3),
}


async def seconds_for(client, algorithm, trials):
    search = {"space": SPACE, "minimize": "loss", "algorithm": algorithm, "trials": trials}
    env = {name.upper(): f"${{{{ item.{name} }}}}" for name in SPACE}
    began = time.monotonic()
    run_id = await client.submit({"tasks": {"t": {"search": search, "env": env, "script": BOWL}}})
    assert (await client.wait(run_id)).state == "succeeded"
    return time.monotonic() - began


def optunas_seconds(trials):
    def bowl(trial):
        x, y, z = (trial.suggest_float(name, -5, 5) for name in SPACE)
        return (x - 2) ** 2 + (y + 1) ** 2 + z**2

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    began = time.monotonic()
    optuna.create_study(sampler=optuna.samplers.TPESampler(multivariate=False)).optimize(
        bowl, trials
    )
    return time.monotonic() - began


async def costs(client):
    await seconds_for(client, "tpe", 12)  # The tuner imports its libraries.
    few, many = [await seconds_for(client, "random", trials) for trials in (200, 2000)]
    print(
        f"random: {few:.1f} s for 200, {many:.1f} s for 2,000: {many / few:.1f} times", flush=True
    )
    ours, theirs = await seconds_for(client, "tpe", 2000), optunas_seconds(2000)
    print(
        f"tpe: {ours:.1f} s for 2,000, and Optuna alone {theirs:.1f} s: {ours / theirs:.2f} times"
    )
    print(f"  without what random takes too: {(ours - many) / theirs:.2f} times", flush=True)


async def best_loss(client, name, seed):
    """The best loss of the trials that had ended when the budget was spent, and their epochs."""
    search, epochs = SEARCHES[name]
    with scratch() as folder:
        (folder / "search.json").write_text(json.dumps([search | {"seed": seed}, epochs]))
        run = await client.wait(await client.submit(shutil.copy(MODEL, folder), reuse=True))
    assert run.state == "succeeded", (run.problems, run.cause)
    best, spent = float("inf"), 0
    for trial in next(node for node in run.nodes if node.objective).outputs["trials"]:
        if spent + (used := trial["metrics"].get("epochs", epochs)) > BUDGET:
            break
        spent += used
        best = min(best, trial["metrics"]["loss"]) if trial["state"] == "succeeded" else best
    return best, spent


async def gains(client, rounds):
    losses = {name: [] for name in SEARCHES}
    for seed in range(rounds):
        for name, found in losses.items():
            loss, spent = await best_loss(client, name, seed)
            found.append(loss)
            print(f"  seed {seed}, {name}: {loss:.4f} in {spent:.0f} epochs", flush=True)
    for name, found in losses.items():
        wins = sum(own < other for own, other in zip(found, losses["random"], strict=True))
        print(
            f"{name}: median loss {statistics.median(found):.4f}, better than random {wins} times"
        )


async def measure(url, rounds):
    async with refloat.Client(url) as client:
        await costs(client)
        await gains(client, rounds)


def main(rounds):
    with scratch() as folder, embedded(folder / "home", OMP_NUM_THREADS="1") as installation:
        asyncio.run(measure(installation.url, rounds))
