"""Runs the scheduler's core with the real retry rules and tuner, but with no bus and no executor.

Messages wait in lists, so a test chooses the order of delivery, the duplicates and the crashes.
Time advances by one millisecond for each delivery, and to its due time for a timer.
"""

from collections import Counter
from datetime import UTC, datetime, timedelta

from hypothesis import strategies as st

from refloat.common.errors import Refused
from refloat.config.operator_file import OperatorConfig
from refloat.protocol import events, internal
from refloat.protocol.audit_trail import AuditEntry
from refloat.protocol.events import Facts
from refloat.protocol.pools import hand_out, with_run
from refloat.runs.models import RunSummary
from refloat_retry.judge import judge
from refloat_scheduler import core
from refloat_scheduler.core.pools import answer_for, tickets_of
from refloat_scheduler.core.timers import first_alarm
from refloat_scheduler.core.work import EpochEnd, awaited_work, work_for
from refloat_tuner.propose import answer

FAILURES = {
    "user": Facts(stage="run", reason="Error", exit_code=1),
    "system": Facts(stage="run", reason="PodDeleted"),
    "fatal": Facts(stage="prepare", reason="InvalidSpec"),
}
UNSCHEDULABLE = Facts(stage="start", reason="Unschedulable", message="no room")


def replay(journal):
    """Rebuilds a run's state from its journal, as a scheduler does after a restart."""
    run = core.RunState.empty("r")
    for event in journal:
        # Each event passes through JSON, as it does in a real journal.
        core.apply(run, internal.parse(event.model_dump(mode="json")))
    return run


def snapshot(run):
    """Returns every part of a run's state that a later decision could depend on, for comparison."""

    def frame(of):
        return of and [
            of.scope,
            of.unfinished,
            of.active,
            list(of.queued),
            list(of.causes.items()),
            of.cancelled,
            of.failures,
            list(of.nodes),
            of.items,
            of.search,
        ]

    linked = ("frame", "inner", "dependants", "trial", "parent")
    nodes = {
        node.id: [
            frame(node.inner),
            *(getattr(node, name) for name in node.__slots__ if name not in linked),
        ]
        for node in run.nodes.values()
    }
    agenda = [list(run.ending), list(run.to_stop), list(run.ready), run.unstarted, run.attempting]
    agenda += [run.waiting, awaited_work(run), list(run.granted), run.pool_users]
    agenda += [run.challenge, run.challenged_at]
    return [run.summary, run.commands, run.halt, run.halt_finals, frame(run.root), nodes, agenda]


