"""Finds the next event that follows from a run's state alone, with no new input.

This is where conditions, inputs and outputs are evaluated. The results go into events, so replaying
a journal evaluates nothing, and later changes to the expression languages cannot alter a stored
run.
"""

from datetime import datetime
from typing import Final

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.expressions import budget
from refloat.plan.functions import flatten
from refloat.plan.gates import Gate
from refloat.plan.identity import digest
from refloat.plan.model import Call, Loop, Runnable, Search
from refloat.plan.nesting import within
from refloat.plan.search import CHECKPOINT, PARENTS_CHECKPOINT
from refloat.plan.terms import ABSENT, evaluate, evaluate_all
from refloat.protocol import events, internal
from refloat.protocol.events import Event, Facts, NodeOutcome
from refloat.protocol.node_ids import child_id
from refloat_scheduler.core import challenges, endings, gates, generated, pools, searches, window
from refloat_scheduler.core.frames import space_digest
from refloat_scheduler.core.outdated import makers_of
from refloat_scheduler.core.scopes import scope_of
from refloat_scheduler.core.state import FAILED_FAST, OMITTED, Frame, NodeState, Result, RunState
from refloat_scheduler.core.trials import as_trial, collector_for, missing_objective

_QUICK_OPERATIONS: Final = 20_000
_NO_ITEM: Final = "the item that was to produce its value failed"


class NotQuick(Exception):
    """The next event needs a costly evaluation. Nothing has changed."""


def advance(run: RunState, now: datetime, *, quick: bool = False) -> Event | None:
    """Return the next event, or None if the run has to wait for an input.

    Stops come first, then searches, then nodes that are ending, and only then new attempts.

    With `quick` it raises NotQuick instead of working for more than a few milliseconds, so that the
    caller can try again in a thread. The event does not depend on which of the two found it.
    """
    if run.submission is None or run.summary.finished:
        return None
    if run.root is None:
        if run.halt:
            return events.RunCancelled()
        if run.plan is None:
            return None
        nodes = list(run.plan.graphs[run.plan.entry].nodes)
        return events.RunStarted(
            name=run.plan.name,
            params=run.params,
            nodes=nodes,
            notes=run.plan.notes,
            labels=endings.early_labels(run),
            priority=run.plan.priority
            if run.submission.priority is None
            else run.submission.priority,
        )
    for node in run.to_stop.values():
        if node.gate:
            return gates.close(node, "cancelled")
        number = node.attempt.number
        return internal.NodeStopRequested(node_id=node.id, attempt=number, cause="cancel")
    for node in list(run.searches.values()):
        if not run.halts(node) and (event := searches.next_event(node)):
            return event
        # This only saves looking at the search again, which would find nothing, so a replay that
        # omits it decides the same.
        del run.searches[node.id]
    ready = None if run.ending else window.next_ready(run)
    if run.root.unfinished and not run.ending and not ready:
        return None
    if ready and (message := _limit_exceeded(run)):
        return internal.LimitReached(message=message)
    with budget.Budget(_QUICK_OPERATIONS if quick else limits.OPERATIONS) as allowed:
        evaluated = _evaluate_next(run, run.root, ready, now)
    if quick and allowed.is_exceeded:
        raise NotQuick
    return evaluated


def _evaluate_next(
    run: RunState, root: Frame, ready: NodeState | None, now: datetime
) -> Event | None:
    """Finish or start the next node, or else end the run. All of these evaluate terms."""
    if (node := next(iter(run.ending.values()), ready)) is None:
        return _finish_run(run, root)
    try:
        return _finish_node(run, node, now) if run.ending else _start_node(run, node, now)
    except Invalid as error:
        facts = Facts(stage="prepare", reason="InvalidInput", message=error.message, fix=error.fix)
        return _failed(node, facts, now)


def _limit_exceeded(run: RunState) -> str | None:
    """Once the run is halted, the limits are a tenth higher, which leaves room for `finally`."""
    margin = 1.1 if run.halt else 1
    if run.nodes_created > limits.RUN_NODES * margin:
        return f"the run has more than {limits.RUN_NODES:,} nodes"
    if run.deep_groups > limits.DEEP_GROUPS * margin:
        return f"the run has more than {limits.DEEP_GROUPS:,} deeply nested groups under way"
    return None


def kept_result(run: RunState, node: NodeState, identity: str) -> Result | None:
    """Return the node's result from before a resume, if it can be kept.

    It can if the node's identity is the same, and nothing whose side effects it may have read has
    run since. `--keep` overrides both conditions.
    """
    result = node.history.result
    if result is None or (result.cause and not node.tolerated):
        return None
    if result.stopped and (node.trial is None or node.trial.stopping):
        return None
    holds = result.identity == identity and result.seq > node.min_result_seq
    holds = holds and all(
        maker.history.result and maker.history.ran_at < result.seq
        for maker in makers_of(run, result)
    )
    return result if holds or node.history.resume_action == "keep" else None


