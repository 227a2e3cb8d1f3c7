"""Who holds the pools and who waits for them, and the rule by which they are handed out.

A node that needs pools has a ticket. The tickets of all runs form one list, in order of arrival. So
a node gets all its pools or none, and a circle of nodes that wait for each other can be seen.
Nothing here does I/O. bus/pool_ledger.py stores the list.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Final, Literal, NamedTuple

from refloat.common.problems import count
from refloat.protocol.node_ids import is_inside

MAX_TICKETS: Final = 10_000
"""The list is one message on the bus, and is gone through for each change."""
_NAMED: Final = 3


class Portion(NamedTuple):
    """How much of one pool a node needs."""

    pool: str
    units: int
    size: int | None = None
    """The pool's size if the pipeline states it, as for a mutex, and not the operator."""


class Ticket(NamedTuple):
    run_id: str
    run_uid: str
    node_id: str
    seq: int
    """That of the event with which the node asked."""
    portions: tuple[Portion, ...]
    priority: int = 0
    is_nested: bool = False
    """Whether a group around the node holds a pool meanwhile."""
    state: Literal["waiting", "granted", "held", "too_large", "deadlocked"] = "waiting"
    """A ticket is `granted`, or refused in one of two ways, until its run has journalled that."""
    reason: str = ""

    @property
    def holds(self) -> bool:
        return self.state in ("granted", "held")

    @property
    def is_news(self) -> bool:
        """Whether its run has yet to hear of its state."""
        return self.state not in ("waiting", "held")


def with_run(tickets: list[Ticket], run_id: str, wanted: Iterable[Ticket]) -> list[Ticket]:
    """Make a run's tickets those that its journal implies. Each keeps its place and its answer."""
    new = {each[:5]: each for each in wanted}
    result = []
    for old in tickets:
        if old.run_id != run_id:
            result.append(old)
        elif ticket := new.pop(old[:5], None):
            is_answered = ticket.state == "waiting" and old.is_news
            result.append(old if is_answered else ticket)
    for ticket in new.values():
        if len(result) >= MAX_TICKETS and ticket.state == "waiting":
            reason = f"{MAX_TICKETS:,} tasks are in line for pools already"
            ticket = ticket._replace(state="too_large", reason=reason)
        result.append(ticket)
    return result


def hand_out(tickets: list[Ticket], sizes: Mapping[str, int]) -> list[Ticket]:
    """Grant what fits, and refuse what never will.

    A ticket that does not fit keeps those behind it out of its pools, or small ones would pass a
    large one for ever. A nested ticket is not kept out, because what its group holds comes free
    only after it.
    """
    tickets, used, closed = list(tickets), _used(tickets), set[str]()
    for position in _line(tickets):
        ticket = tickets[position]
        pools = [each.pool for each in ticket.portions]
        if reason := _why_too_large(ticket, sizes):
            tickets[position] = ticket._replace(state="too_large", reason=reason)
        elif _fits(ticket, used, sizes) and (ticket.is_nested or closed.isdisjoint(pools)):
            tickets[position] = ticket._replace(state="granted")
            used.update({each.pool: each.units for each in ticket.portions})
        else:
            closed.update(pools)
    while circle := _deadlocked(tickets, sizes):
        last = circle[-1]
        reason = f"it is {waiting_for(last.portions, tickets)}, which cannot end before it does"
        tickets[tickets.index(last)] = last._replace(state="deadlocked", reason=reason)
    return tickets


def waiting_for(portions: Iterable[Portion], tickets: Iterable[Ticket] = ()) -> str:
    """Say for people which pools a node waits for, and who holds them."""
    pools = [each.pool for each in portions]
    holders = [
        f"{each.node_id} of run {each.run_id}"
        for each in tickets
        if each.holds and any(portion.pool in pools for portion in each.portions)
    ]
    more = f" and {len(holders) - _NAMED} more" if len(holders) > _NAMED else ""
    held = f", held by {', '.join(holders[:_NAMED])}{more}" if holders else ""
    return f"waiting for the pool {' and the pool '.join(pools)}{held}"


def _line(tickets: list[Ticket]) -> list[int]:
    """The positions of the waiting tickets: by priority, then fairly among runs, then by age."""
    ahead = Counter((t.run_id, t.portions[0].pool) for t in tickets if t.holds)
    ranks = []
    for position, ticket in enumerate(tickets):
        if ticket.state == "waiting":
            key = ticket.run_id, ticket.portions[0].pool
            ranks.append((not ticket.is_nested, -ticket.priority, ahead[key], position))
            ahead[key] += 1
    return [rank[-1] for rank in sorted(ranks)]


def _used(tickets: Iterable[Ticket]) -> Counter[str]:
    used = Counter[str]()
    for portion in (portion for each in tickets if each.holds for portion in each.portions):
        used[portion.pool] += portion.units
    return used


def _size(portion: Portion, sizes: Mapping[str, int]) -> int:
    return sizes.get(portion.pool, 0) if portion.size is None else portion.size


def _fits(ticket: Ticket, used: Counter[str], sizes: Mapping[str, int]) -> bool:
    return all(used[each.pool] + each.units <= _size(each, sizes) for each in ticket.portions)


def _why_too_large(ticket: Ticket, sizes: Mapping[str, int]) -> str:
    for portion in ticket.portions:
        if portion.size is None and portion.pool not in sizes:
            return f"the operator's file has no pool {portion.pool}"
        if portion.units > (size := _size(portion, sizes)):
            units = count(portion.units, "unit")
            return f"it needs {units} of the pool {portion.pool}, which has {size}"
    return ""


def _deadlocked(tickets: list[Ticket], sizes: Mapping[str, int]) -> list[Ticket]:
    """The nested tickets that would not fit even after every holder that can end has ended."""
    blocked = [each for each in tickets if each.state == "waiting" and each.is_nested]
    while blocked:
        used = _used(
            holder
            for holder in tickets
            if holder.holds
            and any(
                b.run_id == holder.run_id and is_inside(b.node_id, holder.node_id) for b in blocked
            )
        )
        still = [each for each in blocked if not _fits(each, used, sizes)]
        if len(still) == len(blocked):
            break
        blocked = still
    return blocked
