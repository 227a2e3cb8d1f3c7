"""Decides which events an input causes.

Any input may arrive twice, late or out of order. Each report names its attempt, and is accepted
only if that is the node's current attempt and the node is in the right phase. Otherwise it causes
no events. A command that cannot apply raises Refused.
"""

from typing import Any, Final

from refloat.common.errors import Refused
from refloat.common.problems import Problem
from refloat.protocol import events, internal
from refloat.protocol.commands import no_such_run
from refloat.protocol.events import Command, Event, NodeEvent, Revision, StopCause
from refloat_scheduler.core import challenges, gates, generated, pools
from refloat_scheduler.core.early_stopping import in_order, why_to_stop
from refloat_scheduler.core.resume import decide_retry
from refloat_scheduler.core.state import NodeState, RunState
from refloat_scheduler.core.transitions import Phase

_CONTENT: Final = [
    name
    for name in events.RunSubmitted.model_fields
    if name not in Command.model_fields and name not in ("local", "git")
]
"""The fields that say what a submission runs. `local` and `git` say where it came from."""


def decide(run: RunState, message: Event) -> list[Event]:
    """Return the events to commit, which is usually the input itself or nothing."""
    if isinstance(message, Command):
        return _decide_command(run, message)
    if message.run_uid != run.summary.run_uid:
        return []
    if isinstance(message, internal.Compilation):
        return _decide_compilation(run, message)
    if run.summary.finished:
        return []
    if isinstance(message, internal.DeadLettered):
        return _decide_dead_letter(run, message)
    if isinstance(message, internal.DeadlineReached):
        due = message.epoch == run.summary.epoch and run.root and run.root.unfinished
        return [message] if due and not run.halt else []
    if not isinstance(message, NodeEvent):
        return []
    node = run.nodes.get(message.node_id)
    if node and isinstance(message, internal.PoolAnswered):  # Its `wanted_seq` identifies it.
        return pools.decide(run, node, message)
    if node is None or message.attempt != node.attempt.number:
        return []
    match node.phase, message:
        case _, internal.LeftoverRemoved() if node.id in run.removing:
            return [message]
        case Phase.ATTEMPTING, events.NodeSucceeded() | events.NodeFailed():
            return _decide_outcome(node, message)
        case Phase.ATTEMPTING, events.NodeStarted() if not node.attempt.started:
            return [message]
        case Phase.ATTEMPTING, internal.NodeMeasured() if node.trial and not run.halts(node):
            return _decide_measurement(node, node.trial, message)
        case Phase.OPEN, internal.TrialsProposed() if node.inner and (search := node.inner.search):
            return [message] if search.wanted and search.wanted.seq == message.wanted_seq else []
        case Phase.COMPILING, internal.GraphCompiled() if node.wanted:
            return (
                [generated.answer(node, message)] if node.wanted.seq == message.wanted_seq else []
            )
        case Phase.ATTEMPTING, internal.TimeoutReached() if node.attempt.stop is None:
            is_current = message.resumed_seq == node.attempt.resumed_seq
            return [_stop(node, "timeout")] if is_current and not node.attempt.is_suspended else []
        case Phase.ATTEMPTING, _ if node.attempt.stop is None:
            return _decide_waiting(node, message)
        case Phase.JUDGING, events.FailureJudged() if (
            message.judged_seq == node.attempt.unjudged_seq
        ):
            return [message]
        case Phase.AT_GATE, internal.GateDue() if node.gate and not run.halts(node):
            return [gates.close(node, "timed_out" if node.gate.times_out else "elapsed")]
        case Phase.BACKING_OFF, events.RetryRequested():
            return [message]
    return []


