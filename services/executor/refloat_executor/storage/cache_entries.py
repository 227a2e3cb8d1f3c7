"""Reads and writes the cache's entries in the store. attempts/cache.py decides which to use.

One cache key may have several entries, made with different dependencies. For each entry, an empty
mark is first written in the folder of the run that made it, so that deleting the run finds and
removes its entries. Every function does blocking I/O.
"""

import time
from contextlib import suppress
from typing import Final

from pydantic import Field

from refloat.common.model import Json, Model
from refloat.plan.search import Measures
from refloat.protocol.events import Dependency, Metrics
from refloat.protocol.projects import SHARED
from refloat_executor.storage.store import Store

_CACHE: Final = f"{SHARED}/cache"
_ENTRY_MARKS: Final = ".entries"
_EXECUTION_MARKS: Final = ".executions"
_MAX_ENTRIES_TRIED: Final = 8


class Entry(Model):
    """A cached result."""

    run_id: str
    node_id: str
    origin: str
    """The key of the attempt that made the result."""
    outputs: dict[str, Json]
    measures: Measures | None
    metrics: Metrics = Field(default_factory=dict)
    dependencies: list[Dependency]


def latest(store: Store, key: str, max_age: float | None = None) -> list[Entry]:
    """The newest entries under `key`, newest first. An unreadable entry is skipped."""
    entries = []
    for name in sorted(store.names(f"{_CACHE}/{key}"), reverse=True)[:_MAX_ENTRIES_TRIED]:
        with suppress(FileNotFoundError, ValueError):
            if max_age is not None and time.time() - int(name.partition("-")[0]) / 1e9 > max_age:
                break
            entries.append(Entry.model_validate_json(store.read(f"{_CACHE}/{key}/{name}")))
    return entries


def add(store: Store, key: str, run: str, entry: Entry) -> None:
    """Add an entry under `key`. `run` is the folder of the run that made it."""
    name = f"{time.time_ns()}-{entry.origin}"
    store.write(f"{run}/{_ENTRY_MARKS}/{key}-{name}", b"")
    store.write(f"{_CACHE}/{key}/{name}", entry.model_dump_json().encode())


def record_execution(store: Store, key: str, run: str, origin: str) -> None:
    """Record that the attempt `origin` is the last to run the task with the effects key `key`."""
    store.write(f"{run}/{_EXECUTION_MARKS}/{key}-{origin}", b"")
    store.write(f"{_CACHE}/{key}", origin.encode())


def latest_execution(store: Store, key: str) -> str | None:
    """The attempt that `record_execution` last recorded, or None if its run has been deleted."""
    with suppress(FileNotFoundError):
        return store.read(f"{_CACHE}/{key}").decode()
    return None


def remove_all(store: Store, run: str) -> None:
    """Remove the entries and the records of execution that a run made."""
    for mark in store.names(f"{run}/{_EXECUTION_MARKS}"):
        key, _, origin = mark.partition("-")
        if latest_execution(store, key) == origin:
            store.remove(f"{_CACHE}/{key}")
    for mark in store.names(f"{run}/{_ENTRY_MARKS}"):
        key, _, name = mark.partition("-")
        store.remove(f"{_CACHE}/{key}/{name}")
        store.prune(f"{_CACHE}/{key}")
