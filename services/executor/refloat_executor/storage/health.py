"""What an executor can tell of its own disks and its store. It blocks."""

import os
import secrets
import shutil
from pathlib import Path

from refloat.bus.discovery import Finding
from refloat.common import limits
from refloat_executor.storage.store import Store


def shortage(home: Path, store: Store, wanted: int) -> str:
    for folder in filter(None, (home, store.local_path(""))):
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        if (free := shutil.disk_usage(existing).free) < wanted:
            return (
                f"an executor has {free // limits.MIB} MiB left in {folder}, less than "
                f"REFLOAT_MIN_FREE"
            )
    return ""


def unwritable(store: Store) -> str:
    if (folder := store.local_path("")) is None:
        return ""
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    return "" if os.access(existing, os.W_OK) else f"an executor cannot write to the store {folder}"


def check_store(store: Store) -> Finding:
    key, data = f"checkup-{secrets.token_hex(4)}", secrets.token_bytes(16)
    try:
        store.write(key, data)
        intact = store.read(key, 0, 100) == data
        store.remove(key)
    except Exception as error:  # Each fsspec store has errors of its own.
        fix = "Check REFLOAT_STORE, and the executor's right to write there."
        return Finding(part="store", ok=False, message=f"cannot use {store.url}: {error}", fix=fix)
    result = "can be written and read" if intact else "gave back something else than was written"
    return Finding(part="store", ok=intact, message=f"{store.url} {result}")