def _decide_outcome(node: NodeState, outcome: events.AttemptEnded) -> list[Event]:
    attempt, decided = node.attempt, list[Event]()
    if outcome.identity:
        # If a journal loses its end, an attempt's number is given out again, perhaps for other
        # inputs. The outcome of the forgotten attempt must not pass for that of the new one.
        if outcome.identity != attempt.identity:
            return []
        outcome = outcome.model_copy(update={"identity": ""})
    if outcome.started_at and not attempt.started:  # NodeStarted was left out or is late.
        decided.append(
            events.NodeStarted(
                node_id=node.id,
                attempt=attempt.number,
                started_at=outcome.started_at,
                executor=outcome.executor,
            )
        )
    if isinstance(outcome, events.NodeFailed) and attempt.stop:
        # The executor knows only that it was told to stop, so the scheduler adds the reason.
        facts = attempt.waiting if attempt.stop == "wait" and attempt.waiting else outcome.facts
        facts = facts.model_copy(
            update={"stopped": attempt.stop, "log_tail": outcome.facts.log_tail}
        )
        if attempt.stop == "timeout" and attempt.waiting:
            facts.message = f"it was held up: {attempt.waiting.message or attempt.waiting.reason}"
        outcome = outcome.model_copy(update={"facts": facts})
    return [*decided, outcome]


def _decide_measurement(
    node: NodeState, trial: NodeState, measured: internal.NodeMeasured
) -> list[Event]:
    """Record a running trial's new metrics, and stop the trial if they are poor enough."""
    objective_values = node.attempt.objective_values | dict(
        enumerate(measured.values, measured.offset)
    )
    decided: list[Event] = (
        [measured] if len(objective_values) > len(node.attempt.objective_values) else []
    )
    if reason := why_to_stop(trial, in_order(objective_values)):
        decided.append(
            internal.TrialStopped(node_id=trial.id, attempt=trial.attempt.number, reason=reason)
        )
    return decided


def _decide_waiting(node: NodeState, message: NodeEvent) -> list[Event]:
    """Handle the messages about an attempt that is held up, for example by a full quota."""
    attempt = node.attempt
    match message:
        case events.NodeWaiting() | internal.NodeUnblocked():
            late = attempt.observed_at is not None and message.observed_at <= attempt.observed_at
            same = isinstance(message, events.NodeWaiting) and message.facts == attempt.waiting
            return [] if late or same else [message]
        case events.FailureJudged(deadline=deadline) if deadline is not None:
            if message.judged_seq == attempt.unjudged_seq and message.rule != attempt.wait_rule:
                deadline = attempt.deadlines.get(message.rule, deadline)
                return [message.model_copy(update={"deadline": deadline})]
        case internal.WaitExpired() if message.judged_seq >= attempt.reset_seq:
            if message.rule == attempt.wait_rule or message.judged_seq == attempt.unjudged_seq:
                return [_stop(node, "wait")]
    return []


def _decide_dead_letter(run: RunState, letter: internal.DeadLettered) -> list[Event]:
    """Fail whatever was waiting for the message that has been set aside."""
    if run.submission is None:
        return []
    text = f"its {letter.kind} message could not be handled: {letter.reason}"
    if run.plan is None and letter.kind in ("CompileRequest", "Compilation"):
        problem = Problem(path="", message=text, fix=internal.DEAD_LETTER_ADVICE)
        return [events.RunRejected(problems=[problem])]
    node = run.nodes.get(letter.node_id or "")
    if node is None or letter.attempt != node.attempt.number:
        return []
    about: dict[str, Any] = {"node_id": node.id, "attempt": letter.attempt}
    search = node.inner and node.inner.search
    if node.id in run.removing:  # The object stays in the cluster, which is better than a hang.
        return [internal.LeftoverRemoved(**about)]
    if node.phase is Phase.COMPILING and letter.kind in ("GraphRequest", "GraphCompiled"):
        return [
            generated.failure(
                node, events.Facts(stage="prepare", reason="DeadLetter", message=text)
            )
        ]
    if node.phase is Phase.ATTEMPTING:
        facts = events.Facts(stage="run", reason="DeadLetter", message=text)
        return [events.NodeFailed(**about, finished_at=letter.time, facts=facts)]
    if node.phase is Phase.JUDGING and letter.kind in ("VerdictRequest", "FailureJudged"):
        # The retry service cannot be asked, because that is what has just failed.
        verdict = events.FailureJudged(
            **about,
            judged_seq=node.attempt.unjudged_seq or 0,
            verdict="fatal",
            rule="dead-letter",
            message=f"it failed, and then {text}",
            advice=internal.DEAD_LETTER_ADVICE,
            evidence="",
        )
        return [verdict]
    if node.phase is Phase.OPEN and search and search.wanted:
        return [
            internal.TrialsProposed(**about, wanted_seq=search.wanted.seq, points=[], error=text)
        ]
    return []


