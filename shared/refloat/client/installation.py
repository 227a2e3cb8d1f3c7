"""Questions about an installation and not about a run: its health, its pools and its cluster."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Final

from refloat.bus import discovery
from refloat.bus.catalog import stored_source
from refloat.bus.connect import not_permitted
from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.pool_ledger import PoolLedger
from refloat.client import stored_versions
from refloat.client.bus_errors import call_bus
from refloat.client.loading import Loaded
from refloat.common.errors import Unreachable
from refloat.common.model import Json, Model
from refloat.config.settings import Settings
from refloat.protocol.internal import Compilation
from refloat.runs.models import RunSummary
from refloat.service import doctor

_DRY_RUN_TIMEOUT: Final = 45
_DEAD_LETTERS_SHOWN: Final = 20


class Diagnosis(Model):
    ok: bool
    findings: list[discovery.Finding]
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


class Installation:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    async def diagnose(
        self, settings: Settings, has_executor: Callable[[RunSummary], bool] = lambda _: True
    ) -> Diagnosis:
        findings = await doctor.examine(self._bus, settings, has_executor)
        total, letters = await doctor.dead_letters(self._bus, _DEAD_LETTERS_SHOWN)
        ok = all(finding.ok for finding in findings)
        return Diagnosis(ok=ok, findings=findings, dead_letters=letters, dead_letter_count=total)

    async def absences(self, roles: Iterable[str]) -> list[str]:
        """A message for each of these services that is not running. Raises Unreachable."""
        with suppress(*BUS_ERRORS):
            if self._bus.nc.is_connected:
                down = [role for role in roles if not await discovery.any_replica(self._bus, role)]
                if down and (denied := not_permitted(self._bus)):
                    return [denied]
                return list(map(discovery.not_running_message, down))
        raise Unreachable("the bus does not answer")

    async def pools(self) -> list[Pool]:
        """The pools that some node holds or waits for, by name."""
        tickets, _ = await call_bus(self._bus, PoolLedger(self._bus).read)
        pools: dict[str, Pool] = {}
        # The others have been refused, and their nodes are about to fail.
        active = (each for each in tickets if each.holds or each.state == "waiting")
        for ticket in sorted(active, key=lambda each: -each.priority):
            for name, units, _ in ticket.portions:
                if name not in pools:
                    pools[name] = Pool(name=name, holders=[], waiters=[])
                user = PoolUser(
                    run_id=ticket.run_id,
                    node_id=ticket.node_id,
                    units=units,
                    priority=ticket.priority,
                )
                (pools[name].holders if ticket.holds else pools[name].waiters).append(user)
        return [pools[name] for name in sorted(pools)]

    async def look_up(self, question: tuple[str, ...]) -> Json:
        """Have an executor answer one of the compiler's questions about the cluster."""
        return await discovery.look_up(self._bus, question)

    async def stored_source(self, name: str) -> str | None:
        """Answer the compiler's question about a stored pipeline."""
        return await call_bus(self._bus, lambda: stored_source(self._bus, name))

    async def with_stored_versions(self, loaded: Loaded) -> Loaded:
        return await stored_versions.fetch(self._bus, loaded)

    async def dry_run(self, compilation: Compilation) -> Compilation:
        """Have an executor add what the cluster would refuse."""
        bus, subject = self._bus, self._bus.topology.dry_run_requests
        with suppress(*BUS_ERRORS):
            async with bus.blobs.for_check() as check_id:
                request = await bus.encode(compilation.model_copy(update={"run_id": check_id}))
                reply = await bus.nc.request(subject, request, _DRY_RUN_TIMEOUT)
                return Compilation.model_validate(await bus.decode(reply.data))
        raise Unreachable("no executor of the kubernetes back end answered the dry run")
