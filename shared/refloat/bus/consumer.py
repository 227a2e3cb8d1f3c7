"""Takes messages from a queue only as fast as there is room for them.

The libraries' pull loops either wait to fill a batch or prefetch more than can be started, and
both strand what they hold when they stop. This one hands over each message as it arrives, and
gives back whatever arrives after it was told to stop.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import structlog
from nats.aio.msg import Msg
from pydantic_core import to_json

from refloat.bus.connection import BUS_ERRORS, Bus, nak
from refloat.bus.streams import ensure_queue
from refloat.bus.topology import Queue
from refloat.common import aio, telemetry

_EXPIRY: Final = 5
_BATCH: Final = 128
_EXPIRED: Final = "408"

log = structlog.get_logger()


class Consumer:
    def __init__(
        self, bus: Bus, queue: Queue, deliver: Callable[[Msg], None], room: Callable[[], int]
    ) -> None:
        self.queue = queue
        self._bus, self._deliver, self._room = bus, deliver, room
        self._inbox = bus.nc.new_inbox()
        self._requests = self._owed = 0
        self._status: str | None = None
        self._changed = asyncio.Event()
        self._stopping = False

    async def start(self) -> None:
        self._subscription = await self._bus.nc.subscribe(f"{self._inbox}.*", cb=self._receive)
        self._task = asyncio.create_task(self._pull())

    async def stop(self) -> None:
        self._stopping = True
        await aio.cancel_and_wait(self._task)
        with suppress(*BUS_ERRORS):
            if self._bus.nc.is_connected:
                await asyncio.wait_for(self._subscription.drain(), 2)
            else:
                await self._subscription.unsubscribe()

    def wake(self) -> None:
        """Say that there may be room again."""
        if self._owed <= 0:
            self._changed.set()

    async def _receive(self, message: Msg) -> None:
        if message.reply:
            self._owed -= 1
            if self._stopping:
                await nak(message)
            else:
                telemetry.delivered(message)
                self._deliver(message)
        elif message.subject == f"{self._inbox}.{self._requests}":
            self._owed, self._status = 0, (message.headers or {}).get("Status")
        self.wake()

    async def _pull(self) -> None:
        sound = False
        while True:
            try:
                if not sound:
                    await ensure_queue(self._bus.js, self.queue)
                while (room := self._room()) <= 0:
                    self._changed.clear()
                    await self._changed.wait()
                sound = await self._request(min(room, _BATCH))
            except BUS_ERRORS as error:
                log.debug("cannot pull", queue=self.queue.name, error=repr(error))
                sound = False
            if not sound:
                await asyncio.sleep(0.2)

    async def _request(self, batch: int) -> bool:
        """Ask once, and wait for the request to end. False if the queue may be gone."""
        self._requests += 1
        self._owed, self._status = batch, None
        reconnects = self._bus.reconnects
        await self._bus.nc.publish(
            f"$JS.API.CONSUMER.MSG.NEXT.{self.queue.stream}.{self.queue.name}",
            to_json({"batch": batch, "expires": _EXPIRY * 10**9}),
            reply=f"{self._inbox}.{self._requests}",
        )
        for _ in range(_EXPIRY + 2):
            self._changed.clear()
            if self._owed > 0:
                await aio.wait_for_event(self._changed, 1)
            if self._owed <= 0:
                return self._status in (None, _EXPIRED)
            if self._bus.reconnects != reconnects:  # A restarted server has forgotten the request.
                break
        self._owed = 0
        return False
