"""Writes and reads the audit trail, a stream with a subject for each entry."""

from contextlib import aclosing, suppress
from typing import Final

import structlog
from nats.js.errors import APIError
from pydantic_core import to_json

from refloat.bus.connection import Bus
from refloat.bus.publisher import SequenceConflict
from refloat.bus.scan import scan
from refloat.bus.storage_limit import is_out_of_storage
from refloat.protocol.audit_trail import AuditEntry, AuditPage, AuditQuery

_FIRST_WIDTH: Final = 256
_MAX_WIDTH: Final = 16_384
_MAX_SCANNED: Final = 20_000
"""How many entries one request looks through. So a page may be short and still have a `next`."""

log = structlog.get_logger()


async def record(bus: Bus, entry: AuditEntry, entry_id: str) -> None:
    """Store an entry, unless one with this id is there. So it is safe to repeat at any time."""
    subject = bus.topology.audit(entry.project, entry_id)
    try:
        with suppress(SequenceConflict):
            await (await bus.post(subject, to_json(entry), after=0))
    except APIError as error:
        if not is_out_of_storage(error):
            raise
        # Deleting and undeploying must work then, because they are how room is made.
        log.warning("no room for an entry of the audit trail", **entry.model_dump(mode="json"))


async def read(bus: Bus, project: str, query: AuditQuery) -> AuditPage:
    stream, subject = bus.topology.audit_stream, bus.topology.audit(project, "*")
    state = (await bus.js.stream_info(stream)).state
    end = min(query.cursor or state.last_seq + 1, state.last_seq + 1)
    entries, width, scanned = list[AuditEntry](), _FIRST_WIDTH, 0
    # A stream can only be read forwards, so go back in windows and reverse each of them.
    while state.messages and end > state.first_seq:
        if scanned >= _MAX_SCANNED:
            return AuditPage(entries=entries, next=end)
        start, found = max(end - width, state.first_seq), list[tuple[int, AuditEntry]]()
        async with aclosing(scan(bus, stream, start, _FIRST_WIDTH, subject)) as messages:
            async for message in messages:
                if (position := message.metadata.sequence.stream) >= end:
                    break
                found.append((position, AuditEntry.model_validate_json(message.data)))
        for position, entry in reversed(found):
            if query.fits(entry):
                if len(entries) == query.limit:
                    return AuditPage(entries=entries, next=position + 1)
                entries.append(entry)
        end, width, scanned = start, min(4 * width, _MAX_WIDTH), scanned + len(found)
    return AuditPage(entries=entries, next=None)
