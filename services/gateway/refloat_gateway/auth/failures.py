"""Counts failed sign-ins by the address that they come from, so that guessing is slow."""

import math
import time
from collections import OrderedDict, deque
from typing import Final

import structlog
from starlette.exceptions import HTTPException

MOST: Final = 10
WINDOW: Final = 60
_MAX_ADDRESSES: Final = 10_000

log = structlog.get_logger()


class Failures:
    def __init__(self) -> None:
        self._times: OrderedDict[str, deque[float]] = OrderedDict()
        """The latest failures of each address. The address that failed longest ago comes first."""

    def check(self, address: str) -> None:
        """Raise HTTPException if the address must wait."""
        times = self._times.get(address, deque())
        if len(times) == MOST and (left := math.ceil(times[0] + WINDOW - time.monotonic())) > 0:
            message = f"too many sign-ins from this address have failed. Try again in {left}s."
            raise HTTPException(429, message, {"Retry-After": str(left)})

    def count(self, address: str, reason: str) -> None:
        """The reason is logged, so it must not hold what was presented."""
        log.warning("a sign-in failed", address=address, reason=reason)
        self._times.setdefault(address, deque(maxlen=MOST)).append(time.monotonic())
        self._times.move_to_end(address)
        if len(self._times) > _MAX_ADDRESSES:
            self._times.popitem(last=False)
