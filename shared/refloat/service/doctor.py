"""The checks of `refloat doctor`: the bus, the services, each executor, and the unfinished runs.

An executor checks its store and its back end itself, because only it has their credentials.
"""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Final

from refloat.bus.catalog import Catalog
from refloat.bus.connection import BUS_ERRORS, Bus, read_json
from refloat.bus.discovery import (
    ROLES,
    THOROUGH,
    Finding,
    Replica,
    every_replica,
    lacking_permissions,
    not_running_message,
)
from refloat.bus.permissions import needs
from refloat.bus.run_index import RunIndex
from refloat.bus.stalls import find_stalls
from refloat.bus.storage_limit import FULL, FULL_FIX, is_reported_full
from refloat.bus.stream_sizes import storage_use
from refloat.bus.streams import MIN_VERSION_FOR_REPLICAS, own_streams, server_version
from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import count
from refloat.config.embedded_endpoint import SYNCING_VERSION
from refloat.config.settings import Settings
from refloat.runs.models import RunSummary

_EXECUTOR_TIMEOUT: Final = 60
_RUNS_SHOWN: Final = 20
_RUNS_SEARCHED: Final = 5000


async def examine(
    bus: Bus, settings: Settings, has_executor: Callable[[RunSummary], bool] = lambda _: True
) -> list[Finding]:
    """Run every check. A finding that several executors report is listed once.

    In embedded mode, `has_executor` says whether any command is running a run.
    """
    # Without these, the checks below would wait in vain, and find services absent that are not.
    wanted = needs(bus.topology.prefix, "observer")
    if denied := await bus.denials.ask(bus.nc, wanted):
        return lacking_permissions("bus", "this user, as an observer,", denied)
    findings = await _examine_bus(bus, settings)
    answers = await asyncio.gather(*(every_replica(bus, role, request=THOROUGH) for role in ROLES))
    running = dict(zip(ROLES, answers, strict=True))
    executors = [each for role in ROLES if role.startswith("executor.") for each in running[role]]
    # The gateway is optional. Any executor will do, unless the user has named a back end.
    required = {"scheduler", "compiler", "retry", "tuner"}
    with suppress(*BUS_ERRORS):  # Without a stored pipeline, an installation can do without it.
        if [entry async for _, entry in Catalog(bus, "*").changes() if not entry.deleted]:
            required.add("triggers")
    if settings.chosen_backend or not executors:
        required.add(f"executor.{settings.backend}")
    for role, replicas in running.items():
        name, _, backend = role.partition(".")
        if replicas:
            versions = ", ".join(sorted({each.version for each in replicas}))
            message = f"{count(len(replicas), 'replica')} of version {versions}"
            if backend:
                message += f", for {backend}"
            findings.append(Finding(part=name, ok=True, message=message))
            findings += {each.message: each for one in replicas for each in one.findings}.values()
            lacking = list(dict.fromkeys(each for one in replicas for each in one.denied))
            findings += lacking_permissions(name, f"the {name}", lacking)
        elif role in required:
            message, _, fix = not_running_message(role).partition(". ")
            findings.append(Finding(part=name, ok=False, message=message, fix=fix))
    findings += _failing_tasks([each for replicas in answers for each in replicas])
    for found in await asyncio.gather(*(_examine_executor(bus, each) for each in executors)):
        findings += [finding for finding in found if finding not in findings]
    with suppress(*BUS_ERRORS):  # The findings about the bus say what is wrong then.
        findings += await _examine_runs(bus, has_executor)
    return findings + lacking_permissions("bus", "this user", bus.denials.refused)


async def _examine_runs(bus: Bus, has_executor: Callable[[RunSummary], bool]) -> list[Finding]:
    """Say what each of the latest unfinished runs is waiting for."""
    runs: list[RunSummary] = []
    looked_at = 0
    async with aclosing(RunIndex(bus).latest()) as latest:
        async for row in latest:
            looked_at += 1
            runs += [] if row.finished_at else [row.run]
            if len(runs) == _RUNS_SHOWN or looked_at == _RUNS_SEARCHED:
                break

    async def reasons(run: RunSummary) -> list[Finding]:
        if has_executor(run):
            return await find_stalls(bus, run)
        fix = f"`refloat retry {run.run_id}` goes on with it."
        return [Finding(part="runs", ok=True, message="no command is running it", fix=fix)]

    found = await asyncio.gather(*map(reasons, runs))
    return [
        each.model_copy(update={"part": "runs", "message": f"{run.run_id}: {each.message}"})
        for run, findings in zip(runs, found, strict=True)
        for each in findings
    ]


