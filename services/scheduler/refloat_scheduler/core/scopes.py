"""What a node's terms can read."""

from collections import Counter

from refloat.common.model import Json
from refloat_scheduler.core.state import DEADLINE, Frame, NodeState, RunState


def scope_of(run: RunState, node: NodeState) -> dict[str, Json]:
    frame = node.frame
    scope = {**frame.scope, "node": {"id": node.id}}
    if frame.graph is None:
        scope["index"] = index = int(node.name)
        scope["item"] = frame.items[index]
    if node.spec.trigger == "always":
        scope["run"] = scope["run"] | _ending(run, frame)
    return scope


def _ending(run: RunState, frame: Frame) -> dict[str, Json]:
    """What became of a frame's own tasks, as its `finally` tasks see it."""
    assert run.root is not None
    causes = (
        c
        for name, c in frame.causes.items()
        if name == DEADLINE or frame.nodes[name].spec.trigger != "always"
    )
    cause = next(causes, run.root.causes.get(DEADLINE) if frame.cut_short else None)
    state = (
        "cancelled"
        if frame.cut_short and run.halt != "deadline"
        else "failed"
        if cause
        else "succeeded"
    )
    failures = [
        {"node_id": node.id, "verdict": node.cause.verdict, "message": node.cause.message}
        for node in frame.walk()
        if node.outcome == "failed" and node.cause
    ]
    return {"state": state, "failure": cause and cause.model_dump(), "failures": failures}


def as_read(node: NodeState) -> dict[str, Json]:
    """A finished node, as `tasks.<name>`."""
    failure = node.cause and node.cause.model_dump()
    read: dict[str, Json] = {"state": node.outcome, "outputs": node.outputs, "failure": failure}
    read |= {
        "omitted": node.omitted or (node.blocked and not node.spec.requires),
        "exit_code": node.attempt.exit_code,
    }
    if node.inner and not node.inner.graph:
        read["items"] = dict(Counter(str(item.outcome) for item in node.inner.nodes.values()))
    return read
