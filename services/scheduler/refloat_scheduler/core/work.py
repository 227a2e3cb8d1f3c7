"""Says which messages a committed event calls for, such as an attempt or a verdict.

The work depends only on the event and on the state just after it. So a scheduler that loads a
journal can publish the last commit's work again, exactly as it was first published.
"""

from typing import NamedTuple, TypeAlias, TypedDict

from refloat.plan.identity import digest
from refloat.plan.model import Call, Resource, Reuse, Task
from refloat.protocol import events, internal
from refloat.protocol.audit_trail import AuditEntry, entry_for
from refloat.protocol.events import Event, NodeEvent
from refloat.runs.models import ListedRun
from refloat_scheduler.core.ordering import effects_before, is_followed
from refloat_scheduler.core.searches import spare_wanted, trials_so_far
from refloat_scheduler.core.state import NodeState, RunState
from refloat_scheduler.core.transitions import Phase
from refloat_scheduler.core.trials import collector_for


class EpochEnd(NamedTuple):
    """Stands for a message on the feed of endings."""

    run: ListedRun
    event: Event


Work: TypeAlias = (
    internal.CompileRequest
    | internal.GraphRequest
    | internal.AttemptRequest
    | internal.NodeStopRequested
    | internal.RemovalRequested
    | internal.VerdictRequest
    | internal.ProposalRequest
    | internal.Deletion
    | events.GateReached
    | AuditEntry
    | ListedRun
    | EpochEnd
)
"""A ListedRun stands for an update of the run index. `Outbox` knows where each of these goes."""


class _Address(TypedDict):
    run_id: str
    run_uid: str
    node_id: str
    attempt: int


def work_for(run: RunState, event: Event) -> list[Work]:
    is_routine = isinstance(event, NodeEvent) and event.type != "GateClosed"
    entry = None if is_routine else entry_for(event, run.summary.project)
    return [entry, *_requests_for(run, event)] if entry else _requests_for(run, event)


def _requests_for(run: RunState, event: Event) -> list[Work]:
    if isinstance(event, events.GateReached | events.GateClosed) and event.waits_for == "approval":
        asked = [event] if isinstance(event, events.GateReached) else []
        return [*asked, run.summary.model_copy()]
    if isinstance(event, NodeEvent):
        piece = _node_work(run, run.nodes[event.node_id], event)
        return [] if piece is None else [piece]
    if isinstance(event, events.RunDeleteRequested):
        return [internal.Deletion(run_id=event.run_id, run_uid=event.run_uid)]
    if isinstance(event, events.RunCancelRequested):
        return [run.summary.model_copy()]
    if not isinstance(
        event, (events.RunSubmitted, events.RunStarted, events.RunResumed, *events.EPOCH_ENDS)
    ):
        return []
    work: list[Work] = [run.summary.model_copy()]
    if run.summary.finished:
        return [EpochEnd(run.summary.model_copy(), event), *work]
    if run.plan is None and run.submission:
        work.append(internal.CompileRequest(run_id=event.run_id, submission=run.submission))
    return work


def awaited_work(run: RunState) -> list[Work]:
    """All the work whose answer the run is waiting for. It is what the bus ought to hold."""
    if run.submission is None or run.summary.finished:
        return []
    if run.plan is None:
        return [internal.CompileRequest(run_id=run.summary.run_id, submission=run.submission)]
    return [
        piece
        for node_id, requests in run.requests.items()
        for event in requests.values()
        if _is_unanswered(run, run.nodes[node_id], event)
        for piece in work_for(run, event)
    ]


def _is_unanswered(run: RunState, node: NodeState, event: NodeEvent) -> bool:
    """Most answers change the node's phase, which clears its requests. These do not."""
    match event:
        case events.NodeWaiting():
            attempt = node.attempt
            return event.seq == attempt.unjudged_seq and not (attempt.wait_rule or attempt.stop)
        case internal.TrialsWanted():
            return bool(node.inner and node.inner.search and node.inner.search.wanted)
        case internal.RemovalRequested():
            return node.id in run.removing
    return True


def _request(
    run: RunState, node: NodeState, event: internal.NodeScheduled, address: _Address
) -> Work:
    """Build an attempt's request, which holds all that the executor needs to know of the run."""
    spec, history = node.spec, node.history
    assert isinstance(spec.body, Task | Resource)
    # Once the system budget is used up, run on regular hosts and not on spot ones, because
    # another preemption would fail the task.
    spot = spec.interruptible and node.system_spent < node.policy.system_limit
    request = internal.AttemptRequest(
        **address,
        project=run.summary.project,
        epoch=event.epoch,
        body=spec.body,
        inputs=event.inputs,
        identity=event.identity,
        placement=internal.Placement(
            sizes=history.sizes, avoid_hosts=list(history.avoid_hosts), spot=spot
        ),
        log_patterns=[rule.log for rule in node.policy.rules if rule.log],
        collector=collector_for(node),
        priority=run.summary.priority,
        reuse=Reuse() if spec.reuse is None and run.reuse else spec.reuse or None,
    )
    if spec.cache and run.plan and is_followed(run, node):
        request.effects_key = digest([run.plan.name, node.id, run.summary.backend])
    # A `finally` task is run for its side effects, so it is never served from the cache.
    if spec.cache and run.cache and not node.final:
        replicate = run.replicates[event.identity][node.id]
        identity = (
            [event.identity, replicate, effects_before(run, node)] if spec.cache.by_identity else ""
        )
        if memo := spec.cache.memo:
            request.memo, identity = memo, [event.inputs.get(memo.key_input)]
        request.cache_key = digest([spec.cache.scope, identity, run.summary.backend])
        is_superseded = history.result is not None and history.result.seq <= node.min_result_seq
        request.use_cache = history.resume_action != "discard" and not is_superseded
    return request


def _node_work(run: RunState, node: NodeState, event: NodeEvent) -> Work | None:
    address = _Address(
        run_id=event.run_id, run_uid=event.run_uid, node_id=event.node_id, attempt=event.attempt
    )
    match event:
        case internal.NodeScheduled():
            return _request(run, node, event, address)
        case internal.TrialsWanted() if node.inner and node.inner.search:
            study, trials = node.inner.search.study, trials_so_far(node.inner)
            return internal.ProposalRequest(
                **address,
                seq=event.seq,
                study=study,
                trials=trials,
                count=event.count,
                spare=spare_wanted(node.inner, event.count),
            )
        case internal.GraphWanted():
            call = node.spec.body
            assert run.revised and isinstance(call, Call) and call.generated
            # The compiler needs the run's files, but not its source or its parameters.
            submission = run.revised.model_copy(update={"source": "", "params": {}, "local": None})
            return internal.GraphRequest(
                **address,
                seq=event.seq,
                submission=submission,
                inputs=event.inputs,
                inherited=call.generated,
            )
        case internal.NodeStopRequested() | internal.RemovalRequested():
            return event
        case events.NodeWaiting() | events.NodeFailed() if node.phase is not Phase.ENDING:
            return internal.VerdictRequest(
                run_id=event.run_id,
                event=event,
                policy=node.policy,
                timeout=node.timeout,
                user_spent=node.user_spent,
                system_spent=node.system_spent,
                first_at=node.first_at,
            )
    return None
