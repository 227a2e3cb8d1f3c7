"""Publishes the work that a commit implies, such as an attempt or a request for a verdict.

Work is published after its commit, so a crash between the two could lose it. Whoever loads the
journal next therefore publishes the last commit's work again. A repeat is harmless: each message's
id is made from the run's uid and the event's `seq`, which lets JetStream drop a recent duplicate,
and an attempt's claim stops an older one.
"""

import asyncio
import math
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Final

from refloat.bus import audit_trail
from refloat.bus.connection import Bus, read_json
from refloat.bus.endings import announce, ending_of
from refloat.bus.lookup import if_found
from refloat.bus.run_index import RunIndex
from refloat.client.previous_runs import PreviousRuns
from refloat.common.model import utc_now
from refloat.config.operator_file import OperatorConfig
from refloat.protocol import events, internal
from refloat.protocol.attempt_names import attempt_names
from refloat.protocol.audit_trail import AuditEntry
from refloat.runs.models import ListedRun
from refloat_scheduler.core.work import EpochEnd, Work
from refloat_scheduler.deletion import purge
from refloat_scheduler.pool_keeper import PoolKeeper
from refloat_scheduler.status_publisher import StatusPublisher
from refloat_scheduler.stopping import stop_attempt

if TYPE_CHECKING:
    from refloat_scheduler.tracing import Tracer

_OLD_NEWS: Final = timedelta(days=1)
"""An approval that is older, and is not on the feed, is taken to have expired from it."""


class Outbox:
    def __init__(
        self,
        bus: Bus,
        tracer: "Tracer | None" = None,
        config: Callable[[], OperatorConfig] = OperatorConfig,
    ) -> None:
        self._bus, self.index, self.tracer = bus, RunIndex(bus), tracer
        self.pools = PoolKeeper(bus, config)
        self.previous_runs = PreviousRuns(bus)
        self.status = StatusPublisher(bus)
        self.refused_at = -math.inf
        """When the server last had no room for a commit, by the monotonic clock."""
        self.uncleaned: list[ListedRun] = []
        """The deleted runs for which the server had no room to queue the removal of their files."""
        self.unannounced: list[tuple[ListedRun, events.Event | None]] = []
        """The endings for which it had no room."""
        self.on_commit: Callable[[ListedRun], None] = lambda _: None
        """Called after each commit, with a summary that later events will change in place."""

    async def publish(
        self, run: ListedRun, work: list[tuple[int, Work]], *, again: bool = False
    ) -> None:
        """Return once the streams have stored all the work. Each piece has its event's seq.

        `again` says that the work is that of a journal which has just been loaded.
        """
        acks, own_work, summary = [], list[Work](), None
        entries: list[tuple[int, AuditEntry]] = []
        for seq, piece in work:
            if isinstance(piece, ListedRun):
                summary = piece
            elif isinstance(piece, AuditEntry):
                entries.append((seq, piece))
            elif isinstance(piece, EpochEnd):
                # It is stored before the index says that the run has ended. Until then the patrol
                # comes back for the run.
                await self.announce(piece.run, piece.event, again=again)
            elif again and isinstance(piece, events.GateReached) and await self._is_on_feed(piece):
                continue
            elif subject := self._subject_for(run, piece):
                self._add_trace(run, piece)
                data = await self._bus.encode(piece)
                acks.append(await self._bus.post(subject, data, message_id=f"{run.run_uid}.{seq}"))
            else:
                own_work.append(piece)
        for seq, entry in entries:  # By now the work is on its way, and does not wait for this.
            await self.record(run, entry, seq)
        if summary:
            await self.index.put(summary)
        doing = (self._do(run, piece) for piece in own_work)
        for result in await asyncio.gather(*doing, return_exceptions=True) if own_work else ():
            if isinstance(result, BaseException):
                raise result
        for ack in acks:
            await ack

    async def publish_again(self, run: ListedRun, work: list[Work]) -> None:
        """Publish work that was lost. It gets no id, for which the stream might drop it."""
        for piece in work:
            if (subject := self._subject_for(run, piece)) and isinstance(piece, events.Message):
                self._add_trace(run, piece)
                await self._bus.send(subject, piece)
            else:
                await self._do(run, piece)

    async def record(self, run: ListedRun, entry: AuditEntry, seq: int) -> None:
        """The time is part of the id, because a journal that loses its end uses a `seq` again."""
        entry_id = f"{run.run_uid}-{seq}-{entry.time.timestamp() * 1e6:.0f}"
        await audit_trail.record(self._bus, entry, entry_id)

    async def announce(self, run: ListedRun, end: events.Event | None, *, again: bool) -> None:
        """Put the end of the run's epoch on the feed, unless it has been."""
        ending = ending_of(run, end)
        if await announce(self._bus, ending, again=again) and self.tracer:
            self.tracer.on_ending(run, ending)

    async def _is_on_feed(self, gate: events.GateReached) -> bool:
        """A waiting run is loaded again and again, long after its messages' ids are forgotten."""
        topology = self._bus.topology
        asking = self._bus.js.get_last_msg(topology.events_stream, topology.approvals(gate.run_id))
        if (stored := await if_found(asking)) is None:
            return utc_now() - gate.time > _OLD_NEWS
        last = read_json(stored.data or b"")
        return bool(last["run_uid"] == gate.run_uid and last["seq"] >= gate.seq)

    def _add_trace(self, run: ListedRun, piece: Work) -> None:
        if isinstance(piece, internal.AttemptRequest):
            tracer = self.tracer
            piece.traceparent = tracer.traceparent_of(run, piece) if tracer else run.traceparent

    def _subject_for(self, run: ListedRun, work: Work) -> str | None:
        """Return the queue's subject, or None for work that the scheduler does itself."""
        topology = self._bus.topology
        match work:
            case internal.AttemptRequest() | internal.RemovalRequested():
                return topology.attempts(run.backend, run.run_id).subject
            case internal.CompileRequest() | internal.GraphRequest():
                return topology.compile.subject
            case internal.VerdictRequest():
                return topology.verdicts.subject
            case internal.ProposalRequest():
                return topology.proposals.subject
            case events.GateReached():
                return topology.approvals(run.run_id)
        return None

    async def _do(self, run: ListedRun, piece: Work) -> None:
        match piece:
            case internal.NodeStopRequested():
                await self._stop(piece)
            case internal.Deletion():
                await purge(self._bus, run)
            case _:
                raise TypeError(f"nobody is there to do a {type(piece).__name__}")

    async def _stop(self, stop: internal.NodeStopRequested) -> None:
        claim = await stop_attempt(self._bus, stop)
        if claim and claim.state == "withdrawn":
            # No executor has it, so none is needed to end it.
            outcome = events.NodeFailed(
                **stop.model_dump(include={"run_id", "run_uid", "node_id", "attempt"}),
                finished_at=utc_now(),
                facts=events.Facts(stage="prepare", reason="Stopped"),
            )
            await self._bus.report(outcome, f"{attempt_names(stop).key}.outcome")
