"""Changes a run's state by one event.

Nothing here evaluates an expression, reads the clock or refuses an input. That was done before the
event was committed, so applying a journal always gives the same state.
"""

from typing import Final, Literal

from refloat.common.durations import format_duration
from refloat.common.model import Json
from refloat.plan.codebase import FileIndex
from refloat.plan.gates import Gate
from refloat.plan.model import Plan, Task
from refloat.protocol import events, internal
from refloat.protocol.attempt_names import attempt_names
from refloat.protocol.events import Cause, Event, NodeEvent
from refloat.protocol.node_ids import ancestors
from refloat.runs.summaries import summarise
from refloat_scheduler.core import challenges, frames, gates, generated, timers, window
from refloat_scheduler.core.early_stopping import in_order, record_rungs
from refloat_scheduler.core.scopes import top_scope
from refloat_scheduler.core.state import (
    OMITTED,
    RUN_LIMIT,
    AttemptState,
    Frame,
    NodeState,
    Result,
    RunState,
)
from refloat_scheduler.core.transitions import Phase, Transition
from refloat_scheduler.core.trials import curve_of, search_of, would_all_fail

_REQUESTING: Final = (
    internal.NodeScheduled,
    internal.NodeStopRequested,
    internal.TrialsWanted,
    internal.GraphWanted,
    internal.RemovalRequested,
    events.NodeWaiting,
    events.NodeFailed,
)
"""The events whose work another service must answer."""


def apply(run: RunState, event: Event, *, is_new: bool = False) -> None:
    """Apply an event. A new one raises IllegalTransition if it does not fit a node's phase.

    A stored event is a fact, and refusing it would only make its run impossible to load. The
    resume of a whole run is not checked either, since a stored run may have ended in any state.
    """
    run.checks_transitions = is_new and not isinstance(event, events.RunResumed)
    summarise(run.summary, event)
    if isinstance(event, NodeEvent):
        node = run.nodes[event.node_id]
        _apply_to_node(run, node, event)
        timers.set_for_node(run, node, event)
        if isinstance(event, _REQUESTING):
            run.requests.setdefault(node.id, {})[event.type] = event
        frames.admit_next(run, node.frame)
        return
    if isinstance(event, events.Command | events.Reopening) and event.command_id:
        run.commands[event.command_id] = event.epoch
        is_resume = isinstance(event, events.Reopening)
        run.command_types[event.command_id] = "RunRetryRequested" if is_resume else event.type
    match event:
        case events.RunSubmitted():
            run.submission = run.revised = event
            run.cache, run.reuse = event.cache, event.reuse
        case internal.RunCompiled():
            _set_plan(run, event.plan, event.params)
        case events.RunStarted():
            _start(run)
            timers.set_for_run(run, event)
        case events.RunCancelRequested():
            # A second cancel is for those who will not wait for the `finally` tasks.
            run.halt, run.halt_finals = "cancel", run.halt_finals or run.halt == "cancel"
            frames.halt(run, run.root.walk() if run.root else ())
        case events.RunDeleteRequested():
            run.deleted = True
        case internal.DeadlineReached():
            assert run.plan is not None
            message = f"the run reached its deadline of {format_duration(run.plan.deadline or 0)}"
            advice = "Raise `deadline`. A retry keeps what is done, and has the whole time again."
            _halt_at_limit(run, "run-deadline", message, advice)
        case internal.LimitReached():
            advice = "End the recursion with a condition, or give each task more to do."
            _halt_at_limit(run, "invalid-input", event.message, advice)
        case events.Reopening():
            _reopen(run, event)
            if isinstance(event, events.RunResumed):
                timers.set_for_run(run, event)
        case events.RunFailed() | events.RunCancelled():
            _abandon(run, event.seq)
    if run.summary.finished:
        run.challenge = None


