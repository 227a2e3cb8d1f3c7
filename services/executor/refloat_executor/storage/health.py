"""Checks an executor's disks and its store, for discovery and for `refloat doctor`.

Every function does blocking I/O.
"""

import os
import secrets
import shutil
from pathlib import Path

from refloat.bus.discovery import Finding
from refloat.common import limits
from refloat_executor.storage.store import Store


def low_space_message(home: Path, store: Store, wanted: int) -> str:
    """A message if the home or a local store has fewer than `wanted` bytes free, or else ""."""
    for folder in filter(None, (home, store.local_path(""))):
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        if (free := shutil.disk_usage(existing).free) < wanted:
            return (
                f"an executor has {free // limits.MIB} MiB left in {folder}, less than "
                f"REFLOAT_MIN_FREE"
            )
    return ""


def unwritable_message(store: Store) -> str:
    """A message if the store is a local folder that the executor cannot write, or else ""."""
    if (folder := store.local_path("")) is None:
        return ""
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    return "" if os.access(existing, os.W_OK) else f"an executor cannot write to the store {folder}"


def check_store(store: Store) -> Finding:
    """Test the store by writing, reading and removing a small file."""
    key, data = f"checkup-{secrets.token_hex(4)}", secrets.token_bytes(16)
    try:
        store.write(key, data)
        intact = store.read(key, 0, 100) == data
        store.remove(key)
    except Exception as error:  # Each fsspec driver raises its own error types.
        fix = "Check REFLOAT_STORE, and the executor's right to write there."
        return Finding(part="store", ok=False, message=f"cannot use {store.url}: {error}", fix=fix)
    result = "can be written and read" if intact else "gave back something else than was written"
    return Finding(part="store", ok=intact, message=f"{store.url} {result}")
