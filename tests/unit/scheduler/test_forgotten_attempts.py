"""What the core does when a run is ended at once, or its journal has lost its end."""

from hypothesis import given
from hypothesis import strategies as st

from refloat.protocol import events
from refloat_compiler.compile import compile_source
from refloat_scheduler import core
from tests.support.examples import examples
from tests.support.simulation import Simulation, replay

PLAN = compile_source("""
tasks:
  a: {command: [x], retry: 1}
  b: {for_each: [1, 2, 3], parallelism: 2, tasks: {c: {command: [x]}, d: {command: [x], after: [c]}}}
  e: {command: [x], after: [a, b]}
finally:
  f: {command: [x]}
""").plan


def ended_by_force(plan, journal):
    simulation = Simulation(plan, lambda *_: "ok")
    simulation.run, simulation.journal, simulation.in_flight = replay(journal), journal, []
    for event in (events.RunCancelRequested(force=True), events.RunCancelled()):
        journal.append(core.record(simulation.run, event, simulation.now))
    return simulation


def test_the_outcome_of_an_attempt_with_other_inputs_is_not_taken():
    simulation = Simulation(PLAN, lambda *_: "hang")
    simulation.drain()
    run, about = simulation.run, simulation.hanging["a", 1]
    outcome = events.NodeSucceeded(**about, finished_at=simulation.now, outputs={})
    assert core.decide(run, outcome.model_copy(update={"identity": "forgotten"})) == []
    assert core.decide(
        run, outcome.model_copy(update={"identity": run.nodes["a"].attempt.identity})
    )


@examples(50)
@given(st.integers(1, 90), st.sampled_from(["ok", "user"]))
def test_a_run_that_was_ended_after_any_event_can_be_resumed(length, first_fate):
    whole = Simulation(PLAN, lambda node, n: first_fate if (node, n) == ("a", 1) else "ok")
    whole.drain()
    journal = whole.journal[: min(length, len(whole.journal) - 1)]
    simulation = ended_by_force(PLAN, journal)
    succeeded = {e.node_id for e in journal if e.type == "NodeSucceeded"} - {"f"}

    simulation.command(events.RunRetryRequested)
    simulation.drain()
    assert simulation.run.summary.state == "succeeded"
    assert all(node.outcome == "succeeded" for node in simulation.run.root.walk())
    assert len(list(simulation.run.root.walk())) == 13
    if "f" not in {e.node_id for e in journal[:length] if e.type == "NodeScheduled"}:
        assert succeeded.isdisjoint(node for node, _ in simulation.claimed)


def test_a_finally_task_that_was_only_scheduled_counts_as_having_run():
    plan = compile_source("""
        tasks: {setup: {command: [x]}, train: {command: [x], after: [setup]}}
        finally: {cleanup: {command: [x]}}
    """).plan
    whole = Simulation(plan, lambda node, _: "user" if node == "train" else "ok")
    whole.drain()
    scheduled = [e.seq for e in whole.journal if e.type == "NodeScheduled"]
    simulation = ended_by_force(plan, whole.journal[: scheduled[-1]])
    simulation.command(events.RunRetryRequested)
    simulation.drain()
    assert {node for node, _ in simulation.claimed} == {"setup", "train", "cleanup"}
