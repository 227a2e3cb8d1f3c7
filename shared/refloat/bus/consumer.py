"""Takes messages from a queue only as fast as there is room for them.

The pull loops of nats-py and FastStream either wait to fill a batch, or prefetch more than can be
started. When they stop, the messages that they hold stay unavailable until the ack wait ends. This
consumer sends its own pull requests instead. It hands over each message as it arrives, and naks any
that arrives after a stop, so that another replica gets it at once.

It keeps going through server restarts, and creates its durable consumer again if that is deleted.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import structlog
from nats.aio.msg import Msg
from pydantic_core import to_json

from refloat.bus.connection import BUS_ERRORS, Bus, nak
from refloat.bus.queues import ensure_queue
from refloat.bus.topology import Queue
from refloat.common import aio, telemetry
from refloat.common.supervision import supervise

_REQUEST_SECONDS: Final = 5
"""How long the server keeps a pull request open while it has no messages to fill it."""
_MAX_BATCH: Final = 128
_STATUS_EXPIRED: Final = "408"

log = structlog.get_logger()


class Consumer:
    """Calls `deliver` for each message. The receiver must ack or nak it.

    `room` says how many more messages the receiver can take, and is asked before each pull request.
    After it has said that there is no room, it is asked again only when `wake` is called.
    """

    def __init__(
        self, bus: Bus, queue: Queue, deliver: Callable[[Msg], None], room: Callable[[], int]
    ) -> None:
        self.queue = queue
        self._bus = bus
        self._deliver = deliver
        self._room = room
        self._inbox = bus.nc.new_inbox()
        self._request_number = 0
        """It ends the reply subject, so that a late status of an earlier request is ignored."""
        self._outstanding = 0
        """How many more messages the current request may bring. At 0, the request has ended."""
        self._status: str | None = None
        """The status with which the server ended the current request, if it did."""
        self._changed = asyncio.Event()
        self._stopping = False

    async def start(self) -> None:
        self._subscription = await self._bus.nc.subscribe(f"{self._inbox}.*", cb=self._receive)
        self._task = supervise(f"the consumer of the queue {self.queue.name}", self._pull)

    async def stop(self) -> None:
        """Stop pulling, and nak the messages that are already on their way here."""
        self._stopping = True
        await aio.cancel_and_wait(self._task)
        with suppress(*BUS_ERRORS):
            if self._bus.nc.is_connected:
                await asyncio.wait_for(self._subscription.drain(), 2)
            else:
                await self._subscription.unsubscribe()

    def wake(self) -> None:
        """Tell the consumer that there may be room again. It does nothing during a request."""
        if self._outstanding <= 0:
            self._changed.set()

    async def _receive(self, message: Msg) -> None:
        if message.reply:  # A queue's message has a subject for its ack. A status has none.
            self._outstanding -= 1
            if self._stopping:
                await nak(message)
            else:
                telemetry.record_delivery(message)
                self._deliver(message)
        elif message.subject == f"{self._inbox}.{self._request_number}":
            self._outstanding = 0
            self._status = (message.headers or {}).get("Status")
        self.wake()

    async def _pull(self) -> None:
        queue_exists = False
        while True:
            try:
                if not queue_exists:
                    await ensure_queue(self._bus.js, self.queue)
                while (room := self._room()) <= 0:
                    self._changed.clear()
                    await self._changed.wait()
                queue_exists = await self._request(min(room, _MAX_BATCH))
            except BUS_ERRORS as error:
                log.debug("cannot pull", queue=self.queue.name, error=repr(error))
                queue_exists = False
            finally:
                self._outstanding = 0  # However the request ended, `wake` must work again.
            if not queue_exists:
                await asyncio.sleep(0.2)

    async def _request(self, batch: int) -> bool:
        """Send one pull request, and wait for it to end. Return False if the queue may be gone."""
        self._request_number += 1
        self._outstanding = batch
        self._status = None
        reconnects = self._bus.reconnects
        await self._bus.nc.publish(
            f"$JS.API.CONSUMER.MSG.NEXT.{self.queue.stream}.{self.queue.name}",
            to_json({"batch": batch, "expires": _REQUEST_SECONDS * 10**9}),
            reply=f"{self._inbox}.{self._request_number}",
        )
        # Look once a second. If not even the expiry is reported in time, the request was lost.
        for _ in range(_REQUEST_SECONDS + 2):
            self._changed.clear()
            if self._outstanding > 0:
                await aio.wait_for_event(self._changed, 1)
            if self._outstanding <= 0:
                return self._status in (None, _STATUS_EXPIRED)
            if self._bus.reconnects != reconnects:  # A restarted server has forgotten the request.
                break
        return False
