"""Turns a batch of one run's inputs into a commit and its work, and only then acks the inputs.

The writer caches the run's state between batches. A commit is a compare-and-swap on the journal, so
a writer whose cache is stale gets `SequenceConflict`, reloads and decides again.

Four rules keep a run from hanging or forking, whatever fails and however many writers there are:

1. A commit waits until the streams have stored the previous commit's work. So only the work of the
   last commit can ever be missing.
2. Any error or timeout drops the cached state, because a commit that timed out may have been
   stored.
3. Loading a journal publishes the last commit's work again, before anything is decided or acked.
   The run's timer is set before any ack too.
4. A batch that commits nothing is acked only after checking that the cached state was current.
   Otherwise a stale writer could drop an input as irrelevant.
"""

import math
import time
from collections import deque
from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import chain
from typing import Final, TypeAlias

import structlog
from nats.aio.msg import Msg
from pydantic_core import to_json

from refloat.bus import command_replies
from refloat.bus.claims import Claims
from refloat.bus.connection import BUS_ERRORS, Bus, Malformed
from refloat.bus.cursor import Bookmark
from refloat.bus.dead_letters import dead_letter
from refloat.bus.journal import Journal
from refloat.bus.publisher import SequenceConflict
from refloat.bus.snapshots import Snapshots
from refloat.common import limits, telemetry
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import utc_now
from refloat.protocol.events import (
    COMMANDS,
    EPOCH_ENDS,
    Command,
    CommandAccepted,
    CommandRefused,
    Event,
    NodeEvent,
    RunCancelRequested,
    RunDeleteRequested,
    RunRetryRequested,
)
from refloat.protocol.internal import (
    ClaimsExpired,
    Compilation,
    DeadLettered,
    PoolAnswered,
    ReconcileRequested,
    TimerFired,
)
from refloat.protocol.pools import Ticket
from refloat.service.computing import compute
from refloat_scheduler import core, last_resort
from refloat_scheduler.core import challenges
from refloat_scheduler.core.advance import NotQuick
from refloat_scheduler.core.decide import is_new
from refloat_scheduler.core.forecast import forecast
from refloat_scheduler.core.pools import tickets_of
from refloat_scheduler.core.resume import check_request, compile_request
from refloat_scheduler.core.window import WINDOW
from refloat_scheduler.core.work import Work, work_for
from refloat_scheduler.deletion import purge
from refloat_scheduler.outbox import Outbox
from refloat_scheduler.pacing import Pacer, evaluate_in_thread
from refloat_scheduler.reconciler import reconcile
from refloat_scheduler.run_timer import RunTimer
from refloat_scheduler.saved_state import SavedState
from refloat_scheduler.stopping import stop_attempt

_Reply: TypeAlias = CommandAccepted | CommandRefused | None
_COMMIT_BYTES: Final = 256 * limits.KIB
"""A commit is closed once it is this large. Larger events are stored as blobs, so with one more
event it is still under 512 KiB, which fits in a NATS message.
"""
_QUICK_REPLAY: Final = 2000
"""Up to this many events, loading a journal takes no noticeable time."""
_CANCEL_START: Final = b'{"type":"RunCancelRequested"'
_COMMAND_STARTS: Final = tuple(
    f'{{"type":"{kind.__name__}"'.encode() for kind in (*COMMANDS, Compilation)
)

log = structlog.get_logger()


@dataclass
class _Commit:
    """The commit that is being built: each event with its JSON, and the work with its seq."""

    events: list[tuple[Event, bytes]] = field(default_factory=list)
    work: list[tuple[int, Work]] = field(default_factory=list)
    size: int = 0


