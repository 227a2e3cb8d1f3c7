"""Consumes a queue whose messages may each take longer than its ack wait.

Compiling, fitting a search's model, storing a large input and deleting a run's files are such work.
FastStream's subscribers send no keep-alive, so the server would redeliver a slow message while it
is still being handled. They also fetch no more until a whole batch is done.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

import structlog
from nats.aio.msg import Msg

from refloat.bus.connection import Bus, Malformed, retry_bus_call
from refloat.bus.consumer import Consumer
from refloat.bus.queues import ensure_queue
from refloat.bus.topology import Queue
from refloat.common import aio
from refloat.protocol.events import Message
from refloat.service.delivery import bind_log_context, handle_and_ack
from refloat.service.held_messages import HeldMessages

M = TypeVar("M", bound=Message)

MAX_CONCURRENT: Final = 16
"""How many slow messages or requests of one kind a replica handles at a time."""

log = structlog.get_logger()


def decoding(
    bus: Bus, kind: type[M], handler: Callable[[M], Awaitable[None]]
) -> Callable[[Msg], Awaitable[None]]:
    """Make a handler of one kind of Refloat's messages take them as they come from a queue."""

    async def handle(message: Msg) -> None:
        decoded = await retry_bus_call(lambda: bus.decode(message.data))
        if not isinstance(decoded, kind):
            raise Malformed(f"not a {kind.__name__}")
        bind_log_context(decoded.run_id, getattr(decoded, "node_id", None))
        await handler(decoded)

    return handle


class SlowMessageConsumer:
    """Runs `handler` for each message, in a task of its own."""

    def __init__(self, bus: Bus, queue: Queue, handler: Callable[[Msg], Awaitable[None]]) -> None:
        self.queue = queue
        self._bus = bus
        self._handler = handler
        self._held = HeldMessages(queue)
        self._tasks: set[asyncio.Task[None]] = set()
        self._consumer = Consumer(
            bus, queue, self._receive, lambda: MAX_CONCURRENT - len(self._held)
        )

    async def start(self) -> None:
        await ensure_queue(self._bus.js, self.queue)
        await self._consumer.start()
        self._held.start()

    async def stop(self, timeout: float) -> None:
        """Give the handlers `timeout` seconds to finish. Then cancel the rest, and nak theirs."""
        try:
            await self._consumer.stop()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=timeout)
        finally:
            await aio.cancel_and_wait(*self._tasks)
            await self._held.stop()

    def _receive(self, message: Msg) -> None:
        if self._held.add(message):
            task = asyncio.create_task(self._handle_and_release(message))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _handle_and_release(self, message: Msg) -> None:
        """If this is cancelled, the message stays held, for `stop` to nak."""
        await handle_and_ack(self._bus, message, lambda: self._handler(message), self._log_failure)
        self._held.remove(message)
        self._consumer.wake()

    def _log_failure(self, error: Exception) -> None:
        # A store that is down is no bug. Embedded commands show errors but not warnings, and they
        # tell the user about the store in their own words.
        log.warning("it will be tried again", work=self.queue.name, error=repr(error))
