"""Migrates what the bus stores from format 1 to format 2. No other code knows format 1's journals.

For each journal, the upgraded commits are appended after the old ones, on the same subject, and
then the old ones are deleted. An interrupted migration therefore loses nothing, and the next one
continues it. Several services can migrate at once, because every append is a compare-and-swap: the
service that gets a conflict reads that journal again.
"""

import asyncio
import re
import secrets
from contextlib import suppress
from typing import Final, get_args

import structlog
from nats.js.errors import NotFoundError

from refloat.bus.connection import Bus, Malformed, parse, read_json
from refloat.bus.discovery import ROLES, every_replica
from refloat.bus.peeking import subjects_of
from refloat.bus.publisher import SequenceConflict
from refloat.bus.run_index import RunIndex
from refloat.bus.stored_format import check_format, record_migrated, stored_format
from refloat.common.errors import Refused
from refloat.plan.identity import IdentityHasher
from refloat.plan.model import BackendName, Call, Loop, NodeSpec, Plan, Resource, Search, Task
from refloat.plan.nesting import every_node
from refloat.protocol.events import FORMAT_VERSION, Event, NodeExpanded, RunResumed
from refloat.protocol.internal import NodeScheduled, ReconcileRequested, RunCompiled
from refloat.protocol.node_ids import names_in

_CONCURRENCY: Final = 16

log = structlog.get_logger()


async def migrate(bus: Bus) -> None:
    """Migrate the installation if it stores format 1.

    Raises Refused if it stores a later format than this release, or if services of format 1 run.
    """
    if (stored := await stored_format(bus)) != 1:
        check_format(stored)
        return
    present = await asyncio.gather(*(every_replica(bus, role) for role in ROLES))
    if old := sorted({each.role for found in present for each in found if each.format == 1}):
        message = (
            f"services of an older Refloat are still running: {', '.join(old)}. Stop them all, "
            "and start this one again: it then migrates what they have stored."
        )
        raise Refused("wrong_format", message)
    work_end = await bus.last_position(bus.topology.work_stream)
    log.info("migrating", to_format=FORMAT_VERSION)
    pending = list(await subjects_of(bus, bus.topology.journal_stream))

    async def work() -> None:
        while pending:
            subject = pending.pop()
            try:
                while not await _migrate_journal(bus, subject):
                    await asyncio.sleep(0.1)
            except Malformed as error:
                await _skip_unreadable(bus, subject, error)

    await asyncio.gather(*(work() for _ in range(_CONCURRENCY)))
    await _move_dry_runs(bus)
    await _replace_timers(bus)
    await _replace_attempts(bus, work_end)
    await record_migrated(bus)


async def _migrate_journal(bus: Bus, subject: str) -> bool:
    """Migrate one journal. Return False if another service wrote to it meanwhile."""
    stream = bus.topology.journal_stream
    position = 0
    old: list[list[Event]] = []  # The commits of format 1.
    old_positions: list[int] = []
    migrated_seq = 0  # The last event that has been written in the new format already.
    with suppress(NotFoundError):
        while True:
            stored = await bus.js.get_msg(stream, position + 1, subject, next=True)
            position = stored.seq or 0
            commit = read_json(stored.data or b"")["events"]
            if commit[0]["version"] == FORMAT_VERSION:
                migrated_seq = commit[-1]["seq"]
                continue
            events = [parse(await bus.fetch_stored(fields)) for fields in commit]
            old.append([event for event in events if isinstance(event, Event)])
            old_positions.append(position)
    if old and migrated_seq < old[-1][-1].seq:
        upgrader = _RunUpgrader()
        for events_of_commit in old:
            for event in events_of_commit:
                upgrader.upgrade(event)
            if events_of_commit[-1].seq > migrated_seq:
                # Each event keeps its form, so that the commit still fits in a message.
                encoded = [await bus.encode(event, share=False) for event in events_of_commit]
                data = b'{"events":[' + b",".join(encoded) + b"]}"
                message_id = secrets.token_hex(16)
                ack = await bus.post(subject, data, message_id=message_id, after=position)
                try:
                    position = await ack
                except SequenceConflict:
                    return False
    # They are not purged, because nats-server 2.10 may bring purged messages back after a crash.
    for position in old_positions:
        request = b'{"seq": %d, "no_erase": true}' % position
        reply = await bus.nc.request(f"$JS.API.STREAM.MSG.DELETE.{stream}", request, 30)
        if "error" in read_json(reply.data):  # Another service has deleted it first.
            return False
    return True


