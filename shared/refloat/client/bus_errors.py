"""Turns the errors of the NATS library into the two that a client's caller can act on.

A caller sees `Unreachable` or `Refused`, each with a message that says what to do.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Final, TypeVar

from nats.js.errors import NoStreamResponseError, NotFoundError

from refloat.bus.connect import no_answer
from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.storage_limit import FULL, FULL_FIX, is_out_of_storage
from refloat.common.errors import Refused, Unreachable
from refloat.common.retrying import Retrier

T = TypeVar("T")

_TWO_TRIES: Final = Retrier(
    is_temporary=lambda error: isinstance(error, TimeoutError | ConnectionError),
    tries=2,
    first_delay=0,
    max_delay=0,
)
"""A request that is in flight when the server restarts is lost, so one timeout is not final."""


@contextmanager
def translating_errors(bus: Bus) -> Iterator[None]:
    """Raise `Unreachable` or `Refused` in place of any error from the bus."""
    try:
        yield
    except (NoStreamResponseError, NotFoundError):
        message = "Refloat has never run on this NATS server. Start it with `refloat up`."
        raise Unreachable(message) from None
    except BUS_ERRORS as error:
        if is_out_of_storage(error):
            raise Refused("full", f"{FULL}. {FULL_FIX}") from None
        raise no_answer(bus, error) from None


async def call_bus(bus: Bus, call: Callable[[], Awaitable[T]]) -> T:
    """Make an idempotent call, once more if it times out, and translate its errors."""
    with translating_errors(bus):
        return await _TWO_TRIES.retry_until_answered(call)
