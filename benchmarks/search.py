"""What a search costs as it grows. tuning.py measures what the algorithms find."""

import asyncio
import time
from contextlib import contextmanager

import optuna

import refloat
from benchmarks.harness import cpu_seconds, scratch
from benchmarks.installation import embedded

SPACE = {name: {"min": -5.0, "max": 5.0} for name in "xyz"}
BOWL = """awk "BEGIN { print \\"loss=\\" ($X - 2)^2 + ($Y + 1)^2 + ($Z)^2 }" """


@contextmanager
def timed(name, cpu):
    """Yields a list, which afterwards has the seconds by the clock and by `cpu`."""
    began, seconds = (time.monotonic(), cpu()), []
    yield seconds
    seconds += time.monotonic() - began[0], cpu() - began[1]
    print(f"{name}: {seconds[0]:.1f} s, and {seconds[1]:.1f} s of CPU", flush=True)


def compare(own, other):
    print(f"  {own[0] / other[0]:.2f} times, and {own[1] / other[1]:.2f} times in CPU", flush=True)


async def search(client, algorithm, trials):
    study = {"space": SPACE, "minimize": "loss", "algorithm": algorithm, "trials": trials}
    env = {name.upper(): f"${{{{ item.{name} }}}}" for name in SPACE}
    run_id = await client.submit({"tasks": {"t": {"search": study, "env": env, "script": BOWL}}})
    assert (await client.wait(run_id)).state == "succeeded"


def search_with_optuna(trials):
    def bowl(trial):
        x, y, z = (trial.suggest_float(name, -5, 5) for name in SPACE)
        return (x - 2) ** 2 + (y + 1) ** 2 + z**2

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(multivariate=False)
    optuna.create_study(sampler=sampler).optimize(bowl, trials)


async def measure(installation):
    async def seconds_for(algorithm, trials):
        """The CPU time is that of the services, their server and the trials."""
        pids = installation.pids.values()
        with timed(f"{trials} trials of {algorithm}", lambda: cpu_seconds(*pids)) as seconds:
            await search(client, algorithm, trials)
        return seconds

    async with refloat.Client(installation.url) as client:
        await search(client, "tpe", 12)  # The tuner imports its libraries.
        few = await seconds_for("random", 200)
        compare(await seconds_for("random", 2000), few)
        ours = await seconds_for("tpe", 2000)
    with timed("2000 trials of Optuna alone", time.process_time) as theirs:
        search_with_optuna(2000)
    compare(ours, theirs)


def main(_rounds):
    with scratch() as folder, embedded(folder / "home", OMP_NUM_THREADS="1") as installation:
        asyncio.run(measure(installation))
