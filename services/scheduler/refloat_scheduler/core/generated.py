"""Graphs that are compiled while the run goes on, from the inputs of a `pipeline_from`.

A task gives source, and never a plan, so the compiler's checks and the operator's limits apply. The
compiled plan is committed, and a replay therefore needs no compiler. Its nodes get ids inside the
calling node's, so after a resume they find their earlier results like any others.
"""

from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid, Problem, count, quote
from refloat.plan.identity import digest
from refloat.plan.model import Call
from refloat.plan.nesting import every_node
from refloat.protocol.events import Event, Facts, NodeFailed
from refloat.protocol.internal import GraphCompiled
from refloat_scheduler.core.state import GeneratedGraph, NodeState, RunState

_PROBLEMS_SHOWN: Final = 10


def graph_of(node: NodeState) -> str:
    """The name of the graph that a call runs."""
    call, made = node.spec.body, node.history.generated
    assert isinstance(call, Call)
    return made.entry if call.generated and made else call.graph


def params_for(node: NodeState, inputs: dict[str, Json]) -> dict[str, Json] | None:
    """The parameters of the node's graph, or None if these inputs have not been compiled."""
    if not isinstance(inputs["source"], str):
        fix = "Give it an output of the type `str`."
        raise Invalid(f"a pipeline is text, and this is {quote(inputs['source'])}", fix)
    if not isinstance(inputs["params"], dict):
        raise Invalid(f"`params` is a map, and this is {quote(inputs['params'])}", "Give it one.")
    made = node.history.generated
    return made.params if made and made.inputs == digest(inputs) else None


def answer(node: NodeState, compiled: GraphCompiled) -> Event:
    """The event to commit for the compiler's report."""
    if compiled.plan and not compiled.problems:
        return compiled
    lines = map(_describe, compiled.problems[:_PROBLEMS_SHOWN])
    head = f"the pipeline that it was given has {count(len(compiled.problems), 'problem')}:"
    message = "\n".join([head, *lines])
    return failure(node, Facts(stage="prepare", reason="InvalidPipeline", message=message))


def failure(node: NodeState, facts: Facts) -> NodeFailed:
    assert node.wanted is not None
    number, time = node.attempt.number + 1, node.wanted.time
    return NodeFailed(node_id=node.id, attempt=number, finished_at=time, facts=facts)


def add(run: RunState, node: NodeState, compiled: GraphCompiled) -> None:
    """Add the plan's graphs to the run's, under names that no other graph has."""
    assert compiled.plan is not None and node.wanted is not None
    # The event is yet to be stored, and is applied again by a replay, so it must not change.
    plan, prefix = compiled.plan.model_copy(deep=True), f"{compiled.seq}:"
    calls = {id(each.body): each.body for each in every_node(plan)}.values()
    for call in calls:
        if isinstance(call, Call) and not call.generated:
            call.graph = prefix + call.graph
    run.graphs |= {prefix + name: graph for name, graph in plan.graphs.items()}
    run.bundles |= plan.bundles
    inputs = digest(node.wanted.inputs)
    node.history.generated = GeneratedGraph(inputs, prefix + plan.entry, compiled.params)


def _describe(problem: Problem) -> str:
    place = f"{problem.file}:" if problem.file else "line "
    parts = (problem.line and f"{place}{problem.line}", problem.path, problem.message)
    return f"{': '.join(str(each) for each in parts if each)[:300]}. {problem.fix[:200]}".strip()
