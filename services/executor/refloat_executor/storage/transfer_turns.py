"""Limits how many files travel to or from buckets at once, because each takes memory for buffers.

Large and small files take turns separately, so a small one never waits for a large one.
"""

import threading
from contextlib import AbstractContextManager
from typing import Final

from refloat.common import limits

_LARGE_BYTES: Final = 16 * limits.MIB
_large: Final = threading.Semaphore(4)
_small: Final = threading.Semaphore(8)


def turn_for(size: int) -> AbstractContextManager[object]:
    """Hold the result while a file of `size` bytes is transferred. Entering it may block."""
    return _large if size > _LARGE_BYTES else _small
