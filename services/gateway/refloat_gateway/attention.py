"""Gathers what the front page shows: failures, approvals, halted runs and late schedules."""

import asyncio
import re
from collections import Counter
from contextlib import aclosing, suppress
from datetime import datetime
from functools import partial
from typing import Final, Literal, get_args

from refloat.bus.pipeline_status import describe
from refloat.client.reading import every_node
from refloat.common.errors import Refused
from refloat.common.model import Model, utc_now
from refloat.plan.model import UNNAMED, BackendName
from refloat.plan.schedules import times_after
from refloat.protocol.catalog import NOT_WANTED, ON_TIME, Entry, decided_until
from refloat.protocol.events import Cause
from refloat.protocol.node_ids import names_in
from refloat.runs.listing import Row
from refloat.runs.models import ListedRun, RunSummary
from refloat.runs.views import GraphNode
from refloat_gateway.context import Context

_WAITING: Final = 100
"""How many runs are searched for the approvals that the caller may answer."""
_SHOWN: Final = 20
_RUNS_OF_A_CAUSE: Final = 5
_FAILURES: Final = 5000
_AT_ONCE: Final = 32
_VARYING: Final = re.compile(r"(?<!code )(?<!signal )\b[0-9a-f]*[0-9][0-9a-f]*\b")
"""Numbers and ids, which differ between failures that have one cause. An exit code does not."""


class FailureGroup(Model):
    cause: Cause | None
    """That of the latest run. It is null for runs that an earlier release has stored."""
    last_line: str
    """If a task has only exited with a code, what it printed last."""
    count: int
    pipelines: list[str]
    runs: list[ListedRun]
    """The latest few."""
    has_passed: bool
    """Whether each of these pipelines has had a later run that succeeded."""


class WaitingApproval(Model):
    run: RunSummary
    node_id: str
    message: str
    approvers: list[str]
    may_answer: bool
    since: datetime | None
    until: datetime | None


class TriggerTrouble(Model):
    pipeline: str
    trigger: str
    state: Literal["late", "skipped", "failed"]
    time: datetime
    reason: str
    run_id: str | None = None
    """The run that it waits for."""


class Attention(Model):
    failures: list[FailureGroup]
    approvals: list[WaitingApproval]
    halted: list[ListedRun]
    triggers: list[TriggerTrouble]
    totals: dict[str, int]
    """How many there are of each of those, of which only the first are listed."""
    states: dict[str, int]
    """How many runs are under way, and how many that started `since` have ended in each state."""
    since: datetime


async def gather(context: Context, since: datetime, by: str) -> Attention:
    """`by` narrows it to one person's runs and pipelines. What they may answer always counts."""
    every_row = await context.reader.every_row()
    rows = [row for row in every_row if not by or row.submitted_by == by]
    recent = [row for row in rows if not row.finished_at or row.finished_at >= since]
    failed = [row for row in recent if row.state in ("failed", "rejected")][:_FAILURES]
    lines = await context.last_lines.of(context.reader, failed)
    failures = await asyncio.to_thread(_group_failures, failed, lines, every_row)
    waiting = [row for row in reversed(every_row) if row.approvals]
    asked: list[WaitingApproval] = []
    for row in waiting[:_WAITING]:
        if sum(each.may_answer for each in asked) < _SHOWN:
            asked += await approvals_of(context, row.run)
    halted = await halted_runs(context, rows)
    triggers = await _trigger_troubles(context, since, by)
    return Attention(
        failures=failures[:_SHOWN],
        approvals=sorted(asked, key=lambda each: not each.may_answer)[:_SHOWN],
        halted=[row.run for row in rows if row.run_id in halted][:_SHOWN],
        triggers=triggers[:_SHOWN],
        totals={
            "failures": len(failures),
            "approvals": sum(row.approvals for row in waiting),
            "halted": len(halted),
            "triggers": len(triggers),
        },
        states=Counter(r.state for r in recent if not r.finished_at or r.started_at >= since),
        since=since,
    )


async def halted_runs(
    context: Context, rows: list[Row]
) -> dict[str, Literal["interrupted", "stuck"]]:
    """The runs that have not ended, and that nothing is running.

    One is `interrupted` if the command that ran it is gone, and `stuck` if a service is down.
    """
    # An answer to an approval is what such a run lacks, and giving one makes it go on.
    unfinished = [row for row in rows if not (row.finished_at or row.approvals)]
    halted: dict[str, Literal["interrupted", "stuck"]] = {}
    for backend in get_args(BackendName):
        if not (own := [row for row in unfinished if row.backend == backend]):
            continue
        if has_executor := context.has_executor:
            lost = (row for row in own if not has_executor(row.run_id, backend))
            halted |= {row.run_id: "interrupted" for row in lost}
        elif await context.transport.absences(["scheduler", f"executor.{backend}"]):
            halted |= {row.run_id: "stuck" for row in own}
    return halted


