"""Brings what the bus stores from format 1 to format 2. No other code knows format 1's journals.

Each journal is written again behind itself, with the same events, and then its old part is purged.
So the migration can be interrupted anywhere, and several services can make it at once: every append
names the message that it follows, and whoever is overtaken reads that journal again.
"""

import asyncio
import re
import secrets
from contextlib import suppress
from typing import Final

import structlog
from nats.js.errors import NotFoundError

from refloat.bus.connection import Bus, Malformed, parse, read_json
from refloat.bus.discovery import ROLES, every_replica
from refloat.bus.publisher import SequenceConflict
from refloat.bus.run_index import RunIndex
from refloat.bus.stored_format import check_format, record_migrated, stored_format
from refloat.common.errors import Refused
from refloat.plan.identity import IdentityHasher
from refloat.plan.model import Call, Loop, NodeSpec, Plan, Resource, Search, Task
from refloat.plan.static_inputs import every_node
from refloat.protocol.events import FORMAT_VERSION, Event, RunResumed
from refloat.protocol.internal import NodeScheduled, RunCompiled
from refloat.protocol.node_ids import names_in

_AT_ONCE: Final = 16

log = structlog.get_logger()


async def migrate(bus: Bus) -> None:
    """Raises Refused if the format is a later one, or if services of format 1 are still running."""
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
    log.info("migrating", to_format=FORMAT_VERSION)
    pending = await _journals(bus)

    async def work() -> None:
        while pending:
            subject = pending.pop()
            try:
                while not await _migrate_journal(bus, subject):
                    await asyncio.sleep(0.1)
            except Malformed as error:
                await _pass_over(bus, subject, error)

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
    await _move_dry_runs(bus)
    await record_migrated(bus)


async def _journals(bus: Bus) -> list[str]:
    """The server lists at most 100,000 subjects at once, so they are asked for in pages."""
    subjects: list[str] = []
    api = f"$JS.API.STREAM.INFO.{bus.topology.journal_stream}"
    while True:
        request = b'{"subjects_filter": ">", "offset": %d}' % len(subjects)
        reply = read_json((await bus.nc.request(api, request, 30)).data)
        if "error" in reply:
            raise ConnectionError(reply["error"])
        if not (page := reply["state"].get("subjects")):
            return subjects
        subjects += page


async def _migrate_journal(bus: Bus, subject: str) -> bool:
    """False if another service wrote to it meanwhile."""
    stream, position, old_end = bus.topology.journal_stream, 0, 0
    old, migrated_seq = list[list[Event]](), 0
    with suppress(NotFoundError):
        while True:
            stored = await bus.js.get_msg(stream, position + 1, subject, next=True)
            position, commit = stored.seq or 0, read_json(stored.data or b"")["events"]
            if commit[0]["version"] == FORMAT_VERSION:
                migrated_seq = commit[-1]["seq"]
                continue
            events = [parse(await bus.fetch_stored(fields)) for fields in commit]
            old.append([event for event in events if isinstance(event, Event)])
            old_end = position
    if old and migrated_seq < old[-1][-1].seq:
        upgrade = _Upgrade()
        for events_of_commit in old:
            for event in events_of_commit:
                upgrade.event(event)
            if events_of_commit[-1].seq > migrated_seq:
                encoded = [await bus.encode(event) for event in events_of_commit]
                data = b'{"events":[' + b",".join(encoded) + b"]}"
                try:
                    position = await (
                        await bus.post(
                            subject, data, message_id=secrets.token_hex(16), after=position
                        )
                    )
                except SequenceConflict:
                    return False
    if old:
        await bus.js.purge_stream(stream, old_end + 1, subject)
    return True


async def _pass_over(bus: Bus, subject: str, error: Malformed) -> None:
    """A journal that cannot be read must not keep the others from opening.

    A delete removes a run's large events before its journal, so one that broke off leaves this.
    """
    stream, run_id = bus.topology.journal_stream, subject.rpartition(".")[2]
    last = await bus.js.get_last_msg(stream, subject)
    if read_json(last.data or b"")["events"][-1]["type"] == "RunDeleteRequested":
        await (index := RunIndex(bus)).remove(run_id, await index.end())
        await bus.js.purge_stream(stream, (last.seq or 0) + 1, subject)
    else:
        log.error("a run cannot be read, and is left as it is", run=run_id, reason=str(error))


async def _move_dry_runs(bus: Bus) -> None:
    """Compilations that were waiting for a dry run have another queue now."""
    topology = bus.topology
    stream, subject = topology.work_stream, f"{topology.prefix}.work.dry-runs"
    with suppress(NotFoundError):
        await bus.js.delete_consumer(stream, "dry-runs")
    with suppress(NotFoundError):
        while stored := await bus.js.get_msg(stream, 1, subject, next=True):
            await (await bus.post(topology.checks("kubernetes").subject, stored.data or b""))
            await bus.js.purge_stream(stream, (stored.seq or 0) + 1, subject)


class _Upgrade:
    """Changes one run's events, in order."""

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._hashers: dict[int, IdentityHasher] = {}

    def event(self, event: Event) -> None:
        event.version = FORMAT_VERSION
        match event:
            case RunCompiled():
                self._take(event.plan)
            case RunResumed(revision=revision) if revision:
                self._take(revision.plan)
            case NodeScheduled():
                body = self._node(event.node_id).body
                assert isinstance(body, Task | Resource)
                if id(body) not in self._hashers:
                    self._hashers[id(body)] = IdentityHasher(body)
                # In a trial, a third part stands for how its metrics are read.
                metrics = event.identity.split("-")[2:]
                identity = self._hashers[id(body)].identify(event.inputs)
                event.identity = "-".join([identity, *metrics])

    def _take(self, plan: Plan) -> None:
        """Format 1 did not record which tasks were written for a container."""
        self._plan, self._hashers = plan, {}
        for task in (node.body for node in every_node(plan) if isinstance(node.body, Task)):
            origin = task.origins.get("")
            is_native = origin is not None and (
                re.fullmatch(r"((tasks|finally)\.[\w-]+\.?)+", origin.path) is not None
                and ".resource." not in origin.path
            )
            task.isolated = task.report is not None or not is_native

    def _node(self, node_id: str) -> NodeSpec:
        assert self._plan is not None
        graph, node = self._plan.entry, None
        for name in names_in(node_id):
            if node:
                assert isinstance(node.body, Call)
                graph = node.body.graph
            node = self._plan.graphs[graph].nodes[name]
            while isinstance(node.body, Loop | Search):
                node = node.body.each
        assert node is not None
        return node
