"""Records who needs each piece of content, and removes the content with its last owner.

An owner is a folder of the store, such as a run's or an upload's. It owns content, which is named
by its digest. A run's folder can be owned in the same way, if it holds artifacts that other runs
use. Ownership is two empty files, called marks: one in the owner's folder, and one in the list of
the content's owners.

Stores have no locks, so acquiring and removing could race. To prevent that, each side first writes
its own mark and then looks for the other's, so at least one sees the other. A remover that sees a
new owner leaves the content alone. An acquirer that sees a removal waits for its end. All I/O here
is blocking.
"""

import re
import time
from typing import Final

from refloat.protocol.projects import SHARED
from refloat_executor.storage import cache_entries
from refloat_executor.storage.store import Store

CONTENT: Final = f"{SHARED}/content"
_OWNERS: Final = f"{SHARED}/owners"
_OWNS: Final = ".owns"
_REMOVING: Final = ".removing-"
_REMOVAL_TIMEOUT: Final = 300
"""Seconds for which `acquire` waits for a removal to end."""


def acquire(store: Store, owner: str, owned: str) -> None:
    """Make `owner` an owner of `owned`, which need not exist yet.

    After this returns, `owned` is either complete or absent, and nobody will remove it.
    """
    if not store.exists(mark := f"{_OWNERS}/{owned}/{owner.replace('/', '+')}"):
        store.write(f"{owner}/{_OWNS}/{owned}", b"")
        store.write(mark, b"")
    deadline = time.monotonic() + _REMOVAL_TIMEOUT
    while any(name.startswith(_REMOVING) for name in store.names(f"{_OWNERS}/{owned}")):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{owned} is still being removed from the store")
        time.sleep(0.1)


def release_all(store: Store, owner: str) -> None:
    """Give up all that `owner` owns, and remove whatever has no other owner.

    After a crash, calling it again finishes the work.
    """
    for owned in store.names(f"{owner}/{_OWNS}"):
        marks, name = f"{_OWNERS}/{owned}", owner.replace("/", "+")
        store.remove(f"{marks}/{name}")
        try:
            if not owners_of(store, owned):
                store.write(f"{marks}/{_REMOVING}{name}", b"")
                if not owners_of(store, owned):  # A new owner may have come in the meantime.
                    for key in _keys_of(owned):
                        store.remove(key)
        finally:
            store.remove(f"{marks}/{_REMOVING}{name}")
        store.prune(marks)
    store.remove(f"{owner}/{_OWNS}")


def has(store: Store, owner: str, owned: str) -> bool:
    return store.exists(f"{owner}/{_OWNS}/{owned}")


def owners_of(store: Store, owned: str) -> list[str]:
    marks = store.names(f"{_OWNERS}/{owned}")
    return [mark.replace("+", "/") for mark in marks if not mark.startswith(_REMOVING)]


def listing_key(digest: str) -> str:
    return f"{CONTENT}/{digest}.json"


def _keys_of(owned: str) -> list[str]:
    """The keys to remove for `owned`, which is a digest or a run's folder."""
    # The listing goes first, because content without one counts as absent.
    is_content = re.fullmatch("[0-9a-f]{64}", owned)
    return [listing_key(owned), f"{CONTENT}/{owned}"] if is_content else [owned]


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
