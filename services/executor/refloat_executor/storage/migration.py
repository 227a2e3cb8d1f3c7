"""Migrates a store from format 1 to format 2. No other code knows the layout of format 1.

Artifacts stay in their runs' folders, because journals and users refer to them by those URIs. What
changes is the record of which runs use them: format 1's "borrowers" of a run's folder become its
owners. An interrupted migration can be run again.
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
    """Migrate the store, unless the bus records that this has been done.

    Only the deletion of a run needs the new records, so the executor calls this before each
    deletion.
    """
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
