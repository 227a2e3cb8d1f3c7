"""Moves nodes through their phases, and keeps the frames that hold them up to date.

A frame holds the nodes of one group, loop or search. Each node counts its unfinished upstream
nodes, and is released when that count reaches zero, so finishing a node touches only its own
dependants. Only `apply` calls these functions.
"""

from collections import ChainMap
from collections.abc import Iterable
from typing import Final

from refloat.common import limits
from refloat.common.model import Json
from refloat.plan.gates import Gate
from refloat.plan.identity import digest
from refloat.plan.model import Call, Graph, Loop, NodeSpec, RetryPolicy, Search
from refloat.plan.search import Study
from refloat.protocol.events import NodeOutcome
from refloat.protocol.node_ids import child_id, item_id
from refloat_scheduler.core import window
from refloat_scheduler.core.generated import graph_of
from refloat_scheduler.core.ordering import followed, ordering_of, shares_files
from refloat_scheduler.core.scopes import readable_fields, scope_of
from refloat_scheduler.core.state import (
    FAILED_FAST,
    Frame,
    History,
    NodeState,
    RunState,
    SearchState,
)
from refloat_scheduler.core.transitions import IllegalTransition, Phase, Transition

_DEFAULT_POLICY: Final = RetryPolicy()
_WITHOUT_POOLS: Final = (Phase.JUDGING, Phase.ENDING, Phase.FINISHED)


def open_graph(
    run: RunState, owner: NodeState | None, graph: Graph, scope: dict[str, Json]
) -> Frame:
    """Create a graph's nodes, and release those that come after no other."""
    frame = Frame(owner, scope, graph.parallelism, graph, after_failure=graph.after_failure)
    for name, spec in graph.nodes.items():
        _make(run, frame, name, child_id(owner.id if owner else None, name), spec)
    for node in frame.nodes.values():
        for name in node.spec.after:
            frame.nodes[name].dependants.append(node)
    for node in frame.nodes.values():
        _count_upstream(run, node)
    return frame


def enter(run: RunState, node: NodeState, inputs: dict[str, Json]) -> None:
    """Open a group. An inline one can also read the parameters and the tasks around it."""
    call, outer = node.spec.body, scope_of(run, node)
    assert isinstance(call, Call)
    name = graph_of(node)
    if call.generated and shares_files(run, name):  # That could not be known when it was released.
        node.min_result_seq = max(node.min_result_seq, node.upstream_ran_at)
    scope = {"params": inputs, "run": outer["run"], "tasks": {}}
    if call.inline:
        scope = outer | {"params": outer["params"] | inputs, "tasks": ChainMap({}, outer["tasks"])}
    move(run, node, Transition.ENTER)
    node.inner = open_graph(run, node, run.graphs[name], scope)
    admit_next(run, node.inner)


def expand(run: RunState, node: NodeState, items: list[Json]) -> None:
    """Open a loop or a search. Its items get their nodes one at a time, in `admit_next`."""
    body = node.spec.body
    assert isinstance(body, Loop | Search)
    move(run, node, Transition.ENTER)
    node.inner = Frame(node, scope_of(run, node), body.parallelism, items=list(items))
    if isinstance(body, Search):
        node.inner.search = SearchState(body.study)
        # With `pbt`, points and parents were chosen by results that may now differ. If they do not,
        # the tuner proposes the same again, and each trial keeps its result.
        is_bred = body.study.algorithm == "pbt"
        node.history.points = None if is_bred else (space_digest(body.study), node.inner.items)
    else:
        node.inner.failures_allowed = body.failures_allowed(len(items))
        node.inner.after_failure = body.after_failure
    admit_next(run, node.inner)


def space_digest(study: Study) -> str:
    """Digest a search's space. A resume keeps the earlier points if this has not changed."""
    return digest(
        [
            study.model_dump(include={"space", "seed"}, exclude_defaults=True),
            study.algorithm == "hyperband" and study.settings,
        ]
    )


