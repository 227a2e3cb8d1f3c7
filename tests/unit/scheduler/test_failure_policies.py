"""What a graph and a loop do after a failure, under any order of messages and any commands."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from refloat.plan.model import Call, Graph, Loop, NodeSpec, Plan, Task
from refloat.plan.terms import Constant
from refloat.protocol import events
from tests.support.examples import examples
from tests.support.simulation import Simulation, deliver_at_random, replay, snapshot

POLICIES = st.sampled_from(["go_on", "start_nothing", "cancel"])


@st.composite
def loops(draw):
    size = draw(st.integers(1, 4))
    body = Loop(
        each=NodeSpec(body=Task()),
        parallelism=draw(st.sampled_from([None, 1, 2])),
        min_successes=draw(st.integers(0, size) | st.sampled_from([0.5, 1.0])),
        after_failure=draw(st.sampled_from(["go_on", "cancel"])),
    )
    return NodeSpec(inputs={"items": Constant(value=list(range(size)))}, body=body)


@st.composite
def graphs(draw, may_call):
    nodes = {}
    bodies = [Task(), Call(graph="inner")] if may_call else [Task()]
    for number in range(draw(st.integers(1, 4))):
        node = draw(loops() | st.builds(NodeSpec, body=st.sampled_from(bodies)))
        node.after = draw(st.lists(st.sampled_from(list(nodes)), unique=True)) if nodes else []
        nodes[f"n{number}"] = node
    # Only Argo starts nothing, and its loops have no threshold.
    policy = draw(POLICIES)
    for node in nodes.values():
        if policy == "start_nothing" and isinstance(node.body, Loop):
            node.body.min_successes, node.body.after_failure = 1.0, "go_on"
    return Graph(nodes=nodes, after_failure=policy)


def tasks_of(plan, graph="main", prefix=""):
    """For each task, or loop, the ids of its nodes and how many of them must succeed."""
    for name, node in plan.graphs[graph].nodes.items():
        if isinstance(node.body, Call):
            yield from tasks_of(plan, "inner", f"{name}/")
        elif isinstance(node.body, Loop):
            size, least = len(node.inputs["items"].value), node.body.min_successes
            needed = least if isinstance(least, int) else least * size
            yield [f"{prefix}{name}[{n}]" for n in range(size)], needed
        else:
            yield [prefix + name], 1


@st.composite
def worlds(draw):
    plan = Plan(name="p", graphs={"main": draw(graphs(True)), "inner": draw(graphs(False))})
    ids = [each for listed, _ in tasks_of(plan) for each in listed]
    failing = draw(st.sets(st.sampled_from(ids), max_size=3))
    return Simulation(plan, lambda node, _: "fatal" if node in failing else "ok"), failing


@examples(100)
@given(worlds(), st.data())
def test_a_run_fails_exactly_if_too_few_of_some_nodes_tasks_can_succeed(world, data):
    simulation, failing = world
    deliver_at_random(simulation, data, ["deliver"] * 4 + ["repeat", "crash"])
    can = all(len(set(ids) - failing) >= needed for ids, needed in tasks_of(simulation.plan))
    assert simulation.run.summary.state == ("succeeded" if can else "failed")
    assert snapshot(replay(simulation.journal)) == snapshot(simulation.run)


@examples(150)
@given(worlds(), st.data())
def test_retries_of_the_run_or_of_one_node_end_in_success_and_repeat_nothing(world, data):
    simulation, failing = world

    def retry_one():
        if failing:
            failing.remove(chosen := min(failing))
            simulation.command(events.RunRetryRequested, only_nodes=[chosen])

    actions = ["deliver"] * 12 + ["repeat", "crash", "retry", "cancel", retry_one, retry_one]
    deliver_at_random(simulation, data, actions)
    assert simulation.run.summary.state in ("succeeded", "failed", "cancelled")
    failing.clear()
    simulation.command(events.RunRetryRequested)
    simulation.drain()
    assert simulation.run.summary.state == "succeeded"
    done = Counter(each.node_id for each in simulation.journal if each.type == "NodeSucceeded")
    assert all(len(done.keys() & ids) >= needed for ids, needed in tasks_of(simulation.plan))
    assert set(done.values()) <= {1}
    assert snapshot(replay(simulation.journal)) == snapshot(simulation.run)
