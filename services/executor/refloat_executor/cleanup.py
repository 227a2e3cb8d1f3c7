"""Removes a deleted run's files from the store. It blocks.

A cache hit names the artifacts of the run that made them. So each run notes whose it has borrowed,
and the artifacts of a deleted run stay until its last borrower is deleted too.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from pydantic_core import from_json

from refloat import limits
from refloat_executor.store import Store

_DELETED: Final = ".deleted"
_BORROWERS: Final = ".borrowers"
_LENDERS: Final = ".lenders"
_ENTRIES: Final = ".cached"


def borrow(store: Store, run: str, keys: Iterable[str]) -> bool:
    """False if a lender has been deleted.

    Each side writes first and then looks, so one sees the other.
    """
    lenders = {key.partition("/")[0] for key in keys} - {run}
    for lender in lenders:
        store.write(f"{run}/{_LENDERS}/{lender}", b"")
        store.write(f"{lender}/{_BORROWERS}/{run}", b"")
    return not any(_DELETED in store.names(lender) for lender in lenders)


def note_entry(store: Store, run: str, key: str) -> None:
    store.write(f"{run}/{_ENTRIES}/{key.rpartition('/')[2]}", b"")


def remove_run(store: Store, run: str) -> None:
    store.write(f"{run}/{_DELETED}", b"")
    for name in store.names(f"{run}/{_ENTRIES}"):
        with suppress(FileNotFoundError, ValueError):  # A later run may have written it anew.
            if run.endswith(from_json(store.read(f"cache/{name}", 0, 256 * limits.MIB))["run_uid"]):
                store.remove(f"cache/{name}")
    for lender in store.names(f"{run}/{_LENDERS}"):
        store.remove(f"{lender}/{_BORROWERS}/{run}")
        names = store.names(lender)
        is_gone = _DELETED in names or names == [_BORROWERS]
        if is_gone and not store.names(f"{lender}/{_BORROWERS}"):
            store.remove(lender)
    if not store.names(f"{run}/{_BORROWERS}"):
        store.remove(run)
        return
    for node in (name for name in store.names(run) if not name.startswith(".")):
        for attempt in store.names(f"{run}/{node}"):
            for part in ("/log", "/manifest") if attempt.isdigit() else ("",):
                store.remove(f"{run}/{node}/{attempt}{part}")
