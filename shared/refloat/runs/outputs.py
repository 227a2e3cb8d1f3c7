"""Finds an output of a run or of a node, or says why there is none."""

from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import quote, suggest
from refloat.runs.models import Run, find_attempt, find_node


def find_output(run: Run, node_id: str, output: str, attempt: int | None = None) -> Json:
    """The value of a node's output, or of what one of its attempts wrote. Raises Refused."""
    node = find_node(run, node_id)
    if attempt is not None:
        chosen = find_attempt(run, node_id, attempt)
        is_result = chosen is node.attempts[-1] and not node.cached_from
        outputs = chosen.outputs | (node.outputs if is_result else {})
    elif node.state == "succeeded":
        made_the_result = node.attempts and not node.cached_from
        outputs = (node.attempts[-1].outputs if made_the_result else {}) | node.outputs
    else:
        # Only failed attempts count here. A result from an earlier epoch must be asked for by its
        # attempt's number, so that nobody takes it for the current one.
        failed = (each for each in node.attempts if each.facts)
        outputs = {name: v for each in failed for name, v in each.outputs.items()} | node.outputs
    if not outputs:
        what = f"attempt {attempt} left none" if attempt else f"it is {node.state}"
        raise Refused("not_found", f"{node_id} has no outputs; {what}.")
    if output not in outputs:
        fix = suggest(output, outputs, "outputs")
        raise Refused("not_found", f"{node_id} has no output {quote(output)}. {fix}")
    return outputs[output]


def find_result(run: Run, node_id: str, output: str) -> Json:
    """Like `find_output`, but never what a failed attempt left half written."""
    if (state := find_node(run, node_id).state) != "succeeded":
        raise Refused("not_found", f"{node_id} has no result; it is {state}.")
    return find_output(run, node_id, output)


def is_loop(run: Run, node_id: str | None) -> bool:
    """Whether a node's outputs are lists with a place for each item."""
    return node_id is not None and find_node(run, node_id).items is not None


def find_run_output(run: Run, output: str) -> Json:
    if output not in run.outputs:
        fix = (
            suggest(output, run.outputs, "outputs")
            if run.state == "succeeded"
            else f"It is {run.state}."
        )
        raise Refused("not_found", f"run {run.run_id} has no output {quote(output)}. {fix}")
    return run.outputs[output]
