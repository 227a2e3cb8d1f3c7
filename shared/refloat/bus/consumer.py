"""Takes messages from a queue only as fast as there is room for them.

The pull loops of nats-py and FastStream either wait to fill a batch, or prefetch more than can be
started. When they stop, the messages that they hold stay unavailable until the ack wait ends. So
`Puller` sends its own pull requests instead. It hands over each message as it arrives, and naks any
that arrives after a stop, so that another replica gets it at once.

It keeps going through server restarts, and creates its durable consumer again if that is deleted.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import structlog
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.js.errors import BadRequestError
from pydantic_core import to_json

from refloat.bus.connection import BUS_ERRORS, Bus, nak
from refloat.bus.queues import ensure_queue
from refloat.bus.topology import Queue
from refloat.common import aio, telemetry
from refloat.common.supervision import supervise

PAUSE_AFTER_FAILURE: Final = 0.2
_REQUEST_SECONDS: Final = 5
"""How long the server keeps a pull request open while it has no messages to fill it."""
_MAX_BATCH: Final = 128
_NO_MORE_MESSAGES: Final = ("404", "408")
"""The statuses with which the server ends a request that it could not fill."""

log = structlog.get_logger()


class Puller:
    """Sends one pull request at a time. `deliver` gets each message, and must ack or nak it.

    It creates nothing, here or on the server, before its first request.
    """

    def __init__(self, bus: Bus, queue: Queue, deliver: Callable[[Msg], None]) -> None:
        self._bus, self._queue, self._deliver = bus, queue, deliver
        self._inbox = bus.nc.new_inbox()
        self._subscription: Subscription | None = None
        self._request_number = 0
        """It ends the reply subject, so that a late status of an earlier request is ignored."""
        self._outstanding = 0
        """How many more messages the current request may bring. At 0, the request has ended."""
        self._status: str | None = None
        """The status with which the server ended the current request, if it did."""
        self._ended = asyncio.Event()
        self._exists_until = -math.inf
        """Until when the queue's consumer is taken to exist, without asking."""
        self._last_error = ""
        self._is_closed = False

    async def pull(self, most: int, *, wait: bool) -> int | None:
        """Ask for up to `most` messages, and with `wait` also for those of the next few seconds.

        Returns how many of those asked for did not come, or None if the request failed.
        """
        if self._is_closed:
            return None
        batch, missing = min(most, _MAX_BATCH), None
        try:
            if not self._subscription:
                inbox = f"{self._inbox}.*"
                self._subscription = await self._bus.nc.subscribe(inbox, cb=self._receive)
            if time.monotonic() > self._exists_until:
                await ensure_queue(self._bus.js, self._queue)
            missing = await self._request(batch, wait)
        except BUS_ERRORS as error:
            # An outage is logged elsewhere. A refusal, as at a limit on consumers, is logged once.
            is_news = isinstance(error, BadRequestError) and str(error) != self._last_error
            self._last_error = str(error)
            say = log.warning if is_news else log.debug
            say("cannot pull", queue=self._queue.name, error=repr(error))
        lasts = -math.inf if missing is None else (self._queue.expires_after or math.inf) / 2
        self._exists_until = time.monotonic() + lasts
        return missing

    async def close(self) -> None:
        """Nak the messages that are already on their way here."""
        self._is_closed = True
        subscription, self._subscription = self._subscription, None
        with suppress(*BUS_ERRORS):
            if subscription and self._bus.nc.is_connected:
                await asyncio.wait_for(subscription.drain(), 2)
            elif subscription:
                await subscription.unsubscribe()

    async def _receive(self, message: Msg) -> None:
        if message.reply:  # A queue's message has a subject for its ack. A status has none.
            self._outstanding -= 1
            if self._is_closed:
                await nak(message)
            else:
                telemetry.record_delivery(message)
                self._deliver(message)
            if self._outstanding <= 0:
                self._ended.set()
        elif message.subject == f"{self._inbox}.{self._request_number}":
            self._status = (message.headers or {}).get("Status")
            self._ended.set()

    async def _request(self, batch: int, wait: bool) -> int | None:
        self._request_number += 1
        self._outstanding, self._status = batch, None
        self._ended.clear()
        reconnects = self._bus.reconnects
        limit = {"expires": _REQUEST_SECONDS * 10**9} if wait else {"no_wait": True}
        await self._bus.nc.publish(
            f"$JS.API.CONSUMER.MSG.NEXT.{self._queue.stream}.{self._queue.name}",
            to_json({"batch": batch, **limit}),
            reply=f"{self._inbox}.{self._request_number}",
        )
        # Look once a second. If not even its end is reported in time, the request was lost.
        for _ in range((_REQUEST_SECONDS if wait else 0) + 2):
            await aio.wait_for_event(self._ended, 1)
            if self._ended.is_set():
                is_well = self._status is None or self._status in _NO_MORE_MESSAGES
                return max(self._outstanding, 0) if is_well else None
            if self._bus.reconnects != reconnects:  # A restarted server has forgotten the request.
                break
        return None


class Consumer:
    """Keeps pulling, and calls `deliver` for each message. The receiver must ack or nak it.

    `room` says how many more messages the receiver can take, and is asked before each pull request.
    After it has said that there is no room, it is asked again only when `wake` is called.
    """

    def __init__(
        self, bus: Bus, queue: Queue, deliver: Callable[[Msg], None], room: Callable[[], int]
    ) -> None:
        self.queue = queue
        self._puller = Puller(bus, queue, deliver)
        self._room = room
        self._woken = asyncio.Event()

    async def start(self) -> None:
        self._task = supervise(f"the consumer of the queue {self.queue.name}", self._pull)

    async def stop(self) -> None:
        """Stop pulling, and nak the messages that are already on their way here."""
        self._task.cancel()
        await self._puller.close()
        await aio.cancel_and_wait(self._task)

    def wake(self) -> None:
        """Tell the consumer that there may be room again. It does nothing during a request."""
        self._woken.set()

    async def _pull(self) -> None:
        while True:
            while (room := self._room()) <= 0:
                self._woken.clear()
                await self._woken.wait()
            if await self._puller.pull(room, wait=True) is None:
                await asyncio.sleep(PAUSE_AFTER_FAILURE)
