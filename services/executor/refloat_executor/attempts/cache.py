"""Reuses the result of an earlier attempt, and saves results for later ones.

The scheduler computes the cache key from what the plan says. An entry under that key is used only
if each of its dependencies is unchanged and each of its artifacts is intact. Anything that cannot
be checked is a miss, and an error in reading or adding an entry never fails the attempt.
Under a `Memo`, the user's key vouches for the result, and only the artifacts are checked.

storage/cache_entries.py has the layout of the entries in the store.
"""

import asyncio

import structlog

from refloat.common.model import Json
from refloat.common.values import artifacts_in
from refloat.plan.identity import digest
from refloat.protocol.attempt_names import run_folder
from refloat_executor.attempts.backend import Backend
from refloat_executor.attempts.checks import changed_dependencies
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.storage import cache_entries
from refloat_executor.storage.cache_entries import Entry

_MAY_CHANGE_WHILE_RUNNING = ("program", "module", "Python environment", "input")
"""The kinds of dependency that a task reads as it goes, and is not given once at its start."""

log = structlog.get_logger()


async def look_up(attempt: AttemptContext, backend: Backend) -> dict[str, Json] | None:
    """The outputs of the newest entry that still holds, or None for a miss.

    On a hit, the attempt gets the entry's origin, metrics and dependencies, and its run becomes an
    owner of the entry's artifacts.
    """
    request, executor = attempt.request, attempt.executor
    try:
        key, run = _key(attempt, backend), run_folder(request)
        if request.memo:
            return await asyncio.to_thread(_look_up_memo, attempt, key, request.memo.max_age)
        entries = await asyncio.to_thread(cache_entries.latest, executor.store, key)
        # Later nodes read this task's side effects, and only its last execution left those in
        # place.
        if effects := _effects_key(attempt, backend):
            last = await asyncio.to_thread(cache_entries.latest_execution, executor.store, effects)
            entries = [entry for entry in entries if entry.origin == last]
        for entry in entries:
            # Two identical nodes in one run are both meant to run, so one does not serve the other.
            if entry.origin.startswith(request.run_uid) and entry.node_id != request.node_id:
                continue
            if await changed_dependencies(
                entry.dependencies, executor, backend, attempt.lookup_scope, run
            ):
                continue
            if await asyncio.to_thread(_acquire_artifacts, attempt, entry):
                return _take(attempt, entry)
    except Exception as error:  # Each fsspec driver raises its own error types.
        log.warning("cannot read the cache", attempt=attempt.names.label, error=repr(error))
    return None


def _look_up_memo(
    attempt: AttemptContext, key: str, max_age: float | None
) -> dict[str, Json] | None:
    """Different tasks may share a key, so an entry must have the outputs that this one promises."""
    wanted = {name for name, output in attempt.task.outputs.items() if not output.optional}
    for entry in cache_entries.latest(attempt.executor.store, key, max_age):
        if wanted <= entry.outputs.keys() and _acquire_artifacts(attempt, entry):
            return _take(attempt, entry)
    return None


def _take(attempt: AttemptContext, entry: Entry) -> dict[str, Json]:
    attempt.cached_from, attempt.dependencies = entry.run_id, entry.dependencies
    attempt.origin, attempt.origin_node = entry.origin, entry.node_id
    attempt.measures, attempt.metrics = entry.measures, entry.metrics
    return entry.outputs


async def record_execution(attempt: AttemptContext, backend: Backend) -> None:
    """Record that this attempt is the last to run a task whose side effects others read.

    Call it before the task starts, because even a failing task may overwrite an earlier execution's
    effects.
    """
    if key := _effects_key(attempt, backend):
        store, run = attempt.executor.store, run_folder(attempt.request)
        await asyncio.to_thread(cache_entries.record_execution, store, key, run, attempt.names.key)


async def save_result(attempt: AttemptContext, backend: Backend, outputs: dict[str, Json]) -> None:
    """Add a successful attempt's result to the cache, unless it is unsafe to reuse."""
    request, executor, dependencies = attempt.request, attempt.executor, attempt.dependencies
    if not request.cache_key or attempt.cached_from or attempt.leftover:
        return
    if request.memo:
        dependencies = []
    elif not attempt.cacheable or any(each.digest is None for each in dependencies):
        return
    entry = Entry(
        run_id=request.run_id,
        node_id=request.node_id,
        origin=attempt.names.key,
        outputs=outputs,
        measures=attempt.measures,
        metrics=attempt.metrics,
        dependencies=dependencies,
    )
    try:
        # If a dependency was edited while the task ran, nobody knows which version the task saw.
        mutable = [each for each in dependencies if each.kind in _MAY_CHANGE_WHILE_RUNNING]
        key, run = _key(attempt, backend), run_folder(request)
        if not await changed_dependencies(mutable, executor, backend, attempt.lookup_scope, run):
            await asyncio.to_thread(cache_entries.add, executor.store, key, run, entry)
    except Exception as error:
        log.warning("cannot cache a result", attempt=attempt.names.label, error=repr(error))


def _key(attempt: AttemptContext, backend: Backend) -> str:
    return digest([attempt.request.cache_key, backend.namespace])


def _effects_key(attempt: AttemptContext, backend: Backend) -> str | None:
    return attempt.request.effects_key and digest([attempt.request.effects_key, backend.namespace])


def _acquire_artifacts(attempt: AttemptContext, entry: Entry) -> bool:
    """Make the attempt's run an owner of the entry's artifacts.

    Returns False if one of them is damaged, or is in another run's folder and not in the content
    store, where this run cannot own it.
    """
    content, run = attempt.executor.content, run_folder(attempt.request)
    uris = (each["uri"] or "" for each in artifacts_in(entry.outputs))
    located = [content.locate(uri) for uri in uris if content.store.key_of(uri)]
    return all(each and content.acquire(each[0], run) for each in located)
