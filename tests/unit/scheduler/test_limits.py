"""A run that would grow or compute without end fails instead."""

import pytest

from refloat.common import limits
from refloat.protocol import events
from refloat_scheduler import core
from refloat_scheduler.core.advance import NotQuick
from tests.support.compiling import compile_text
from tests.support.simulation import Simulation, replay, snapshot

BRANCHING = "tasks: {a: {pipeline: self.yaml}, b: {pipeline: self.yaml}}"


def simulation_of(source, **options):
    compiled = compile_text(source, **options)
    assert compiled.problems == []
    return Simulation(compiled.plan, lambda *_: "ok")


@pytest.mark.parametrize(
    ("last", "state"), [("{command: [z]}", "succeeded"), ("{pipeline: self.yaml}", "cancelled")]
)
def test_a_recursion_that_branches_fails_its_run(monkeypatch, last, state):
    monkeypatch.setattr(limits, "DEEP_GROUPS", 50)
    monkeypatch.setattr(limits, "DEEP", 3)
    simulation = simulation_of(
        f"{BRANCHING}\nfinally: {{z: {last}}}", pipelines={"self.yaml": BRANCHING}
    )
    simulation.drain()
    assert "more than 50 deeply nested groups" in simulation.journal[-1].cause.message
    assert simulation.run.nodes["z"].outcome == state
    assert len(simulation.run.nodes) < 500
    assert snapshot(replay(simulation.journal)) == snapshot(simulation.run)


def test_a_run_with_too_many_nodes_fails_and_a_resume_goes_on(monkeypatch):
    monkeypatch.setattr(limits, "RUN_NODES", 30)
    simulation = simulation_of(
        "tasks: {t: {for_each: '${{ range(40) }}', parallelism: 1, command: [t]}}"
    )
    simulation.drain()
    assert simulation.journal[-1].cause.message == "the run has more than 30 nodes"
    simulation.command(events.RunRetryRequested)
    simulation.drain()
    assert simulation.run.summary.state == "succeeded"


def test_a_costly_node_is_left_for_a_thread_and_then_gets_its_value():
    simulation = simulation_of(
        "tasks: {t: {command: [t, '${{ sum(range(100000 + 0 * size(run.id))) }}']}}"
    )
    simulation.drain()
    started = next(event for event in simulation.journal if event.type == "RunStarted")
    run = replay(simulation.journal[: started.seq])
    with pytest.raises(NotQuick):
        core.advance(run, simulation.now, quick=True)
    assert list(core.advance(run, simulation.now).inputs.values()) == [sum(range(100_000))]


def test_a_cancel_can_be_accepted_after_any_event():
    """The writer does that when a run takes long to settle."""
    source = """
        tasks:
          g: {for_each: [1, 2], tasks: {a: {when: 'false', command: [a]}, b: {after: a, command: [b]}}}
          c: {after: g, command: [c]}
        finally: {z: {command: [z]}}
    """
    whole = simulation_of(source)
    whole.drain()
    for seq in range(1, len(whole.journal)):
        run = replay(whole.journal[:seq])
        cancel = events.RunCancelRequested(run_id="r", command_id="cancel")
        later = [*core.accept(run, cancel, whole.now), *core.settle(run, whole.now)]
        assert {e.node_id for e in later if e.type == "NodeScheduled"} <= {"z"}
        assert run.summary.state == "cancelled" or run.attempting
