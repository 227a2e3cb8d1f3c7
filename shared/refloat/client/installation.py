"""What is known of an installation and not of a run: its health, and who uses its pools."""

from collections.abc import Iterable

from refloat.bus.discovery import Finding
from refloat.common.model import Json, Model
from refloat.protocol.pools import Ticket


class Diagnosis(Model):
    ok: bool
    findings: list[Finding]
    dead_letters: list[Json]
    """The newest of them."""
    dead_letter_count: int


class PoolUser(Model):
    """A node that holds some of a pool, or stands in line for it."""

    run_id: str
    node_id: str
    units: int
    priority: int


class Pool(Model):
    name: str
    holders: list[PoolUser]
    waiters: list[PoolUser]
    """By priority, and then by age. Only the first few of each run's nodes stand in line."""


def pools_of(tickets: Iterable[Ticket]) -> list[Pool]:
    pools: dict[str, Pool] = {}
    # The others have been refused, and their nodes are about to fail.
    active = (each for each in tickets if each.holds or each.state == "waiting")
    for ticket in sorted(active, key=lambda each: -each.priority):
        for name, units, _ in ticket.portions:
            if name not in pools:
                pools[name] = Pool(name=name, holders=[], waiters=[])
            user = PoolUser(
                run_id=ticket.run_id, node_id=ticket.node_id, units=units, priority=ticket.priority
            )
            (pools[name].holders if ticket.holds else pools[name].waiters).append(user)
    return [pools[name] for name in sorted(pools)]
