"""Removes a deleted run's files from the store. It blocks, and it may be repeated."""

from refloat_executor.storage import cache_entries, owners
from refloat_executor.storage.store import Store


def remove_run(store: Store, run: str) -> None:
    cache_entries.remove_all(store, run)
    owners.release_all(store, run)
    if not owners.of(store, run):
        store.remove(run)
        return
    # Other runs use artifacts that lie in this folder. The last of them removes it.
    for node in (name for name in store.names(run) if not name.startswith(".")):
        for attempt in store.names(f"{run}/{node}"):
            for part in ("/log", "/manifest") if attempt.isdigit() else ("",):
                store.remove(f"{run}/{node}/{attempt}{part}")
