"""Creates the streams and buckets that are missing, and reports on those that exist.

Every service that is permitted to provisions when it starts, so each step is safe to repeat and to
run concurrently. What exists keeps the configuration that the operator gave it, apart from what a
setting says. The server may be shared, so a stream is used only if it is known to be Refloat's.
"""

import asyncio
import itertools
from dataclasses import replace
from typing import Final

import structlog
from nats.js import api
from nats.js.errors import APIError, NotFoundError

from refloat.bus import endings
from refloat.bus.command_replies import REPLY_TTL
from refloat.bus.connection import Bus
from refloat.bus.migration import migrate
from refloat.bus.permissions import overlap
from refloat.bus.queue_repair import rewind_consumers
from refloat.bus.stored_format import check_format, record_new_installation, stored_format
from refloat.bus.stream_sizes import every_stream, sizes_for
from refloat.bus.topology import Topology
from refloat.common.errors import Refused
from refloat.config.settings import Settings

MIN_VERSION_FOR_REPLICAS: Final = (2, 10, 27)
"""The first nats-server that is safe for replicated streams.

On earlier ones, replicas can diverge, and two writers can both win a journal's compare-and-swap.
"""
EVENTS_KEPT: Final = 7 * 86_400
_AUDIT_KEPT: Final = 400 * 86_400
_MARK: Final = "Refloat keeps this. Do not write to it."
"""The description of each of its streams."""
_OVERLAPS: Final = 10065
_TOO_MANY_STREAMS: Final = 10027
_OTHER_PREFIX: Final = "Give Refloat another REFLOAT_PREFIX, or an account of its own."
_QUIET_LOOKS: Final = 10

log = structlog.get_logger()


async def provision(bus: Bus, settings: Settings | None = None) -> None:
    """Create what is missing, after migrating an older format. Raises Refused."""
    js, topology = bus.js, bus.topology
    settings = settings or Settings.model_construct()
    replicas = settings.nats_replicas
    existing = {str(info.config.name): info.config for info in await own_streams(bus)}
    wanted = _configs(topology, settings)
    _check_ownership(topology, existing)
    _check_version(bus, max([replicas or 1, *(c.num_replicas or 1 for c in existing.values())]))
    await rewind_consumers(bus, [name for name in topology.work_queues if name in existing])
    if topology.journal_stream in existing:
        await migrate(bus)
    missing = [config for config in wanted if config.name not in existing]
    sizes = await sizes_for(bus, settings) if missing else {}
    for config in missing:
        # The journal stream is created last, so an installation without it is new.
        if config.name == topology.journal_stream:
            await record_new_installation(bus)
        if config.name == topology.ended_stream and topology.journal_stream in existing:
            await endings.record_start(bus)
        size = sizes.get(str(config.name))
        await _create(bus, replace(config, num_replicas=replicas or 1, max_bytes=size))
    if not (replicas or "endings_kept" in settings.model_fields_set or _unmarked(existing)):
        return
    for config in (info.config for info in await own_streams(bus)):
        new = replace(config, description=config.description or _MARK)
        new.num_replicas = replicas or config.num_replicas
        if config.name == topology.ended_stream and "endings_kept" in settings.model_fields_set:
            new.max_age, new.duplicate_window = settings.endings_kept, _window(settings)
        if new != config:
            await js.update_stream(new)


async def wait_until_provisioned(bus: Bus) -> None:
    """Wait for a scheduler to create the streams, and to migrate what they hold. Raises Refused."""
    for waited in itertools.count():
        existing = {str(info.config.name): info.config for info in await own_streams(bus)}
        _check_ownership(bus.topology, existing)
        if len(existing) == len(bus.topology.streams) and (stored := await stored_format(bus)) != 1:
            check_format(stored)
            return
        if waited == _QUIET_LOOKS:
            log.warning("waiting for a scheduler, which alone may create Refloat's streams")
        await asyncio.sleep(0.5)


def _check_ownership(topology: Topology, existing: dict[str, api.StreamConfig]) -> None:
    """Raise Refused if another application has a stream with one of Refloat's names.

    A stream without the mark is from an earlier release or from the operator, if its subjects are
    Refloat's. Those of a bucket always follow from its name, so there the journal must vouch for
    it.
    """
    for config in _configs(topology, Settings.model_construct()):
        found = existing.get(str(config.name))
        if found is None or found.description == _MARK:
            continue
        subjects = found.subjects or []
        is_bucket = str(config.name).startswith(("KV_", "OBJ_"))
        own = topology.journal_stream in existing if is_bucket else subjects == config.subjects
        if not (own or subjects == [f"{topology.prefix}.timers"]):  # Format 1 had that subject.
            what = (
                f"the stream {config.name}, with the subjects {', '.join(subjects) or 'of none'},"
            )
            raise Refused("conflict", f"{what} is not Refloat's. {_OTHER_PREFIX}")


def _unmarked(existing: dict[str, api.StreamConfig]) -> bool:
    return not all(each.description for each in existing.values())


def _window(settings: Settings) -> float:
    return min(settings.endings_kept, 120)


