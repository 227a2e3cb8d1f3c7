"""Compares what a run is waiting for with what the bus holds, and makes up the difference.

Ordinary delivery never loses a message, but a stream can lose its end in a power cut or a restore.
The journal is taken as the truth. Work that is missing is published again, which also has an
attempt adopted if its executor is gone. An attempt that has ended with no outcome fails, and one
that the journal does not know is stopped.

The run need not stand still meanwhile. Each service stores its answer before it acks the request,
and an executor reports an outcome before it marks the claim as done. So the queues are read in the
order in which a message travels, and whatever moves on between two reads is seen by the second.
"""

from typing import Final

import structlog

from refloat.bus.claims import Claims
from refloat.bus.connection import Bus
from refloat.bus.journal import Journal
from refloat.bus.peeking import Label, peek
from refloat.bus.topology import Queue
from refloat.common.model import utc_now
from refloat.protocol import events, internal
from refloat.protocol.attempt_names import attempt_names
from refloat.protocol.events import NodeEvent
from refloat_scheduler.core import RunState
from refloat_scheduler.core.work import Work, awaited_work
from refloat_scheduler.outbox import Outbox
from refloat_scheduler.pacing import Pacer
from refloat_scheduler.stopping import stop_queued

_SHARED_QUEUE_LOOK: Final = 256
"""A queue of all runs is searched this far. If it is longer, the run's message may come later."""

log = structlog.get_logger()


async def reconcile(bus: Bus, outbox: Outbox, run: RunState, journal: Journal) -> bool:
    """Return whether anything was amiss. Raises SequenceConflict if the state is stale."""
    topology, summary = bus.topology, run.summary
    attempts = topology.attempts(summary.backend, summary.run_id)
    queued = await peek(bus, attempts.stream, attempts.subject)
    labels = set(queued.values())
    missing: list[Work] = []
    ended: list[NodeEvent] = []
    expected: set[Label] = set()
    shared: dict[Queue, set[tuple[str, str]] | None] = {}
    pacer, held = Pacer(), 0

    async def may_hold(queue: Queue, node_id: str) -> bool:
        if queue not in shared:
            found = await peek(bus, queue.stream, queue.subject, _SHARED_QUEUE_LOOK)
            is_whole = len(found) < _SHARED_QUEUE_LOOK
            shared[queue] = {(e.run_id, e.node_id) for e in found.values()} if is_whole else None
        return (held := shared[queue]) is None or (summary.run_id, node_id) in held

    for work in awaited_work(run):
        if pacer.is_due:
            await pacer.pause()
        match work:
            case internal.AttemptRequest():
                expected.add(label := _label(work))
                claim = await Claims(bus).get(label.key)
                attempt = run.nodes[work.node_id].attempt
                if claim and claim.state in ("done", "withdrawn"):
                    ended.append(work)
                elif claim is None and attempt.started and label not in labels:
                    # Its claim is lost too. Publishing it again would start it a second time.
                    await Claims(bus).stop(label.key)
                    ended.append(work)
                elif label not in labels:
                    missing.append(work)
                    # A live holder drops the copy, so it goes missing again, which is no news.
                    held += bool(claim and claim.state == "held")
            case internal.NodeStopRequested():
                claim = await Claims(bus).get(attempt_names(work).key)
                if claim is None or not (claim.stop or claim.state == "done"):
                    missing.append(work)
            case internal.RemovalRequested():
                expected.add(label := _label(work))
                missing += [] if label in labels else [work]
            case internal.CompileRequest():
                route = topology.compile, topology.checks(summary.backend), topology.refusals
                missing += [] if any([await may_hold(queue, "") for queue in route]) else [work]
            case internal.GraphRequest():
                missing += [] if await may_hold(topology.compile, work.node_id) else [work]
            case internal.VerdictRequest():
                missing += [] if await may_hold(topology.verdicts, work.event.node_id) else [work]
            case internal.ProposalRequest():
                missing += [] if await may_hold(topology.proposals, work.node_id) else [work]

    reports = await peek(bus, topology.reports(0).stream, topology.report(summary.run_id))
    answered = {each.node_id for each in reports.values() if each.type != "ReconcileRequested"}
    missing = [work for work in missing if _node_of(work) not in answered]
    ended = [work for work in ended if work.node_id not in answered]
    strays = {position: label for position, label in queued.items() if label not in expected}
    await journal.check_current()
    await stop_queued(bus, strays)
    await outbox.publish_again(summary, missing)
    for each in ended:
        await bus.report(_failure(each, is_stopped=bool(run.nodes[each.node_id].attempt.stop)))
    if is_amiss := len(missing) > held or bool(ended):
        log.warning("the bus had lost messages", requests=len(missing), outcomes=len(ended))
    return is_amiss


def _label(work: NodeEvent) -> Label:
    return Label(work.type, work.run_id, work.run_uid, work.node_id, work.attempt)


def _node_of(work: Work) -> str:
    event = work.event if isinstance(work, internal.VerdictRequest) else work
    return event.node_id if isinstance(event, NodeEvent) else ""


def _failure(attempt: NodeEvent, *, is_stopped: bool) -> events.NodeFailed:
    return events.NodeFailed(
        **attempt.model_dump(include={"run_id", "run_uid", "node_id", "attempt"}),
        finished_at=utc_now(),
        facts=events.Facts(stage="run", reason="Stopped" if is_stopped else "OutcomeLost"),
    )
