"""Fires a trigger so that each occasion starts exactly one run, whatever fails.

1. The decision is stored in the trigger's cursor by compare-and-swap, with the whole submission.
2. The submission is sent. It has a fixed id, version and command id, so a repeat starts nothing.
3. The cursor is stored again without it.

Whoever finds a submission in a cursor does steps 2 and 3 before deciding anything else.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Final
from weakref import WeakValueDictionary

import structlog
from pydantic_core import to_json

from refloat.bus.catalog import Catalog
from refloat.bus.connection import Bus
from refloat.bus.run_index import RunIndex
from refloat.client.sending import send_command
from refloat.common import limits
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import utc_now
from refloat.config.operator_file import OperatorFile
from refloat.protocol.catalog import ArmedTrigger, Entry, Occasion, TriggerCursor
from refloat.protocol.events import RunCancelRequested
from refloat.protocol.pipelines import Firing
from refloat.runs.models import RunSummary
from refloat_triggers.decisions import decide, firing_key, run_id_for
from refloat_triggers.deployers import why_not_allowed

AFTER_NO_ROOM = timedelta(seconds=30)
_QUEUE_BYTES: Final = 400 * limits.KIB
"""The cursor is one message. A message that does not fit stays in its stream until it does."""

log = structlog.get_logger()


@dataclass
class OpenTrigger:
    """A trigger with its cursor. A method raises SequenceConflict if another replica was first."""

    bus: Bus
    entry: Entry
    armed: ArmedTrigger
    cursor: TriggerCursor
    revision: int
    on_failure: Callable[[str, Firing], Awaitable[None]]
    config: OperatorFile

    async def why_not_allowed(self) -> str:
        return await why_not_allowed(self.bus, self.config.current, self.entry)

    async def fire(self, occasion: Occasion) -> bool:
        """Decide an occasion and carry that out. Return False if it must wait its turn."""
        entry, armed, cursor = self.entry, self.armed, self.cursor
        if armed.backfill or armed.trigger.kind == "files":
            occasion = await self._unless_done(occasion)
        key = firing_key(entry, armed, occasion)
        await self.forget_ended_runs()
        refusal = await self.why_not_allowed()
        if (firing := decide(entry, armed, cursor, occasion, utc_now(), refusal)) is None:
            return False
        if firing.state == "failed":  # It is told first, so that a crash cannot lose that.
            await self.on_failure(key, firing)
        await self.save()
        await (self.finish() if cursor.pending else self._announce(firing))
        return True

    async def receive(self, occasion: Occasion) -> bool:
        """Fire for a message, which may come twice, or queue it. Return False if that is full."""
        cursor = self.cursor
        earlier = cursor.firings.get(firing_key(self.entry, self.armed, occasion))
        if (
            # An event that started nothing may be published again, and then has a later time.
            (earlier and (earlier.run_id or earlier.time >= occasion.time))
            or any(each.key == occasion.key for each in cursor.queued)
            or await self._run_for(occasion)
            or await self.fire(occasion)
        ):
            return True
        cursor.queued.append(occasion.model_copy(update={"was_queued": True}))
        if has_room := len(to_json(cursor.queued)) <= _QUEUE_BYTES:
            await self.save()
        return has_room

    async def fire_queued(self) -> bool:
        """Fire for the messages whose turn it is. Return whether any are left."""
        queued = self.cursor.queued
        while queued:
            if not await self.fire(queued.pop(0)):  # The queue is stored only with a decision.
                return True
        return False

    async def _unless_done(self, occasion: Occasion) -> Occasion:
        """A backfill runs a time again if each of its runs so far has ended without success."""
        while run := await self._run_for(occasion):
            if not (self.armed.backfill and run.finished) or run.state == "succeeded":
                return occasion.model_copy(update={"skip": f"run {run.run_id} is for this already"})
            occasion = occasion.model_copy(update={"key": f"{occasion.key} again"})
        return occasion

    async def _run_for(self, occasion: Occasion) -> RunSummary | None:
        return await self._own_run(run_id_for(self.entry, self.armed, occasion))

    async def _own_run(self, run_id: str) -> RunSummary | None:
        run = await RunIndex(self.bus).get(run_id)
        return run if run and run.project == self.entry.project else None

    async def forget_ended_runs(self) -> None:
        started = self.cursor.started
        runs = await asyncio.gather(*(self._own_run(each.run_id) for each in started))
        self.cursor.started = [
            s for s, run in zip(started, runs, strict=True) if run and not run.finished
        ]

    async def finish(self) -> None:
        """Send the cursor's submission, if it has one. Raises Unreachable if nobody answers."""
        if (pending := self.cursor.pending) is None:
            return
        key, firing = next(reversed(self.cursor.firings.items()))
        submission = pending.submission
        if pending.not_before and utc_now() < pending.not_before:
            raise Unreachable(firing.reason)
        try:
            for run_id in pending.replaces:
                with suppress(Refused):  # It has ended meanwhile.
                    command = RunCancelRequested(
                        run_id=run_id,
                        command_id=f"replace-{run_id}",
                        project=submission.project,
                        by=submission.by,
                    )
                    await send_command(self.bus, command)
            await send_command(self.bus, submission)
            firing.state, firing.reason = "started", ""
        except Unreachable:
            await self._put_off(key, firing, "no scheduler has answered.")
            raise
        except Refused as error:
            # An earlier copy may have been accepted, before the pipeline was undeployed, say.
            if await self._own_run(submission.run_id):
                firing.state, firing.reason = "started", ""
            elif error.code == "full":
                # Somebody may make room, so the run is not given up. A refused command's id is
                # spent.
                submission.command_id = uuid.uuid4().hex
                pending.not_before = utc_now() + AFTER_NO_ROOM
                await self._put_off(key, firing, error.message)
                raise Unreachable(firing.reason) from None
            else:
                firing.state, firing.reason, firing.run_id = "failed", error.message[:1000], None
                await self.on_failure(key, firing)
        self.cursor.pending = None
        await self.save()
        await self._announce(firing)

    async def _put_off(self, key: str, firing: Firing, reason: str) -> None:
        firing.reason = f"{reason[:900]} It is tried again."
        await self.on_failure(key, firing)
        await self.save()

    async def save(self) -> None:
        catalog = Catalog(self.bus, self.entry.project)
        self.revision = await catalog.put_cursor(
            self.entry, self.armed.id, self.cursor, self.revision
        )

    async def _announce(self, firing: Firing) -> None:
        log.info(
            "fired",
            pipeline=firing.pipeline,
            state=firing.state,
            run=firing.run_id,
            reason=firing.reason,
        )
        await self.bus.nc.publish(self.bus.topology.firings(self.entry.name), to_json(firing))


class Firer:
    def __init__(
        self, bus: Bus, config: OperatorFile, on_failure: Callable[[str, Firing], Awaitable[None]]
    ) -> None:
        self._bus, self._config, self._on_failure = bus, config, on_failure
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def open(self, entry: Entry, armed: ArmedTrigger) -> AsyncIterator[OpenTrigger]:
        """One task of this replica has a trigger at a time, in the order of asking."""
        async with self._turns.setdefault(armed.id, asyncio.Lock()):
            cursor, revision = await Catalog(self._bus, entry.project).cursor(entry, armed.id)
            trigger = OpenTrigger(
                self._bus, entry, armed, cursor, revision, self._on_failure, self._config
            )
            await trigger.finish()
            yield trigger
