"""How much a hostile run delays a one-task run, and how soon its own cancel is answered.

It also times that run while loops hold every slot.

All services share one process here, as in `refloat up`, which is the hardest case.
"""

import asyncio
import time
from contextlib import suppress

import refloat
from benchmarks import harness, installation
from benchmarks.scale import timed

_BOMB = "range(1000 + size(run.id)).all(a, range(1000).all(b, range(1000).all(c, true)))"
_BRANCHING = "tasks: {a: {pipeline: self.yaml}, b: {pipeline: self.yaml}}"
_SKIPPED = "{for_each: '${{ range(1000000) }}', when: 'index < 0', command: [t]}"
_LONG_LOOP = "tasks: {t: {for_each: '${{ range(1000) }}', command: [sleep, '1']}}"
_LOOPS = 4
HOSTILE = {
    "a loop of expressions that each exceed the limit": f"tasks: {{t: {{for_each: '${{{{ range(1000) }}}}', when: '{_BOMB}', command: [t]}}}}",
    "a loop of 1,000,000 skipped items": f"tasks: {{t: {_SKIPPED}}}",
    "a recursion that branches": _BRANCHING,
}


async def measure(url, folder, rounds):
    (folder / "self.yaml").write_text(_BRANCHING)
    small, path = installation.pipeline(folder, "chain", 1), folder / "hostile.yaml"
    async with refloat.Client(url) as client:
        await timed(client, small)
        for name, source in HOSTILE.items():
            path.write_text(source)
            others, cancels = [], []
            for _ in range(rounds):
                run_id, start = await client.submit(path), time.perf_counter()
                while time.perf_counter() - start < 3:
                    others.append(await timed(client, small))
                start = time.perf_counter()
                with suppress(refloat.Refused):  # It has failed by itself.
                    await client.cancel(run_id)
                cancels.append(time.perf_counter() - start)
                await client.wait(run_id)
            print(
                f"{name}: at worst, another run takes {max(others):.2f} s and the cancel {max(cancels):.2f} s",
                flush=True,
            )


async def measure_fair_share(url, folder, rounds):
    """A new run gets the next free slot, so it should wait for one of the loops' tasks at most."""
    small, path = installation.pipeline(folder, "chain", 1), folder / "loop.yaml"
    path.write_text(_LONG_LOOP)
    async with refloat.Client(url) as client:
        loops = [await client.submit(path) for _ in range(_LOOPS)]
        await asyncio.sleep(2)
        seconds = [await timed(client, small) for _ in range(10 * rounds)]
        for run_id in loops:
            await client.cancel(run_id)
            await client.wait(run_id)
    print(
        f"{_LOOPS} loops of 1,000 tasks of a second each: at worst, another run takes {max(seconds):.2f} s",
        flush=True,
    )


def main(rounds):
    with harness.scratch() as folder, installation.embedded(folder) as running:
        asyncio.run(measure(running.url, folder, rounds))
        asyncio.run(measure_fair_share(running.url, folder, rounds))
