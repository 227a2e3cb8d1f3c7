"""Takes one run's attempts from its queue, each when the run has been given a slot.

An attempt stays on the server until there is a slot for it. So no executor holds work that another
could start, and an executor's memory does not grow with what is queued.

While a run has nothing queued, a request for its next message is kept open. While it has, it waits
in line for slots, and pulls one message for each that it gets. A message that arrives without a
slot is handed back at once, which shows it to the next executor, until all have the run in line.
"""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from nats.aio.msg import Msg

from refloat.bus.claims import Claims
from refloat.bus.connection import BUS_ERRORS, Bus, nak, read_json
from refloat.bus.consumer import PAUSE_AFTER_FAILURE, Puller
from refloat.bus.topology import Queue
from refloat.common import aio
from refloat.common.supervision import supervise
from refloat.protocol.attempt_names import attempt_names
from refloat.protocol.events import NodeEvent
from refloat_executor.slots import Need, Slots

_LOOKS_PER_SECOND: Final = 10
"""How often the runs that wait in line look at their queues, all together. One looks once a second.

The next message may need no slot, and must then not wait for one.
"""


class RunQueue:
    """Calls `handle` with each message and its `Need`, which `handle` must release in the end.

    `backlog` is how many messages are thought to be queued. With `afresh`, the queue's consumer is
    replaced. The new one gets the messages that a killed executor left unacked at once, whereas the
    old one would redeliver them only after the ack wait.
    """

    def __init__(
        self,
        bus: Bus,
        queue: Queue,
        slots: Slots,
        handle: Callable[[Msg, Need], None],
        backlog: int,
        *,
        afresh: bool,
    ) -> None:
        self.queue, self._backlog = queue, backlog
        self._has_pulled = False
        self._bus, self._slots, self._handle = bus, slots, handle
        self._afresh = afresh
        self._share = slots.new_share()
        self._puller = Puller(bus, queue, self._receive)
        self._in_line: Need | None = None
        self._granted: list[Need] = []
        """The slots that this run has been given, and has no message for yet."""
        self._without_slot: list[Msg] = []
        self._was_granted = asyncio.Event()
        self._ask()
        self._task = supervise(f"the consumer of the queue {queue.name}", self._serve)

    def waiting_of(self, total: int) -> int:
        """About how many of the queue's `total` messages no executor has taken."""
        return min(self._backlog, total) if self._has_pulled else total

    async def stop(self) -> None:
        """Take no more messages. Those that are queued stay queued."""
        self._task.cancel()
        await self._puller.close()
        await aio.cancel_and_wait(self._task)
        self._give_up_slots()
        while self._without_slot:
            await nak(self._without_slot.pop())

    async def delete_consumer(self) -> None:
        if self._bus.nc.is_connected:
            with suppress(*BUS_ERRORS):
                await self._bus.js.delete_consumer(self.queue.stream, self.queue.name)

    async def _serve(self) -> None:
        try:
            await self._keep_pulling()
        finally:  # Even after a failure, this run must not keep slots from the others.
            self._give_up_slots()

    async def _keep_pulling(self) -> None:
        is_head_blocked = bool(self._backlog)
        while True:
            self._ask()
            if self._in_line and not self._granted and is_head_blocked:
                self._was_granted.clear()
                pause = max(self._slots.runs_waiting / _LOOKS_PER_SECOND, 1)
                await aio.wait_for_event(self._was_granted, pause * random.uniform(0.5, 1.5))
            if self._afresh and not self._has_pulled:
                await self.delete_consumer()
            self._has_pulled = True
            missing = await self._puller.pull(len(self._granted) or 1, wait=not self._backlog)
            is_head_blocked = True
            while self._without_slot:
                is_head_blocked = not await self._place(self._without_slot[0])
            if missing:
                self._backlog = 0
            if missing is None or not self._backlog:
                self._give_up_slots()
            if missing is None:
                await asyncio.sleep(PAUSE_AFTER_FAILURE)

    def _ask(self) -> None:
        """Wait in line for one more slot, if there is a message for it."""
        if not self._in_line and len(self._granted) < self._backlog:
            self._in_line = Need(self._share)
            self._slots.ask(self._in_line, self._on_granted)

    def _on_granted(self) -> None:
        assert self._in_line
        self._granted.append(self._in_line)
        self._in_line = None
        self._was_granted.set()
        self._ask()

    def _give_up_slots(self) -> None:
        needs = [*self._granted, *filter(None, [self._in_line])]
        self._granted, self._in_line = [], None
        with self._slots.together():
            for need in needs:
                self._slots.release(need)

    def _receive(self, message: Msg) -> None:
        self._backlog = message.metadata.num_pending + 1
        self._ask()
        if self._granted:
            self._start(message)
        else:
            self._without_slot.append(message)

    def _start(self, message: Msg) -> None:
        self._backlog = max(self._backlog - 1, 0)
        self._handle(message, self._granted.pop() if self._granted else Need(self._share))

    async def _place(self, message: Msg) -> bool:
        """Start a message that came without a slot, or else hand it back and return False."""
        can_start = not await _needs_slot(self._bus, message) or bool(self._granted)
        self._without_slot.remove(message)
        if can_start:
            self._start(message)
        else:
            # Unlike a plain nak, this is answered, so the next pull is sure to find the message.
            with suppress(*BUS_ERRORS):
                await self._bus.nc.request(message.reply, Msg.Ack.Nak, timeout=1)
        return can_start


async def _needs_slot(bus: Bus, message: Msg) -> bool:
    """Whether handling a message would launch something.

    A removal does not, and nor does an attempt that is to be adopted, stopped or dropped. The
    runner asks for a slot itself if this turns out to be wrong.
    """
    try:
        fields = read_json(message.data)  # Of a large message, this is only the envelope.
        if not isinstance(fields, dict) or fields.get("type") != "AttemptRequest":
            return False
        about = {name: fields[name] for name in NodeEvent.model_fields if name in fields}
        claim = await Claims(bus).get(attempt_names(NodeEvent.model_validate(about)).key)
    except ValueError:
        return False
    except BUS_ERRORS:
        return True
    return claim is None or (claim.state == "parked" and not claim.stop)
