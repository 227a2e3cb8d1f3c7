"""Publishes the work that commits imply. Publishing the same work twice is harmless."""

import asyncio

from pydantic_core import to_json

from refloat.bus.claims import Claims
from refloat.bus.connection import Bus
from refloat.bus.run_index import RunIndex
from refloat.common.model import utc_now
from refloat.protocol import events, internal
from refloat.protocol.attempt_names import attempt_names
from refloat.runs.models import RunSummary
from refloat_scheduler.core.work import Work
from refloat_scheduler.deletion import purge
from refloat_scheduler.status_publisher import StatusPublisher


class Outbox:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._claims, self._index = bus, Claims(bus), RunIndex(bus)
        self.status = StatusPublisher(bus)

    async def publish(self, run: RunSummary, work: list[tuple[int, Work]]) -> None:
        """Return once the streams have acknowledged all of it. Each piece has its event's seq."""
        receipts, chores, summary = [], list[Work](), None
        for seq, piece in work:
            if isinstance(piece, RunSummary):
                summary = piece
            elif subject := self._subject_for(run, piece):
                data = await self._bus.encode(piece)
                receipts.append(
                    await self._bus.post(subject, data, message_id=f"{run.run_uid}.{seq}")
                )
            else:
                chores.append(piece)
        if summary:
            await self._index.put(summary)
        doing = (self._do(run, chore) for chore in chores)
        for result in await asyncio.gather(*doing, return_exceptions=True) if chores else ():
            if isinstance(result, BaseException):
                raise result
        for receipt in receipts:
            await receipt

    def _subject_for(self, run: RunSummary, work: Work) -> str | None:
        """None for what the scheduler does itself."""
        topology = self._bus.topology
        match work:
            case internal.AttemptRequest() | internal.RemovalRequested():
                return topology.attempts(run.backend, run.run_id).subject
            case internal.CompileRequest():
                return topology.compile.subject
            case internal.VerdictRequest():
                return topology.verdicts.subject
            case internal.ProposalRequest():
                return topology.proposals.subject
            case internal.Timer():
                return topology.timers.subject
        return None

    async def _do(self, run: RunSummary, chore: Work) -> None:
        match chore:
            case internal.NodeStopRequested():
                await self._stop(chore)
            case internal.Deletion():
                await purge(self._bus, run)
            case _:
                raise TypeError(f"nobody is there to do a {type(chore).__name__}")

    async def _stop(self, stop: internal.NodeStopRequested) -> None:
        """Mark the claim, which is what counts. Telling its holder only saves time."""
        key = attempt_names(stop).key
        claim = await self._claims.stop(key)
        if claim and claim.state == "withdrawn":
            # No executor has it, so none is needed to end it.
            outcome = events.NodeFailed(
                **stop.model_dump(include={"run_id", "run_uid", "node_id", "attempt"}),
                finished_at=utc_now(),
                facts=events.Facts(stage="prepare", reason="Stopped"),
            )
            await self._bus.report(outcome, f"{key}.outcome")
        elif claim and claim.holder:
            subject = self._bus.topology.executor(claim.holder.executor, "stop")
            await self._bus.nc.publish(subject, to_json(stop))
