"""Consumes a queue whose messages may each take longer than its ack wait.

Storing a large input and deleting a run's files are such work. FastStream's subscribers send no
keep-alive, so the server would redeliver a slow message to a second replica while the first is
still handling it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final, Generic, TypeVar

import structlog
from nats.aio.msg import Msg

from refloat.bus.connection import Bus, Malformed, nak, retry_bus_call
from refloat.bus.consumer import Consumer
from refloat.bus.streams import ensure_queue
from refloat.bus.topology import Queue
from refloat.common import aio
from refloat.protocol.events import Message
from refloat.service.delivery import bind_log_context, handle_and_ack, send_keep_alives

M = TypeVar("M", bound=Message)

_MAX_CONCURRENT: Final = 16

log = structlog.get_logger()


class SlowMessageConsumer(Generic[M]):
    """Runs `handler` for each message, in a task of its own.

    It has no timer. Its owner must call `keep_alive` more often than the queue's ack wait.
    """

    def __init__(
        self, bus: Bus, queue: Queue, kind: type[M], handler: Callable[[M], Awaitable[None]]
    ) -> None:
        self.queue = queue
        self._bus = bus
        self._kind = kind
        self._handler = handler
        self._in_progress: dict[asyncio.Task[None], Msg] = {}
        self._consumer = Consumer(
            bus, queue, self._receive, lambda: _MAX_CONCURRENT - len(self._in_progress)
        )

    async def start(self) -> None:
        await ensure_queue(self._bus.js, self.queue)
        await self._consumer.start()

    async def keep_alive(self) -> None:
        await send_keep_alives(self._in_progress.values())

    async def stop(self, timeout: float) -> None:
        """Give the handlers `timeout` seconds to finish. Then cancel the rest, and nak theirs."""
        await self._consumer.stop()
        if self._in_progress:
            await asyncio.wait(self._in_progress, timeout=timeout)
        unfinished = list(self._in_progress.values())
        await aio.cancel_and_wait(*self._in_progress)
        await asyncio.gather(*(nak(each) for each in unfinished if not each.is_acked))

    def _receive(self, message: Msg) -> None:
        task = asyncio.create_task(
            handle_and_ack(self._bus, message, lambda: self._handle(message), self._log_failure)
        )
        self._in_progress[task] = message
        task.add_done_callback(self._on_done)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        del self._in_progress[task]
        self._consumer.wake()

    async def _handle(self, message: Msg) -> None:
        decoded = await retry_bus_call(lambda: self._bus.decode(message.data))
        if not isinstance(decoded, self._kind):
            raise Malformed(f"not a {self._kind.__name__}")
        bind_log_context(decoded.run_id)
        await self._handler(decoded)

    def _log_failure(self, error: Exception) -> None:
        # A store that is down is no bug. Embedded commands show errors but not warnings, and they
        # tell the user about the store in their own words.
        log.warning("it will be tried again", work=self._kind.__name__, error=repr(error))
