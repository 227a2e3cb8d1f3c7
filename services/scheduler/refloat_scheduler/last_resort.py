"""Ends or deletes a run from its journal's last commit alone.

That needs no executor, no replay and almost no room on the server. So it works where the ordinary
way cannot: for a journal that cannot be read, a run on which the core fails, and a full server. It
is safe beside the run's writer, because each commit here is a compare-and-swap too.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Final, get_args

import structlog
from nats.aio.msg import Msg
from nats.js.errors import APIError, NotFoundError
from pydantic_core import to_json

from refloat.bus import command_replies
from refloat.bus.connection import Bus, Malformed, read_json
from refloat.bus.journal import Journal
from refloat.bus.peeking import peek
from refloat.bus.publisher import SequenceConflict
from refloat.bus.storage_limit import is_out_of_storage, is_stream_full, using_reserve
from refloat.common.errors import Refused
from refloat.common.model import Json, utc_now
from refloat.plan.model import BackendName
from refloat.protocol import events
from refloat.protocol.audit_trail import entry_for
from refloat.protocol.commands import no_such_run
from refloat.protocol.events import Cause, Command, CommandAccepted, CommandRefused, Event
from refloat.runs.models import ListedRun
from refloat.runs.summaries import END_STATES, summarise
from refloat_scheduler import deletion
from refloat_scheduler.outbox import Outbox
from refloat_scheduler.run_timer import remove_timer
from refloat_scheduler.stopping import stop_queued

_LOST: Final = Cause(
    verdict="fatal",
    rule="scheduler-fault",
    message="the run's journal is lost, or cannot be read",
    advice="Restore the NATS server's storage from a backup, or delete the run.",
)

log = structlog.get_logger()


@dataclass
class JournalEnd:
    position: int
    events: list[Json]
    """The last commit, as it is stored."""

    @property
    def last(self) -> Json:
        return self.events[-1]

    @property
    def ending(self) -> Json:
        """The event that ended the run, if this commit has it. Only a delete may follow that."""
        return next(
            (e for e in self.events[-2:] if e.get("type") in END_STATES and self.has_ended), None
        )

    @property
    def has_ended(self) -> bool:
        return self.last["type"] in (*END_STATES, "RunDeleteRequested")


async def read_end(bus: Bus, run_id: str) -> JournalEnd | None:
    """Raises Malformed if the last commit cannot be read."""
    with suppress(NotFoundError):
        topology = bus.topology
        stored = await bus.js.get_last_msg(topology.journal_stream, topology.journal(run_id))
        match read_json(stored.data or b""):
            case {"events": [*_, {"type": str(), "run_uid": str(), "seq": int()}] as commit}:
                return JournalEnd(stored.seq or 0, commit)
        raise Malformed("its last commit has no events")
    return None


async def apply_urgent(
    bus: Bus, outbox: Outbox, command: Command
) -> CommandAccepted | CommandRefused:
    """Apply a forced cancel or a delete, and return the reply. It is safe to repeat."""
    run_id, command_id = command.run_id, command.command_id or ""
    apply = _delete if isinstance(command, events.RunDeleteRequested) else _cancel
    while True:
        try:
            end = await read_end(bus, run_id)
        except Malformed as error:
            return await _apply_to_damaged(bus, outbox, command, error)
        # It is read second, because a delete stores its reply before it purges the journal.
        if earlier := await command_replies.find_reply(bus, run_id, command_id):
            return earlier
        try:
            return await apply(bus, outbox, command, end)
        except SequenceConflict:
            continue
        except Refused as error:
            return CommandRefused(
                run_id=run_id, command_id=command_id, code=error.code, message=error.message
            )


async def answer(bus: Bus, raw: Msg, reply: CommandAccepted | CommandRefused) -> None:
    """Reply to a queued command. A refused one is gone first, or it might be accepted later."""
    if isinstance(reply, CommandRefused):
        await command_replies.store_reply(bus, reply)
        await raw.ack_sync(5)
    await bus.nc.publish(bus.topology.reply(reply.command_id), to_json(reply))
    if not raw.is_acked:
        await raw.ack()


async def fail_run(bus: Bus, outbox: Outbox, run_id: str, error: Exception) -> None:
    """End a run that the scheduler cannot go on with, unless it has ended."""
    if isinstance(error, Malformed):
        message = f"the run's journal cannot be read: {error}"
        advice = _LOST.advice
    else:
        message = f"the scheduler failed on this run: {error!r}"
        advice = "Report it as a bug in Refloat. A retry keeps what is done."
    cause = Cause(verdict="fatal", rule="scheduler-fault", message=message[:2000], advice=advice)
    try:
        await read_end(bus, run_id)
    except Malformed:  # No event can follow one that cannot be read.
        position = await Journal(bus, run_id).end()
        await list_as_failed(bus, outbox, run_id, Journal(bus, run_id, position=position))
        return
    while (end := await read_end(bus, run_id)) and not end.has_ended:
        with suppress(SequenceConflict):
            run = await _summary(bus, outbox, end)
            await _end_run(bus, outbox, run, end, [events.RunFailed(cause=cause)])
    if end and end.last["type"] in END_STATES:  # The index may have lost that end.
        await _tidy_up(bus, outbox, await _summary(bus, outbox, end), end)


async def list_as_failed(bus: Bus, outbox: Outbox, run_id: str, journal: Journal) -> None:
    """End a run in the index alone, because it has no journal to end it in."""
    if (listed := await outbox.index.get(run_id)) and not listed.finished:
        listed.state, listed.finished_at, listed.cause = "failed", utc_now(), _LOST
        listed.approvals, listed.cancelling = 0, False
        await journal.check_current()
        await _store_ending(bus, outbox, listed, events.RunFailed(cause=_LOST))
        await outbox.index.correct(listed, journal.check_current)


async def stop_attempts(bus: Bus, run_id: str) -> None:
    """Stop whatever is queued or running for a run, provided that it has ended or is gone."""
    for backend in get_args(BackendName):
        queue = bus.topology.attempts(backend, run_id)
        # The journal is read second, so that the attempts of a resume are never among these.
        queued = await peek(bus, queue.stream, queue.subject)
        if queued and ((end := await read_end(bus, run_id)) is None or end.has_ended):
            await stop_queued(bus, queued)


async def _store_late_endings(outbox: Outbox) -> None:
    """Store the endings for which there was no room, if there is now."""
    for ending in list(outbox.unannounced):
        with suppress(APIError, ValueError):
            await outbox.announce(*ending, again=True)
            outbox.unannounced.remove(ending)


async def request_cleanups(bus: Bus, outbox: Outbox) -> None:
    """Ask for the files of the runs that were deleted while there was no room to ask."""
    await _store_late_endings(outbox)
    for run in list(outbox.uncleaned):
        await deletion.request_cleanup(bus, run)
        with suppress(ValueError):  # Another call has done the same meanwhile.
            outbox.uncleaned.remove(run)


async def _cancel(
    bus: Bus, outbox: Outbox, command: Command, end: JournalEnd | None
) -> CommandAccepted:
    run = await _checked_summary(bus, outbox, command, end)
    assert end is not None
    if not end.has_ended:
        await _end_run(bus, outbox, run, end, [command.model_copy(), events.RunCancelled()])
    elif end.events[0].get("command_id") == command.command_id:  # It was interrupted.
        await _tidy_up(bus, outbox, run, end)
    else:
        raise Refused("finished", f"run {run.run_id} has already ended: {run.state}")
    return await _accept(bus, run, command.command_id or "")


async def _delete(
    bus: Bus, outbox: Outbox, command: Command, end: JournalEnd | None
) -> CommandAccepted:
    run = await _checked_summary(bus, outbox, command, end)
    assert end is not None
    if not end.has_ended:
        raise Refused("not_finished", f"run {run.run_id} is still {run.state}. Cancel it first.")
    if (no_room := await _announce(bus, outbox, run, end)) and is_stream_full(no_room):
        message = (
            f"the stream {bus.topology.ended_stream} has no room for the end of run {run.run_id}"
        )
        raise Refused("full", f"{message}. Enlarge it, or lower REFLOAT_ENDINGS_KEPT.")
    journal = Journal(bus, run.run_id)
    command_ids = [command.command_id or ""]
    with suppress(Malformed):
        async for commit in journal.read():
            command_ids += filter(None, (getattr(event, "command_id", None) for event in commit))
    is_recorded = True
    try:
        if end.last["type"] != "RunDeleteRequested":
            await _append(bus, outbox, run, end, [command.model_copy()])
    except APIError as error:
        # Without room, nothing else can be committed either, so no resume races with this.
        if not is_out_of_storage(error):
            raise
        is_recorded = False
    await stop_attempts(bus, run.run_id)
    await deletion.remove_from_bus(bus, run)
    if no_room:  # The last commit stays until the room of the others has been used for its ending.
        await Journal(bus, run.run_id, position=end.position - 1).purge()
        await _store_late_endings(outbox)
    replies = [await _accept(bus, run, each) for each in command_ids]
    with suppress(APIError):
        await deletion.request_cleanup(bus, run)
    await Journal(bus, run.run_id, position=end.position).purge()
    # There may have been no room for these until now. The run is gone, so nothing may refuse it.
    outbox.uncleaned.append(run)
    with suppress(APIError):
        await request_cleanups(bus, outbox)
    await command_replies.store_reply(bus, replies[0])
    if not is_recorded:
        await record_uncommitted(outbox, run, command)
    log.info("run deleted", run=run.run_id)
    return replies[0]


async def _apply_to_damaged(
    bus: Bus, outbox: Outbox, command: Command, error: Malformed
) -> CommandAccepted | CommandRefused:
    """A run whose last commit cannot be read cannot go on, and so may be deleted in any state."""
    run_id, command_id = command.run_id, command.command_id or ""
    listed = await outbox.index.get(run_id)
    if listed and not command.is_for(listed.project):
        message = no_such_run(run_id).message
        return CommandRefused(
            run_id=run_id, command_id=command_id, code="not_found", message=message
        )
    if not isinstance(command, events.RunDeleteRequested):
        message = f"the journal of run {run_id} cannot be read: {error}. Delete the run."
        return CommandRefused(run_id=run_id, command_id=command_id, code="store", message=message)
    if listed:
        await record_uncommitted(outbox, listed, command)
    journal = Journal(bus, run_id, position=await Journal(bus, run_id).end())
    with suppress(APIError, SequenceConflict):
        await list_as_failed(bus, outbox, run_id, journal)
    await journal.purge()
    await stop_attempts(bus, run_id)
    if listed:
        await deletion.purge(bus, listed, has_journal=False)
    return await _accept(bus, listed or ListedRun(run_id=run_id), command_id)


async def _checked_summary(
    bus: Bus, outbox: Outbox, command: Command, end: JournalEnd | None
) -> ListedRun:
    if end is None or command.run_uid not in ("", end.last["run_uid"]):
        raise no_such_run(command.run_id)
    run = await _summary(bus, outbox, end)
    if not command.is_for(run.project):
        raise no_such_run(command.run_id)
    if command.if_epoch not in (None, epoch := end.last["epoch"]):
        message = f"run {command.run_id} is in epoch {epoch}, not {command.if_epoch}"
        raise Refused("wrong_epoch", message)
    return run


async def _summary(bus: Bus, outbox: Outbox, end: JournalEnd) -> ListedRun:
    """The run's summary, from the index. The journal is read only if the index is behind."""
    last = end.last
    run, time = await outbox.index.get(last["run_id"]), datetime.fromisoformat(last["time"])
    if run is None or run.run_uid != last["run_uid"]:
        run = ListedRun(run_id=last["run_id"], run_uid=last["run_uid"], started_at=time)
    if run.epoch != last["epoch"] or not run.name:
        with suppress(Malformed):
            async for commit in Journal(bus, run.run_id).read():
                for event in commit:
                    if event.run_uid == run.run_uid and event.seq <= last["seq"]:
                        summarise(run, event)
    run.seq, run.epoch = last["seq"], last["epoch"]
    if ending := end.ending:
        with suppress(Malformed):  # The index may have lost the end, with its metrics and labels.
            summarise(run, Event.model_validate(await bus.restore(ending)))
        run.seq = last["seq"]
        run.state, run.finished_at = (
            END_STATES[ending["type"]],
            datetime.fromisoformat(ending["time"]),
        )
    elif not end.has_ended and run.finished:
        run.state, run.finished_at = "running", None
    return run


