"""Takes one run's attempts from its queue, each when the run has been given a slot.

An attempt stays on the server until there is a slot for it. So no executor holds work that another
could start, and an executor's memory does not grow with what is queued.

While a run has nothing queued, a request for its next message is kept open. While it has, it waits
in line for slots, and pulls one message for each that it gets. A message that arrives without a
slot is handed back at once, which shows it to the next executor, until all have the run in line.

The server delivers a parked attempt that is due before any new one. So that neither kind can keep
the other waiting, a run that has both gives its slots to each in turn.
"""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final, Literal, TypeAlias

from nats.aio.msg import Msg

from refloat.bus.claims import Claims
from refloat.bus.connection import BUS_ERRORS, Bus, nak, read_json
from refloat.bus.consumer import PAUSE_AFTER_FAILURE, Puller
from refloat.bus.topology import Queue
from refloat.common import aio
from refloat.common.supervision import supervise
from refloat.common.teams import DEFAULT_PROJECT
from refloat.protocol.attempt_names import attempt_names
from refloat.protocol.events import NodeEvent
from refloat_executor.slots import Need, Slots

_LOOKS_PER_SECOND: Final = 10
"""How often the runs that wait in line look at their queues, all together. One looks once a second.

The next message may need no slot, and must then not wait for one.
"""
_LONGEST_PAUSE: Final = 15
"""The mean time between a run's looks, at most. Even with jitter, its consumer does not expire."""
_STEP_ASIDE: Final = 3
"""About how many seconds a parked attempt is put off for, when it is a new attempt's turn."""

_Kind: TypeAlias = Literal["new", "parked", "held", "other"]
"""What a message is, by its claim. Only a new or a parked attempt must wait for a slot.

A held one may be running, and is adopted. Any other is a removal, or is to be stopped or dropped.
"""


@dataclass
class Takeover:
    """The short time in which a starting executor adopts what an earlier one left running."""

    deadline: float
    """By `time.monotonic`."""
    at_once: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(16))
    """Limits how many runs' queues are searched together."""


