"""Drives Refloat with nothing but a NATS library, and prints each message that it hears.

python examples/raw_events.py nats://127.0.0.1:4222
"""

import asyncio
import json
import sys
import uuid

import nats

PIPELINE = """
params: {n: 2}
tasks:
  square:
    env: {N: "${{ params.n }}"}
    script: echo $((N * N)) > "$REFLOAT_OUTPUTS/result"
    outputs: {result: int}
outputs: {square: "${{ tasks.square.outputs.result }}"}
"""
ENDS = ("RunSucceeded", "RunFailed", "RunCancelled", "RunRejected")


async def send(nc, **command):
    command["command_id"] = uuid.uuid4().hex
    replies = await nc.subscribe(f"refloat.replies.{command['command_id']}", max_msgs=1)
    await nc.jetstream().publish(
        f"refloat.commands.{command['type']}", json.dumps(command).encode()
    )
    print((await replies.next_msg(timeout=30)).data.decode())


async def main(url):
    nc = await nats.connect(url)
    run_id = f"square-{uuid.uuid4().hex[:6]}"
    status = await nc.subscribe(f"refloat.status.{run_id}.>")
    await send(nc, type="RunSubmitted", run_id=run_id, source=PIPELINE, params={"n": 3})
    # Status messages may be dropped. A program that must see every event also reads the journal.
    async for message in status.messages:
        print(message.data.decode())
        if json.loads(message.data)["type"] in ENDS:
            break
    # Both are refused: the id is taken, and a run that succeeded has nothing to retry.
    await send(nc, type="RunSubmitted", run_id=run_id, source=PIPELINE, params={"n": 4})
    await send(nc, type="RunRetryRequested", run_id=run_id)
    await nc.close()


asyncio.run(main(sys.argv[1]))
