"""Creates the streams and buckets that are missing, and reports on those that exist.

Every service provisions when it starts, so each step is safe to repeat and to run concurrently.
What exists keeps the configuration that the operator gave it, apart from the number of replicas.
"""

from dataclasses import replace
from typing import Final

from nats.js import api

from refloat.bus.command_replies import REPLY_TTL
from refloat.bus.connection import Bus
from refloat.bus.migration import migrate
from refloat.bus.queue_repair import rewind_consumers
from refloat.bus.stored_format import record_new_installation
from refloat.bus.topology import Topology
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
    await rewind_consumers(bus, [name for name in work_queues(topology) if name in existing])
    if topology.journal_stream in existing:
        await migrate(bus)
    for bucket in (
        topology.claims_bucket,
        topology.index_bucket,
        topology.notes_bucket,
        topology.snapshots_bucket,
    ):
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
        )
    ] + [
        api.StreamConfig(
            name=topology.timers.stream,
            subjects=[topology.timers.subject],
            retention=work_queue,
            max_msgs_per_subject=1,
        ),
        api.StreamConfig(
            name=topology.dead_stream, subjects=[topology.dead_letters], max_msgs=1000
        ),
        api.StreamConfig(name=topology.journal_stream, subjects=[topology.journal("*")]),
    ]
    for config in streams:
        if config.name not in existing:
            await js.add_stream(replace(config, num_replicas=count))
    for info in await own_streams(bus) if replicas else ():
        if info.config.num_replicas != replicas:
            await js.update_stream(replace(info.config, num_replicas=replicas))


def work_queues(topology: Topology) -> list[str]:
    """The streams from which a message is removed when it is acked."""
    queues = (topology.commands, topology.reports(0), topology.compile, topology.timers)
    return [queue.stream for queue in queues]


async def own_streams(bus: Bus) -> list[api.StreamInfo]:
    """The existing streams of this installation, including those behind its buckets."""
    topology = bus.topology
    names = {topology.journal_stream, topology.dead_stream, *work_queues(topology)}
    names |= {
        f"KV_{topology.claims_bucket}",
        f"KV_{topology.index_bucket}",
        f"KV_{topology.notes_bucket}",
        f"KV_{topology.replies_bucket}",
        f"KV_{topology.snapshots_bucket}",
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
