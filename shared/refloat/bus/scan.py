"""Reads many messages cheaply: those of a subscription, and those that a stream has stored."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Final

from nats.aio.msg import Msg
from nats.js import api
from pydantic_core import to_json

from refloat.bus.connection import BUS_ERRORS, Bus

_TIMEOUT: Final = 10
_HELD: Final = 65_536


class Inbox:
    """For a reader that falls too far behind, the oldest messages are dropped."""

    def __init__(self) -> None:
        self._held: deque[Msg] = deque(maxlen=_HELD)
        self._arrived = asyncio.Event()

    async def put(self, message: Msg) -> None:
        self._held.append(message)
        self._arrived.set()

    async def next(self, timeout: float) -> Msg:
        """Unlike the library's `next_msg`, it makes no task."""
        if not self._held:
            self._arrived.clear()
            async with asyncio.timeout(timeout):
                await self._arrived.wait()
        return self._held.popleft()


@asynccontextmanager
async def subscribed(bus: Bus, subject: str) -> AsyncIterator[Inbox]:
    inbox = Inbox()
    subscription = await bus.nc.subscribe(subject, cb=inbox.put)
    try:
        yield inbox
    finally:
        with suppress(*BUS_ERRORS):
            await subscription.unsubscribe()


async def scan(
    bus: Bus, stream: str, start: int, batch: int, subject: str | None = None
) -> AsyncGenerator[Msg, None]:
    """A stream's messages from position `start` to its end, asked for a `batch` at a time."""
    consumer = await bus.js.add_consumer(
        stream,
        deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
        opt_start_seq=start,
        filter_subject=subject,
        ack_policy=api.AckPolicy.NONE,
        inactive_threshold=30,
        mem_storage=True,
        num_replicas=1,
    )
    pull, address = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer.name}", bus.nc.new_inbox()
    request, count = to_json({"batch": batch, "no_wait": True}), 0
    try:
        async with subscribed(bus, address) as inbox:
            while True:
                if count % batch == 0:
                    await bus.nc.publish(pull, request, address)
                if not (message := await inbox.next(_TIMEOUT)).reply:
                    if (message.headers or {}).get("Status") in ("404", "408"):
                        return
                    raise ConnectionError(f"reading {stream} broke off")
                if message.metadata.sequence.consumer != (count := count + 1):
                    raise ConnectionError(f"a message of {stream} was lost on the way")
                yield message
                if not message.metadata.num_pending:
                    return
    finally:
        with suppress(*BUS_ERRORS):  # If it is not heard, the consumer expires.
            delete = f"$JS.API.CONSUMER.DELETE.{stream}.{consumer.name}"
            await bus.nc.publish(delete, b"", address)
