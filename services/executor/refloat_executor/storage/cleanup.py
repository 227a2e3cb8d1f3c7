"""Removes a deleted run's files from the store. It blocks, and it may be repeated."""

from refloat_executor.storage import cache_entries
from refloat_executor.storage.owners import owners_of, release_all
from refloat_executor.storage.store import Store


def remove_run(store: Store, run: str) -> None:
    cache_entries.remove_all(store, run)
    release_all(store, run)
    if not owners_of(store, run):
        store.remove(run)
        return
    # Other runs use artifacts that lie in this folder. The last of them removes it.
    for node in (name for name in store.names(run) if not name.startswith(".")):
        for attempt in store.names(f"{run}/{node}"):
            key = f"{run}/{node}/{attempt}"
            if attempt.isdigit():
                store.remove(f"{key}/log")
                store.remove(f"{key}/manifest")
            else:  # The node's checkpoints.
                store.remove(key)