async def _end_run(
    bus: Bus, outbox: Outbox, run: ListedRun, end: JournalEnd, commit: list[Event]
) -> None:
    await _append(bus, outbox, run, end, commit)
    log.info("run ended", run=run.run_id, state=run.state)
    await _tidy_up(bus, outbox, run, end)


async def _append(
    bus: Bus, outbox: Outbox, run: ListedRun, end: JournalEnd, commit: list[Event]
) -> None:
    """Commit events after `end`, and bring `run` and `end` up to date."""
    for event in commit:
        event.run_id, event.run_uid, event.epoch = run.run_id, run.run_uid, run.epoch
        event.seq, event.time = run.seq + 1, utc_now()
        summarise(run, event)
    encoded = [await bus.encode(event) for event in commit]
    journal = Journal(bus, run.run_id, position=end.position)
    await using_reserve(bus, partial(journal.append, encoded))
    end.position, end.events = journal.position, list(map(read_json, encoded))
    await _record(outbox, run, commit[0])
    await outbox.status.publish(run.run_id, [*zip(commit, encoded, strict=True)], at_once=True)


async def _tidy_up(bus: Bus, outbox: Outbox, run: ListedRun, end: JournalEnd) -> None:
    """If any of this fails, the patrol does it later."""
    is_current = Journal(bus, run.run_id, position=end.position).check_current
    with suppress(APIError, SequenceConflict):
        await stop_attempts(bus, run.run_id)
        await _announce(bus, outbox, run, end)
        await using_reserve(bus, partial(outbox.index.correct, run, is_current))
        await remove_timer(bus, run.run_uid)


