"""Publishes the work that commits imply. Publishing the same work twice is harmless."""

import asyncio

from pydantic_core import to_json

from refloat import events, messages
from refloat.bus.claims import Claims
from refloat.bus.connection import Bus
from refloat.bus.index import Index
from refloat.model import utc_now
from refloat.names import attempt_names
from refloat.results import RunSummary
from refloat_scheduler.core.work import Work
from refloat_scheduler.deletion import purge


class Outbox:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._claims, self._index = bus, Claims(bus), Index(bus)

    async def publish(self, run: RunSummary, work: list[tuple[int, Work]]) -> None:
        """Return once the streams have acknowledged all of it. Each piece has its event's seq."""
        summaries = [piece for piece in work if isinstance(piece[1], RunSummary)]
        pieces = [piece for piece in work if not isinstance(piece[1], RunSummary)] + summaries[-1:]
        sending = [self._send(run, f"{run.run_uid}.{seq}", piece) for seq, piece in pieces]
        if len(sending) == 1:
            await sending[0]
            return
        for result in await asyncio.gather(*sending, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def _send(self, run: RunSummary, message_id: str, work: Work) -> None:
        topology = self._bus.topology
        match work:
            case RunSummary():
                await self._index.put(work)
            case messages.NodeStopRequested():
                await self._stop(work)
            case messages.CompileRequest():
                await self._bus.send(topology.compile.subject, work, message_id)
            case messages.AttemptRequest() | messages.RemovalRequested():
                subject = topology.attempts(run.backend, run.run_id).subject
                await self._bus.send(subject, work, message_id)
            case messages.VerdictRequest():
                await self._bus.send(topology.verdicts.subject, work, message_id)
            case messages.ProposalRequest():
                await self._bus.send(topology.proposals.subject, work, message_id)
            case messages.Deletion():
                await purge(self._bus, run)
            case messages.Timer():
                await self._bus.send(topology.timers.subject, work, message_id)

    async def _stop(self, stop: messages.NodeStopRequested) -> None:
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
