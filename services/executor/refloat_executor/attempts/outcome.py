"""Builds the event that ends an attempt, `NodeSucceeded` or `NodeFailed`.

The attempt's log and manifest are stored first, so they can be read as soon as anyone sees the
event. A failure gets evidence from the log, which the retry rules match against. Secrets are masked
in the event's messages and outputs.
"""

import asyncio
import re
from contextlib import suppress
from typing import Any, Final

from refloat.common.model import Json, utc_now
from refloat.common.regex import occurs
from refloat.protocol.events import AttemptEnded, Facts, NodeFailed, NodeSucceeded
from refloat.runs.summaries import first_metrics
from refloat_executor.attempts import cache
from refloat_executor.attempts.backend import Backend
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.attempts.leaks import masked
from refloat_executor.failures import facts
from refloat_executor.metrics import reports
from refloat_executor.storage.capped_log import END_BYTES, complete_log, is_incomplete
from refloat_executor.storage.disk import read_piece

_SEARCHED_BYTES: Final = END_BYTES
"""How much of the end of a log is searched for the patterns of retry rules."""
_TAIL_CHARS: Final = 4096
_TAIL_LINES: Final = 30
_EXCEPTION: Final = re.compile(r"(?m)^  File \".*\n(?:  .*\n)*([A-Za-z_][\w.]*(?:: .*)?)$")
"""Captures the line that ends a Python traceback, such as `KeyError: 'x'`."""


async def build_end_event(
    attempt: AttemptContext, backend: Backend, outcome: dict[str, Json] | Facts
) -> AttemptEnded:
    """Store the attempt's records, cache a success, and return the event to report.

    `outcome` is the outputs of a success, or the facts of a failure.
    """
    common: dict[str, Any] = {
        "identity": attempt.request.identity,
        "measures": attempt.measures,
        "executor": attempt.executor.executor_id,
        "started_at": attempt.started_at,
        "finished_at": attempt.finished_at or utc_now(),
        "dependencies": list(dict.fromkeys(attempt.dependencies)),
    }
    try:
        if is_incomplete(attempt.log):
            await asyncio.to_thread(complete_log, attempt.log)
        has_log = attempt.log.exists() and attempt.log.stat().st_size > 0
        if isinstance(outcome, Facts) and has_log:
            await asyncio.to_thread(_add_log_evidence, outcome, attempt)
        await _store_records(attempt, has_log=has_log)
    except Exception as error:  # Each fsspec driver raises its own error types.
        attempt.failure_hints.append(f"its log could not be stored: {error}")
        if not isinstance(outcome, Facts):  # Reporting a success would hide that the log is lost.
            attempt.extra_outputs = attempt.extra_outputs | outcome
            outcome = facts("collect", "StorageError")
        if not outcome.log_tail:
            with suppress(OSError):
                await asyncio.to_thread(_add_log_evidence, outcome, attempt)
    mask = attempt.mask
    common["note"] = attempt.note
    if isinstance(outcome, Facts):
        outcome.message = "; ".join(filter(None, [outcome.message, *attempt.failure_hints[:3]]))
        masked_texts = {
            name: mask.text(getattr(outcome, name))
            for name in ("message", "fix", "traceback", "log_tail")
        }
        return NodeFailed(
            **attempt.about,
            **common,
            metrics=attempt.metrics,
            facts=outcome.model_copy(update=masked_texts),
            outputs=masked(attempt.extra_outputs, mask, mask_values=True),
        )
    outputs = masked(outcome, mask, mask_values=False)
    attempt.metrics = first_metrics(reports.in_metadata(outputs) | attempt.metrics)
    await cache.save_result(attempt, backend, outputs)
    return NodeSucceeded(
        **attempt.about,
        **common,
        metrics=attempt.metrics,
        outputs=outputs,
        cached_from=attempt.cached_from,
        origin=attempt.origin,
        origin_node=attempt.origin_node,
        undeclared=masked(attempt.extra_outputs, mask, mask_values=True),
        leftover=attempt.leftover,
    )


async def _store_records(attempt: AttemptContext, *, has_log: bool) -> None:
    store, folder = attempt.executor.store, attempt.names.folder
    if has_log:
        await asyncio.to_thread(_store_log, attempt, f"{folder}/log")
    if attempt.manifest:
        await asyncio.to_thread(store.write, f"{folder}/manifest", attempt.masked_manifest)


def _store_log(attempt: AttemptContext, key: str) -> None:
    """It takes the metrics too, which saves every attempt a second trip to a thread."""
    found = reports.last_values(attempt.log)
    attempt.metrics, attempt.note = attempt.metrics | found.metrics, attempt.note or found.fault
    attempt.executor.store.put_path(attempt.log, key)


def _add_log_evidence(found: Facts, attempt: AttemptContext) -> None:
    """Add the log's tail, and the rules' patterns that match the log, to a failure's facts.

    The log was masked when it was written. This does blocking I/O.
    """
    rules = attempt.executor.config.current.rules
    patterns = dict.fromkeys([*attempt.request.log_patterns, *(r.log for r in rules if r.log)])
    start = max(attempt.log.stat().st_size - _SEARCHED_BYTES, 0)
    text = read_piece(attempt.log, start, _SEARCHED_BYTES).decode(errors="replace")
    found.log_matches = [pattern for pattern in patterns if occurs(pattern, text)]
    if not found.log_tail:
        # The log of a resource has the lines of all its pods, and the others may have gone on.
        label = f"[{found.pod}/{found.container}] "
        own = [line.removeprefix(label) for line in text.split("\n") if line.startswith(label)]
        tail = "\n".join(own) or text
        found.log_tail = "\n".join(tail[-_TAIL_CHARS:].splitlines()[-_TAIL_LINES:])
    # Python exits with 1 on an uncaught exception. Only the last lines are searched for it, because
    # a traceback further up is from an exception that the task handled.
    last_lines = "\n".join(found.log_tail.splitlines()[-12:])
    if attempt.permission_hint and "Permission denied" in last_lines:
        attempt.failure_hints.append(attempt.permission_hint)
    exited = re.search(r"exited with code 1(?=$| \()", found.message)
    if exited and (raised := _EXCEPTION.findall(last_lines)):
        before, after = found.message[: exited.end()], found.message[exited.end() :]
        found.message = f"{before}: {raised[-1][:300]}{after}"
