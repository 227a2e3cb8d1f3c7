"""Submits a run with nothing but a NATS library, and prints each reply and event that it receives.

    python examples/raw_events.py [URL]

Without a URL it connects to REFLOAT_NATS_URL, or else to the server of a running `refloat up`.
"""

import asyncio
import json
import os
import sys
import uuid
from pathlib import Path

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


def url_of_refloat_up():
    """`refloat up` records its server's port and token in a file under its home."""
    data_folder = Path(os.getenv("XDG_DATA_HOME") or "~/.local/share")
    home = Path(os.getenv("REFLOAT_HOME") or data_folder / "refloat").expanduser()
    try:
        endpoint = json.loads((home / "server/endpoint.json").read_text())
    except FileNotFoundError:
        sys.exit(f"Refloat is not running in {home}. Start `refloat up`, or set REFLOAT_NATS_URL.")
    return f"nats://{endpoint['token']}@127.0.0.1:{endpoint['port']}"


async def send(nc, **command):
    """Publish a command, and print its reply."""
    command["command_id"] = uuid.uuid4().hex
    replies = await nc.subscribe(f"refloat.replies.{command['command_id']}", max_msgs=1)
    await nc.jetstream().publish(
        f"refloat.commands.{command['type']}", json.dumps(command).encode()
    )
    print((await replies.next_msg(timeout=30)).data.decode())


async def main(url):
    token = None if "@" in url else os.getenv("REFLOAT_NATS_TOKEN")
    nc = await nats.connect(url, token=token)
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


given_url = sys.argv[1] if len(sys.argv) > 1 else os.getenv("REFLOAT_NATS_URL")
asyncio.run(main(given_url or url_of_refloat_up()))
