"""Finds out what an unfinished run is waiting for, from its messages on the bus.

A run's journal says what has been asked for, but not whether anybody is there to answer. This looks
at the queues, the claims and the running services, and so needs no scheduler itself.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import Final

from nats.errors import NoRespondersError

from refloat.bus.claims import Claim, Claims
from refloat.bus.connection import Bus
from refloat.bus.discovery import Finding, Replica, lacking_permissions, not_running_message
from refloat.bus.peeking import Label, peek
from refloat.bus.storage_limit import FULL, FULL_FIX, is_reported_full
from refloat.common.problems import count
from refloat.runs.models import RunSummary

_TIMEOUT: Final = 0.5
_SILENT_FIX: Final = (
    "It may only be busy. If it or its command is suspended, resume that or end it."
)
_MOST: Final = 160
"""How many messages of a queue are looked at."""


async def find_stalls(bus: Bus, run: RunSummary) -> list[Finding]:
    """What holds up a run outside its journal. A finding is `ok` if the wait will end by itself."""
    if run.finished:
        return []
    topology, executor = bus.topology, f"executor.{run.backend}"
    attempts = topology.attempts(run.backend, run.run_id)
    routes = [
        ("compiler", "to be compiled", topology.compile.stream, topology.compile.subject),
        (executor, "to be checked", attempts.stream, topology.checks(run.backend).subject),
        ("retry", "for a verdict", topology.refusals.stream, topology.refusals.subject),
        ("retry", "for a verdict", topology.verdicts.stream, topology.verdicts.subject),
        ("retry", "for its timer", topology.timers.stream, topology.timer(run.run_uid)),
        ("tuner", "for new trials", topology.proposals.stream, topology.proposals.subject),
        ("scheduler", "to be moved on", topology.reports(0).stream, topology.report(run.run_id)),
    ]
    is_full, of_attempts, *of_queues = await asyncio.gather(
        _check_storage(bus),
        _check_attempts(bus, executor, await peek(bus, attempts.stream, attempts.subject, _MOST)),
        *(_check_queue(bus, run, *route) for route in routes),
    )
    findings = [*is_full, *(each for found in of_queues for each in found), *of_attempts]
    if not any(each.part == "scheduler" for each in findings):
        findings += await _check_service(bus, "scheduler", "the run is under way")
    return findings


async def _check_storage(bus: Bus) -> list[Finding]:
    if not await is_reported_full(bus):
        return []
    return [Finding(part="bus", ok=False, message=f"the run cannot go on: {FULL}", fix=FULL_FIX)]


async def _check_queue(
    bus: Bus, run: RunSummary, role: str, purpose: str, stream: str, subject: str
) -> list[Finding]:
    labels = (await peek(bus, stream, subject, _MOST)).values()
    if not any(label.run_id == run.run_id for label in labels):
        return []
    situation = f"the run is waiting {purpose}"
    if faults := await _check_service(bus, role, situation):
        return faults
    # Reports are handled at once, and the nodes say what a timer is for.
    is_routine = role == "scheduler" or stream == bus.topology.timers.stream
    return [] if is_routine else [Finding(part=role.partition(".")[0], ok=True, message=situation)]


async def _check_attempts(bus: Bus, executor: str, queued: dict[int, Label]) -> list[Finding]:
    keys = {label.key for label in queued.values() if label.type == "AttemptRequest"}
    claims = await asyncio.gather(*map(Claims(bus).get, keys))
    unclaimed = sum(claim is None for claim in claims)
    findings = await _check_holders(bus, claims)
    if stopping := sum(bool(c and c.stop and c.state in ("held", "parked")) for c in claims):
        message = f"the run is waiting for {count(stopping, 'attempt')} to stop"
        fix = "`refloat cancel --force` ends the run without waiting."
        findings.append(Finding(part="executor", ok=True, message=message, fix=fix))
    if queued and (faults := await _check_service(bus, executor, "the run needs an executor")):
        return [*faults, *findings]
    if unclaimed:
        amount = ("at least " if len(queued) == _MOST else "") + count(unclaimed, "attempt")
        message = f"the run has {amount} waiting for a free slot"
        fix = "Runs take turns as slots come free. REFLOAT_SLOTS says how many an executor has."
        fix += " A project may have a limit of its own."
        findings.append(Finding(part="executor", ok=True, message=message, fix=fix))
    return findings


async def _check_holders(bus: Bus, claims: list[Claim | None]) -> list[Finding]:
    holders = Counter((c.holder.executor, c.holder.host) for c in claims if c and c.holder)

    async def check(executor_id: str, host: str) -> Finding | None:
        with suppress(NoRespondersError, TimeoutError):
            await bus.nc.request(bus.topology.executor(executor_id, "ping"), b"", _TIMEOUT)
            return None
        amount = count(holders[executor_id, host], "attempt")
        return Finding(
            part="executor",
            ok=False,
            message=f"the executor on {host} has {amount} of the run, and does not answer",
            fix=f"{_SILENT_FIX} If it has died, another executor takes over in about a minute.",
        )

    return [each for each in await asyncio.gather(*(check(*key) for key in holders)) if each]


async def _check_service(bus: Bus, role: str, situation: str) -> list[Finding]:
    part = role.partition(".")[0]
    try:
        reply = await bus.nc.request(bus.topology.discovery(role), b"", _TIMEOUT)
    except NoRespondersError:
        message, _, fix = not_running_message(role).partition(". ")
        return [Finding(part=part, ok=False, message=f"{situation}, but {message}", fix=fix)]
    except TimeoutError:
        message = f"{situation}, but the {part} service is slow to answer"
        return [Finding(part=part, ok=False, message=message, fix=_SILENT_FIX)]
    replica = Replica.model_validate_json(reply.data)
    fix = "Its log has the traceback. Restart it, and report a bug if that does not help."
    return lacking_permissions(part, f"the {part}", replica.denied) + [
        Finding(part=part, ok=False, message=f"{situation}, and in the {part}, {line}", fix=fix)
        for line in replica.failing
    ]
