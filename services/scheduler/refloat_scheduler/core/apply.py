"""How each event changes a run's state. Nothing here decides, evaluates or refuses."""

from refloat import events, messages
from refloat.events import Cause, Event, NodeEvent, NodeOutcome
from refloat.results import summarise
from refloat_scheduler.core.state import AttemptState, Frame, NodeState, RunState, Step


def apply(run: RunState, event: Event) -> None:
    summarise(run.summary, event)
    if isinstance(event, NodeEvent):
        _apply_to_node(run, run.nodes[event.node_id], event)
        return
    if isinstance(event, events.Command | events.RunResumed) and event.command_id:
        run.commands[event.command_id] = event.epoch
    match event:
        case events.RunSubmitted():
            run.submission = event
        case messages.RunCompiled():
            run.plan, run.params = event.plan, event.params
        case events.RunStarted():
            _start(run)
        case events.RunCancelRequested():
            _cancel(run)
        case events.RunResumed():
            run.cancelling, run.cause = False, None
            _open(run, [run.nodes[node_id] for node_id in event.nodes])


def _apply_to_node(run: RunState, node: NodeState, event: NodeEvent) -> None:
    if event.attempt > node.attempt.number:
        node.attempt = AttemptState(event.attempt)
    attempt = node.attempt
    match event:
        case messages.NodeScheduled():
            _move(run, node, Step.ATTEMPTING)
            run.unstarted.add(node.id)
            node.identity = event.identity
        case events.NodeWaiting():
            attempt.waiting, attempt.observed_at = event.facts, event.observed_at
            attempt.unjudged_seq = event.seq
        case messages.NodeUnblocked():
            attempt.observed_at = event.observed_at
            attempt.waiting = attempt.wait_rule = attempt.unjudged_seq = None
            if attempt.started:  # It got going again, so the next trouble is a new one.
                attempt.deadlines.clear()
        case events.NodeStarted():
            attempt.started = True
            if attempt.observed_at is None or attempt.observed_at <= event.started_at:
                attempt.waiting = attempt.wait_rule = attempt.unjudged_seq = None
            run.unstarted.discard(node.id)
        case messages.NodeStopRequested():
            attempt.stop = event.cause
            run.to_stop.pop(node.id, None)
        case events.NodeSucceeded():
            node.outputs, node.leftover = event.outputs, event.leftover
            if event.leftover:
                run.with_leftovers[node.id] = node
            _end(run, node, "succeeded")
        case events.NodeFailed() if run.cancelling:
            _end(run, node, "cancelled")
        case events.NodeFailed():
            attempt.unjudged_seq = event.seq
            _move(run, node, Step.JUDGING)
        case events.FailureJudged():
            _judge(run, node, event)
        case events.RetryRequested():
            _move(run, node, Step.READY)
        case messages.RemovalRequested():
            run.removing.add(node.id)
        case messages.LeftoverRemoved():
            run.removing.discard(node.id)
            del run.with_leftovers[node.id]
        case events.NodeFinished():
            _finish(run, node)


def _judge(run: RunState, node: NodeState, verdict: events.FailureJudged) -> None:
    if verdict.deadline is not None:
        node.attempt.wait_rule = verdict.rule
        node.attempt.deadlines[verdict.rule] = verdict.deadline
    elif verdict.retry_at is None:
        run.cause = run.cause or Cause(**dict(verdict))
        _end(run, node, "failed", verdict.message)
    else:
        if verdict.budget and verdict.verdict == "user":
            node.user_spent = verdict.budget.spent
        elif verdict.budget:
            node.system_spent = verdict.budget.spent
        node.sizes = node.sizes | verdict.resize
        if verdict.avoid_host and verdict.avoid_host not in node.avoid_hosts:
            node.avoid_hosts = (*node.avoid_hosts[-4:], verdict.avoid_host)
        _move(run, node, Step.BACKING_OFF)


def _start(run: RunState) -> None:
    assert run.plan is not None
    facts = {
        "id": run.summary.run_id,
        "uid": run.summary.run_uid,
        "name": run.plan.name,
        "started_at": f"{run.summary.started_at:%Y-%m-%dT%H:%M:%SZ}",
    }
    scope = {"params": run.params, "run": facts, "tasks": {}}
    frame = run.root = Frame(run.plan.graphs[run.plan.entry], scope)
    for name, spec in frame.graph.nodes.items():
        run.nodes[name] = frame.nodes[name] = NodeState(name, name, spec, frame)
    for node in frame.nodes.values():
        for name in node.spec.after:
            frame.nodes[name].dependants.append(node)
    _open(run, list(frame.nodes.values()))


def _open(run: RunState, nodes: list[NodeState]) -> None:
    """Make nodes runnable, with fresh budgets. Their attempt numbers go on rising."""
    for node in nodes:
        node.step, node.outcome, node.blocker, node.reason = Step.BLOCKED, None, None, ""
        node.user_spent = node.system_spent = 0
        node.frame.unfinished += 1
        node.frame.scope["tasks"].pop(node.name, None)
    for node in nodes:
        siblings = node.frame.nodes
        node.awaited = sum(siblings[name].step is not Step.FINISHED for name in node.spec.after)
        if node.awaited == 0:
            _move(run, node, Step.READY)


def _finish(run: RunState, node: NodeState) -> None:
    _move(run, node, Step.FINISHED)
    node.frame.unfinished -= 1
    node.frame.scope["tasks"][node.name] = {"state": node.outcome, "outputs": node.outputs}
    blocker = node.id if node.outcome == "failed" else node.blocker
    for dependant in node.dependants:
        dependant.awaited -= 1
        dependant.blocker = dependant.blocker or blocker
        if dependant.awaited == 0 and dependant.step is Step.BLOCKED:
            if dependant.blocker:
                _end(run, dependant, "skipped", f"{dependant.blocker} failed")
            else:
                _move(run, dependant, Step.READY)


def _cancel(run: RunState) -> None:
    run.cancelling = True
    for node in run.nodes.values():
        if node.step is Step.ATTEMPTING:
            if node.attempt.stop is None:
                run.to_stop[node.id] = node
        elif node.step not in (Step.ENDING, Step.FINISHED):
            _end(run, node, "cancelled")


def _end(run: RunState, node: NodeState, outcome: NodeOutcome, reason: str = "") -> None:
    node.outcome, node.reason = outcome, reason
    _move(run, node, Step.ENDING)


def _move(run: RunState, node: NodeState, step: Step) -> None:
    """Change a node's step, and its place on the agenda with it."""
    for agenda in (run.ready, run.ending, run.to_stop):
        agenda.pop(node.id, None)
    run.unstarted.discard(node.id)
    node.step = step
    if step is Step.READY:
        run.ready[node.id] = node
    elif step is Step.ENDING:
        run.ending[node.id] = node