async def dead_letters(bus: Bus, most: int) -> tuple[int, list[Json]]:
    """Return the number of dead letters, and up to `most` of them, starting with the newest."""
    stream = bus.topology.dead_stream
    total, letters = 0, []
    with suppress(*BUS_ERRORS):
        state = (await bus.js.stream_info(stream)).state
        total = state.messages
        for position in range(state.last_seq, state.last_seq - min(total, most), -1):
            letters.append(read_json((await bus.js.get_msg(stream, position)).data or b""))
    return total, letters


async def _examine_bus(bus: Bus, settings: Settings) -> list[Finding]:
    try:
        streams = await own_streams(bus)
        fullest, taken, capacity = await storage_use(bus, settings.nats_storage, streams)
    except BUS_ERRORS as error:
        fix = "Start the server with -js, and look at its log."
        return [_bus_fault(f"JetStream does not answer ({error})", fix)]
    version, used = server_version(bus), sum(each.state.bytes for each in streams)
    replicas = max((each.config.num_replicas or 1 for each in streams), default=0)
    summary = (
        f"nats-server {'.'.join(map(str, version))}, {count(len(streams), 'stream')}, "
        f"{count(replicas, 'replica')}, {used / limits.MIB:.1f} MiB stored"
    )
    offline = [
        f"{stream.config.name} on {peer.name}"
        for stream in streams
        if stream.cluster
        for peer in stream.cluster.replicas or ()
        if peer.offline
    ]
    findings = [Finding(part="bus", ok=True, message=summary)]
    if not streams:
        findings.append(_bus_fault("Refloat has never run on this server", "Start its services."))
    if version < SYNCING_VERSION:
        message = "this server is too old to sync each write, so a power cut can lose runs"
        fix = "Upgrade it to 2.10 or later, and set `jetstream { sync_interval: always }`."
        findings.append(_bus_fault(message, fix))
    if replicas > 1 and version < MIN_VERSION_FOR_REPLICAS:
        findings.append(_bus_fault("this server is too old for replicas", "Upgrade it."))
    if offline:
        message = f"replicas are offline: {', '.join(offline)}"
        findings.append(_bus_fault(message, "Bring those servers back."))
    if await is_reported_full(bus):
        findings.append(_bus_fault(FULL, FULL_FIX))
    elif capacity and taken >= limits.STORAGE_SHARE * capacity:
        message = f"the storage of {fullest} is too full for new runs"
        findings.append(_bus_fault(message, "Enlarge it, or delete the runs that fill it."))
    return findings


def _failing_tasks(replicas: list[Replica]) -> list[Finding]:
    """Services that share a process all report the same tasks, and each is listed once."""
    services: dict[str, set[str]] = {}
    for replica in replicas:
        for line in replica.failing:
            name = replica.role.partition(".")[0]
            services.setdefault(f"on {replica.host}, {line}", set()).add(name)
    fix = "Its log has the traceback. Restart it, and report a bug if that does not help."
    return [
        Finding(part="services" if len(names) > 1 else min(names), ok=False, message=text, fix=fix)
        for text, names in services.items()
    ]


def _bus_fault(message: str, fix: str) -> Finding:
    return Finding(part="bus", ok=False, message=message, fix=fix)


async def _examine_executor(bus: Bus, executor: Replica) -> list[Finding]:
    subject = bus.topology.executor(executor.id, "checkup")
    try:
        reply = await bus.nc.request(subject, b"", _EXECUTOR_TIMEOUT)
    except BUS_ERRORS:
        message = f"the one on {executor.host} does not finish its checks"
        return [Finding(part="executor", ok=False, message=message)]
    findings = [Finding.model_validate(each) for each in read_json(reply.data)]
    if executor.full:
        fix = "Delete runs, or enlarge the disk."
        findings.append(Finding(part="store", ok=False, message=executor.full, fix=fix))
    return findings