def _set_plan(run: RunState, plan: Plan, params: dict[str, Json]) -> None:
    run.plan, run.params = plan, params
    run.graphs, run.codebase = dict(plan.graphs), FileIndex(plan.codebase)
    run.bundles |= plan.bundles


def _apply_to_node(run: RunState, node: NodeState, event: NodeEvent) -> None:
    if event.attempt > node.attempt.number:
        node.history.attempt = AttemptState(event.attempt)
    attempt = node.attempt
    if isinstance(event, events.AttemptEnded):
        attempt.measures, attempt.metrics = event.measures, event.metrics or None
        attempt.exit_code = event.facts.exit_code if isinstance(event, events.NodeFailed) else 0
        listed = tuple(event.dependencies)
        attempt.dependencies = run.dependencies.setdefault(listed, listed)
        body = node.spec.body
        if (
            isinstance(event, events.NodeFailed)
            and isinstance(body, Task)
            and body.outputs_after_failure
        ):
            attempt.written = {n: v for n, v in event.outputs.items() if n in body.outputs}
    match event:
        case internal.NodeEntered():
            node.first_at = node.first_at or event.time
            frames.enter(run, node, event.inputs)
        case internal.GraphWanted():
            node.wanted = event
            frames.move(run, node, Transition.COMPILE)
        case internal.GraphCompiled():
            generated.add(run, node, event)
            frames.move(run, node, Transition.COMPILED)
        case internal.PoolWanted():
            run.pool_users[node.id], run.uses_pools = event, True
            frames.move(run, node, Transition.ASK_POOL)
        case internal.PoolAnswered() if run.pool_users[node.id].challenges:
            challenges.begin(run, run.pool_users[node.id], event.time)
        case internal.PoolAnswered():
            frames.move(run, node, Transition.GRANT)
        case events.GateReached():
            attempt.identity, node.gate, node.history.result = event.identity, event, None
            frames.move(run, node, Transition.REACH_GATE)
        case events.GateClosed():
            _close_gate(run, node, event)
        case events.NodeExpanded():
            frames.expand(run, node, event.items)
        case internal.NodeScheduled():
            attempt.identity, node.first_at = event.identity, node.first_at or event.time
            if node.spec.cache:
                replicates = run.replicates.setdefault(event.identity, {})
                replicates.setdefault(node.id, len(replicates))
            frames.move(run, node, Transition.SCHEDULE)
        case events.NodeWaiting():
            _set_waiting(attempt, event.facts, event.seq)
            attempt.observed_at, attempt.unjudged_seq = event.observed_at, event.seq
            window.begin_waiting(run, node)
        case internal.NodeUnblocked():
            attempt.observed_at = event.observed_at
            _set_waiting(attempt, None, event.seq)
        case events.NodeStarted():
            # The attempt may overwrite the last result's side effects, so that result is void.
            attempt.started, node.history.result = True, None
            if not node.history.removed:
                _set_ran_at(node, event.seq)
            if attempt.observed_at is None or attempt.observed_at <= event.started_at:
                _set_waiting(attempt, None, event.seq)
            window.leave(run, node)
        case internal.NodeStopRequested():
            attempt.stop = event.cause
            run.to_stop.pop(node.id, None)
        case events.NodeSucceeded():
            node.outputs = event.outputs
            _store_result(node, event, origin=event.origin)
            if event.leftover:
                run.leftovers[node.id] = event.leftover
            frames.end(run, node, Transition.SUCCEED, "succeeded")
        case events.NodeFailed() if run.halts(node):
            if node.trial and node.trial.stopping == "early":
                _store_result(node, event, stopped=True)
            frames.end(run, node, Transition.STOP, "cancelled")
        case events.NodeFailed():
            attempt.unjudged_seq, node.outcome, node.outputs = event.seq, None, {}
            # If the scheduler found the failure itself, a stored result must not be kept either.
            if not node.inner and not attempt.identity:
                node.history.result = None
            frames.move(run, node, Transition.FAIL)
        case events.FailureJudged():
            _judge(run, node, event)
        case events.RetryRequested():
            for inside in node.inner.walk() if node.inner else ():
                inside.history.result = None
            node.inner = None
            frames.move(run, node, Transition.RETRY)
        case internal.RemovalRequested():
            run.removing.add(node.id)
        case internal.LeftoverRemoved():
            _forget_leftover(run, node)
        case events.NodeFinished():
            _finish(run, node, event)
        case internal.NodeMeasured():
            attempt.objective_values.update(enumerate(event.values, event.offset))
            if node.trial:
                record_rungs(node.trial, in_order(attempt.objective_values))
        case internal.TrialStopped():
            _stop_trial(run, node, "early", event.reason)
        case _ if node.inner and node.inner.search:
            _apply_to_search(run, node, node.inner, event)


