"""The design's invariants, over random graphs and a bus that repeats, delays and reorders."""

import sys
from collections import Counter
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from refloat.plan.model import Graph, NodeSpec, Plan, RetryPolicy, Task
from refloat.plan.terms import Read
from refloat.protocol import events
from refloat.runs.projection import RunProjection
from refloat_scheduler.core import window
from tests.support.examples import examples
from tests.support.simulation import Simulation, deliver_at_random, replay, snapshot

WINDOW = 2
FATES = ["ok", "ok", "ok", "late", "user", "user", "system", "fatal", "hang", "stuck"]


@st.composite
def worlds(draw):
    nodes = {}
    for index in range(draw(st.integers(1, 7))):
        after = (
            draw(st.lists(st.sampled_from(list(nodes)), unique=True, max_size=3)) if nodes else []
        )
        nodes[f"n{index}"] = NodeSpec(
            after=after,
            inputs={name: Read(address=("tasks", name, "outputs", "by")) for name in after},
            retry=RetryPolicy(limit=draw(st.integers(0, 2)), system_limit=draw(st.integers(0, 2))),
            timeout=60,
            body=Task(),
        )
    shuffled = dict(draw(st.permutations(list(nodes.items()))))
    fates = {name: draw(st.lists(st.sampled_from(FATES), max_size=4)) for name in nodes}
    plan = Plan(name="random", graphs={"main": Graph(nodes=shuffled)})
    return Simulation(plan, lambda node, attempt: [*fates[node][attempt - 1 :], "ok"][0])


def check_journal(simulation):
    specs = simulation.plan.graphs["main"].nodes
    epoch, ended = 1, False
    live, unstarted, last, winners, finished = {}, set(), Counter(), {}, set()
    retries, commands, granted = Counter(), set(), set()
    for seq, event in enumerate(simulation.journal, 1):
        assert ended == (event.type == "RunResumed"), "an epoch ends once, and only a retry follows"
        epoch += ended
        assert (event.seq, event.epoch) == (seq, epoch)
        ended = isinstance(event, events.EPOCH_ENDS)
        if command_id := getattr(event, "command_id", None):
            assert command_id not in commands, "a command applies once"
            commands.add(command_id)
        node = getattr(event, "node_id", None)
        match event.type:
            case "NodeScheduled":
                assert node not in live, "an attempt waits for the end of the one before"
                assert node not in winners, "what succeeded never runs again"
                assert event.attempt == last[node] + 1
                assert (epoch, node) in granted or not retries[epoch, node], (
                    "a retry needs a verdict"
                )
                assert event.inputs == {name: winners[name] for name in specs[node].after}
                granted.discard((epoch, node))
                retries[epoch, node] += 1
                live[node] = last[node] = event.attempt
                unstarted.add(node)
                assert len(unstarted) <= WINDOW
            case "NodeStarted" | "NodeWaiting":
                assert live[node] == event.attempt
                unstarted.discard(node)
            case "NodeSucceeded" | "NodeFailed":
                assert live.pop(node) == event.attempt, "an attempt ends once"
                unstarted.discard(node)
                if event.type == "NodeSucceeded":
                    winners[node] = event.outputs["by"]
            case "FailureJudged" if event.retry_at:
                assert event.verdict != "fatal"
                granted.add((epoch, node))
                retries[epoch, node, event.verdict] += 1
                policy = specs[node].retry
                limit = policy.limit if event.verdict == "user" else policy.system_limit
                assert retries[epoch, node, event.verdict] == event.budget.spent <= limit
            case "NodeFinished":
                assert node not in live
                assert node not in finished
                assert event.outputs == ({"by": winners[node]} if node in winners else {})
                finished.add(node)
            case "RunResumed":
                finished -= set(event.nodes)
                assert finished == winners.keys()
            case "RunSucceeded":
                assert winners.keys() == specs.keys()
        if ended:
            assert not live, "a run ends only after its attempts have"
    assert ended, "no run hangs"


def expected_states(simulation):
    """What each node must come to, worked out from the fates alone."""
    specs, states = simulation.plan.graphs["main"].nodes, {}
    for name in sorted(specs):
        left = {"user": specs[name].retry.limit, "system": specs[name].retry.system_limit}
        attempt = 0
        if any(states[other] != "succeeded" for other in specs[name].after):
            states[name] = "skipped"
        while name not in states:
            attempt += 1
            fate = simulation.fate(name, attempt)
            budget = {"hang": "user"}.get(fate, fate)
            if fate in ("ok", "late"):
                states[name] = "succeeded"
            elif left.get(budget, 0) == 0:
                states[name] = "failed"
            else:
                left[budget] -= 1
    return states


@examples(150)
@given(worlds(), st.data())
def test_the_invariants_hold_whatever_the_bus_and_the_users_do(simulation, data):
    actions = (
        ["deliver"] * 12 + ["repeat"] * 4 + ["timer"] * 2 + ["crash"] * 2 + ["cancel", "retry"]
    )
    with patch.object(window, "WINDOW", WINDOW):
        deliver_at_random(simulation, data, actions)
        check_journal(simulation)
        assert snapshot(replay(simulation.journal)) == snapshot(simulation.run)

        # However it went, retrying brings it to success once the causes are gone.
        simulation.fate = lambda node, attempt: "ok"
        simulation.command(events.RunRetryRequested)
        simulation.drain()
        check_journal(simulation)
        assert simulation.run.summary.state == "succeeded"


@examples(100)
@given(worlds(), st.data())
def test_the_outcome_does_not_depend_on_the_order_of_reports(simulation, data):
    with patch.object(window, "WINDOW", WINDOW):
        deliver_at_random(simulation, data, ["deliver"] * 4 + ["repeat"] * 2 + ["crash"])
    check_journal(simulation)
    projection = RunProjection("r")
    for event in simulation.journal:
        projection.apply(event)
    seen = projection.run
    expected = expected_states(simulation)
    assert {node.id: node.state for node in seen.nodes} == expected
    assert seen.state == ("failed" if "failed" in expected.values() else "succeeded")


def test_an_input_costs_the_same_in_a_large_graph_as_in_a_small_one():
    def lines_run_for_one_step(size):
        nodes = {
            f"n{n}": NodeSpec(after=[f"n{n - 1}"] if n else [], body=Task()) for n in range(size)
        }
        simulation = Simulation(
            Plan(name="chain", graphs={"main": Graph(nodes=nodes)}), lambda *_: "ok"
        )
        while len(simulation.claimed) < 5:
            simulation.deliver(simulation.in_flight.pop(0))
        count = 0

        def trace(*_):
            nonlocal count
            count += 1
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        while len(simulation.claimed) < 6:
            simulation.deliver(simulation.in_flight.pop(0))
        sys.settrace(before)
        return count

    assert lines_run_for_one_step(3000) <= 1.1 * lines_run_for_one_step(10)
