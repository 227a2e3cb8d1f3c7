"""What a node's terms can read."""

from refloat.model import Json
from refloat_scheduler.core.state import DEADLINE, NodeState, RunState


def scope_of(run: RunState, node: NodeState) -> dict[str, Json]:
    frame = node.frame
    scope = {**frame.scope, "node": {"id": node.id}}
    if frame.graph is None:
        scope["index"] = index = int(node.name)
        scope["item"] = frame.items[index]
    if node.spec.trigger == "always":
        assert run.root is not None
        cause = frame.cause or run.root.causes.get(DEADLINE)
        state = "failed" if cause else "cancelled" if frame.cut_short else "succeeded"
        scope["run"] = scope["run"] | {
            "state": "cancelled" if run.halt == "cancel" else state,
            "failure": cause and cause.model_dump(),
        }
    return scope


def as_read(node: NodeState) -> dict[str, Json]:
    """A finished node, as `tasks.<name>`."""
    failure = node.cause and node.cause.model_dump()
    return {"state": node.outcome, "outputs": node.outputs, "failure": failure}
