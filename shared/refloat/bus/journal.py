"""A run's journal: one subject, one message per commit, appended to only with a fence."""

import uuid
from collections.abc import AsyncIterator
from typing import Final

from nats.js.errors import APIError, NotFoundError

from refloat.bus.connection import Bus, read_json
from refloat.errors import Refused
from refloat.events import FORMAT_VERSION, Event

_WRONG_LAST_SEQUENCE: Final = (10071, 10164)


class Overtaken(Exception):
    """Another writer has appended to the journal since it was read."""


class Journal:
    """A cursor. `position` is the stream sequence of the last commit read or written."""

    def __init__(self, bus: Bus, run_id: str) -> None:
        self.position = 0
        self._bus = bus
        self._stream = bus.topology.journal_stream
        self._subject = bus.topology.journal(run_id)

    async def read(self) -> AsyncIterator[list[Event]]:
        """Each commit after the cursor, up to the end as it is now."""
        end = await self.end()
        while self.position < end:
            try:
                stored = await self._bus.js.get_msg(
                    self._stream, self.position + 1, self._subject, next=True
                )
            except NotFoundError:  # The run has just been deleted.
                return
            commit = read_json(stored.data or b"")["events"]
            if any(fields["version"] > FORMAT_VERSION for fields in commit):
                message = f"{self._subject} was written by a newer Refloat. Upgrade this one."
                raise Refused("too_new", message)
            events = [await self._bus.parse(fields) for fields in commit]
            yield [event for event in events if isinstance(event, Event)]
            self.position = stored.seq or end

    async def append(self, events: list[bytes]) -> None:
        """Commit encoded events, if the cursor is still at the end."""
        # The server looks for a repeated id before it checks the fence, so no id may ever repeat.
        headers = {
            "Nats-Msg-Id": uuid.uuid4().hex,
            "Nats-Expected-Last-Subject-Sequence": str(self.position),
        }
        data = b'{"events":[' + b",".join(events) + b"]}"
        try:
            self.position = (await self._bus.js.publish(self._subject, data, headers=headers)).seq
        except APIError as error:
            if error.err_code in _WRONG_LAST_SEQUENCE:
                raise Overtaken from None
            raise

    async def purge(self) -> None:
        """Up to the cursor only, since a new run may have the same id by now."""
        await self._bus.js.purge_stream(self._stream, self.position + 1, self._subject)

    async def check_current(self) -> None:
        if await self.end() != self.position:
            raise Overtaken

    async def end(self) -> int:
        """The position of the last commit, or 0 if there is none."""
        try:
            # Not a direct get: only the stream's leader is sure to know.
            return (await self._bus.js.get_last_msg(self._stream, self._subject)).seq or 0
        except NotFoundError as error:
            if "stream not found" in (error.description or ""):
                raise
            return 0