class Simulation:
    """One simulated run, and the messages around it.

    `fate(node_id, attempt)` says how an attempt goes: "ok", a key of FAILURES, "hang" (it runs
    until it is stopped), "stuck" (its pod is never scheduled) or "late" (its pod is scheduled after
    a wait, and succeeds). `in_flight` holds the messages that have been sent to the scheduler and not
    yet delivered.
    """

    def __init__(self, plan, fate):
        self.plan, self.fate = plan, fate
        self.run = core.RunState.empty("r")
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.journal, self.delivered, self.timers = [], [], []
        self.in_flight = [
            events.RunSubmitted(run_id="r", run_uid="u", source="", command_id="submit")
        ]
        self.hanging, self.ledger = {}, []
        self.claimed = set()
        self.commands = Counter()

    def deliver(self, message, crash_after=None):
        """Gives one message to the core, commits its events and publishes their work.

        With `crash_after`, the scheduler crashes after committing that many of the events. The
        state is rebuilt from the journal, and the message is queued again.
        """
        self.now = max(self.now + timedelta(milliseconds=1), getattr(message, "due", self.now))
        self.delivered.append(message)
        made = []
        try:
            for event in core.handle(self.run, message, self.now):
                made.append((event, work_for(self.run, event)))
        except Refused:
            self.commands["refused"] += 1
        if crash_after is None:
            self.journal += [event for event, _ in made]
            self._publish(work for _, pieces in made for work in pieces)
            self._set_timer()
            self._state_tickets()
            return
        self.run = replay(self.journal)
        for event, _ in made[:crash_after]:
            self.journal.append(event)
            core.apply(self.run, event)
            self._publish(work_for(self.run, event))
        self.in_flight.append(message)  # The message was never acked, so NATS redelivers it.

    def _set_timer(self):
        """`timers` holds the run's one timer, if it has an alarm."""
        alarm = first_alarm(self.run)
        self.timers[:] = [internal.TimerFired(run_id="r", due=alarm[0])] if alarm else []

    def _state_tickets(self):
        """The run has the ledger of pools to itself."""
        before, self.ledger = (
            self.ledger,
            hand_out(with_run(self.ledger, "r", tickets_of(self.run)), {}),
        )
        self.in_flight += (
            answer_for(t, self.now) for t in self.ledger if t.is_news and t not in before
        )

    def command(self, kind, **fields):
        """Queues a user's command."""
        self.commands[kind] += 1
        self.in_flight.append(
            kind(run_id="r", command_id=f"{kind.__name__}-{self.commands[kind]}", **fields)
        )

    def compile(self, request):
        return internal.Compilation(run_id="r", run_uid="u", plan=self.plan)

    def outputs(self, request):
        return {"by": f"{request.node_id}#{request.attempt}"}

    def drain(self):
        """Deliver everything, with timers last."""
        while self.in_flight or self.timers:
            self.deliver((self.in_flight or self.timers).pop(0))

    def _publish(self, pieces):
        for work in pieces:
            match work:
                case internal.CompileRequest():
                    self.in_flight.append(self.compile(work))
                case internal.AttemptRequest():
                    self._execute(work)
                case internal.NodeStopRequested():
                    if about := self.hanging.pop((work.node_id, work.attempt), None):
                        stopped = Facts(stage="run", reason="Stopped")
                        self.in_flight.append(
                            events.NodeFailed(**about, finished_at=self.now, facts=stopped)
                        )
                case internal.VerdictRequest():
                    self.in_flight.append(judge(work, OperatorConfig()))
                case internal.ProposalRequest():
                    self.in_flight.append(answer(work))
                case _:
                    assert isinstance(work, RunSummary | EpochEnd | events.GateReached | AuditEntry)

    def _execute(self, request):
        key = (request.node_id, request.attempt)
        if key in self.claimed:
            return
        self.claimed.add(key)
        about = request.model_dump(include={"run_id", "run_uid", "node_id", "attempt"})
        fate = self.fate(*key)
        if fate in ("stuck", "late"):
            self.in_flight.append(
                events.NodeWaiting(**about, observed_at=self.now, facts=UNSCHEDULABLE)
            )
        if fate == "late":
            self.in_flight.append(
                internal.NodeUnblocked(**about, observed_at=self.now + timedelta(seconds=1))
            )
        if fate != "stuck":
            self.in_flight.append(events.NodeStarted(**about, started_at=self.now))
        ended = {**about, "started_at": self.now, "finished_at": self.now}
        if fate in ("stuck", "hang"):
            self.hanging[key] = about
        elif fate in FAILURES:
            self.in_flight.append(events.NodeFailed(**ended, facts=FAILURES[fate]))
        else:
            self.in_flight.append(events.NodeSucceeded(**ended, outputs=self.outputs(request)))


def deliver_at_random(simulation, data, actions):
    """Takes random actions from `actions`, and then delivers everything that is left.

    An action delivers any waiting message ("deliver") or timer ("timer"), repeats a message that
    was delivered before ("repeat"), crashes in the middle of a commit ("crash"), sends a command
    ("cancel", "retry"), or is a function to call.
    """
    for action in data.draw(st.lists(st.sampled_from(actions), min_size=20, max_size=120)):
        pool = {"repeat": list(simulation.delivered), "timer": simulation.timers}.get(
            action, simulation.in_flight
        )
        if action == "cancel":
            simulation.command(events.RunCancelRequested)
        elif action == "retry":
            simulation.command(events.RunRetryRequested)
        elif callable(action):
            action()
        elif pool:
            message = pool.pop(data.draw(st.integers(0, len(pool) - 1)))
            simulation.deliver(message, data.draw(st.integers(0, 3)) if action == "crash" else None)
    simulation.drain()