def _configs(topology: Topology, settings: Settings) -> list[api.StreamConfig]:
    """A full stream refuses new messages, and does not drop old ones, unless it says otherwise."""
    t, queue, config = topology, api.RetentionPolicy.WORK_QUEUE, api.StreamConfig
    buckets = (
        t.claims_bucket,
        t.index_bucket,
        t.notes_bucket,
        t.snapshots_bucket,
        t.catalog_bucket,
        t.access_bucket,
    )
    configs = [
        *(config(f"KV_{bucket}") for bucket in buckets),
        config(f"KV_{t.replies_bucket}", max_age=REPLY_TTL),
        config(f"OBJ_{t.blobs_bucket}"),
        config(t.commands.stream, subjects=[t.commands.subject], retention=queue),
        config(t.reports(0).stream, subjects=[f"{t.prefix}.reports.*.*"], retention=queue),
        config(t.work_stream, subjects=[f"{t.prefix}.work.>"], retention=queue),
        config(
            t.timers.stream, subjects=[t.timers.subject], retention=queue, max_msgs_per_subject=1
        ),
        config(t.dead_stream, subjects=[t.dead_letters], max_msgs=1000),
        config(
            t.ended_stream,
            subjects=[t.ended("*")],
            max_age=settings.endings_kept,
            duplicate_window=_window(settings),
        ),
        config(t.events_stream, subjects=[t.event(">"), t.approvals("*")], max_age=EVENTS_KEPT),
        config(t.audit_stream, subjects=[t.audit("*", "*")], max_age=_AUDIT_KEPT),
        config(t.journal_stream, subjects=[t.journal("*")]),
    ]
    for each in configs:
        each.description = _MARK
        # Runs write to the streams of events and of the audit trail, which must not hold them up.
        drops_old = each.name in (t.dead_stream, t.events_stream, t.audit_stream)
        each.discard = api.DiscardPolicy.OLD if drops_old else api.DiscardPolicy.NEW
    return configs


async def _create(bus: Bus, config: api.StreamConfig) -> None:
    kind, _, bucket = str(config.name).partition("_")
    shared = {"description": _MARK, "replicas": config.num_replicas, "max_bytes": config.max_bytes}
    try:
        if config.subjects:
            await bus.js.add_stream(config)
        elif kind == "KV":
            await bus.js.create_key_value(None, bucket=bucket, ttl=config.max_age, **shared)
        else:
            await bus.js.create_object_store(bucket, None, **shared)
    except APIError as error:
        if error.err_code == _TOO_MANY_STREAMS:
            fix = f"Refloat needs {len(bus.topology.streams)}, so raise its `max_streams`."
            raise Refused("full", f"the NATS account may have no more streams. {fix}") from None
        if error.err_code == _OVERLAPS:
            subjects = config.subjects or [f"${'KV' if kind == 'KV' else 'O'}.{bucket}.>"]
            await _refuse_overlap(bus, subjects, str(config.name))
        raise


async def check_request_subjects(bus: Bus) -> None:
    """Raise Refused if another stream would answer Refloat's requests with its own acks."""
    words = (
        "read.>",
        "files.>",
        "services.>",
        "executors.>",
        "check.>",
        "urgent.>",
        "pipelines.>",
        "store.>",
        "lookups",
        "dry-run",
    )
    await _refuse_overlap(bus, [f"{bus.topology.prefix}.{each}" for each in words], "Refloat")


async def _refuse_overlap(bus: Bus, subjects: list[str], needed_by: str) -> None:
    for other in (each.config for each in await every_stream(bus)):
        theirs = (other.subjects or []) if other.name not in bus.topology.streams else []
        for ours in (each for each in subjects if any(overlap(each, their) for their in theirs)):
            message = (
                f"the stream {other.name}, with the subjects {', '.join(theirs)}, takes {ours}, "
                f"which {needed_by} needs. {_OTHER_PREFIX}"
            )
            raise Refused("conflict", message) from None


async def own_streams(bus: Bus) -> list[api.StreamInfo]:
    """The streams that have this installation's names, including those behind its buckets."""
    asking = (bus.js.stream_info(name) for name in bus.topology.streams)
    answers = await asyncio.gather(*asking, return_exceptions=True)
    for each in answers:
        if isinstance(each, BaseException) and not isinstance(each, NotFoundError):
            raise each
    return [each for each in answers if isinstance(each, api.StreamInfo)]


def server_version(bus: Bus) -> tuple[int, int, int]:
    version = bus.nc.connected_server_version
    return version.major, version.minor, version.patch


def _check_version(bus: Bus, replicas: int) -> None:
    if replicas > 1 and server_version(bus) < MIN_VERSION_FOR_REPLICAS:
        has, needs = (
            ".".join(map(str, each)) for each in (server_version(bus), MIN_VERSION_FOR_REPLICAS)
        )
        message = (
            f"replicated streams need nats-server {needs} or later: on {has} they can lose data. "
            "Upgrade it, or use one replica."
        )
        raise Refused("invalid", message)
