"""Gates: the nodes that wait for a person's answer or for a time, and run nothing.

`GateReached` begins the wait, and one `GateClosed` ends it, whichever way it ends. All that a
waiting gate has is in the journal, so its run needs no scheduler's memory.
"""

from datetime import datetime, timedelta
from typing import Final

from refloat.common.durations import format_duration, parse_duration
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import Invalid, Problem, quote, suggest
from refloat.common.values import shown, to_text
from refloat.plan.gates import BY, Gate
from refloat.protocol.events import (
    ApprovalAnswered,
    Cause,
    GateClosed,
    GateOutcome,
    GateReached,
)
from refloat.runs.models import no_such_node
from refloat_scheduler.core.state import NodeState, RunState
from refloat_scheduler.core.transitions import Phase

_MESSAGE_CHARS: Final = 10_000


def reach(
    node: NodeState, gate: Gate, inputs: dict[str, Json], identity: str, now: datetime
) -> GateReached:
    """A gate has only its own timeout. One that it inherited would be meant for attempts."""
    duration = parse_duration(to_text(inputs["duration"])) if "duration" in inputs else None
    timeout = node.spec.timeout
    seconds = min((each for each in (duration, timeout) if each is not None), default=None)
    return GateReached(
        node_id=node.id,
        attempt=node.attempt.number + 1,
        waits_for="approval" if gate.approval else "sleep",
        message=shown(inputs.get("message", ""))[:_MESSAGE_CHARS],
        inputs=gate.questions,
        approvers=gate.approvers,
        until=None if seconds is None else now + timedelta(seconds=seconds),
        times_out=seconds != duration,
        identity=identity,
    )


def close(node: NodeState, outcome: GateOutcome) -> GateClosed:
    assert node.gate is not None
    defaults = {name: each.default for name, each in node.gate.inputs.items() if not each.required}
    return GateClosed(
        node_id=node.id,
        attempt=node.gate.attempt,
        waits_for=node.gate.waits_for,
        outcome=outcome,
        outputs=defaults if outcome == "elapsed" else {},
    )


def answer(run: RunState, command: ApprovalAnswered) -> GateClosed:
    """The event for a person's answer. Raises Refused unless the node is waiting for one."""
    node = run.nodes.get(command.node_id)
    if node is None:
        raise no_such_node(command.run_id, command.node_id, run.nodes)
    if not (node.phase is Phase.AT_GATE and node.gate and node.gate.waits_for == "approval"):
        raise Refused("not_waiting", f"{node.id} {_why_not_waiting(run, node)}")
    if run.halts(node):
        raise Refused("not_waiting", f"{node.id} is being cancelled.")
    if not command.by:
        raise Refused("invalid", "by: Field required. Say who answers.")
    named = node.gate.approvers
    if named and command.principals is not None and set(named).isdisjoint(command.principals):
        message = f"only {' or '.join(named)} may answer {node.id}, and {command.by} is not that."
        raise Refused("forbidden", message)
    closed = close(node, "approved" if command.approved else "rejected")
    closed.command_id, closed.by, closed.comment = command.command_id, command.by, command.comment
    if command.approved:
        closed.outputs = _answers(node.gate, command.params) | {BY: command.by}
    elif command.params:
        raise Refused("invalid", "params: a rejection has no values. Leave them out.")
    return closed


def cause_of(node: NodeState, closed: GateClosed) -> Cause:
    """Why a gate has failed. No verdict is asked for, since asking again is for a person to do."""
    if closed.outcome == "rejected":
        rule, comment = "approval-rejected", f": {closed.comment}" if closed.comment else ""
        message, advice = f"{closed.by} rejected it{comment}", "`refloat retry` asks again."
    else:
        rule, waited = "approval-timeout", format_duration(node.spec.timeout or 0)
        message = f"nobody answered within {waited}"
        advice = "`refloat retry` asks again. To allow more time, raise its `timeout`."
    return Cause(verdict="fatal", rule=rule, message=message, advice=advice, node_id=node.id)


def _answers(gate: GateReached, given: dict[str, Json]) -> dict[str, Json]:
    answers, problems = {}, list[Problem]()
    for name in {**gate.inputs, **given}:
        try:
            if name not in gate.inputs:
                fix = suggest(name, gate.inputs, "inputs")
                raise Invalid(f"the approval does not ask for {quote(name)}", fix)
            answers[name] = gate.inputs[name].read(name, given.get(name))
        except Invalid as error:
            problems.append(
                Problem(path=f"params.{name[:100]}", message=error.message, fix=error.fix)
            )
    if problems:
        raise Refused(
            "invalid", f"{gate.node_id} is still waiting, as the answer does not fit", problems[:20]
        )
    return answers


def _why_not_waiting(run: RunState, node: NodeState) -> str:
    if not (isinstance(node.spec.body, Gate) and node.spec.body.approval):
        waiting = (n.id for n in run.nodes.values() if n.gate and n.gate.waits_for == "approval")
        other = next(waiting, None)
        return f"is not an approval.{f' {other} is waiting for one.' if other else ''}"
    if node.outcome is None:
        return "has not been reached yet. Answer it once it is waiting."
    if node.outcome == "succeeded" and BY in node.outputs:
        return f"has been answered: {node.outputs[BY]} approved it."
    return f"is no longer waiting: {node.reason or node.outcome}."