def admit_next(run: RunState, frame: Frame) -> None:
    """Admit the frame's next nodes if it has room, and close its owner if nothing is left to do."""
    owner, count = frame.owner, len(frame.nodes)
    while frame.queued and _has_room(run, frame):
        _admit(run, next(iter(frame.queued.values())))
    if owner is None or owner.phase is not Phase.OPEN:
        return
    going = not (run.halts(owner) or frame.has_given_up or (frame.search and frame.search.end))
    if frame.search and going:
        run.searches[owner.id] = owner
    if count < len(frame.items) and going:
        # The next item gets its node only when the last one has left READY. So a loop of a million
        # items has nodes only for those that have begun.
        last = frame.nodes.get(str(count - 1))
        if _has_room(run, frame) and (last is None or last.phase is not Phase.READY):
            assert isinstance(owner.spec.body, Loop | Search)
            node = _make(run, frame, str(count), item_id(owner.id, count), owner.spec.body.each)
            if not frame.search or (parent := frame.search.parents.get(count)) is None:
                _admit(run, node)
            else:
                node.parent = frame.nodes[str(parent)]
                node.parent.dependants.append(node)
                _count_upstream(run, node)
    elif frame.unfinished == 0 and not (frame.search and going):
        move(run, owner, Transition.CLOSE)


def end(
    run: RunState, node: NodeState, transition: Transition, outcome: NodeOutcome, reason: str = ""
) -> None:
    """Give a node its outcome. `advance` then records that with NodeFinished."""
    node.outcome, node.reason = outcome, reason
    move(run, node, transition)


def finish(run: RunState, node: NodeState) -> None:
    """Pass a node's outcome on to its frame, and release the nodes that were waiting for it."""
    frame, had_given_up = node.frame, node.frame.has_given_up
    move(run, node, Transition.FINISH)
    frame.unfinished -= 1
    frame.active.discard(node.name)
    deciding = frame.graph.deciding if frame.graph else None
    is_cut_off = node.outcome == "skipped" and node.reason == FAILED_FAST
    around = node.graph_frame
    starts_nothing = around.after_failure == "start_nothing"
    if is_cut_off:
        node.cause, node.blocked = next(iter(around.failures.values())), True
    elif deciding is not None and node.outcome == "skipped":
        before = (frame.nodes[name] for name in node.spec.after)
        node.cause = next(
            (other.cause for other in before if other.cause and not other.passed), None
        )
        node.blocked = node.cause is not None
    if node.outcome == "cancelled":
        frame.cancelled.add(node.name)
    elif starts_nothing and node.cause and (is_cut_off or _is_fatal_to_graph(node)):
        around.failures[node.id] = node.cause
        frame.causes[node.name] = node.cause
    elif (
        node.cause
        and not node.passed
        and (node.outcome == "failed" if deciding is None else node.name in deciding)
    ):
        frame.causes[node.name] = node.cause
    if frame.graph:
        frame.scope["tasks"][node.name] = readable_fields(node)
    for dependant in node.dependants:
        dependant.unfinished_upstream -= 1
        if dependant.unfinished_upstream == 0 and dependant.phase is Phase.BLOCKED:
            _release(run, dependant)
    if frame.has_given_up and not had_given_up:
        run.any_gave_up = True
        # Its own blocked nodes are left to `_release`, which names the failure that they wait for.
        halt(run, [n for n in frame.walk() if n.frame is not frame or n.phase is not Phase.BLOCKED])


def _is_fatal_to_graph(node: NodeState) -> bool:
    """Whether a node has failed, and neither it nor a loop that it is an item of may."""
    around: NodeState | None = node
    while around and not around.frame.graph:
        around = around.frame.owner
    is_allowed = around is not node and around is not None and around.spec.allow_failure
    return node.outcome == "failed" and not (node.passed or is_allowed or node.frame.search)


