"""Brings a store from format 1 to format 2. It is the only code that knows format 1's store.

Artifacts stay where they are, in their runs' folders, because journals and users name them by those
URIs. What changes is the record of which runs use them. It may be interrupted.
"""

import asyncio
from typing import Final

from refloat.bus.connection import Bus
from refloat.bus.stored_format import is_store_migrated, record_store_migrated
from refloat_executor.storage import owners
from refloat_executor.storage.store import Store

_OLD_CACHE: Final = "cache"
_BORROWERS: Final = ".borrowers"
_DELETED: Final = ".deleted"


async def migrate_store(bus: Bus, store: Store) -> None:
    """Only deleting needs it, so it is done before the first run is deleted."""
    if not await is_store_migrated(bus, store.url):
        await asyncio.to_thread(_migrate, store)
        await record_store_migrated(bus, store.url)


def _migrate(store: Store) -> None:
    for run in store.names(""):
        if borrowers := store.names(f"{run}/{_BORROWERS}"):
            is_deleted = store.exists(f"{run}/{_DELETED}")
            for owner in [*borrowers, *([] if is_deleted else [run])]:
                owners.acquire(store, owner, run)
            store.remove(f"{run}/{_BORROWERS}")
        # Format 1's entries say nothing of dependencies, so none of them can be trusted.
        for name in store.names(f"{run}/.cached"):
            store.remove(f"{_OLD_CACHE}/{name}")
    store.prune(_OLD_CACHE)
