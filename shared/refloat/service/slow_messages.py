"""A queue whose messages may each take long, such as storing a large input or deleting a run.

FastStream's subscribers send no keep-alive, so a slow message would be given to a second executor
while the first is still at it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final, Generic, TypeVar

import structlog
from nats.aio.msg import Msg

from refloat.bus.connection import BUS_ERRORS, Bus, Malformed, nak, retry_bus_call
from refloat.bus.consumer import Consumer
from refloat.bus.topology import Queue
from refloat.common import aio
from refloat.protocol.events import Message
from refloat.service.base import RedeliverLater, bind_log_context

M = TypeVar("M", bound=Message)

_AT_ONCE: Final = 16

log = structlog.get_logger()


class Chores(Generic[M]):
    def __init__(
        self, bus: Bus, queue: Queue, kind: type[M], handle: Callable[[M], Awaitable[None]]
    ) -> None:
        self._bus, self._kind, self._handle = bus, kind, handle
        self.held: dict[asyncio.Task[None], Msg] = {}
        """The executor keeps these alive, as it does its attempts' messages."""
        self.consumer = Consumer(bus, queue, self._receive, lambda: _AT_ONCE - len(self.held))

    async def stop(self, timeout: float) -> None:
        await self.consumer.stop()
        if self.held:
            await asyncio.wait(self.held, timeout=timeout)
        unfinished = list(self.held.values())
        await aio.cancel_and_wait(*self.held)
        await asyncio.gather(*(nak(each) for each in unfinished if not each.is_acked))

    def _receive(self, message: Msg) -> None:
        task = asyncio.create_task(self._see_to(message))
        self.held[task] = message
        task.add_done_callback(self._on_done)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        del self.held[task]
        self.consumer.wake()

    async def _see_to(self, message: Msg) -> None:
        try:
            decoded = await retry_bus_call(lambda: self._bus.decode(message.data))
            if not isinstance(decoded, self._kind):
                raise Malformed(f"not a {self._kind.__name__}")
            bind_log_context(decoded.run_id)
            await self._handle(decoded)
            await message.ack()
        except RedeliverLater as later:
            await nak(message, later.delay)
        except Malformed as error:
            with suppress(*BUS_ERRORS):
                await self._bus.dead_letter(message, str(error))
        except BUS_ERRORS:
            await nak(message, 1)
        except Exception as error:
            log.warning("it will be tried again", work=self._kind.__name__, error=repr(error))
            await nak(message, 5)
