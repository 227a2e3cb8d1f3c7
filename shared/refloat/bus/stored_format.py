"""Records and checks the number of the format in which an installation stores its data.

Services and clients check the number when they connect, so no other code has to handle two formats.
It is kept in the claims bucket, with a further key for each store that has been migrated.
"""

import hashlib
from contextlib import suppress
from typing import Final

from nats.js.errors import NotFoundError

from refloat.bus.connection import Bus
from refloat.bus.publisher import SequenceConflict
from refloat.common.errors import Refused
from refloat.protocol.events import FORMAT_VERSION

_KEY: Final = "format"


async def stored_format(bus: Bus) -> int | None:
    """Return the installation's format, or None if Refloat has stored nothing on this server.

    Format 1 did not record its number, so a journal stream with no number means format 1.
    """
    if recorded := await _read(bus, _KEY):
        return recorded
    try:
        await bus.js.stream_info(bus.topology.journal_stream)
    except NotFoundError:
        return None
    # Read again: a new installation may have recorded its format, and then created the journal
    # stream, since the first read.
    return await _read(bus, _KEY) or 1


async def record_new_installation(bus: Bus) -> None:
    """Record this release's format, unless another service has recorded one first."""
    with suppress(SequenceConflict):
        await bus.put(bus.topology.claims_bucket, _KEY, b"%d" % FORMAT_VERSION, 0)


async def record_migrated(bus: Bus) -> None:
    await bus.put(bus.topology.claims_bucket, _KEY, b"%d" % FORMAT_VERSION)


async def is_store_migrated(bus: Bus, url: str) -> bool:
    """Each store is migrated by an executor that uses it, since no other service can reach it."""
    return await _read(bus, _store_key(url)) == FORMAT_VERSION


async def record_store_migrated(bus: Bus, url: str) -> None:
    await bus.put(bus.topology.claims_bucket, _store_key(url), b"%d" % FORMAT_VERSION)


def _store_key(url: str) -> str:
    return f"{_KEY}.store.{hashlib.sha256(url.encode()).hexdigest()[:16]}"


async def _read(bus: Bus, key: str) -> int | None:
    stored = await bus.get_from_leader(bus.topology.claims_bucket, key)
    return None if stored is None else int(stored)


def check_format(stored: int | None) -> None:
    """Raise Refused unless this release can use the stored format."""
    if stored in (None, FORMAT_VERSION):
        return
    fix = (
        "Upgrade Refloat here, to the release that the services run."
        if stored and stored > FORMAT_VERSION
        else "Upgrade the services, which migrate what is stored when they start."
    )
    message = f"the installation stores format {stored}, and this Refloat uses {FORMAT_VERSION}."
    raise Refused("wrong_format", f"{message} {fix}")