def _stop(node: NodeState, cause: StopCause) -> Event:
    return internal.NodeStopRequested(node_id=node.id, attempt=node.attempt.number, cause=cause)


def _decide_compilation(run: RunState, done: internal.Compilation) -> list[Event]:
    """Handle the compiler's answer to a submission, or the checked result of a resume."""
    if done.revising and (retry := done.revising.retry):
        if not is_new(run, retry):
            return []
        if done.plan is None or done.problems:
            what = "the fix does not compile" if retry.revises else "it cannot be resumed here"
            message = f"{what}, so run {retry.run_id} is as it was"
            raise Refused("invalid", message, done.problems)
        revision = Revision(submission=done.revising.submission, plan=done.plan, params=done.params)
        is_revised = (
            retry.revises or done.params != run.params or challenges.looks_again(run, retry)
        )
        return [decide_retry(run, retry, revision if is_revised else None, done.broken)]
    if run.plan is not None or run.summary.finished:
        return []
    if done.plan is None or done.problems:
        return [events.RunRejected(problems=done.problems, name=done.name)]
    return [internal.RunCompiled(plan=done.plan, params=done.params)]


def is_new(run: RunState, command: Command) -> bool:
    """Return False if this command has been applied already.

    Raises Refused if the run does not exist, or is not in the epoch that the command names.
    """
    # A delete by retention names the run's uid too, because a new run may have the id by now.
    is_other = command.run_uid not in ("", run.summary.run_uid)
    if run.submission is None or is_other or not command.is_for(run.summary.project):
        raise no_such_run(run.summary.run_id)
    if (used_for := run.command_types.get(command.command_id or "", command.type)) != command.type:
        raise Refused("conflict", f"command_id: it was used for a {used_for}. Choose a new one.")
    if command.command_id in run.commands:
        return False
    _check_epoch(run, command)
    return True


def _decide_command(run: RunState, command: Command) -> list[Event]:
    summary = run.summary
    if isinstance(command, events.RunSubmitted):
        return _decide_submission(run, command)
    if not is_new(run, command):
        return []
    if isinstance(command, events.RunRetryRequested):
        return [decide_retry(run, command, None)]
    if isinstance(command, events.ApprovalAnswered):
        return [gates.answer(run, command)]
    if isinstance(command, events.RunDeleteRequested):
        if not summary.finished:
            raise Refused(
                "not_finished", f"run {summary.run_id} is still {summary.state}. Cancel it first."
            )
        return [command]
    if summary.finished:
        raise Refused("finished", f"run {summary.run_id} has already ended: {summary.state}")
    return [command]


def _decide_submission(run: RunState, command: events.RunSubmitted) -> list[Event]:
    """Accept a new run. An id that is in use is accepted only for the same content."""
    first = run.submission
    if first is None:
        _check_epoch(run, command)
        return [command]
    if command.chosen_project != run.summary.project:
        raise Refused("conflict", f"the id {first.run_id} is taken. Use another.")
    if command.pipeline and command.command_id in run.commands:
        return []  # By now `latest` may be another version.
    differing = [name for name in _CONTENT if getattr(command, name) != getattr(first, name)]
    if differing:
        raise Refused(
            "conflict",
            f"run {first.run_id} already exists, and differs in its {' and '.join(differing)}. "
            "Use another id.",
        )
    return []


def _check_epoch(run: RunState, command: Command) -> None:
    if command.if_epoch not in (None, run.summary.epoch):
        message = f"run {command.run_id} is in epoch {run.summary.epoch}, not {command.if_epoch}"
        raise Refused("wrong_epoch", message)
