"""How large the streams may be in an account that has limits, and how full they are."""

from typing import Final

from nats.js import api

from refloat.bus.connection import Bus
from refloat.common import limits
from refloat.common.errors import Refused
from refloat.config.settings import Settings

_DEFAULT_BYTES: Final = 10 * 1024 * limits.MIB
_LEAST_BYTES: Final = 128 * limits.MIB
"""With less, a stream that gets a hundredth could not hold a message of the largest size."""


async def sizes_for(bus: Bus, settings: Settings) -> dict[str, int]:
    """A `max_bytes` for each stream, if the account requires one. Raises Refused.

    A server reserves all of a stream's size. So by default Refloat takes half of what other
    applications have left. Its own streams do not count, so that every service gets the same
    answer.
    """
    copies, topology = settings.nats_replicas or 1, bus.topology
    allowed, counted = await _limits(bus, copies)
    if not allowed.max_bytes_required:
        return {}
    others = [each.config for each in await every_stream(bus)]
    reserved = sum(
        max(each.max_bytes or 0, 0) * (each.num_replicas or 1 if counted > 1 else 1)
        for each in others
        if each.name not in topology.streams and each.storage != api.StorageType.MEMORY
    )
    free = (allowed.max_storage - reserved) // counted if allowed.max_storage > 0 else None
    total = settings.nats_storage or max(
        min((free or 2 * _DEFAULT_BYTES) // 2, _DEFAULT_BYTES), _LEAST_BYTES
    )
    if total < _LEAST_BYTES or (free is not None and total > free):
        has = "" if free is None else f", and has {max(free, 0) // limits.MIB} MiB left"
        raise Refused(
            "full",
            f"the NATS account requires a size for each stream{has}. Refloat would take "
            f"{total // limits.MIB} MiB, and needs at least {_LEAST_BYTES // limits.MIB}. Enlarge "
            "the account, or change REFLOAT_NATS_STORAGE.",
        )
    hundredths = dict.fromkeys(topology.streams, 1) | {
        topology.journal_stream: 34,
        f"OBJ_{topology.blobs_bucket}": 25,
        topology.work_stream: 8,
        f"KV_{topology.claims_bucket}": 6,
        topology.ended_stream: 5,
        f"KV_{topology.snapshots_bucket}": 4,
        topology.reports(0).stream: 4,
        f"KV_{topology.index_bucket}": 2,
        topology.commands.stream: 2,
        topology.audit_stream: 2,
        f"KV_{topology.catalog_bucket}": 2,
    }
    most = allowed.storage_max_stream_bytes if allowed.storage_max_stream_bytes > 0 else total
    return {name: min(total * share // 100, most) for name, share in hundredths.items()}


async def storage_use(
    bus: Bus, configured: int | None, own: list[api.StreamInfo]
) -> tuple[str, int, int | None]:
    """What is fullest, the bytes that it has, and its capacity if that is known.

    That is one of the `own` streams if it has a size, or else the server. A server does not tell a
    client the size of its disk, so its capacity is the configured one or the account's limit.
    """
    copies = max((each.config.num_replicas or 1 for each in own), default=1)
    account = await bus.js.account_info()
    allowed, counted = await _limits(bus, copies, account)
    tier = (account.tiers or {}).get(f"R{copies}")
    used = max(sum(each.state.bytes for each in own), (tier or account).storage // copies)
    capacities = [
        each for each in (configured, allowed.max_storage // counted) if each and each > 0
    ]
    options = [("the NATS server", used, min(capacities, default=None))]
    options += (
        (f"the stream {each.config.name}", each.state.bytes, each.config.max_bytes)
        for each in own
        if (each.config.max_bytes or 0) > 0 and each.config.discard == api.DiscardPolicy.NEW
    )
    return max(options, key=lambda each: each[1] / each[2] if each[2] else 0)


async def every_stream(bus: Bus) -> list[api.StreamInfo]:
    found: list[api.StreamInfo] = []
    while page := await bus.js.streams_info(offset=len(found)):
        found += page
    return found


async def _limits(
    bus: Bus, copies: int, account: api.AccountInfo | None = None
) -> tuple[api.AccountLimits, int]:
    """The limits for streams with this many replicas, and how often each byte counts."""
    account = account or await bus.js.account_info()
    tier = (account.tiers or {}).get(f"R{copies}")
    return (tier.limits, 1) if tier else (account.limits, copies)