async def _skip_unreadable(bus: Bus, subject: str, error: Malformed) -> None:
    """Deal with a journal that cannot be read, so that it does not block the other runs.

    A delete removes a run's blobs before its journal. If it was interrupted in between, the journal
    refers to large events that are gone, and the delete is finished here.
    """
    stream = bus.topology.journal_stream
    run_id = subject.rpartition(".")[2]
    last = await bus.js.get_last_msg(stream, subject)
    if read_json(last.data or b"")["events"][-1]["type"] == "RunDeleteRequested":
        index = RunIndex(bus)
        await index.remove(run_id, await index.end())
        await bus.js.purge_stream(stream, (last.seq or 0) + 1, subject)
    else:
        log.error("a run cannot be read, and is left as it is", run=run_id, reason=str(error))


async def _move_dry_runs(bus: Bus) -> None:
    """Move the compilations in format 1's queue of dry runs to the queue of checks."""
    topology = bus.topology
    stream, subject = topology.work_stream, f"{topology.prefix}.work.dry-runs"
    with suppress(NotFoundError):
        await bus.js.delete_consumer(stream, "dry-runs")
    with suppress(NotFoundError):
        while stored := await bus.js.get_msg(stream, 1, subject, next=True):
            await (await bus.post(topology.checks("kubernetes").subject, stored.data or b""))
            await bus.js.purge_stream(stream, (stored.seq or 0) + 1, subject)


async def _replace_timers(bus: Bus) -> None:
    """Give each timer of a deleted run its own subject. The journals imply all the other timers."""
    topology = bus.topology
    stream, old_subject = topology.timers.stream, f"{topology.prefix}.timers"
    config = (await bus.js.stream_info(stream)).config
    with suppress(NotFoundError):
        await bus.js.delete_consumer(stream, topology.timers.name)
    config.subjects = [topology.timers.subject]
    await bus.js.update_stream(config)
    position = 0
    with suppress(NotFoundError):
        while stored := await bus.js.get_msg(stream, position + 1, old_subject, next=True):
            position, timer = stored.seq or 0, read_json(stored.data or b"")
            if timer["event"]["type"] == "ClaimsExpired":
                subject = topology.timer(f"{timer['event']['run_uid']}.claims")
                await (await bus.post(subject, stored.data or b""))
    await bus.js.purge_stream(stream, subject=old_subject)
    config.max_msgs_per_subject = 1
    await bus.js.update_stream(config)


async def _replace_attempts(bus: Bus, work_end: int) -> None:
    """Have the reconciler set each run's timer, and queue its attempts with their new identities.

    Only what was queued up to `work_end` is dropped, as another service may have finished first.
    """
    topology = bus.topology
    for backend in get_args(BackendName):
        with suppress(NotFoundError):  # It would overlap the consumer that each run now gets.
            await bus.js.delete_consumer(topology.work_stream, backend)
        subject = topology.attempts(backend).subject
        await bus.js.purge_stream(topology.work_stream, work_end + 1, subject)
    async for run in RunIndex(bus).latest():
        if not run.finished_at:
            await bus.report(ReconcileRequested(run_id=run.run_id))


class _RunUpgrader:
    """Upgrades one run's events in place. It must see them all, in order, to know the plan."""

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._hashers: dict[int, IdentityHasher] = {}

    def upgrade(self, event: Event) -> None:
        event.version = FORMAT_VERSION
        match event:
            case RunCompiled():
                self._upgrade_plan(event.plan)
            case RunResumed(revision=revision) if revision:
                self._upgrade_plan(revision.plan)
            case NodeExpanded(objective=None):
                event.size = len(event.items)
            case NodeScheduled():
                body = self._spec_of(event.node_id).body
                assert isinstance(body, Task | Resource)
                if id(body) not in self._hashers:
                    self._hashers[id(body)] = IdentityHasher(body)
                # A trial's identity has a third part, for how its metrics are read. It stays.
                metrics = event.identity.split("-")[2:]
                identity = self._hashers[id(body)].identify(event.inputs)
                event.identity = "-".join([identity, *metrics])

    def _upgrade_plan(self, plan: Plan) -> None:
        """Set `Task.isolated`, which format 1 lacks, for tasks that were written for a container.

        Those are the tasks from other formats than the native one, which their origins show.
        """
        self._plan = plan
        self._hashers = {}
        for task in (node.body for node in every_node(plan) if isinstance(node.body, Task)):
            origin = task.origins.get("")
            is_native = origin is not None and (
                re.fullmatch(r"((tasks|finally)\.[\w-]+\.?)+", origin.path) is not None
                and ".resource." not in origin.path
            )
            task.isolated = task.report is not None or not is_native

    def _spec_of(self, node_id: str) -> NodeSpec:
        assert self._plan is not None
        graph = self._plan.entry
        node = None
        for name in names_in(node_id):
            if node:
                assert isinstance(node.body, Call)
                graph = node.body.graph
            node = self._plan.graphs[graph].nodes[name]
            while isinstance(node.body, Loop | Search):
                node = node.body.each
        assert node is not None
        return node
