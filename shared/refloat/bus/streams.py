"""Creates the streams, buckets and queues that are missing, and reports on those that exist.

Every service provisions when it starts, so each step is safe to repeat and to run concurrently.
What exists keeps the configuration that the operator gave it, apart from the number of replicas.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Final

from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from refloat.bus.command_replies import REPLY_TTL
from refloat.bus.connection import Bus
from refloat.bus.migration import migrate
from refloat.bus.stored_format import record_new_installation
from refloat.bus.topology import Queue
from refloat.common.errors import Refused

MIN_VERSION_FOR_REPLICAS: Final = (2, 10, 27)
"""The first nats-server that is safe for replicated streams.

On earlier ones, replicas can diverge, and two writers can both win a journal's compare-and-swap.
"""


async def provision(bus: Bus, replicas: int | None = None) -> None:
    """Create what is missing, after migrating an older format.

    If `replicas` is given, the existing streams are changed to that number too.
    """
    js, topology = bus.js, bus.topology
    count = replicas or 1
    existing = {info.config.name: info.config for info in await own_streams(bus)}
    _check_version(bus, max([count, *(each.num_replicas or 1 for each in existing.values())]))
    await _rewind_consumers(js, existing.values())
    if topology.journal_stream in existing:
        await migrate(bus)
    for bucket in (topology.claims_bucket, topology.index_bucket, topology.notes_bucket):
        if f"KV_{bucket}" not in existing:
            await js.create_key_value(bucket=bucket, replicas=count)
    # The journal stream is created last, so an installation without it is new.
    if topology.journal_stream not in existing:
        await record_new_installation(bus)
    if f"KV_{topology.replies_bucket}" not in existing:
        await js.create_key_value(bucket=topology.replies_bucket, replicas=count, ttl=REPLY_TTL)
    if f"OBJ_{topology.blobs_bucket}" not in existing:
        await js.create_object_store(topology.blobs_bucket, replicas=count)
    work_queue = api.RetentionPolicy.WORK_QUEUE
    streams = [
        api.StreamConfig(name=queue.stream, subjects=[subject], retention=work_queue)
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
    """The existing streams of this installation, including those behind its buckets."""
    topology = bus.topology
    queues = (topology.commands, topology.reports(0), topology.compile, topology.timers)
    names = {topology.journal_stream, topology.dead_stream, *(queue.stream for queue in queues)}
    names |= {
        f"KV_{topology.claims_bucket}",
        f"KV_{topology.index_bucket}",
        f"KV_{topology.notes_bucket}",
        f"KV_{topology.replies_bucket}",
        f"OBJ_{topology.blobs_bucket}",
    }
    return [info for info in await bus.js.streams_info() if info.config.name in names]


async def storage_use(bus: Bus, configured_capacity: int | None) -> tuple[int, int | None]:
    """Return the bytes that the account's streams use, and their capacity if it is known.

    A server does not tell a client the size of its disk. The capacity is therefore the smaller of
    the configured one and the account's limit, which all the replicas of a stream count against.
    """
    # The streams are added up, because on 2.9 the account's own count does not fall after a purge.
    streams = await bus.js.streams_info()
    allowed = (await bus.js.account_info()).limits.max_storage  # Negative if there is no limit.
    copies = max((each.config.num_replicas or 1 for each in streams), default=1)
    capacities = [each for each in (configured_capacity, allowed // copies) if each and each > 0]
    return sum(each.state.bytes for each in streams), min(capacities, default=None)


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


async def ensure_queue(js: JetStreamContext, queue: Queue) -> None:
    """Create the queue's durable consumer, unless it exists."""
    try:
        await js.consumer_info(queue.stream, queue.name)
    except NotFoundError:
        if queue.part_of:
            await _remove_if_abandoned(js, queue.stream, queue.part_of)
        # Neither deliveries nor unacked messages are limited. A timer is nakked until it is due,
        # and it counts as unacked all that time, so waiting timers would block the queue.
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
    """Delete a consumer from which nobody is pulling, to make way for a narrower one.

    That is safe even if an executor is still working on its messages. They stay in the stream, and
    claims keep an attempt from starting twice.
    """
    with suppress(NotFoundError):
        if not (await js.consumer_info(stream, name)).num_waiting:
            await js.delete_consumer(stream, name)


async def _rewind_consumers(js: JetStreamContext, streams: Iterable[api.StreamConfig]) -> None:
    """Recreate the consumers of work queues that have got ahead of their streams.

    A consumer delivers only what comes after the last position that it has seen. If the stream's
    numbering goes back, the consumer skips new messages and reports nothing. That happens to every
    empty queue when nats-server 2.10 opens the files of 2.9, and it can happen after a power cut on
    a server that does not sync.

    A work queue holds only unacked messages, so a new consumer that starts at its beginning loses
    nothing. Call this before anything is published, which could hide that a consumer is ahead.
    """
    for stream in streams:
        if stream.name and stream.retention == api.RetentionPolicy.WORK_QUEUE:
            # The stream is read second, so that a healthy consumer never appears to be ahead.
            consumers = await _all_consumers(js, stream.name)
            last = (await js.stream_info(stream.name)).state.last_seq
            for each in consumers:
                if each.delivered and each.delivered.stream_seq > last:
                    with suppress(NotFoundError):  # Another service is repairing it too.
                        await js.delete_consumer(stream.name, each.name)
                    await js.add_consumer(stream.name, each.config)


async def _all_consumers(js: JetStreamContext, stream: str) -> list[api.ConsumerInfo]:
    found: list[api.ConsumerInfo] = []
    while page := await js.consumers_info(stream, offset=len(found)):
        found += page
    return found
