"""A wait's deadline and an attempt's timeout start again once a queue has admitted the attempt."""

from datetime import timedelta

import pytest

from refloat.protocol import events, internal
from refloat.protocol.events import Facts
from refloat_compiler.compile import compile_source
from tests.support.simulation import UNSCHEDULABLE, Simulation, replay, snapshot

SUSPENDED = Facts(stage="start", reason="Suspended")
GATED = Facts(stage="start", reason="SchedulingGated")
ABOUT = {"run_id": "r", "run_uid": "u", "node_id": "t", "attempt": 1}


class Attempt(Simulation):
    """One attempt, whose reports the test makes. Timers fire when their hour has come."""

    def __init__(self, settings=""):
        super().__init__(compile_source(f"tasks: {{t: {{command: [x], {settings}}}}}").plan, None)
        self.began = self.now
        self.until(0)

    def _execute(self, request):
        pass

    def until(self, hour):
        moment = self.began + timedelta(hours=hour)
        while self.in_flight or (self.timers and self.timers[0].due <= moment):
            self.deliver((self.in_flight or self.timers).pop(0))
        self.now = max(self.now, moment)

    def reports(self, hour, what):
        self.until(hour)
        if what == "started":
            self.deliver(events.NodeStarted(**ABOUT, started_at=self.now))
        elif what == "unblocked":
            self.deliver(internal.NodeUnblocked(**ABOUT, observed_at=self.now))
        else:
            self.deliver(events.NodeWaiting(**ABOUT, observed_at=self.now, facts=what))

    def stop(self):
        """The hour at which the scheduler stops it, and why."""
        self.until(1000)
        assert snapshot(replay(self.journal)) == snapshot(self.run)
        [stop] = [event for event in self.journal if event.type == "NodeStopRequested"]
        return round((stop.time - self.began) / timedelta(hours=1)), stop.cause


@pytest.mark.parametrize(
    ("settings", "reports", "stop"),
    [
        ("", {0: SUSPENDED}, (24, "wait")),
        ("", {0: SUSPENDED, 1: "unblocked", 2: "started", 30: SUSPENDED}, (54, "wait")),
        ("", {0: SUSPENDED, 1: "unblocked", 2: "started", 20: SUSPENDED}, (44, "wait")),
        ("", {0: SUSPENDED, 1: UNSCHEDULABLE, 20: SUSPENDED}, (44, "wait")),
        ("", {0: UNSCHEDULABLE, 1: "started", 20: UNSCHEDULABLE}, (44, "wait")),
        ("", {0: GATED, 23: UNSCHEDULABLE}, (47, "wait")),
        # Before the start, a wait that comes and goes keeps its deadline.
        ("", {0: UNSCHEDULABLE, 1: "unblocked", 20: UNSCHEDULABLE}, (24, "wait")),
        ("timeout: 5h", {0: "started", 1: SUSPENDED, 10: "unblocked"}, (15, "timeout")),
        ("timeout: 5h", {0: "started", 1: SUSPENDED, 2: "unblocked"}, (7, "timeout")),
        ("timeout: 5h", {0: SUSPENDED, 1: "unblocked", 2: "started"}, (7, "timeout")),
        ("timeout: 5h", {0: "started", 1: UNSCHEDULABLE, 2: "unblocked"}, (5, "timeout")),
    ],
)
def test_when_it_is_stopped(settings, reports, stop):
    attempt = Attempt(settings)
    for hour, what in reports.items():
        attempt.reports(hour, what)
    assert attempt.stop() == stop


def test_a_timeout_says_what_held_the_attempt_up():
    attempt = Attempt("timeout: 5h")
    attempt.reports(0, "started")
    attempt.reports(1, Facts(stage="start", reason="Unschedulable", message="no GPU is free"))
    attempt.until(6)
    stopped = Facts(stage="run", reason="Stopped")
    attempt.deliver(events.NodeFailed(**ABOUT, finished_at=attempt.now, facts=stopped))
    attempt.until(7)
    verdict = [event for event in attempt.journal if event.type == "FailureJudged"][-1]
    assert verdict.message == "timed out after 5h; it was held up: no GPU is free"