def _close_gate(run: RunState, node: NodeState, event: events.GateClosed) -> None:
    if event.command_id:
        run.commands[event.command_id] = event.epoch
        run.command_types[event.command_id] = "ApprovalAnswered"
    if event.outcome == "cancelled":
        frames.end(run, node, Transition.LEAVE_GATE, "cancelled")
        return
    cause = gates.cause_of(node, event) if event.outcome in ("rejected", "timed_out") else None
    node.outputs, node.cause = event.outputs, cause
    _store_result(node, event)
    if cause:
        frames.end(run, node, Transition.LEAVE_GATE, "failed", cause.message)
    else:
        frames.end(run, node, Transition.LEAVE_GATE, "succeeded")


def _forget_leftover(run: RunState, node: NodeState) -> None:
    run.removing.discard(node.id)
    if not run.leftovers.pop(node.id).holds_data:
        node.history.removed = node.history.result
    node.history.result = None


def _abandon(run: RunState, seq: int) -> None:
    """If a run was ended at once, take everything that it had asked for as having happened."""
    for node_id in sorted(run.removing):
        _forget_leftover(run, run.nodes[node_id])
    for node in (run.nodes[node_id] for node_id in run.attempting):
        node.history.result = None
        _set_ran_at(node, seq)
    if run.root and run.root.unfinished:
        frames.abandon(run, run.root)


def _apply_to_search(run: RunState, node: NodeState, frame: Frame, event: NodeEvent) -> None:
    search = frame.search
    assert search is not None
    match event:
        case internal.TrialsWanted():
            search.wanted, search.exhausted, search.needs_end_check = event, True, False
        case internal.TrialsProposed(wanted_seq=0):
            frame.items += event.points
            del search.spare[: len(event.points)]
            search.needs_end_check = False
        case internal.TrialsProposed():
            assert search.wanted is not None
            # `exhausted` was set with the request. If a trial has ended since, that cleared it,
            # and the tuner is asked again even though it proposed too few.
            search.exhausted = search.exhausted and len(event.points) < search.wanted.count
            search.wanted, search.spare = None, list(event.spare)
            search.parents.update(enumerate(event.parents, len(frame.items)))
            frame.items += event.points
            if event.error:
                advice = "Check the search's algorithm and its settings."
                search.shared_failure = Cause(
                    verdict="fatal",
                    rule="tuner-failed",
                    message=event.error,
                    advice=advice,
                    node_id=node.id,
                )
                search.needs_end_check = True
        case internal.SearchEnded():
            search.end, node.cause = event, event.failure
            # After a resume, trials may also be queued, or wait for their parents.
            for name in sorted(
                n for n, each in frame.nodes.items() if each.phase is not Phase.FINISHED
            ):
                _stop_trial(run, frame.nodes[name], "unneeded", event.reason)
    frames.admit_next(run, frame)


def _stop_trial(
    run: RunState, trial: NodeState, why: Literal["early", "unneeded"], reason: str
) -> None:
    """Stop a trial and everything in it, unless it is already stopping or ending."""
    if trial.stopping is None and trial.phase is not Phase.ENDING:
        trial.stopping, trial.stop_reason = why, reason
        frames.halt(run, [trial, *(trial.inner.walk() if trial.inner else ())])


