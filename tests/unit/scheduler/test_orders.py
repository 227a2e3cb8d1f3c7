"""Every order of retries, cancels, a deadline and `finally`, against a model of what must run.

The core and the model get the same inputs, and must agree after each one. On small pipelines every
order is tried, up to a length. On larger ones the orders are random, with duplicates and crashes.
"""

import json
from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from refloat.protocol import events
from tests.support import examples as scale
from tests.support.compiling import compile_text
from tests.support.run_model import RunModel, Task
from tests.support.simulation import Simulation

BACKOFF = 100
SOON, LATE = 50, 100_000
"""Deadlines that come before the end of any backoff, and after the end of all."""
FINAL = Task("f", final=True)
SMALL = {
    "retry": ([Task("a", limit=1), FINAL], LATE),
    "deadline-in-a-backoff": ([Task("a", limit=1), FINAL], SOON),
    "chain": ([Task("a"), Task("b", after=("a",)), FINAL], LATE),
    "side-by-side": ([Task("a", limit=1), Task("b"), FINAL], LATE),
    "finally-retries": ([Task("a"), replace(FINAL, limit=1)], SOON),
    "two-finally": ([Task("a"), FINAL, Task("g", after=("f",), final=True)], LATE),
}


def plan_of(tasks, deadline):
    source = {"deadline": deadline, "tasks": {}, "finally": {}}
    for task in tasks:
        source["finally" if task.final else "tasks"][task.name] = {
            "command": ["echo", "${{ run.state }}" if task.final else task.name],
            "after": task.after,
            "retry": {"limit": task.limit, "system_limit": task.system_limit, "backoff": BACKOFF},
        }
    compiled = compile_text(json.dumps({key: value for key, value in source.items() if value}))
    assert not compiled.problems
    return compiled.plan


class Pair:
    """A simulated run and its model. `choose(options)` makes every choice, such as a fate."""

    def __init__(self, tasks, plan, choose, fates):
        self.model = RunModel([replace(task, failures=task.failures.copy()) for task in tasks])
        self.simulation = Simulation(plan, self._fate)
        self.choose, self.fates, self.fate_of = choose, fates, {}
        self.history, self.delivered = [], []
        self.attempts, self.stops, self.nodes = {}, set(), {}
        self.state, self.cause = "running", None
        self.deliver(self.simulation.in_flight.pop())

    def _fate(self, *attempt):
        self.fate_of[attempt] = self.choose(self.fates)
        self.history.append(f"{attempt} will be {self.fate_of[attempt]}")
        return self.fate_of[attempt]

    def deliver(self, message, crash_after=None):
        """Gives both an input, and returns whether the core made anything of it."""
        self.history.append(f"{name_of(message)}, crash after {crash_after}")
        known = len(self.simulation.journal)
        self.simulation.deliver(message, crash_after)
        new = self.simulation.journal[known:]
        self.delivered.append(message)
        if crash_after is None:
            self._tell_model(message)
        for event in new:
            if crash_after is not None:  # Only what was committed before the crash has happened.
                self._tell_model(event)
            self._note(event)
        self.model.waits_ended()
        if crash_after is None:
            self._compare()
        return bool(new)

    def command(self, kind):
        self.simulation.command(kind)
        self.deliver(self.simulation.in_flight.pop())

    def let_time_pass(self):
        """Delivers timers until one has an effect, which the model has said that one must."""
        for _ in range(100):
            assert self.simulation.timers, ["a timer is missing", *self.history]
            if self.deliver(self.simulation.timers.pop(0)):
                return
        raise AssertionError(["no timer has an effect", *self.history])

    @property
    def awaits_time(self):
        return self.model.awaits_deadline or self.model.awaits_backoff

    def finish(self):
        """Ends the run, by cancels if its tasks hang. A retry must then bring it to success."""
        self.choose = lambda options: "ok"
        for _ in range(2):
            while self.simulation.in_flight or self.model.state == "running":
                if self.simulation.in_flight:
                    self.deliver(self.simulation.in_flight.pop(0))
                elif self.awaits_time:
                    self.let_time_pass()
                else:
                    assert self.model.cancels < 2, ["the run hangs", *self.history]
                    self.command(events.RunCancelRequested)
            self.command(events.RunRetryRequested)
        assert self.state == "succeeded", self.history

    def _tell_model(self, message):
        model, attempt = self.model, name_of(message)[1:]
        match message.type:
            case "Compilation" | "RunCompiled":
                model.compiled()
            case "RunCancelRequested":
                model.cancel(message.command_id)
            case "RunRetryRequested" | "RunResumed":
                model.retry(message.command_id)
            case "NodeStarted":
                model.started(*attempt)
            case "NodeSucceeded" | "NodeFailed":
                if message.started_at:
                    model.started(*attempt)
                model.ended(*attempt, has_succeeded=message.type == "NodeSucceeded")
            case "FailureJudged":
                model.judged(*attempt, self.fate_of[attempt])

    def _note(self, event):
        """The model has no clock, so it learns from the journal which wait has ended."""
        attempt = name_of(event)[1:]
        match event.type:
            case "DeadlineReached":
                self.model.deadline()
            case "RetryRequested":
                self.model.backoff_over(*attempt)
            case "NodeScheduled":
                assert attempt not in self.attempts, self.history
                self.attempts[attempt] = next(iter(event.inputs.values()), None)
            case "NodeStopRequested":
                self.stops.add(attempt)
            case "NodeFinished":
                self.nodes[event.node_id] = event.state
            case "RunResumed":
                self.state = "running"
            case "RunSucceeded" | "RunCancelled":
                self.state = event.type.removeprefix("Run").lower()
            case "RunFailed":
                self.state = "failed"
                is_overdue = event.cause.rule == "run-deadline"
                self.cause = "deadline" if is_overdue else event.cause.node_id

    def _compare(self):
        model = self.model
        core = {"state": self.state, "attempts": self.attempts, "stops": self.stops}
        expected = {"state": model.state, "attempts": model.attempts, "stops": model.stops}
        if model.state != "running" and model.is_compiled:
            core["nodes"] = self.nodes
            expected["nodes"] = {name: task.state for name, task in model.tasks.items()}
        if model.state == "failed":
            core["cause"], expected["cause"] = self.cause, model.causes[0]
        assert core == expected, "\n".join(self.history)