def _group_failures(
    failed: list[Row], lines: dict[str, str], every_row: list[Row]
) -> list[FailureGroup]:
    """Those that have not passed come first, and among them the latest."""
    succeeded: dict[str, datetime] = {}
    for row in (each for each in every_row if each.state == "succeeded"):
        succeeded[row.pipeline_name] = max(
            row.started_at, succeeded.get(row.pipeline_name, row.started_at)
        )
    succeeded.pop(UNNAMED, None)  # Those runs need have nothing in common.
    groups: dict[tuple[str, ...], FailureGroup] = {}
    for row in failed:
        run, name, line = row.run, row.pipeline_name, lines.get(row.run_id, "")
        key = (*_key_of(run), _VARYING.sub("#", line))
        if (group := groups.get(key)) is None:
            group = groups[key] = FailureGroup(
                cause=run.cause, last_line=line, count=0, pipelines=[], runs=[], has_passed=True
            )
        group.count += 1
        group.has_passed &= name in succeeded and succeeded[name] > row.started_at
        group.runs += [run] if len(group.runs) < _RUNS_OF_A_CAUSE else []
        group.pipelines += [name] if name and name not in group.pipelines else []
    return sorted(groups.values(), key=lambda group: group.has_passed)


def _key_of(run: ListedRun) -> tuple[str, ...]:
    """A task's own failure is one cause only in the same task. Any other may hit every pipeline."""
    if (cause := run.cause) is None:
        return (run.pipeline_name,)
    message = _VARYING.sub("#", cause.message.replace(run.run_id, ""))
    is_own = cause.verdict == "user"
    place = (run.pipeline_name, *names_in(cause.node_id or "")) if is_own else ()
    return cause.rule, message, *place


async def approvals_of(context: Context, run: RunSummary) -> list[WaitingApproval]:
    """The first few. Any number of nodes that wait for something else may come before them."""
    caller, nodes, most = context.caller, list[GraphNode](), min(run.approvals, _RUNS_OF_A_CAUSE)
    waiting = every_node(context.reader, run.run_id, None, deep=True, state="waiting")
    with suppress(Refused):  # It has been deleted meanwhile.
        async with aclosing(waiting):
            async for node in waiting:
                nodes += [node] if node.waits_for == "approval" else []
                if len(nodes) >= most:
                    break
    is_approver = "approver" in caller.roles_in(context.project, context.config.current)
    return [
        WaitingApproval(
            run=run,
            node_id=node.id,
            message=asked.message[:500],
            approvers=asked.approvers,
            may_answer=is_approver
            and (
                caller.is_trusted
                or not asked.approvers
                or not caller.principals.isdisjoint(asked.approvers)
            ),
            since=node.spans[-1].start if node.spans else None,
            until=node.until,
        )
        for node in nodes
        if (asked := node.approval)
    ]


async def _trigger_troubles(context: Context, since: datetime, by: str) -> list[TriggerTrouble]:
    stored = (await context.catalog.of(context.project)).values()
    entries = [each for each in stored if not each.paused and by in ("", each.latest.by)]
    found: list[TriggerTrouble] = []
    for start in range(0, len(entries), _AT_ONCE):
        batch = (_troubles_of(context, each, since) for each in entries[start : start + _AT_ONCE])
        found += (each for troubles in await asyncio.gather(*batch) for each in troubles)
    return sorted(found, key=lambda each: each.time)


async def _troubles_of(context: Context, entry: Entry, since: datetime) -> list[TriggerTrouble]:
    """A schedule whose time has passed undecided, and a last firing that started no run."""
    found = []
    for armed in (each for each in entry.triggers if not each.backfill):
        cursor, _ = await context.transport.catalog.cursor(entry, armed.id)
        trouble = partial(TriggerTrouble, pipeline=entry.name, trigger=describe(armed.trigger))
        after = decided_until(entry, armed, cursor)
        due = next(times_after(armed.trigger, after), None) if armed.trigger.is_schedule else None
        last = next(reversed(cursor.firings.values()), None)
        if last and last.state == "starting":
            due = last.decided_at
        if due and utc_now() - due > ON_TIME:
            earlier = cursor.started[-1].run_id if cursor.started else None
            run = earlier and await context.reader.listed(earlier)
            waits_for = run.run_id if run and not run.finished else None
            reason = "an earlier run is still under way" if waits_for else "it has not been fired"
            found.append(trouble(state="late", time=due, reason=reason, run_id=waits_for))
        elif last and last.decided_at >= since:
            was_missed = (
                last.state == "skipped"
                and armed.trigger.is_schedule
                and last.reason not in NOT_WANTED
            )
            if last.state == "failed" or was_missed:
                state: Literal["failed", "skipped"] = "skipped" if was_missed else "failed"
                found.append(trouble(state=state, time=last.time, reason=last.reason))
    return found
