"""Follows a run: gives each of its events once and in order, as they happen.

Events reach a follower in two ways. The journal is complete, but each read is a request to the
server. The status subject costs no request, but its plain NATS messages can be lost. So a follower
subscribes, reads the journal to its end, and then takes events from the subscription for as long
as each has the next `seq`. After a gap, a silence or an error it reads the journal again.

If the journal has gone back and lacks events that the follower gave, it gives all of them again
from the first. Its reader can tell that by the `seq`, and must then forget what it had.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Final

from refloat.bus.connection import BUS_ERRORS, Bus, Malformed
from refloat.bus.cursor import Bookmark, Cursor, JournalChanged
from refloat.bus.scan import MAX_BUFFERED, Inbox, subscribed
from refloat.bus.storage_limit import is_out_of_storage
from refloat.protocol.commands import no_such_run
from refloat.protocol.events import EPOCH_ENDS, Event

_IDLE_TIMEOUT: Final = 2
"""Seconds without a status message before the journal is read, in case the last one was lost."""
_QUICK_RETRY_DELAY: Final = 0.05
_SHARED_BUFFER: Final = 256
"""Messages that the gateway holds for one stalled browser, which catches up from the journal."""


class RunFollower:
    """One pass over a run's events.

    It reads from `start`, and leaves out the events whose `seq` is `after` or less. It ends with
    the run, unless it is to `stay` for a later resume. Once `stop` is set, it ends after its next
    read of the journal.

    It keeps trying while the server restarts. A follower with no `stop` is a user's own. It tries
    again quickly, and gives up if the storage is full or if its first two reads fail, so that its
    user hears why. A service's gives up only when the connection is closed.
    """

    def __init__(
        self,
        bus: Bus,
        run_id: str,
        *,
        start: Bookmark | None = None,
        after: int = 0,
        stay: bool = False,
        stop: asyncio.Event | None = None,
    ) -> None:
        start = start or Bookmark()
        self._bus = bus
        self._run_id = run_id
        self._interactive = stop is None
        self._after = after
        self._stay = stay
        self._stop = stop
        self._cursor = Cursor(bus, run_id, start)
        self._run_uid = start.run_uid
        self._seq, self._time = start.seq, start.time
        """Of the last event that was seen, from either source."""
        self._is_done = False
        """Whether the last event that was seen ended the run, and the follower does not stay."""
        self._failures = 0

    async def events(self) -> AsyncGenerator[Event | None, None]:
        """Each event, and None whenever nothing has come for a while, for sending a keep-alive.

        Raises Refused if the run does not exist or is deleted, even if a new run has its id. If it
        gives up on the bus, it raises the bus's last error.
        """
        subject = self._bus.topology.status(self._run_id, ">")
        size = MAX_BUFFERED if self._interactive else _SHARED_BUFFER
        async with subscribed(self._bus, subject, size) as status:
            while True:
                reconnects = self._bus.reconnects
                try:
                    async with aclosing(self._read_journal()) as stored:
                        async for event in stored:
                            yield event
                    if self._is_stopped():
                        return
                    async with aclosing(self._read_status(status, reconnects)) as live:
                        async for event_or_none in live:
                            yield event_or_none
                    # After an error this is skipped: an end that was read just before the error
                    # may be that of an earlier epoch.
                    if self._is_done:
                        return
                except JournalChanged:
                    self._cursor = Cursor(self._bus, self._run_id)
                    self._seq, self._time, self._after, self._is_done = 0, None, 0, False
                except BUS_ERRORS as error:
                    self._failures += 1
                    if self._gives_up(error):
                        raise
                    if not await self._pause(status):
                        yield None

    async def _read_journal(self) -> AsyncGenerator[Event, None]:
        async with aclosing(self._cursor.read()) as commits:
            async for commit in commits:
                self._run_uid = self._run_uid or commit[0].run_uid
                if commit[0].run_uid != self._run_uid:
                    raise no_such_run(self._run_id)
                for event in commit:
                    if event.seq == self._seq and event.time != self._time:
                        raise JournalChanged
                    if self._advance_to(event):
                        yield event
        if self._cursor.bookmark.seq < self._seq:  # An event is announced only once it is stored.
            raise JournalChanged

    async def _read_status(
        self, status: Inbox, reconnects: int
    ) -> AsyncGenerator[Event | None, None]:
        """Events from the subscription, until the follower is done or must read the journal."""
        while not self._is_done:
            try:
                message = await status.next(_IDLE_TIMEOUT)
            except TimeoutError:
                yield None
                return
            try:
                event = await self._bus.decode(message.data)
            except Malformed:  # Such as a large event whose blob was deleted with its run.
                return
            if self._is_stopped() or not isinstance(event, Event):
                return
            if event.run_uid != self._run_uid or event.seq > self._seq + 1:
                return
            if self._bus.reconnects != reconnects or self._is_out_of_order(event):
                return  # The journal may have gone back.
            if self._advance_to(event):
                yield event

    def _is_out_of_order(self, event: Event) -> bool:
        """Whether an event's time and its `seq` disagree about it being after the last one seen."""
        if self._time is None or event.time == self._time:
            return False
        return (event.time > self._time) != (event.seq > self._seq)

    def _advance_to(self, event: Event) -> bool:
        """Record that an event was seen. Returns whether it is one to pass on."""
        if event.seq <= self._seq:
            return False
        self._seq, self._time = event.seq, event.time
        self._is_done = not self._stay and isinstance(event, EPOCH_ENDS)
        return event.seq > self._after

    def _is_stopped(self) -> bool:
        return self._stop is not None and self._stop.is_set()

    def _gives_up(self, error: Exception) -> bool:
        if self._bus.nc.is_closed:
            return True
        has_never_answered = self._seq == 0 and self._failures > 1
        return self._interactive and (has_never_answered or is_out_of_storage(error))

    async def _pause(self, status: Inbox) -> bool:
        """Wait before the next try. Returns whether a status message cut the wait short.

        That message is dropped, because the journal, which is read next, has its event too.
        """
        try:
            await status.next(_QUICK_RETRY_DELAY if self._interactive else _IDLE_TIMEOUT)
        except TimeoutError:
            return False
        return True
