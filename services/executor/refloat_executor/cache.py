"""Results that later runs may use. An entry lies in the store, beside the artifacts it names."""

import asyncio
from contextlib import suppress

import structlog
from pydantic_core import to_json

from refloat import limits
from refloat.identity import digest
from refloat.model import Json, Model
from refloat.names import run_folder
from refloat.search import Measures
from refloat_executor import cleanup
from refloat_executor.attempt import Attempt
from refloat_executor.render import map_artifacts
from refloat_executor.store import Store

log = structlog.get_logger()


class _Entry(Model):
    run_id: str
    run_uid: str
    node_id: str
    outputs: dict[str, Json]
    measures: Measures | None = None
    sizes: dict[str, list[int | None]]
    """Of each file of each artifact."""


async def look_up(attempt: Attempt, place: str) -> dict[str, Json] | None:
    """The outputs of an earlier run, if all of them are still in the store as they were."""
    request, store = attempt.request, attempt.workplace.store

    def read() -> _Entry | None:
        entry = _Entry.model_validate_json(store.read(_key(attempt, place), 0, 256 * limits.MIB))
        # Two tasks of one run that look alike are meant to run twice, and which is first is chance.
        twin = entry.run_uid == request.run_uid and entry.node_id != request.node_id
        if twin or not cleanup.borrow(store, run_folder(request), entry.sizes):
            return None
        return entry if _sizes(store, entry.outputs) == entry.sizes else None

    with suppress(Exception):  # Whatever is wrong with it, it is a miss.
        if request.use_cache and (entry := await asyncio.to_thread(read)):
            attempt.cached_from, attempt.measures = entry.run_id, entry.measures
            return entry.outputs
    return None


async def remember(attempt: Attempt, place: str, outputs: dict[str, Json]) -> None:
    store = attempt.workplace.store

    def write() -> None:
        entry = _Entry(
            **attempt.about,
            outputs=outputs,
            measures=attempt.measures,
            sizes=_sizes(store, outputs),
        )
        cleanup.note_entry(store, run_folder(attempt.request), _key(attempt, place))
        store.write(_key(attempt, place), to_json(entry))

    if attempt.request.cache_key and not attempt.cached_from and not attempt.leftover:
        try:
            await asyncio.to_thread(write)
        except Exception as error:
            log.warning("cannot cache a result", attempt=attempt.names.label, error=repr(error))


def _key(attempt: Attempt, place: str) -> str:
    return f"cache/{digest([attempt.request.cache_key, place])}"


def _sizes(store: Store, outputs: dict[str, Json]) -> dict[str, list[int | None]]:
    keys: list[str | None] = []
    map_artifacts(outputs, lambda artifact: keys.append(store.key_of(artifact["uri"] or "")))
    return {key: [member.size for member in store.members(key)] for key in keys if key}
