"""Reads many messages cheaply: live ones with `subscribed`, and stored ones with `scan`."""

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
MAX_BUFFERED: Final = 65_536


class Inbox:
    """Buffers a subscription's messages. When the buffer is full, the oldest are dropped."""

    def __init__(self, size: int) -> None:
        self._messages: deque[Msg] = deque(maxlen=size)
        self._arrived = asyncio.Event()

    async def put(self, message: Msg) -> None:
        self._messages.append(message)
        self._arrived.set()

    async def next(self, timeout: float) -> Msg:
        """Return a message or raise TimeoutError. Unlike nats-py's `next_msg`, it makes no task."""
        if not self._messages:
            self._arrived.clear()
            async with asyncio.timeout(timeout):
                await self._arrived.wait()
        return self._messages.popleft()


@asynccontextmanager
async def subscribed(bus: Bus, subject: str, size: int = MAX_BUFFERED) -> AsyncIterator[Inbox]:
    inbox = Inbox(size)
    subscription = await bus.nc.subscribe(subject, cb=inbox.put)
    try:
        yield inbox
    finally:
        with suppress(*BUS_ERRORS):
            await subscription.unsubscribe()


async def scan(
    bus: Bus, stream: str, start: int, batch: int, subject: str | None = None
) -> AsyncGenerator[Msg, None]:
    """Yield a stream's messages from the position `start` to its end, or only those of `subject`.

    It pulls a `batch` at a time from a temporary consumer that needs no acks. If a message is lost
    on the way, it raises ConnectionError and does not skip it.
    """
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
    pull = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer.name}"
    request = to_json({"batch": batch, "no_wait": True})
    address = bus.nc.new_inbox()
    count = 0
    try:
        async with subscribed(bus, address) as inbox:
            while True:
                if count % batch == 0:
                    await bus.nc.publish(pull, request, address)
                message = await inbox.next(_TIMEOUT)
                if not message.reply:  # It is a status. 404 and 408 mean that there is no more.
                    if (message.headers or {}).get("Status") in ("404", "408"):
                        return
                    raise ConnectionError(f"reading {stream} broke off")
                count += 1
                if message.metadata.sequence.consumer != count:
                    raise ConnectionError(f"a message of {stream} was lost on the way")
                yield message
                if not message.metadata.num_pending:
                    return
    finally:
        # The reply is not awaited. If the request is lost, the consumer expires by itself.
        with suppress(*BUS_ERRORS):
            delete = f"$JS.API.CONSUMER.DELETE.{stream}.{consumer.name}"
            await bus.nc.publish(delete, b"", address)
