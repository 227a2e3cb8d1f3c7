"""Builds the scope in which a node's terms are evaluated.

A scope is what expressions can name: `params`, `tasks`, `previous`, `run` and `node`, and in a loop
also `item` and `index`.
"""

from collections import Counter

from refloat.common.model import Json
from refloat.plan.previous import found_runs
from refloat_scheduler.core.state import RUN_LIMIT, Frame, NodeState, RunState


def top_scope(run: RunState) -> dict[str, Json]:
    """The scope of the top graph, before any of its nodes has ended."""
    assert run.plan is not None
    scheduled_at = run.summary.trigger.time if run.summary.trigger else run.summary.started_at
    facts = {
        "id": run.summary.run_id,
        "uid": run.summary.run_uid,
        "name": run.plan.name,
        "started_at": f"{run.summary.started_at:%Y-%m-%dT%H:%M:%SZ}",
        "scheduled_at": f"{scheduled_at:%Y-%m-%dT%H:%M:%SZ}",
    }
    previous = found_runs(run.plan.previous)
    return {"params": run.params, "run": facts, "tasks": {}, "previous": previous}


def scope_of(run: RunState, node: NodeState) -> dict[str, Json]:
    frame = node.frame
    scope = {**frame.scope, "node": {"id": node.id}}
    if frame.graph is None:
        scope["index"] = index = int(node.name)
        scope["item"] = frame.items[index]
    if node.spec.trigger == "always":
        scope["run"] = scope["run"] | _outcome_for_finally(run, frame)
    return scope


def _outcome_for_finally(run: RunState, frame: Frame) -> dict[str, Json]:
    """Describe how a frame's ordinary tasks ended, as `run.state` and `run.failure`."""
    assert run.root is not None
    causes = (
        c
        for name, c in frame.causes.items()
        if name == RUN_LIMIT or frame.nodes[name].spec.trigger != "always"
    )
    cause = next(causes, run.root.causes.get(RUN_LIMIT) if frame.was_stopped else None)
    if frame.was_stopped and run.halt != "limit":
        state = "cancelled"
    else:
        state = "failed" if cause else "succeeded"
    failures = [
        {"node_id": node.id, "verdict": node.cause.verdict, "message": node.cause.message}
        for node in frame.walk()
        if node.outcome == "failed" and node.cause
    ]
    return {"state": state, "failure": cause and cause.model_dump(), "failures": failures}


def readable_fields(node: NodeState) -> dict[str, Json]:
    """Return what expressions can read of a finished node, as `tasks.<name>`."""
    failure = node.cause and node.cause.model_dump()
    read: dict[str, Json] = {"state": node.outcome, "outputs": node.outputs, "failure": failure}
    read |= {
        "omitted": node.omitted or (node.blocked and not node.spec.requires),
        "exit_code": node.attempt.exit_code,
    }
    if node.inner and not node.inner.graph:
        read["items"] = dict(Counter(str(item.outcome) for item in node.inner.nodes.values()))
    return read
