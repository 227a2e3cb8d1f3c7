"""Keeps room for the server on the home's disk, in a file that shrinks as the disk fills up.

Even a cancel or a delete is a write to the server, so without this a full disk could not be cleared
with Refloat's own commands. The executor holds tasks back meanwhile, or they would take the room.
"""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Final

from refloat.common.limits import MIB

_RESERVE: Final = 32 * MIB
_FREE_FOR_SERVER: Final = 8 * MIB
"""The reserve shrinks to keep this much free, and grows again with whatever is free beyond it."""
_LAST_PART: Final = 8 * MIB
"""Only a command that starts may draw on this, so another program cannot drain it bit by bit."""
_FREE_FOR_COMMAND: Final = 2 * MIB


def adjust_reserve(folder: Path, *, for_new_command: bool = False) -> None:
    """Shrink or grow the reserve in the server's folder, according to the space that is free."""
    # A disk that refuses the reserve may still take the server's writes.
    with suppress(OSError), (folder / "reserve").open("ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        size = os.fstat(file.fileno()).st_size
        spare = size + shutil.disk_usage(folder).free
        least = min(size, _LAST_PART, spare - _FREE_FOR_COMMAND if for_new_command else size)
        wanted = max(min(spare - _FREE_FOR_SERVER, _RESERVE), least, 0) // MIB * MIB
        if wanted < size:
            file.truncate(wanted)
        elif wanted > size:
            allocate(file, size, wanted - size)


def has_room(folder: Path) -> bool:
    """Whether the server can expect its next writes to succeed."""
    return shutil.disk_usage(folder).free >= MIB


def allocate(file: BinaryIO, offset: int, size: int) -> None:
    """Have the disk set space aside for a part of a file, which reads as zeros."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), offset, size)
    else:  # macOS lacks it.
        os.pwrite(file.fileno(), bytes(size), offset)
