"""The work that a committed event implies.

It is derived from the event and the state just after it, so a scheduler that loads a journal can
publish the last commit's work again, exactly as it was.
"""

from datetime import datetime, timedelta
from typing import TypeAlias, TypedDict

from refloat import events, messages
from refloat.events import Event, NodeEvent
from refloat.results import RunSummary
from refloat_scheduler.core.state import NodeState, RunState, Step

Work: TypeAlias = (
    events.RunSubmitted
    | messages.AttemptRequest
    | messages.NodeStopRequested
    | messages.RemovalRequested
    | messages.VerdictRequest
    | messages.Timer
    | RunSummary
)


class _Address(TypedDict):
    run_id: str
    run_uid: str
    node_id: str
    attempt: int


def work_for(run: RunState, event: Event) -> list[Work]:
    if isinstance(event, NodeEvent):
        work = _node_work(run.nodes[event.node_id], event)
        return [] if work is None else [work]
    if isinstance(event, messages.RunCompiled | events.RunCancelRequested):
        return []
    needs_plan = run.plan is None and not run.summary.finished
    return [run.summary.model_copy(), *([run.submission] if needs_plan and run.submission else [])]


def _node_work(node: NodeState, event: NodeEvent) -> Work | None:
    address = _Address(
        run_id=event.run_id, run_uid=event.run_uid, node_id=event.node_id, attempt=event.attempt
    )
    match event:
        case messages.NodeScheduled():
            policy = node.spec.retry
            # The last attempt that the platform can cost it is not left to chance.
            spot = node.spec.interruptible and node.system_spent < policy.system_limit
            return messages.AttemptRequest(
                **address,
                body=node.spec.body,
                inputs=event.inputs,
                identity=event.identity,
                placement=messages.Placement(
                    sizes=node.sizes, avoid_hosts=list(node.avoid_hosts), spot=spot
                ),
                log_patterns=[rule.log for rule in policy.rules if rule.log],
            )
        case messages.NodeStopRequested() | messages.RemovalRequested():
            return event
        case events.NodeStarted() if node.spec.timeout is not None:
            due = event.started_at + timedelta(seconds=node.spec.timeout)
            return _timer(due, messages.TimeoutReached(**address))
        case events.NodeWaiting() | events.NodeFailed() if node.step is not Step.ENDING:
            return messages.VerdictRequest(
                run_id=event.run_id,
                event=event,
                policy=node.spec.retry,
                timeout=node.spec.timeout,
                user_spent=node.user_spent,
                system_spent=node.system_spent,
            )
        case events.FailureJudged() if event.deadline is not None:
            expiry = messages.WaitExpired(**address, rule=event.rule, judged_seq=event.judged_seq)
            return _timer(event.deadline, expiry)
        case events.FailureJudged() if event.retry_at is not None:
            return _timer(event.retry_at, events.RetryRequested(**address))
    return None


def _timer(
    due: datetime, event: events.RetryRequested | messages.TimeoutReached | messages.WaitExpired
) -> messages.Timer:
    return messages.Timer(run_id=event.run_id, not_before=due, event=event)