class RunQueue:
    """Calls `handle` with each message and its `Need`, which `handle` must release in the end.

    `backlog` is how many messages are thought to be queued. With `afresh`, the queue's consumer is
    replaced. The new one gets the messages that a killed executor left unacked at once, whereas the
    old one would redeliver them only after the ack wait. With `takeover`, it first searches the
    queue for attempts to adopt, and then sets `has_taken_over`.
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
        takeover: Takeover | None = None,
    ) -> None:
        self.queue, self._backlog = queue, backlog
        self._has_pulled = self._is_placed = False
        self._bus, self._slots, self._handle = bus, slots, handle
        self._afresh, self._takeover = afresh, takeover
        self.has_taken_over = asyncio.Event()
        self._share = slots.new_share()
        self._puller = Puller(bus, queue, self._receive)
        self._in_line: Need | None = None
        self._granted: list[Need] = []
        """The slots that this run has been given, and has no message for yet."""
        self._without_slot: list[Msg] = []
        self._parked_went_last = False
        self._new_handed_back: set[int] = set()
        """The positions of new attempts that the server no longer counts as pending."""
        self._put_off: set[int] = set()
        """The positions of the parked attempts that have stepped aside for the next new one."""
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
            if self._takeover:
                async with self._takeover.at_once:
                    await self._take_over(self._takeover.deadline)
            self.has_taken_over.set()
            await self._keep_pulling()
        finally:  # Even after a failure, this run must not keep slots from the others.
            self._give_up_slots()

    async def _take_over(self, deadline: float) -> None:
        """Start whatever needs no slot, up to the first attempt that was never delivered before.

        The other messages are kept until the end, or they would hide those behind them.
        """
        backlog, kept, is_done = self._backlog, 0, False
        while not is_done and time.monotonic() < deadline:
            is_done = await self._puller.pull(1, wait=False) != 0
            for message in self._without_slot[kept:]:
                kind = await _kind_of(self._bus, message)
                if kind in ("new", "parked"):
                    kept += 1
                    is_done |= kind == "new" and message.metadata.num_delivered == 1
                else:
                    self._without_slot.remove(message)
                    self._start(message, kind)
        while self._without_slot:
            await self._place(self._without_slot[0])
        self._backlog = backlog  # The server's count leaves out what has been handed back.

    async def _keep_pulling(self) -> None:
        is_head_blocked = bool(self._backlog)
        while True:
            self._ask()
            if self._in_line and not self._granted and is_head_blocked:
                self._was_granted.clear()
                await aio.wait_for_event(self._was_granted, pause_in_line(self._slots.runs_waiting))
            if self._afresh and not self._has_pulled:
                await self.delete_consumer()
            self._has_pulled = True
            missing = await self._puller.pull(len(self._granted) or 1, wait=not self._backlog)
            is_head_blocked = True
            while self._without_slot:
                is_head_blocked = not await self._place(self._without_slot[0])
            if missing:
                self._backlog = 0
                self._new_handed_back.clear()
            if missing is None or not self._backlog:
                self._give_up_slots()
            if missing is None:
                await asyncio.sleep(PAUSE_AFTER_FAILURE)

    def _ask(self) -> None:
        """Wait in line for one more slot, if there is a message for it."""
        knows_line = self._is_placed or not self._slots.has_several_projects
        if knows_line and not self._in_line and len(self._granted) < self._backlog:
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
        if not self._is_placed:
            self._learn_place(message)
        self._ask()
        if self._granted and message.metadata.num_delivered == 1:
            self._start(message, "new")
        else:
            self._without_slot.append(message)

    def _learn_place(self, message: Msg) -> None:
        """Only a run's attempts say what its project and its priority are.

        Until one has come the priority counts as 0. If there are several projects, it has no line.
        """
        with suppress(ValueError, TypeError, LookupError):
            fields = read_json(message.data)
            project, priority = str(fields["project"]), int(fields["priority"])
            self._is_placed = True
            self._slots.place(self._share, project, priority)
            if priority < 0 or project != DEFAULT_PROJECT:  # Its slots may be another run's due.
                self._give_up_slots()

    def _start(self, message: Msg, kind: _Kind) -> None:
        self._backlog = max(self._backlog - 1, 0)
        need = self._granted.pop() if self._granted else Need(self._share)
        if kind == "held":  # It is running already, so no new attempt may get its slot meanwhile.
            self._slots.take(need)
        elif kind != "other":
            self._parked_went_last = kind == "parked"
            self._put_off.clear()
        self._handle(message, need)

    async def _place(self, message: Msg) -> bool:
        """Start a message or put it off. If it lacks a slot, hand it back and return False."""
        kind = await _kind_of(self._bus, message)
        position = message.metadata.sequence.stream
        self._without_slot.remove(message)
        self._new_handed_back.discard(position)
        if kind in ("new", "parked") and not self._granted:
            if kind == "new":
                self._new_handed_back.add(position)
            # Unlike a plain nak, this is answered, so the next pull is sure to find the message.
            with suppress(*BUS_ERRORS):
                await self._bus.nc.request(message.reply, Msg.Ack.Nak, timeout=1)
            return False
        if kind == "parked" and self._must_step_aside(message):
            self._put_off.add(position)
            await nak(message, _STEP_ASIDE * random.uniform(0.5, 1.5))
        else:
            self._start(message, kind)
        return True

    def _must_step_aside(self, parked: Msg) -> bool:
        """Whether it is a new attempt's turn. None steps aside twice, so the search ends."""
        return (
            self._parked_went_last
            and bool(parked.metadata.num_pending or self._new_handed_back)
            and parked.metadata.sequence.stream not in self._put_off
        )


def pause_in_line(runs_waiting: int) -> float:
    """How long a run that waits for a slot goes without a look at its queue."""
    return min(max(runs_waiting / _LOOKS_PER_SECOND, 1), _LONGEST_PAUSE) * random.uniform(0.5, 1.5)


async def _kind_of(bus: Bus, message: Msg) -> _Kind:
    """If this turns out to be wrong, the runner asks for a slot itself."""
    try:
        fields = read_json(message.data)  # Of a large message, this is only the envelope.
        if not isinstance(fields, dict) or fields.get("type") != "AttemptRequest":
            return "other"
        about = {name: fields[name] for name in NodeEvent.model_fields if name in fields}
        claim = await Claims(bus).get(attempt_names(NodeEvent.model_validate(about)).key)
    except ValueError:
        return "other"
    except BUS_ERRORS:
        return "new"
    if claim is None:
        return "new"
    if claim.state == "parked" and not claim.stop:
        return "parked"
    return "held" if claim.state == "held" else "other"