def identity_of(
    run: RunState, node: NodeState, body: Runnable | Gate, inputs: dict[str, Json]
) -> str:
    """Return the node's identity. In a trial it also covers how the metrics are read."""
    if isinstance(body, Gate):
        return digest([body.model_dump(exclude_defaults=True), inputs])
    identity = run.hasher(body).identify(inputs)
    collector = collector_for(node)
    return (
        f"{identity}-{digest(collector.model_dump(exclude={'live', 'only_reports'}))[:8]}"
        if collector
        else identity
    )


def _start_node(run: RunState, node: NodeState, now: datetime) -> Event:
    """Decide what a ready node does: it is skipped, opened, kept or given an attempt."""
    spec, scope, last = node.spec, scope_of(run, node), node.attempt.number
    loop = node.frame.owner and not node.frame.graph and node.frame.owner.spec.body
    if isinstance(loop, Loop) and loop.skips_null and scope["item"] is None:
        return _finished(node, "skipped", _NO_ITEM)
    if spec.trigger != "always" and node.graph_frame.failures:
        return _finished(node, "skipped", FAILED_FAST)
    if spec.requires is not None and evaluate(spec.requires, scope) is not True:
        return _finished(node, "skipped", OMITTED)
    holds = True if spec.when is None else evaluate(spec.when, scope)
    if holds is ABSENT:
        return _skipped_for_lack(run, node, "its condition reads a value that was not produced")
    if not isinstance(holds, bool):
        raise Invalid(f"the condition gives {quote(holds)}, not true or false", "Compare it.")
    if not holds:
        return _finished(node, "skipped", "its condition is false")
    inputs = evaluate_all(spec.inputs, scope)
    budget.spend_on_size(inputs)
    if node.parent:
        if CHECKPOINT not in node.parent.outputs:
            return _finished(node, "skipped", "its parent left no checkpoint")
        inputs[PARENTS_CHECKPOINT] = node.parent.outputs[CHECKPOINT]["uri"]
    for name in spec.inputs if spec.strict else ():
        if name not in inputs:
            return _skipped_for_lack(run, node, f"there is no value for {name}")
    if isinstance(spec.body, Loop | Search | Call) and (wanted := _pools_wanted(run, node, scope)):
        return wanted
    if isinstance(spec.body, Loop):
        items = _items(inputs)
        if spec.body.failures_allowed(len(items)) < 0:
            message = f"{spec.body.min_successes} items must succeed, and there are {len(items)}"
            raise Invalid(message, "Lower `min_successes`.")
        return events.NodeExpanded(node_id=node.id, attempt=last, size=len(items), items=items)
    if isinstance(spec.body, Search):
        study, (space, points) = spec.body.study, node.history.points or ("", [])
        items = points if space == space_digest(study) and study.algorithm != "pbt" else []
        return events.NodeExpanded(
            node_id=node.id, attempt=last, size=study.trials, items=items, objective=study.objective
        )
    if isinstance(spec.body, Call):
        if node.depth >= limits.DEPTH:
            raise Invalid(
                f"calls are nested {limits.DEPTH} deep", "End the recursion with a condition."
            )
        if spec.body.generated:
            if (params := generated.params_for(node, inputs)) is None:
                return internal.GraphWanted(node_id=node.id, attempt=last, inputs=inputs)
            inputs = params
        nodes = [child_id(node.id, name) for name in run.graphs[generated.graph_of(node)].nodes]
        return internal.NodeEntered(node_id=node.id, attempt=last, inputs=inputs, nodes=nodes)
    identity = identity_of(run, node, spec.body, inputs)
    if result := kept_result(run, node, identity):
        if result.stopped and node.trial:
            trial = node.trial
            return internal.TrialStopped(
                node_id=trial.id, attempt=trial.attempt.number, reason="stopped early"
            )
        if result.cause:
            return _finished(node, "failed", result.cause.message, result.outputs, kept=True)
        return _finished(node, "succeeded", outputs=result.outputs, kept=True)
    if wanted := _pools_wanted(run, node, scope):
        return wanted
    if isinstance(spec.body, Gate):
        return gates.reach(node, spec.body, inputs, identity, now)
    return internal.NodeScheduled(
        node_id=node.id, attempt=last + 1, inputs=inputs, identity=identity
    )


def _pools_wanted(run: RunState, node: NodeState, scope: dict[str, Json]) -> Event | None:
    if run.unbounded or node.id in run.pool_users:
        return None
    if challenges.must_ask(run, node):
        return challenges.request(run, node)
    return pools.request(node, scope) if node.spec.pools else None


def _skipped_for_lack(run: RunState, node: NodeState, reason: str) -> Event:
    """The nodes after a skipped one still run. So an approval must not be skipped by accident."""
    specs = within(run.graphs, node.spec, inline_only=False) if node.spec.strict else ()
    if any(isinstance(each.body, Gate) and each.body.approval for each in specs):
        fix = "Guard the reference with has(), or skip it on purpose with a `when`."
        raise Invalid(f"its approval cannot be asked for, because {reason}", fix)
    return _finished(node, "skipped", reason)


