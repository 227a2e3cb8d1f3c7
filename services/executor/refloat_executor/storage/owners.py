"""Who needs what in the store, so that content goes when its last owner does. It blocks.

An owner is a folder of the store, such as a run's. What it owns is content, named by its digest.
A run's folder can be owned in the same way, if it holds artifacts that other runs use.

Stores have no locks. So whoever acquires content and whoever removes it both write a mark first,
and then look for the other's mark. At least one of them then sees the other.
"""

import re
import time
from typing import Final

from refloat.protocol.attempt_names import PROJECT
from refloat_executor.storage.store import Store

CONTENT: Final = f"{PROJECT}/content"
_OWNERS: Final = f"{PROJECT}/owners"
_OWNS: Final = ".owns"
_REMOVING: Final = ".removing-"
_REMOVAL_TIMEOUT: Final = 300


def acquire(store: Store, owner: str, owned: str) -> None:
    """After this returns, `owned` is either whole or absent, and nobody removes it."""
    if not store.exists(mark := f"{_OWNERS}/{owned}/{owner.replace('/', '+')}"):
        store.write(f"{owner}/{_OWNS}/{owned}", b"")
        store.write(mark, b"")
    deadline = time.monotonic() + _REMOVAL_TIMEOUT
    while any(name.startswith(_REMOVING) for name in store.names(f"{_OWNERS}/{owned}")):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{owned} is still being removed from the store")
        time.sleep(0.1)


def release_all(store: Store, owner: str) -> None:
    """It may be repeated, and then finishes what a crash has left."""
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


def owners_of(store: Store, owned: str) -> list[str]:
    marks = store.names(f"{_OWNERS}/{owned}")
    return [mark.replace("+", "/") for mark in marks if not mark.startswith(_REMOVING)]


def listing_key(digest: str) -> str:
    return f"{CONTENT}/{digest}.json"


def _keys_of(owned: str) -> list[str]:
    # The listing goes first, because content without one counts as absent.
    is_content = re.fullmatch("[0-9a-f]{64}", owned)
    return [listing_key(owned), f"{CONTENT}/{owned}"] if is_content else [owned]
