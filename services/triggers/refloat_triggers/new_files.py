"""Fires a trigger once for each new file. A file that has been replaced counts as new."""

from datetime import datetime, timedelta
from typing import Final

from refloat.common.errors import Unreachable
from refloat.common.model import utc_now
from refloat.plan.identity import digest
from refloat.protocol.catalog import Listing, Occasion, StoreRequest
from refloat_triggers.firing import OpenTrigger
from refloat_triggers.store_requests import ask_store

_SETTLING: Final = 10
"""A file in a folder may be half written. It fires once it has not changed for this many seconds,
or for the trigger's `every` if that is shorter.
"""
_REMEMBERED: Final = 25_000
"""Beyond this many, files that are gone are forgotten. A listing has fewer."""
_POLL: Final = 2
_AT_A_TIME: Final = 20
"""After this many firings the pipeline is read again, in case it has been paused."""


def mark_of(uri: str, version: str) -> str:
    return digest([uri, version])[:16]


class NewFiles:
    def __init__(self) -> None:
        self._first_seen: dict[str, dict[str, datetime]] = {}
        """By trigger, when this replica first saw each new file as it is now."""

    async def look(self, trigger: OpenTrigger) -> datetime | None:
        """Fire for what is new, and return when to look again."""
        every, cursor = trigger.armed.trigger.every or 0, trigger.cursor
        before = self._first_seen.pop(trigger.armed.id, {})
        if trigger.entry.paused:  # The files are still new when it is unpaused.
            return None
        if before and trigger.armed.trigger.overlap == "queue":
            await trigger.forget_ended_runs()
            if cursor.started:  # Files are waiting their turn, and a listing may be costly.
                self._first_seen[trigger.armed.id] = before
                return utc_now() + timedelta(seconds=min(every, _POLL))
        if (listing := await self._list(trigger)) is None:
            return utc_now() + timedelta(seconds=every)
        now, seen, settling = utc_now(), set(cursor.seen), timedelta(seconds=min(every, _SETTLING))
        listed = {mark_of(uri, version): (uri, size) for uri, size, version in listing.files}
        new = {mark: before.get(mark, now) for mark in listed if mark not in seen}
        self._first_seen |= {trigger.armed.id: new} if new else {}
        if len(seen) > _REMEMBERED:
            cursor.seen = [mark for mark in cursor.seen if mark in listed]
        ready = [m for m, since in new.items() if "://" in listed[m][0] or now - since >= settling]
        for mark in ready[:_AT_A_TIME]:
            uri, size = listed[mark]
            cursor.seen.append(mark)  # It is stored only with a decision.
            values = {"uri": uri, "size": size}
            if not await trigger.fire(
                Occasion(key=mark, time=utc_now(), source=uri, values=values)
            ):
                return utc_now() + timedelta(seconds=min(every, _POLL))
        if len(ready) > _AT_A_TIME:
            return utc_now()
        return now + (settling if len(ready) < len(new) else timedelta(seconds=every))

    async def _list(self, trigger: OpenTrigger) -> Listing | None:
        """A listing that fails is a failed firing, but only once for as long as it does."""
        pattern, cursor = trigger.armed.trigger.source, trigger.cursor
        try:
            # Without a listing no file counts as seen, so none is lost while it may not run.
            if not (listing := Listing(error=await trigger.why_not_allowed())).error:
                request = StoreRequest(action="list", pattern=pattern)
                listing = await ask_store(trigger.bus, trigger.entry, request)
        except Unreachable as error:
            listing = Listing(error=str(error))
        if bool(listing.error) != bool(cursor.fault):
            cursor.fault, now = listing.error[:1000], utc_now()
            if listing.error:
                fault = f"cannot look for files: {listing.error}"
                await trigger.fire(
                    Occasion(key=f"fault {now}", time=now, source=pattern, fault=fault)
                )
            else:
                await trigger.save()
        return None if listing.error else listing
