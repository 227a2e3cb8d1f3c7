"""Keeps a reserve on the NATS server, so that a run can be ended and deleted when that is full.

A server at its storage limit refuses every write, including those that a cancel and a delete need.
Purging needs no room, so those commands free a piece of the reserve whenever a write is refused.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final, TypeVar

from nats.js.errors import APIError

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.peeking import subjects_of
from refloat.common import limits

T = TypeVar("T")

FULL: Final = "the NATS server's storage is full"
FULL_FIX: Final = (
    "Give it more, or delete runs. `refloat cancel --force` ends one that is under way."
)
_OUT_OF_STORAGE: Final = (10002, 10023, 10047, 10077)
"""The JetStream error codes for a server or an account that has reached its storage limit."""
_PIECES: Final = 16
_PIECE_BYTES: Final = 64 * limits.KIB


def is_out_of_storage(error: BaseException) -> bool:
    return getattr(error, "err_code", None) in _OUT_OF_STORAGE


def is_stream_full(error: BaseException) -> bool:
    """Whether it is one stream's own limit that is reached, where the reserve cannot help."""
    return "maximum bytes exceeded" in str(error)


async def is_full(bus: Bus) -> bool:
    """Try a write, because a server does not tell its clients what its own limit is."""
    try:
        await bus.put(bus.topology.replies_bucket, "_probe", b"")
    except APIError as error:
        return is_out_of_storage(error)
    return False


async def is_reported_full(bus: Bus) -> bool:
    """Have a scheduler make that write, which a client may not be permitted to."""
    with suppress(*BUS_ERRORS):
        return (await bus.nc.request(bus.topology.storage_probes, b"", 0.5)).data == b"true"
    return False


async def fill_reserve(bus: Bus) -> None:
    """Write the pieces that are missing, for as long as there is room."""
    present = await _pieces(bus)
    try:
        for number in range(_PIECES):
            if (subject := _subject(bus, str(number))) not in present:
                await (await bus.post(subject, bytes(_PIECE_BYTES)))
    except APIError as error:
        if not is_out_of_storage(error):
            raise


async def using_reserve(bus: Bus, write: Callable[[], Awaitable[T]]) -> T:
    """Repeat an idempotent write until there is room for it, or the reserve is used up.

    The pieces are freed one at a time, because other writers take whatever room there is.
    """
    while True:
        try:
            return await write()
        except APIError as error:
            if (
                not is_out_of_storage(error)
                or is_stream_full(error)
                or not (pieces := await _pieces(bus))
            ):
                raise
        await bus.js.purge_stream(f"KV_{bus.topology.claims_bucket}", subject=min(pieces))


async def _pieces(bus: Bus) -> dict[str, int]:
    return await subjects_of(bus, f"KV_{bus.topology.claims_bucket}", _subject(bus, "*"))


def _subject(bus: Bus, piece: str) -> str:
    return f"$KV.{bus.topology.claims_bucket}.reserve.{piece}"
