"""The table of transitions describes what nodes really do, and is enforced."""

from datetime import UTC, datetime
from itertools import product

import pytest

from refloat.common.errors import Refused
from refloat.plan.model import Call, Graph, NodeSpec, Plan, RetryPolicy, Task
from refloat.plan.terms import Cel, Constant
from refloat.protocol import events
from refloat_scheduler import core
from refloat_scheduler.core import frames, resume
from refloat_scheduler.core.transitions import IllegalTransition, Phase, Transition
from tests.support.simulation import Simulation, replay, snapshot


def world_of(fates, inner=None, parallelism=None, **nodes):
    graphs = {
        "main": Graph(nodes=nodes, parallelism=parallelism),
        "inner": inner or Graph(nodes={}),
    }
    return Simulation(
        Plan(name="p", graphs=graphs), lambda node, attempt: fates.get((node, attempt), "ok")
    )


def task(**fields):
    return NodeSpec(body=Task(), **fields)


def deliver_until(simulation, node_id, phase):
    while node_id not in simulation.run.nodes or simulation.run.nodes[node_id].phase is not phase:
        simulation.deliver(simulation.in_flight.pop(0))
    return simulation.run.nodes[node_id]


@pytest.fixture
def taken(monkeypatch):
    """The transitions that each node makes, in order."""
    found, move = {}, frames.move

    def record(run, node, transition):
        found.setdefault(node.id, []).append(transition.name)
        move(run, node, transition)

    monkeypatch.setattr(frames, "move", record)
    return found


def test_a_task_that_fails_once_and_then_succeeds(taken):
    world_of({("a", 1): "user"}, a=task(retry=RetryPolicy(limit=1))).drain()
    assert " ".join(taken["a"]) == "ADMIT SCHEDULE FAIL BACK_OFF RETRY SCHEDULE SUCCEED FINISH"


def test_a_resume_reopens_the_group_around_a_failure_and_resets_what_follows(taken):
    inner = Graph(nodes={"a": task()})
    simulation = world_of(
        {("g/a", 1): "fatal"}, inner, g=NodeSpec(body=Call(graph="inner")), z=task(after=["g"])
    )
    simulation.drain()
    simulation.command(events.RunRetryRequested)
    simulation.drain()
    assert {node: " ".join(names) for node, names in taken.items()} == {
        "g": "ADMIT ENTER CLOSE FINISH REOPEN CLOSE FINISH",
        "g/a": "ADMIT SCHEDULE FAIL GIVE_UP FINISH RESET ADMIT SCHEDULE SUCCEED FINISH",
        "z": "SKIP FINISH RESET ADMIT SCHEDULE SUCCEED FINISH",
    }


def test_a_cancel_waits_for_an_attempt_and_ends_a_queued_node_at_once(taken):
    simulation = world_of({("a", 1): "hang"}, parallelism=1, a=task(), b=task())
    deliver_until(simulation, "a", Phase.ATTEMPTING)
    simulation.command(events.RunCancelRequested)
    simulation.drain()
    assert taken == {
        "a": ["ADMIT", "SCHEDULE", "STOP", "FINISH"],
        "b": ["QUEUE", "CANCEL", "FINISH"],
    }


def test_a_false_condition_finishes_a_node_and_a_broken_one_fails_it(taken):
    world_of(
        {}, a=task(when=Constant(value=False)), b=task(when=Cel(source="1 / 0 > 1", reads=[]))
    ).drain()
    assert taken == {"a": ["ADMIT", "FINISH"], "b": ["ADMIT", "FAIL", "GIVE_UP", "FINISH"]}


def test_every_phase_can_be_reached_and_can_reach_the_end():
    edges = {(source, row.target) for row in Transition for source in row.sources}

    def reachable(start):
        found = [start]
        for phase in found:
            found += {target for source, target in edges if source is phase} - set(found)
        return set(found)

    assert reachable(Phase.BLOCKED) == set(Phase)
    assert [phase for phase in Phase if Phase.FINISHED not in reachable(phase)] == []


def test_a_transition_from_another_phase_is_refused_and_changes_nothing():
    simulation = world_of({}, a=task())
    node = deliver_until(simulation, "a", Phase.ATTEMPTING)
    for phase, transition in product(Phase, Transition):
        if phase not in transition.sources:
            node.phase = phase
            before = repr(snapshot(simulation.run))
            with pytest.raises(
                IllegalTransition, match=f"{transition.name} needs a .* {phase.name}"
            ):
                frames.move(simulation.run, node, transition)
            assert repr(snapshot(simulation.run)) == before


def test_an_event_that_does_not_fit_the_phase_cannot_be_applied():
    simulation = world_of({}, a=task())
    simulation.drain()
    late = events.NodeSucceeded(node_id="a", attempt=1, finished_at=datetime.now(UTC), outputs={})
    with pytest.raises(IllegalTransition, match="SUCCEED needs a to be ATTEMPTING, not FINISHED"):
        core.apply(simulation.run, late, is_new=True)


def test_a_node_is_not_resumed_alone_while_its_group_waits_to_be_repeated():
    group = NodeSpec(body=Call(graph="inner", repeats=True), retry=RetryPolicy(limit=1))
    simulation = world_of({("g/a", 1): "user"}, Graph(nodes={"a": task()}), g=group)
    deliver_until(simulation, "g", Phase.BACKING_OFF)
    retry = events.RunRetryRequested(run_id="r", command_id="one", only_nodes=["g/a"])
    with pytest.raises(Refused, match="g is about to run again"):
        list(core.handle(simulation.run, retry, simulation.now))
    simulation.drain()
    assert simulation.run.summary.state == "succeeded"


def test_a_stored_run_that_ended_with_a_node_under_way_loads_and_resumes(monkeypatch):
    """Release 95dec73 accepted the resume that the test above sees refused."""
    group = NodeSpec(body=Call(graph="inner", repeats=True), retry=RetryPolicy(limit=1))
    simulation = world_of(
        {("g/a", 1): "user", ("g/a", 2): "hang"}, Graph(nodes={"a": task()}), g=group
    )
    deliver_until(simulation, "g", Phase.BACKING_OFF)
    with monkeypatch.context() as as_released:
        as_released.setattr(resume, "_check_failed", lambda node: node)
        simulation.deliver(events.RunRetryRequested(run_id="r", only_nodes=["g/a"]))
    simulation.deliver(events.RunCancelRequested(run_id="r"))
    assert simulation.run.summary.state == "cancelled"
    assert simulation.run.nodes["g/a"].phase is Phase.ATTEMPTING

    simulation.run = replay(simulation.journal)
    simulation.deliver(events.RunRetryRequested(run_id="r"))
    simulation.drain()
    assert replay(simulation.journal).summary.state == "succeeded"
