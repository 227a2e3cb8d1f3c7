"""What a run has set for a later time: its deadline, and the times at which its nodes' waits end.

They follow from the journal, so the bus needs only one timer for the run, set to the earliest.
Nothing is removed when it becomes needless. `decide` ignores such a message anyway, so an entry is
dropped when it comes first and would cause no event.
"""

import heapq
from datetime import datetime, timedelta

from refloat.protocol import events, internal
from refloat.protocol.events import Event, NodeEvent
from refloat_scheduler.core.decide import decide
from refloat_scheduler.core.state import Alarm, NodeState, RunState


def set_for_run(run: RunState, event: events.RunStarted | events.RunResumed) -> None:
    if run.plan and run.plan.deadline and run.root:
        due = event.time + timedelta(seconds=run.plan.deadline)
        fields = {"epoch": event.epoch}
        heapq.heappush(run.alarms, Alarm(due, event.seq, internal.DeadlineReached, fields))


def set_for_node(run: RunState, node: NodeState, event: NodeEvent) -> None:
    kind: type[Event]
    more: dict[str, str | int] = {"resumed_seq": node.attempt.resumed_seq}
    is_resumed = node.attempt.started and node.attempt.resumed_seq == event.seq
    match event:
        case events.NodeStarted() if limits := _time_limits(node, event.started_at):
            due, kind = min(limits), internal.TimeoutReached
        case NodeEvent() if is_resumed and (limits := _time_limits(node, event.time)):
            due, kind = min(limits), internal.TimeoutReached
        case events.GateReached() if event.until is not None:
            due, kind, more = event.until, internal.GateDue, {}
        case events.FailureJudged() if event.deadline is not None:
            due, kind = event.deadline, internal.WaitExpired
            more = {"rule": event.rule, "judged_seq": event.judged_seq}
        case events.FailureJudged() if event.retry_at is not None:
            due, kind = event.retry_at, events.RetryRequested
            more = {}
        case _:
            return
    fields = {"node_id": node.id, "attempt": event.attempt, **more}
    heapq.heappush(run.alarms, Alarm(due, event.seq, kind, fields))


def first_alarm(run: RunState) -> tuple[datetime, list[Event]] | None:
    """The earliest time at which something is to happen, and the events that then follow."""
    while run.alarms:
        alarm, summary = run.alarms[0], run.summary
        message = alarm.kind(run_id=summary.run_id, run_uid=summary.run_uid, **alarm.fields)
        if decided := decide(run, message):
            return alarm.due, decided
        heapq.heappop(run.alarms)
    return None


def _time_limits(node: NodeState, started_at: datetime) -> list[datetime]:
    policy, is_retry = node.policy, node.user_spent or node.system_spent
    limits = [] if node.timeout is None else [started_at + timedelta(seconds=node.timeout)]
    if policy.stops_at_within and policy.within and node.first_at and is_retry:
        limits.append(node.first_at + timedelta(seconds=policy.within))
    return limits