def _judge(run: RunState, node: NodeState, verdict: events.FailureJudged) -> None:
    """Apply a verdict. It lets the attempt wait, ends the node, or grants another attempt."""
    history = node.history
    if verdict.deadline is not None:
        node.attempt.wait_rule = verdict.rule
        node.attempt.deadlines[verdict.rule] = verdict.deadline
    elif verdict.retry_at is None:
        node.cause, node.outputs = Cause(**dict(verdict)), node.attempt.written or {}
        _store_result(node, verdict)
        if node.trial and would_all_fail(node):
            search = search_of(node.trial)
            search.shared_failure, search.needs_end_check = (
                search.shared_failure or node.cause,
                True,
            )
            frames.admit_next(run, node.trial.frame)
        frames.end(run, node, Transition.GIVE_UP, "failed", verdict.message)
    else:
        if verdict.budget and verdict.verdict == "user":
            node.user_spent = verdict.budget.spent
        elif verdict.budget:
            node.system_spent = verdict.budget.spent
        history.sizes = history.sizes | verdict.resize
        if verdict.avoid_host and verdict.avoid_host not in history.avoid_hosts:
            history.avoid_hosts = (*history.avoid_hosts[-4:], verdict.avoid_host)
        frames.move(run, node, Transition.BACK_OFF)


def _set_waiting(attempt: AttemptState, facts: events.Facts | None, seq: int) -> None:
    """Record what holds the attempt up, if anything does.

    A wait that comes and goes before the start keeps its deadline, or it could last for ever. Once
    the attempt has run or a queue has admitted it, the next wait gets a new grace period.
    """
    was_suspended, attempt.waiting = attempt.is_suspended, facts
    is_resumed = was_suspended and not attempt.is_suspended
    if is_resumed:
        attempt.resumed_seq = seq
    if is_resumed or (facts is None and attempt.started):
        attempt.deadlines.clear()
        attempt.reset_seq = seq
    if is_resumed or facts is None:
        attempt.wait_rule = attempt.unjudged_seq = None


def _store_result(
    node: NodeState, event: NodeEvent, *, stopped: bool = False, origin: str = ""
) -> None:
    """Remember the outcome of a node's last attempt, so that a resume can keep it."""
    attempt, history, body = node.attempt, node.history, node.spec.body
    history.result = Result(
        attempt.identity,
        event.seq,
        node.outputs,
        node.cause,
        attempt.measures,
        stopped,
        origin or attempt_names(event).key,
        attempt.dependencies,
        body.files if isinstance(body, Task) else None,
        body.step.code if isinstance(body, Task) and body.step else None,
        attempt.metrics,
    )
    # A leftover that is created again as it was, such as a ConfigMap, changes nothing for later
    # nodes, so it does not count as having run.
    is_restored = (
        history.removed and history.removed.identity == attempt.identity and not node.cause
    )
    if (
        not is_restored
        or history.resume_action == "discard"
        or (history.removed and history.removed.seq <= node.min_result_seq)
    ):
        _set_ran_at(node, event.seq)
    history.resume_action, history.removed, history.outdated = None, None, ""


def _set_ran_at(node: NodeState, seq: int) -> None:
    """Record that a node has run, on the node and on every group around it."""
    around: NodeState | None = node
    while around:
        around.history.ran_at, around = seq, around.frame.owner