def name_of(message):
    return message.type, getattr(message, "node_id", None), getattr(message, "attempt", None)


def every_way(play):
    """Calls `play(choose)` once for each series of choices that it can make. Returns how often."""
    pending, count = [[]], 0
    while pending:
        given, made = pending.pop(), []

        def choose(options, given=given, made=made):
            if len(made) < len(given):
                made.append(given[len(made)])
            else:
                pending.extend([*made, other] for other in range(1, len(options)))
                made.append(0)
            return options[made[-1]]

        play(choose)
        count += 1
    return count


@pytest.mark.parametrize("name", SMALL)
def test_every_order_on_a_small_pipeline(name):
    tasks, deadline = SMALL[name]
    plan, length = plan_of(tasks, deadline), 6 if scale.SCALE == 1 else 4
    length -= name == "side-by-side"  # It has the most moves to choose from.

    def play(choose):
        pair = Pair(tasks, plan, choose, ["ok", "user", "hang"])
        in_flight, model = pair.simulation.in_flight, pair.model
        pair.deliver(in_flight.pop())  # The plan.
        for _ in range(length):
            # When a start is reported matters little, and the random orders below vary that.
            while starts := [n for n, each in enumerate(in_flight) if each.type == "NodeStarted"]:
                pair.deliver(in_flight.pop(starts[0]))
            moves = [*range(len(in_flight))]
            moves += ["time"] * pair.awaits_time
            moves += [events.RunCancelRequested] * (model.state == "running" and model.cancels < 2)
            moves += [events.RunRetryRequested] * (model.state in ("failed", "cancelled"))
            if not moves:
                break
            if isinstance(move := choose(moves), int):
                pair.deliver(in_flight.pop(move))
            elif move == "time":
                pair.let_time_pass()
            else:
                pair.command(move)
        pair.finish()

    print(f"{every_way(play)} orders of {length} steps")


@st.composite
def pipelines(draw):
    tasks = []
    for final, count in ((False, draw(st.integers(1, 5))), (True, draw(st.integers(0, 2)))):
        names = [f"{'f' if final else 't'}{number}" for number in range(count)]
        for number, name in enumerate(names):
            after = tuple(other for other in names[:number] if draw(st.booleans()))
            tasks.append(Task(name, after, draw(st.integers(0, 2)), draw(st.integers(0, 1)), final))
    return tasks, draw(st.sampled_from([SOON, 2.5 * BACKOFF, LATE]))


# Shrinking takes minutes and gains little, because the order comes from one random seed.
@settings(max_examples=int(300 * scale.SCALE), phases=[Phase.generate])
@given(pipelines(), st.randoms(use_true_random=True))
def test_random_orders_with_duplicates_and_crashes(pipeline, rng):
    tasks, deadline = pipeline
    fates = ["ok", "ok", "ok", "user", "user", "system", "fatal", "hang"]
    pair = Pair(tasks, plan_of(tasks, deadline), rng.choice, fates)
    simulation = pair.simulation
    moves = {"deliver": 14, "crash": 3, "repeat": 3, "time": 1, "cancel": 1, "retry": 2}
    for move in rng.choices(list(moves), list(moves.values()), k=80):
        pool = {"repeat": list(pair.delivered), "time": simulation.timers}.get(
            move, simulation.in_flight
        )
        if move in ("cancel", "retry"):
            simulation.command(
                events.RunCancelRequested if move == "cancel" else events.RunRetryRequested
            )
        elif pool:
            message = pool.pop(0 if move == "time" else rng.randrange(len(pool)))
            crashes = move == "crash" or (move == "time" and rng.random() < 0.2)
            pair.deliver(message, rng.randrange(4) if crashes else None)
    pair.finish()