def reopen(run: RunState, reset: list[NodeState], groups: list[NodeState]) -> None:
    """Resume a run: `reset` are decided again, and `groups` go on from where they stopped.

    Budgets start again from zero. Attempt numbers go on rising, so that logs are never overwritten.
    """
    for node in (*reset, *groups):
        frame = node.frame
        if node.phase is Phase.FINISHED:
            frame.unfinished += 1
        frame.causes.pop(node.name, None)
        frame.cancelled.discard(node.name)
        for each in (
            node,
            *(node.inner.walk() if node.inner and node.graph_frame.failures else ()),
        ):
            node.graph_frame.failures.pop(each.id, None)
        if frame.graph:
            frame.scope["tasks"].pop(node.name, None)
        node.outcome, node.outputs, node.reason = None, {}, ""
        node.cause, node.blocked = None, False
        node.user_spent = node.system_spent = 0
        node.stopping, node.first_at, node.omitted, node.effects = None, None, False, ""
        if frame.search:
            frame.search.forget(int(node.name))
            frame.search.curves.pop(int(node.name), None)
            for rung in frame.search.rungs.values():
                rung.pop(int(node.name), None)
    for node in groups:
        node.frame.active.add(node.name)
        move(run, node, Transition.REOPEN)
        if node.inner and (search := node.inner.search):
            node.inner.search = search.reopened()
    for node in reset:
        node.inner = None
        move(run, node, Transition.RESET)
    for node in reset:
        _count_upstream(run, node)
    for inner in filter(None, (node.inner for node in groups)):
        admit_next(run, inner)


def halt(run: RunState, nodes: Iterable[NodeState]) -> None:
    """Cancel those of `nodes` that are halted. A running attempt is asked to stop first."""
    halted = [node for node in nodes if run.halts(node)]
    for node in halted:
        if node.phase in (Phase.ATTEMPTING, Phase.AT_GATE):
            if node.attempt.stop is None:
                run.to_stop[node.id] = node
        elif node.phase in Transition.CANCEL.sources:
            end(run, node, Transition.CANCEL, "cancelled")
    for frame in {node.frame: None for node in halted} | {n.inner: None for n in halted if n.inner}:
        admit_next(run, frame)


def abandon(run: RunState, root: Frame) -> None:
    """Cancel every unfinished node at once, because the run was ended without waiting for them."""
    unfinished = [node for node in root.walk() if node.phase is not Phase.FINISHED]
    for node in unfinished:
        node.outcome, node.outputs, node.reason = "cancelled", {}, ""
        node.history.outcome, node.history.outcome_at = "cancelled", run.summary.seq
        node.frame.unfinished -= 1
        node.frame.active.discard(node.name)
        node.frame.cancelled.add(node.name)
        if node.frame.graph:
            node.frame.scope["tasks"][node.name] = readable_fields(node)
        move(run, node, Transition.ABANDON)


def move(run: RunState, node: NodeState, transition: Transition) -> None:
    """Change a node's phase by one row of the table, and update the lists that `advance` reads."""
    if run.checks_transitions and node.phase not in transition.sources:
        raise IllegalTransition(node.id, node.phase, transition)
    if node.phase is Phase.READY:
        window.leave_ready(run, node)
    elif node.phase is Phase.ATTEMPTING:
        run.to_stop.pop(node.id, None)
        window.leave(run, node)
        run.attempting.discard(node.id)
    elif node.phase is Phase.AT_GATE:
        run.to_stop.pop(node.id, None)
        node.gate = None
    elif node.phase is Phase.IN_LINE:
        window.count_waiting(node, -1)
    else:
        for agenda in (run.ending, run.searches, node.frame.queued):
            agenda.pop(node.id, None)
    run.requests.pop(node.id, None)
    phase = transition.target
    if node.depth >= limits.DEEP:
        run.deep_groups += (phase is Phase.OPEN) - (node.phase is Phase.OPEN)
    may_keep = phase is Phase.JUDGING and node.phase is not Phase.IN_LINE
    node.phase = phase
    if phase in _WITHOUT_POOLS and not (
        may_keep and any(p.across_retries for p in node.spec.pools)
    ):
        run.pool_users.pop(node.id, None)
    if phase is Phase.READY:
        (run.granted if node.id in run.pool_users else run.ready)[node.id] = node
    elif phase is Phase.IN_LINE:
        window.count_waiting(node, 1)
    elif phase is Phase.ENDING:
        run.ending[node.id] = node
    elif phase is Phase.QUEUED:
        node.frame.queued[node.id] = node
    elif phase is Phase.ATTEMPTING:
        run.unstarted.add(node.id)
        run.attempting.add(node.id)


