"""Creates the streams and queues that are missing. What exists is left as the operator set it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Final

from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from refloat.bus.command_replies import KEPT_FOR
from refloat.bus.connection import Bus
from refloat.bus.migration import migrate
from refloat.bus.stored_format import record_new_installation
from refloat.bus.topology import Queue
from refloat.common.errors import Refused

SOUND_REPLICAS: Final = (2, 10, 27)
"""Before this version, replicas can diverge, and two writers can both pass the journal's fence."""


async def provision(bus: Bus, replicas: int | None = None) -> None:
    """With `replicas`, existing streams get that many too. An older format is migrated first."""
    js, topology, count = bus.js, bus.topology, replicas or 1
    existing = {info.config.name: info.config for info in await own_streams(bus)}
    _check_version(bus, max([count, *(each.num_replicas or 1 for each in existing.values())]))
    await rewind_consumers(js, existing.values())
    if topology.journal_stream in existing:
        await migrate(bus)
    for bucket in (topology.claims_bucket, topology.index_bucket, topology.notes_bucket):
        if f"KV_{bucket}" not in existing:
            await js.create_key_value(bucket=bucket, replicas=count)
    if topology.journal_stream not in existing:  # It is made last, so this installation is new.
        await record_new_installation(bus)
    if f"KV_{topology.answers_bucket}" not in existing:
        await js.create_key_value(bucket=topology.answers_bucket, replicas=count, ttl=KEPT_FOR)
    if f"OBJ_{topology.blobs_bucket}" not in existing:
        await js.create_object_store(topology.blobs_bucket, replicas=count)
    queued = api.RetentionPolicy.WORK_QUEUE
    streams = [
        api.StreamConfig(name=queue.stream, subjects=[subject], retention=queued)
        for queue, subject in (
            (topology.commands, topology.commands.subject),
            (topology.reports(0), f"{topology.prefix}.reports.*.*"),
            (topology.compile, f"{topology.prefix}.work.>"),
            (topology.timers, topology.timers.subject),
        )
    ] + [
        api.StreamConfig(
            name=topology.dead_stream, subjects=[topology.dead_letters], max_msgs=1000
        ),
        api.StreamConfig(name=topology.journal_stream, subjects=[topology.journal("*")]),
    ]
    for config in streams:
        if config.name not in existing:
            await js.add_stream(replace(config, num_replicas=count))
    for config in existing.values():
        if replicas and config.num_replicas != replicas:
            await js.update_stream(replace(config, num_replicas=replicas))


async def own_streams(bus: Bus) -> list[api.StreamInfo]:
    topology = bus.topology
    queues = (topology.commands, topology.reports(0), topology.compile, topology.timers)
    names = {topology.journal_stream, topology.dead_stream, *(queue.stream for queue in queues)}
    names |= {
        f"KV_{topology.claims_bucket}",
        f"KV_{topology.index_bucket}",
        f"KV_{topology.notes_bucket}",
        f"KV_{topology.answers_bucket}",
        f"OBJ_{topology.blobs_bucket}",
    }
    return [info for info in await bus.js.streams_info() if info.config.name in names]


async def storage_use(bus: Bus, stated: int | None) -> tuple[int, int | None]:
    """Bytes used, and how many there may be.

    A server does not tell a client the size of its disk.
    """
    # Not the account's own count, which on 2.9 does not fall when messages are purged.
    streams, allowed = await bus.js.streams_info(), (await bus.js.account_info()).limits.max_storage
    copies = max((each.config.num_replicas or 1 for each in streams), default=1)
    most = [each for each in (stated, allowed // copies) if each and each > 0]
    return sum(each.state.bytes for each in streams), min(most, default=None)


def server_version(bus: Bus) -> tuple[int, int, int]:
    version = bus.nc.connected_server_version
    return version.major, version.minor, version.patch


def _check_version(bus: Bus, replicas: int) -> None:
    if replicas > 1 and server_version(bus) < SOUND_REPLICAS:
        has, needs = (".".join(map(str, each)) for each in (server_version(bus), SOUND_REPLICAS))
        message = (
            f"replicated streams need nats-server {needs} or later: on {has} they can lose data. "
            "Upgrade it, or use one replica."
        )
        raise Refused("invalid", message)


async def ensure_queue(js: JetStreamContext, queue: Queue) -> None:
    try:
        await js.consumer_info(queue.stream, queue.name)
    except NotFoundError:
        if queue.part_of:
            await _remove_if_abandoned(js, queue.stream, queue.part_of)
        # No limit on deliveries or on messages held: a timer is held, and redelivered, until due.
        await js.add_consumer(
            queue.stream,
            durable_name=queue.name,
            filter_subject=queue.subject,
            ack_policy=api.AckPolicy.EXPLICIT,
            ack_wait=queue.ack_wait,
            max_deliver=-1,
            max_ack_pending=-1,
        )


async def _remove_if_abandoned(js: JetStreamContext, stream: str, name: str) -> None:
    """Its messages stay in the stream, and claims keep an attempt from starting twice."""
    with suppress(NotFoundError):
        if not (await js.consumer_info(stream, name)).num_waiting:
            await js.delete_consumer(stream, name)


async def rewind_consumers(js: JetStreamContext, streams: Iterable[api.StreamConfig]) -> None:
    """Call this before anything is published, which could hide that a consumer is ahead.

    A work queue holds only messages that are not yet acknowledged, so a new consumer that starts
    at its beginning loses nothing.
    """
    for stream in streams:
        if stream.name and stream.retention == api.RetentionPolicy.WORK_QUEUE:
            # The stream is read second, so that a healthy consumer never appears to be ahead.
            consumers = await _consumers(js, stream.name)
            last = (await js.stream_info(stream.name)).state.last_seq
            for each in consumers:
                if each.delivered and each.delivered.stream_seq > last:
                    with suppress(NotFoundError):  # Another service is repairing it too.
                        await js.delete_consumer(stream.name, each.name)
                    await js.add_consumer(stream.name, each.config)


async def _consumers(js: JetStreamContext, stream: str) -> list[api.ConsumerInfo]:
    found: list[api.ConsumerInfo] = []
    while page := await js.consumers_info(stream, offset=len(found)):
        found += page
    return found
