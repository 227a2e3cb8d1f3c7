"""What `refloat doctor` looks at."""

import asyncio
from contextlib import suppress
from typing import Final

from refloat.bus.connection import BUS_ERRORS, Bus, read_json
from refloat.bus.discovery import ROLES, Finding, Replica, every_replica, not_running_message
from refloat.bus.streams import SOUND_REPLICAS, own_streams, server_version, storage_use
from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import count
from refloat.config.embedded_endpoint import SYNCING_VERSION
from refloat.config.settings import Settings

_CHECKUP_TIMEOUT: Final = 60


async def examine(bus: Bus, settings: Settings) -> list[Finding]:
    findings = await _examine_bus(bus, settings)
    present = dict(
        zip(ROLES, await asyncio.gather(*(every_replica(bus, r) for r in ROLES)), strict=True)
    )
    executors = [each for role in ROLES if "." in role for each in present[role]]
    wanted = f"executor.{settings.backend}" if settings.chosen_backend or not executors else ""
    for role, replicas in present.items():
        name, _, backend = role.partition(".")
        if replicas:
            versions = ", ".join(sorted({each.version for each in replicas}))
            said = f"{count(len(replicas), 'replica')} of version {versions}"
            findings.append(
                Finding(part=name, ok=True, message=f"{said}, for {backend}" if backend else said)
            )
        elif role == wanted or not (backend or role == "gateway"):
            message, _, fix = not_running_message(role).partition(". ")
            findings.append(Finding(part=name, ok=False, message=message, fix=fix))
    for found in await asyncio.gather(*(_examine_executor(bus, each) for each in executors)):
        findings += [finding for finding in found if finding not in findings]
    return findings


async def dead_letters(bus: Bus, most: int) -> tuple[int, list[Json]]:
    """How many there are, and the latest."""
    stream, total, letters = bus.topology.dead_stream, 0, []
    with suppress(*BUS_ERRORS):
        state = (await bus.js.stream_info(stream)).state
        total = state.messages
        for position in range(state.last_seq, state.last_seq - min(total, most), -1):
            letters.append(read_json((await bus.js.get_msg(stream, position)).data or b""))
    return total, letters


async def _examine_bus(bus: Bus, settings: Settings) -> list[Finding]:
    try:
        streams = await own_streams(bus)
        used, most = await storage_use(bus, settings.nats_storage)
    except BUS_ERRORS as error:
        message, fix = (
            f"JetStream does not answer ({error})",
            "Start the server with -js, and look at its log.",
        )
        return [Finding(part="bus", ok=False, message=message, fix=fix)]
    version, replicas = (
        server_version(bus),
        max((each.config.num_replicas or 1 for each in streams), default=0),
    )
    said = (
        f"nats-server {'.'.join(map(str, version))}, {count(len(streams), 'stream')}, "
        f"{count(replicas, 'replica')}"
    )
    findings = [Finding(part="bus", ok=True, message=f"{said}, {used / limits.MIB:.1f} MiB stored")]
    behind = [
        f"{each.config.name} on {peer.name}"
        for each in streams
        for peer in (each.cluster.replicas or () if each.cluster else ())
        if peer.offline
    ]
    faults = (
        (not streams, "Refloat has never run on this server", "Start its services."),
        (
            version < SYNCING_VERSION,
            "this server is too old to sync each write, so a power cut can lose runs",
            "Upgrade it to 2.10 or later, and set `jetstream { sync_interval: always }`.",
        ),
        (
            replicas > 1 and version < SOUND_REPLICAS,
            "this server is too old for replicas",
            "Upgrade it.",
        ),
        (behind, f"replicas are offline: {', '.join(behind)}", "Bring those servers back."),
        (
            most and used >= limits.STORAGE_SHARE * most,
            "its storage is too full for new runs",
            "Delete runs, or enlarge it.",
        ),
    )
    return findings + [
        Finding(part="bus", ok=False, message=m, fix=fix) for holds, m, fix in faults if holds
    ]


async def _examine_executor(bus: Bus, executor: Replica) -> list[Finding]:
    full = [
        Finding(
            part="store", ok=False, message=executor.full, fix="Delete runs, or enlarge the disk."
        )
    ]
    try:
        reply = await bus.nc.request(
            bus.topology.executor(executor.id, "checkup"), b"", _CHECKUP_TIMEOUT
        )
    except BUS_ERRORS:
        return [
            Finding(
                part="executor",
                ok=False,
                message=f"the one on {executor.host} does not finish its checks",
            )
        ]
    return [*map(Finding.model_validate, read_json(reply.data)), *(full if executor.full else ())]