async def _announce(bus: Bus, outbox: Outbox, run: ListedRun, end: JournalEnd) -> APIError | None:
    """If the last commit has no ending, that was announced before the commit was made."""
    if not (ending := end.ending):
        return None
    event = None
    with suppress(Malformed):
        event = Event.model_validate(await bus.restore(ending))
    return await _store_ending(bus, outbox, run, event)


async def _store_ending(
    bus: Bus, outbox: Outbox, run: ListedRun, event: Event | None
) -> APIError | None:
    """If there is no room, it returns the error, and leaves the ending for the patrol."""
    try:
        await using_reserve(bus, partial(outbox.announce, run, event, again=True))
    except APIError as error:
        if not is_out_of_storage(error):
            raise
        outbox.unannounced.append((run.model_copy(), event))
        return error
    return None


async def _accept(bus: Bus, run: ListedRun, command_id: str) -> CommandAccepted:
    """Store the reply, so that a late copy reaches neither a resume nor a new run of that id."""
    reply = CommandAccepted(run_id=run.run_id, command_id=command_id, epoch=run.epoch)
    await command_replies.store_reply(bus, reply)
    return reply


async def record_uncommitted(outbox: Outbox, run: ListedRun, command: Command) -> None:
    """Put a delete on the audit trail although no journal could take it."""
    await _record(outbox, run, command.model_copy(update={"time": utc_now()}))


async def _record(outbox: Outbox, run: ListedRun, event: Event) -> None:
    if entry := entry_for(event, run.project):
        await outbox.record(run, entry, event.seq)
