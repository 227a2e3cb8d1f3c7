"""Removes a deleted run's files from the store. It blocks, and it may be repeated."""

from refloat_executor.storage import cache_entries
from refloat_executor.storage.owners import owners_of, release_all
from refloat_executor.storage.store import Store


def remove_run(store: Store, run: str) -> None:
    """Remove a deleted run's files, cache entries and ownerships. It is safe to repeat."""
    cache_entries.remove_all(store, run)
    release_all(store, run)
    if not owners_of(store, run):
        store.remove(run)
        return
    # Other runs own this folder, because they use artifacts that were stored in it. Remove only
    # what is not an artifact. `release_all` removes the rest with the last owner.
    for node in (name for name in store.names(run) if not name.startswith(".")):
        for attempt in store.names(f"{run}/{node}"):
            key = f"{run}/{node}/{attempt}"
            if attempt.isdigit():
                store.remove(f"{key}/log")
                store.remove(f"{key}/manifest")
            else:  # The node's checkpoints.
                store.remove(key)