class RunWriter:
    def __init__(self, bus: Bus, outbox: Outbox, run_id: str) -> None:
        self._bus, self._outbox, self._run_id = bus, outbox, run_id
        self._loaded: tuple[core.RunState, Journal] | None = None
        self._timer = RunTimer(bus)
        self._saved = SavedState(bus, run_id)
        self._tickets: list[Ticket] | None = None
        """What the ledger of pools was last told, if that is known."""
        self.active_at = -math.inf
        """When the run last had an input or needed a repair, by the monotonic clock."""
        self.inbox: list[Msg] = []
        """The inputs that have arrived for the next batch."""

    @property
    def expects_more(self) -> bool:
        """Whether the cached state is worth keeping, because its run is still under way."""
        run = self._loaded[0] if self._loaded else None
        return run is not None and run.submission is not None and not run.summary.finished

    @property
    def can_be_forgotten(self) -> bool:
        """Whether the run may wait for days, and will be quick to load again."""
        run = self._loaded[0] if self._loaded else None
        return run is not None and run.is_dormant and run.summary.seq < _QUICK_REPLAY

    @property
    def has_backlog(self) -> bool:
        """Whether so many attempts are queued that the executors can do without the next commit."""
        return self._loaded is not None and len(self._loaded[0].unstarted) >= WINDOW

    async def process(self, batch: list[Msg]) -> None:
        """Commit what follows from `batch`, answer its commands and ack it.

        If this raises, whatever is not acked yet can safely be delivered again.
        """
        inputs = [(raw, event) for raw in batch if (event := await self.read(raw))]
        while True:
            try:
                replies = await self._commit(inputs)
                break
            except SequenceConflict:
                self._loaded = None
            except BaseException:
                self._loaded = None
                raise
        for (raw, _), reply in zip(inputs, replies, strict=True):
            if isinstance(reply, CommandRefused):
                # A full server cannot record a refusal, so the command must be gone before its
                # sender is told. Delivered again, it might be accepted.
                await raw.ack_sync(5)
            if reply is not None:
                await self._send_reply(reply)
            if not raw.is_acked:
                await raw.ack()

    async def read(self, raw: Msg) -> Event | None:
        """Decode an input, or make a dead letter of it and return None."""
        try:
            message = await self._bus.decode(raw.data)
            if not isinstance(message, Event) or message.run_id != self._run_id:
                raise Malformed(f"not a report about run {self._run_id}")
        except Malformed as error:
            await dead_letter(self._bus, raw, str(error))
            return None
        return message

    async def _commit(self, inputs: list[tuple[Msg, Event]]) -> list[_Reply]:
        """Apply the inputs and commit their events. Return the reply to each input, or None."""
        run, journal = self._loaded = self._loaded or await self._load()
        position, commit = journal.position, _Commit()
        replies: list[_Reply] = []
        remaining, pacer = deque(raw for raw, _ in inputs), Pacer()
        for _, message in inputs:
            command = _command_behind(message)
            commit = await self._settle(run, journal, commit, remaining)
            remaining.popleft()
            try:
                if answer := await self._earlier_answer(run, command):
                    replies.append(answer)
                    continue
                if isinstance(message, ClaimsExpired):
                    await Claims(self._bus).forget(message.run_uid)
                    # A scheduler that died just then may have left a part of the snapshot.
                    await Snapshots(self._bus, self._run_id, message.run_uid).purge()
                if isinstance(message, TimerFired):
                    self._timer.forget()
                if isinstance(message, DeadLettered) and message.run_uid == run.summary.run_uid:
                    await self._stop_if_attempting(run, message)
                is_lost = isinstance(message, RunDeleteRequested) and run.submission is None
                if is_lost and await self._delete_without_journal(journal, command):
                    replies.append(_acceptance(run, command))
                    continue
                if isinstance(command, RunRetryRequested) and (
                    message is command or command.dry_run
                ):
                    commit = await self._append(run, journal, commit)
                    await journal.check_current()
                    if message is command and await self._send_to_be_checked(run, command):
                        replies.append(None)
                        continue
                    if command.dry_run:
                        replies.append(await self._forecast(run, message, command))
                        continue
                for event in core.accept(run, await self._checked(run, message), utc_now()):
                    commit = await self._add(run, journal, commit, event)
                    if pacer.is_due:  # A timer may set off any number of alarms.
                        await pacer.pause()
                replies.append(reply := _acceptance(run, command))
                if reply and isinstance(command, RunCancelRequested):
                    # Stopping a large run takes a while, and the sender need not wait for that.
                    commit = await self._append(run, journal, commit)
                    if journal.position == position:
                        await journal.check_current()
                    await self._send_reply(reply)
                    replies[-1] = None
                if run.deleted:
                    commit = await self._append(run, journal, commit)
                    run, journal = self._loaded = await self._purge_journal(run, journal)
            except Refused as error:
                replies.append(refusal := _refusal(command, error))
                if refusal and not (isinstance(command, RunRetryRequested) and command.dry_run):
                    commit = await self._append(run, journal, commit)
                    await journal.check_current()
                    await command_replies.store_reply(self._bus, refusal)
        commit = await self._settle(run, journal, commit, remaining)
        await self._append(run, journal, commit)
        if journal.position == position:
            await journal.check_current()
        reconciling = [isinstance(message, ReconcileRequested) for _, message in inputs]
        if journal.position != position or not all(reconciling):
            self.active_at = time.monotonic()
        if any(reconciling):
            await self._reconcile(run, journal)
        await self._timer.update(run, journal)
        # An answer that changed nothing is about a ticket which the ledger should not have.
        is_stray = journal.position == position and any(
            isinstance(m, PoolAnswered) for _, m in inputs
        )
        if run.uses_pools or is_stray:
            tickets = tickets_of(run)
            if tickets != self._tickets or is_stray or any(reconciling):
                await self._outbox.pools.state(run.summary, tickets, journal.check_current)
                self._tickets = tickets
        return replies

    async def _checked(self, run: core.RunState, message: Event) -> Event:
        """Turn the grant for a challenge into a refusal, if the run's champions are outdated."""
        if not (
            run.plan and isinstance(message, PoolAnswered) and challenges.needs_check(run, message)
        ):
            return message
        try:
            reason = await self._outbox.previous_runs.why_outdated(run.summary, run.plan.previous)
        except Unreachable as error:
            raise ConnectionError(str(error)) from error
        return (
            message.model_copy(update={"answer": "outdated", "reason": reason})
            if reason
            else message
        )

    async def _stop_if_attempting(self, run: core.RunState, letter: DeadLettered) -> None:
        """The dead letter is about to fail this attempt, which must not run on unseen."""
        node = run.nodes.get(letter.node_id or "")
        if node and node.id in run.attempting and node.attempt.number == letter.attempt:
            about = letter.model_dump(include={"type", "run_id", "run_uid", "node_id", "attempt"})
            await stop_attempt(self._bus, NodeEvent(**about))

    async def _settle(
        self, run: core.RunState, journal: Journal, commit: _Commit, remaining: Iterable[Msg]
    ) -> _Commit:
        """Add the events that follow from the state, until the run has to wait for an input.

        That can take minutes, so it stops early for a cancel among the `remaining` inputs of this
        batch or in the inbox. The cancel stays unacked until the run has settled after it, so the
        rest is done even if this scheduler dies.
        """
        pacer = Pacer()
        while True:
            try:
                event = core.advance(run, utc_now(), quick=True)
            except NotQuick:
                commit = await self._append(run, journal, commit)
                if _is_cancel_next(chain(remaining, self.inbox)):
                    return commit
                event = await evaluate_in_thread(lambda: core.advance(run, utc_now()))
            if event is None:
                return commit
            commit = await self._add(run, journal, commit, core.record(run, event, utc_now()))
            if pacer.is_due:
                await pacer.pause()
                if _is_cancel_next(chain(remaining, self.inbox)):
                    return commit

    async def _add(
        self, run: core.RunState, journal: Journal, commit: _Commit, event: Event
    ) -> _Commit:
        """Add an event that has just been applied. Return the commit to go on with."""
        data = await self._bus.encode(event)
        commit.events.append((event, data))
        commit.work += [(event.seq, work) for work in work_for(run, event)]
        commit.size += len(data)
        return await self._append(run, journal, commit) if commit.size >= _COMMIT_BYTES else commit

    async def _send_reply(self, reply: CommandAccepted | CommandRefused) -> None:
        data = (
            to_json(reply) if isinstance(reply, CommandRefused) else await self._bus.encode(reply)
        )
        await self._bus.nc.publish(self._bus.topology.reply(reply.command_id), data)

    async def _earlier_answer(self, run: core.RunState, command: Command | None) -> _Reply:
        """Find the reply to an earlier copy of this command, if the journal does not show it."""
        if command is None or not command.command_id or command.command_id in run.commands:
            return None
        return await command_replies.find_reply(self._bus, self._run_id, command.command_id)

    async def _send_to_be_checked(self, run: core.RunState, command: RunRetryRequested) -> bool:
        """Have a resume checked before it is committed. Return False if there is nothing to check.

        A changed pipeline goes to the compiler first. Then an executor checks the results that
        might be kept. The answer comes back as a `Compilation`, which carries the command.
        """
        if not is_new(run, command):
            return False
        # A dry run leaves no record from which a copy could be answered, so each copy is checked.
        once = None if command.dry_run else f"retry.{self._run_id}.{command.command_id}"
        topology = self._bus.topology
        if command.revises or challenges.looks_again(run, command):
            await self._bus.send(topology.compile.subject, compile_request(run, command), once)
        elif request := check_request(run, command):
            await self._bus.send(topology.checks(run.summary.backend).subject, request, once)
        else:
            return False
        return True

    async def _forecast(self, run: core.RunState, message: Event, command: Command) -> _Reply:
        """Answer `retry --dry-run`, from a second copy of the state that is then thrown away."""
        reply = _acceptance(run, command)
        if is_new(run, command) and reply:
            copy, _, _ = await self._replay()
            reply.epoch = run.summary.epoch
            reply.forecast = await compute(lambda: forecast(copy, message, utc_now()))
        return reply

    async def _append(self, run: core.RunState, journal: Journal, commit: _Commit) -> _Commit:
        """Store the commit and publish its work and its events. Return a new, empty commit."""
        if not commit.events:
            return commit
        began = time.monotonic()
        await journal.append([data for _, data in commit.events])
        if tracer := self._outbox.tracer:
            tracer.on_commit(run.summary, (event for event, _ in commit.events))
        if isinstance(commit.events[-1][0], EPOCH_ENDS):
            if metrics := telemetry.metrics:
                metrics.runs_ended.labels(run.summary.state).inc()
            log.info("run ended", state=run.summary.state)
        try:
            await self._outbox.publish(run.summary, commit.work)
            if metrics := telemetry.metrics:
                metrics.commit.observe(time.monotonic() - began)
            self._outbox.on_commit(run.summary)
        finally:
            # After the work, so that whoever hears of a run's end also finds it in the index.
            ended = run.summary.finished
            await self._outbox.status.publish(self._run_id, commit.events, at_once=ended)
        self._saved.keep_up(run, Bookmark.after(commit.events[-1][0], journal.position))
        return _Commit()

    async def _load(self) -> tuple[core.RunState, Journal]:
        run, journal, work = await self._replay()
        self._timer, self._tickets = RunTimer(self._bus, may_exist=journal.exists), None
        if run.submission and not run.deleted and await self._was_deleted(run.submission):
            return await self._purge_journal(run, journal)
        if run.submission and not run.summary.finished:
            # If the journal has lost its end, the index is ahead and would ignore the run's end.
            await self._outbox.index.correct(run.summary, journal.check_current)
        await self._outbox.publish(run.summary, work, again=True)
        return await self._purge_journal(run, journal) if run.deleted else (run, journal)

    async def _was_deleted(self, submission: Command) -> bool:
        """After a crash, nats-server 2.10 may bring back the start of a purged journal.

        Only a delete stores the acceptance of a submission, so that tells such a journal apart.
        """
        reply = await command_replies.find_reply(
            self._bus, self._run_id, submission.command_id or "_"
        )
        return isinstance(reply, CommandAccepted)

    async def _purge_journal(
        self, run: core.RunState, journal: Journal
    ) -> tuple[core.RunState, Journal]:
        """Finish a delete. Return the empty state and journal that the run's id then has."""
        # A late copy of one of its commands must not reach a new run that has the same id.
        for command_id, epoch in run.commands.items():
            answer = CommandAccepted(run_id=self._run_id, command_id=command_id, epoch=epoch)
            await command_replies.store_reply(self._bus, answer)
        await journal.purge()
        log.info("run deleted")
        return core.RunState.empty(self._run_id), Journal(self._bus, self._run_id)

    async def _reconcile(self, run: core.RunState, journal: Journal) -> None:
        """Compare a run whose state is committed with the rest of the bus."""
        self._timer.forget()
        index = self._outbox.index
        if run.submission is None:
            # The journal is lost, or a paused scheduler wrote a deleted run back into the index.
            await last_resort.list_as_failed(self._bus, self._outbox, self._run_id, journal)
            return
        try:
            await index.correct(run.summary, journal.check_current)
            if await reconcile(self._bus, self._outbox, run, journal):
                self.active_at = time.monotonic()
        except (*BUS_ERRORS, SequenceConflict):
            raise
        except Exception:  # A fault in this check must not fail a healthy run.
            log.exception("a run could not be reconciled")

    async def _delete_without_journal(self, journal: Journal, command: Command | None) -> bool:
        """Remove what is left of a run that only the index knows. Return False if there is none."""
        listed = await self._outbox.index.get(self._run_id)
        await journal.check_current()
        if not (listed and command and command.is_for(listed.project)):
            return False
        await last_resort.list_as_failed(self._bus, self._outbox, self._run_id, journal)
        await last_resort.record_uncommitted(self._outbox, listed, command)
        await purge(self._bus, listed, has_journal=False)
        return True

    async def _replay(
        self, saved: tuple[core.RunState, Bookmark] | None = None
    ) -> tuple[core.RunState, Journal, list[tuple[int, Work]]]:
        """Read the journal. Return the state, the journal's cursor and the last commit's work."""
        run, at = saved or (core.RunState.empty(self._run_id), Bookmark())
        journal = Journal(self._bus, self._run_id, at.seq, at.position)
        work: list[tuple[int, Work]] = []
        pacer = Pacer()
        async with aclosing(journal.read()) as commits:
            async for commit in commits:
                is_start = commit[0].seq == 1
                if is_start and saved:  # The run was deleted, and another has its id.
                    return await self._replay()
                if is_start and (
                    later := await self._saved.load(commit[0].run_uid, journal.length)
                ):
                    return await self._replay(later)
                if pacer.is_due:
                    await pacer.pause()
                for event in commit:
                    core.apply(run, event)
                    if journal.is_at_end:
                        work += ((event.seq, piece) for piece in work_for(run, event))
        if not journal.exists:  # Another scheduler may have deleted it meanwhile.
            return core.RunState.empty(self._run_id), Journal(self._bus, self._run_id), []
        return run, journal, work


