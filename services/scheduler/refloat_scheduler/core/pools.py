"""A run's side of pools: which of its nodes hold or want one. protocol/pools.py has the other side.

A node asks once its conditions hold and it has no result to keep. It holds its pools until it ends
or fails, so a backoff holds none, unless the node uses them `across_retries`.
"""

from collections import Counter
from datetime import datetime
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.plan.terms import evaluate
from refloat.protocol.events import Event, Facts, NodeFailed
from refloat.protocol.internal import PoolAnswered, PoolWanted
from refloat.protocol.node_ids import ancestors
from refloat.protocol.pools import Portion, Ticket
from refloat_scheduler.core.state import NodeState, RunState
from refloat_scheduler.core.transitions import Phase

_IN_LINE: Final = 8
"""How many of a run's nodes stand in line for the same pools. The others wait their turn in the
run, which keeps the ledger small.
"""
_NAME_CHARS: Final = 256
_REFUSALS: Final = {
    "too_large": "PoolTooSmall",
    "deadlocked": "PoolDeadlock",
    "outdated": "PreviousOutdated",
}


def request(node: NodeState, scope: dict[str, Json]) -> PoolWanted:
    portions: dict[str, Portion] = {}
    for use in node.spec.pools:
        name = evaluate(use.name, scope)
        if not isinstance(name, str) or not 0 < len(name) <= _NAME_CHARS:
            fix = f"Give it text of up to {_NAME_CHARS} characters."
            raise Invalid(f"{quote(name)} is not the name of a pool", fix)
        portions[name] = Portion(name, use.units, use.size)
    return PoolWanted(
        node_id=node.id, attempt=node.attempt.number, portions=list(portions.values())
    )


def answer_for(ticket: Ticket, now: datetime) -> PoolAnswered:
    """The report that tells a run what has become of its ticket."""
    fields = {"attempt": 0, "time": now, "wanted_seq": ticket.seq, "answer": ticket.state}
    return PoolAnswered.model_validate(ticket._asdict() | fields | {"seq": 0})


def decide(run: RunState, node: NodeState, answer: PoolAnswered) -> list[Event]:
    if node.phase is not Phase.IN_LINE or run.pool_users[node.id].seq != answer.wanted_seq:
        return []
    if answer.answer == "granted":
        return [answer.model_copy(update={"attempt": node.attempt.number})]
    facts = Facts(stage="prepare", reason=_REFUSALS[answer.answer], message=answer.reason)
    number = node.attempt.number + 1
    return [NodeFailed(node_id=node.id, attempt=number, finished_at=answer.time, facts=facts)]


def tickets_of(run: RunState) -> list[Ticket]:
    """The tickets that the ledger should have for this run."""
    summary, tickets = run.summary, list[Ticket]()
    in_line = Counter[tuple[tuple[Portion, ...], str | None]]()
    for node_id, wanted in run.pool_users.items():
        portions, waits = tuple(wanted.portions), run.nodes[node_id].phase is Phase.IN_LINE
        holder = next((each for each in ancestors(node_id) if each in run.pool_users), None)
        in_line[portions, holder] += waits
        if not waits or in_line[portions, holder] <= _IN_LINE:
            about = summary.run_id, summary.run_uid, node_id, wanted.seq
            ticket = Ticket(*about, portions, summary.priority, holder is not None)
            tickets.append(ticket if waits else ticket._replace(state="held"))
    if held := run.challenge:
        about = summary.run_id, summary.run_uid, held.node_id, held.seq
        tickets.append(Ticket(*about, tuple(held.portions), summary.priority, state="held"))
    return tickets
