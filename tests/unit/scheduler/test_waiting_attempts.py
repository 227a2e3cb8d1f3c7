"""Attempts that wait, say for a GPU, hold back only their own loop, and are limited in number."""

import pytest

from refloat.protocol import events
from refloat_compiler.compile import compile_source
from refloat_scheduler.core import window
from tests.support.simulation import Simulation

GPU = "{command: [x], for_each: '${{ range(40) }}'}"
NESTED = "{for_each: '${{ range(40) }}', tasks: {inner: {command: [x]}}}"
OTHERS = "b: {command: [x]}, c: {command: [x], after: [b], for_each: '${{ range(20) }}'}"


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(window, "WINDOW", 4)
    monkeypatch.setattr(window, "MAX_WAITING", 16)


def simulate(tasks):
    plan = compile_source(f"tasks: {{{tasks}}}").plan
    return Simulation(plan, lambda node, _: "stuck" if node.startswith("gpu") else "ok")


def deliver_all_but_timers(simulation):
    while simulation.in_flight:
        simulation.deliver(simulation.in_flight.pop(0))


@pytest.mark.parametrize("loop", [GPU, NESTED], ids=["loop", "loop of groups"])
def test_other_tasks_go_past_a_loop_whose_attempts_wait(loop):
    simulation = simulate(f"gpu: {loop}, {OTHERS}")
    for _ in range(2):  # After a resume, all the items that had begun are ready at once.
        deliver_all_but_timers(simulation)
        assert simulation.run.nodes["c"].outcome == "succeeded"
        assert 4 <= len(simulation.hanging) <= 12
        simulation.command(events.RunCancelRequested)
        deliver_all_but_timers(simulation)
        simulation.command(events.RunRetryRequested)
    simulation.fate = lambda *_: "late"
    simulation.drain()
    assert simulation.run.summary.state == "succeeded"


def test_a_run_has_a_limit_on_all_its_waiting_attempts():
    simulation = simulate(", ".join(f"gpu{n}: {{command: [x]}}" for n in range(40)))
    deliver_all_but_timers(simulation)
    assert 16 <= len(simulation.hanging) < 20