def _is_cancel_next(inputs: Iterable[Msg]) -> bool:
    """Whether the first command among these inputs is a cancel.

    A message's JSON begins with its type, so nothing needs to be parsed. A cancel must not hurry
    past another command, which may rely on the run having settled.
    """
    first = next((raw.data for raw in inputs if raw.data.startswith(_COMMAND_STARTS)), b"")
    return first.startswith(_CANCEL_START)


def _command_behind(message: Event) -> Command | None:
    """Return the input if it is a command, or the resume that it answers if it is a Compilation."""
    if isinstance(message, Compilation) and message.revising:
        return message.revising.retry
    return message if isinstance(message, Command) else None


def _acceptance(run: core.RunState, command: Command | None) -> CommandAccepted | None:
    if command is None or command.command_id is None:
        return None
    # A repeated submission is not in the journal under its own id; the first began epoch 1.
    epoch = run.commands.get(command.command_id, 1)
    return CommandAccepted(run_id=command.run_id, command_id=command.command_id, epoch=epoch)


def _refusal(command: Command | None, error: Refused) -> CommandRefused | None:
    if command is None or command.command_id is None:
        return None
    return CommandRefused(
        run_id=command.run_id,
        command_id=command.command_id,
        code=error.code,
        message=error.message,
        problems=error.problems,
    )
