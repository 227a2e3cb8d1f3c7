"""Submits a pipeline from Python. Start `refloat up` first, or set REFLOAT_NATS_URL."""

import asyncio
from pathlib import Path

import refloat


async def main():
    async with refloat.Client() as client:
        run_id = await client.submit(Path(__file__).with_name("flaky.yaml"), {"rows": 50})
        async for event in client.events(run_id):
            if isinstance(event, refloat.FailureJudged):
                print(f"{event.node_id}: {event.message} ({event.verdict})")
        run = await client.get(run_id)
        print(run.state, run.outputs)


asyncio.run(main())