def _make(run: RunState, frame: Frame, name: str, node_id: str, spec: NodeSpec) -> NodeState:
    """Create a node. It inherits the history of any node that had its id in an earlier epoch."""
    owner, earlier = frame.owner, run.nodes.get(node_id)
    repeated = owner and isinstance(owner.spec.body, Call) and owner.spec.body.repeats
    node = run.nodes[node_id] = frame.nodes[name] = NodeState(
        id=node_id,
        name=name,
        spec=spec,
        frame=frame,
        history=earlier.history if earlier else History(),
        policy=spec.retry or (owner.policy if owner and not repeated else _DEFAULT_POLICY),
        timeout=spec.timeout or (owner.timeout if owner else None),
        final=spec.trigger == "always" or bool(owner and owner.final),
        tolerated=spec.allow_failure or bool(frame.search or (owner and owner.tolerated)),
        depth=owner.depth + bool(frame.graph) if owner else 0,
        min_result_seq=owner.min_result_seq if owner else 0,
    )
    if frame.graph is None and isinstance(spec.body, Gate):  # An item is never released.
        node.min_result_seq = max(node.min_result_seq, _ran_before(node))
    node.trial = node if frame.search else owner and owner.trial
    node.trials_succeeded_before = len(frame.search.curves) if frame.search else 0
    frame.unfinished += 1
    run.nodes_created += 1
    return node


def _before(node: NodeState) -> list[NodeState]:
    return [node.parent] if node.parent else [node.frame.nodes[name] for name in node.spec.after]


def _count_upstream(run: RunState, node: NodeState) -> None:
    node.unfinished_upstream = sum(each.phase is not Phase.FINISHED for each in _before(node))
    if node.unfinished_upstream == 0:
        _release(run, node)


def _release(run: RunState, node: NodeState) -> None:
    """Admit, queue or skip a node, now that all the nodes it comes after have finished."""
    before = _before(node)
    for other in before:
        node.upstream_ran_at = max(
            node.upstream_ran_at, other.upstream_ran_at, other.history.ran_at
        )
    for other in followed(run, node):
        # A skipped node has no side effects, but passes on those of the nodes that it follows.
        passed_on = other.min_result_seq if other.outcome == "skipped" else 0
        node.min_result_seq = max(node.min_result_seq, other.history.ran_at, passed_on)
    if ordering_of(run, node.spec).shares_files:
        node.min_result_seq = max(node.min_result_seq, node.upstream_ran_at)
    if isinstance(node.spec.body, Gate):
        node.min_result_seq = max(node.min_result_seq, _ran_before(node))
    if node.spec.trigger != "succeeded":
        node.min_result_seq = max(
            [node.min_result_seq, *(other.history.outcome_at for other in before)]
        )
    elif blocker := next((other for other in before if not other.passed), None):
        node.cause, node.blocked = blocker.cause, True
        reason = (
            f"{blocker.cause.node_id} failed" if blocker.cause else f"{blocker.id} was cancelled"
        )
        end(run, node, Transition.SKIP, "skipped", reason)
        return
    if node.frame.has_given_up and node.spec.trigger != "always":
        end(run, node, Transition.CANCEL, "cancelled")
    elif _has_room(run, node.frame):
        _admit(run, node)
    else:
        move(run, node, Transition.QUEUE)


def _ran_before(node: NodeState) -> int:
    """When anything before this node last ran, also before the groups around it.

    A person may have looked at any of that, so an approval holds only until some of it runs again.
    """
    return max(node.upstream_ran_at, _ran_before(node.frame.owner) if node.frame.owner else 0)


def _has_room(run: RunState, frame: Frame) -> bool:
    return frame.limit is None or len(frame.active) < frame.limit or run.unbounded


def _admit(run: RunState, node: NodeState) -> None:
    node.frame.active.add(node.name)
    move(run, node, Transition.ADMIT)