def _finish(run: RunState, node: NodeState, event: events.NodeFinished) -> None:
    node.outcome, node.outputs, node.reason = event.state, event.outputs, event.reason
    if event.kept and node.history.result:
        node.cause = node.history.result.cause
    elif event.state == "failed" and node.inner:
        node.cause = node.cause or node.inner.cause
    node.omitted = event.reason == OMITTED
    if event.state != node.history.outcome or event.state == "cancelled":
        node.history.outcome, node.history.outcome_at = event.state, event.seq
    if event.trial and (search := node.frame.search):
        search.record(event.trial)
        search.exhausted, search.needs_end_check = False, True
        if event.trial.state in ("succeeded", "stopped"):
            record_rungs(node, curve_of(node))
        if event.state == "succeeded":
            search.curves[event.trial.number] = curve_of(node)
    frames.finish(run, node)


def _start(run: RunState) -> None:
    assert run.plan is not None
    run.root = frames.open_graph(run, None, run.plan.graphs[run.plan.entry], top_scope(run))


def _halt_at_limit(run: RunState, rule: str, message: str, advice: str) -> None:
    """Stop the run as failed. If it was already stopping, its `finally` tasks are at fault."""
    assert run.root is not None
    run.halt, run.halt_finals = run.halt or "limit", run.halt is not None
    cause = Cause(verdict="fatal", rule=rule, message=message, advice=advice)
    run.root.causes.setdefault(RUN_LIMIT, cause)
    frames.halt(run, run.root.walk())


def _reopen(run: RunState, event: events.Reopening) -> None:
    """Apply a resume. With a revision the graph is dropped, and RunStarted builds the new one."""
    run.halt, run.halt_finals = None, False
    if isinstance(event, events.RunResumed):
        run.nodes_created = 0
    run.cache = run.cache if event.cache is None else event.cache
    revision = event.revision if isinstance(event, events.RunResumed) else None
    for node in run.nodes.values() if revision else ():
        # The revision may state new sizes, and may change a node that an earlier `--keep` kept.
        node.history.sizes, node.history.generated = {}, None
        node.history.resume_action = (
            None if node.history.resume_action == "keep" else node.history.resume_action
        )
    for node_id, reason in event.outdated.items():
        history = run.nodes[node_id].history
        history.result, history.outdated = None, reason
    for node in _with_descendants(run, event.discard):
        node.history.result, node.history.resume_action, node.history.points = None, "discard", None
    for node in run.root.walk() if run.root else ():
        if node.inner and node.inner.search and node.outcome == "failed" and not node.tolerated:
            _drop_failed_trials(node.inner)
    for node in _with_descendants(run, event.keep):
        node.history.resume_action = "keep"
    if revision:
        _void_approvals(run)
        run.revised, run.root, run.hashers, run.orderings = revision.submission, None, {}, {}
        _set_plan(run, revision.plan, revision.params)
    elif run.root:
        run.root.causes.pop(RUN_LIMIT, None)
        reset, groups = ([run.nodes[name] for name in ids] for ids in (event.nodes, event.groups))
        frames.reopen(run, reset, groups)


def _void_approvals(run: RunState) -> None:
    """What a person approved was the run as it was, so after a revision they are asked again."""
    for node in run.nodes.values():
        body, history = node.spec.body, node.history
        if (
            isinstance(body, Gate)
            and body.approval
            and history.result
            and history.resume_action != "keep"
        ):
            history.result, history.outdated = None, "the run has changed since it was answered"


def _drop_failed_trials(search: Frame) -> None:
    """Have a failed search try its failed trials again.

    A trial's failure is normally allowed and kept. But if the search has failed because of it,
    keeping it would only fail the search again.
    """
    for node in search.walk():
        silent = node.trial and node.trial.cause and node.trial.cause.node_id == node.trial.id
        if node.outcome == "failed" or silent:
            node.history.result = None


def _with_descendants(run: RunState, ids: list[str]) -> list[NodeState]:
    """Return these nodes and all inside them.

    The search goes by id and not through the frames, so it also finds nodes of an earlier epoch
    that are no longer in the graph, but whose results could be used again.
    """
    if not ids:
        return []
    wanted = set(ids)
    return [
        n for n in run.nodes.values() if n.id in wanted or not wanted.isdisjoint(ancestors(n.id))
    ]