def _items(inputs: dict[str, Json]) -> list[Json]:
    items = inputs.get("items", [])
    if not isinstance(items, list):
        raise Invalid(f"a loop needs a list, and got {quote(items)}", "For a count, use range().")
    if len(items) > limits.LOOP_ITEMS:
        raise Invalid(f"a loop may have {limits.LOOP_ITEMS:,} items", "Give each item more to do.")
    return items


def _finish_node(run: RunState, node: NodeState, now: datetime) -> Event:
    """Return an ending node's NodeFinished, or NodeFailed if its result turns out to be a failure.

    A group, a loop or a search gets its outcome and its outputs here, from the nodes inside it.
    """
    outcome, reason, outputs = node.outcome, node.reason, node.outputs
    if outcome is None:
        frame, call = node.inner, node.spec.body
        assert frame is not None
        cause = node.cause if frame.search else frame.cause
        outcome = "cancelled" if frame.was_stopped else "failed" if cause else "succeeded"
        reason = f"{cause.node_id} failed" if cause and outcome == "failed" else ""
        if frame.search and frame.search.end:
            reason, outputs = (
                cause.message if cause else frame.search.end.reason,
                searches.outputs(frame),
            )
        elif outcome == "succeeded" or (
            outcome == "failed" and _are_outputs_read_after_failure(node)
        ):
            outputs = _outputs(node, frame)
        elif node.spec.lasting_outputs:
            outputs = _outputs(node, frame, node.spec.lasting_outputs)
        again = isinstance(call, Call) and call.repeats and node.user_spent < node.policy.limit
        if (
            again
            and cause
            and outcome == "failed"
            and cause.verdict != "fatal"
            and not run.halts(node)
        ):
            return _failed(node, Facts(stage="run", reason="Error", message=reason), now)
    if (
        node is node.trial
        and outcome == "succeeded"
        and (facts := missing_objective(node, outputs))
    ):
        return _failed(node, facts, now)
    if outcome == "cancelled" and not (reason or run.halt) and node.frame.has_given_up:
        reason = FAILED_FAST
    return _finished(
        node,
        outcome,
        node.stop_reason if node.stopping and outcome == "cancelled" else reason,
        outputs,
    )


def _are_outputs_read_after_failure(node: NodeState) -> bool:
    """Whether later nodes may run after this one fails, and read what it did produce."""
    graph = node.frame.graph
    return node.spec.allow_failure or (graph is not None and graph.deciding is not None)


def _failed(node: NodeState, facts: Facts, now: datetime) -> Event:
    """Report a failure that the scheduler found itself. It is numbered and judged as an attempt."""
    return events.NodeFailed(
        node_id=node.id, attempt=node.attempt.number + 1, finished_at=now, facts=facts
    )


def _outputs(node: NodeState, frame: Frame, only: list[str] | None = None) -> dict[str, Json]:
    """Evaluate a group's outputs, or gather a loop's into lists in the order of its items."""
    if frame.graph:
        terms = frame.graph.outputs
        outputs = evaluate_all({n: terms[n] for n in only or terms if n in terms}, frame.scope)
        budget.spend_on_size(outputs)
        return outputs
    loop, items = node.spec.body, frame.nodes.values()
    assert isinstance(loop, Loop)
    gaps = {item.id for item in items if loop.keeps_places and _has_failed_in_part(item)}

    def values(name: str) -> list[Json]:
        if name in loop.flatten:
            return flatten([item.outputs[name] for item in items if name in item.outputs])
        return [item.outputs.get(name) for item in items if name in item.outputs or item.id in gaps]

    # The outputs of a generated graph are known only now.
    names = (
        only
        or loop.outputs
        or (name for item in items for name in item.outputs if item.history.generated)
    )
    return {name: values(name) for name in dict.fromkeys(names)}


def _has_failed_in_part(item: NodeState) -> bool:
    inside = (item, *(item.inner.walk() if item.inner else ()))
    return item.reason == _NO_ITEM or any(node.outcome == "failed" for node in inside)


def _finished(
    node: NodeState,
    state: NodeOutcome,
    reason: str = "",
    outputs: dict[str, Json] | None = None,
    *,
    kept: bool = False,
) -> Event:
    return events.NodeFinished(
        node_id=node.id,
        attempt=node.attempt.number,
        state=state,
        outputs=outputs or {},
        reason=reason,
        kept=kept,
        tolerated=state == "failed"
        and (node.tolerated or len(node.frame.causes) < node.frame.failures_allowed),
        trial=as_trial(node, state, outputs or {}) if node is node.trial else None,
    )


def _finish_run(run: RunState, root: Frame) -> Event | None:
    """Return the run's last event, after having its leftovers removed."""
    end = endings.ending_of(run, root)
    for node_id, leftover in run.leftovers.items():
        # A leftover that holds data stays after a failure, because a resume will need it.
        due = not leftover.holds_data or isinstance(end, events.RunSucceeded)
        if due and node_id not in run.removing:
            number = run.nodes[node_id].attempt.number
            return internal.RemovalRequested(node_id=node_id, attempt=number, leftover=leftover)
    return None if run.removing else end
