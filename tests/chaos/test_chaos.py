"""Runs of many kinds end with the right results while services, servers and disks keep failing.

REFLOAT_TEST_CHAOS_SEED and REFLOAT_TEST_CHAOS_ROUNDS give a different or a longer test, and
REFLOAT_TEST_CHAOS_ONLY, such as `power,journal`, only some kinds of fault. The test's folder has each
service's log and the list of faults in `logs`, and the figures in `totals.json`.
"""

import asyncio
import json
import os
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import psutil
import pytest

from refloat import Client, Refused, Unreachable
from refloat.bus.connection import Malformed
from refloat.bus.pool_ledger import PoolLedger
from refloat.client.bus_errors import call_bus
from refloat.common import aio
from refloat.protocol.attempt_names import attempt_names
from refloat.protocol.internal import NodeScheduled
from tests.chaos import workload
from tests.chaos.faults import FaultInjector
from tests.chaos.forks import send
from tests.chaos.installation import REPLICAS, Installation
from tests.chaos.losses import STREAMS
from tests.chaos.schedules import Schedules
from tests.chaos.users import SEND_AGAIN, Users, retry_until_answered
from tests.support.journals import endings_on
from tests.support.pipelines import lines

SEED = int(os.environ.get("REFLOAT_TEST_CHAOS_SEED", 1))
ROUNDS = int(os.environ.get("REFLOAT_TEST_CHAOS_ROUNDS", 1))
ONLY = os.environ.get("REFLOAT_TEST_CHAOS_ONLY", "")
RECOVERY = float(os.environ.get("REFLOAT_TEST_TIMEOUT", 240))
"""Seconds after the last fault in which all runs must end, and all else must be cleared away."""


async def unfinished_runs(client, users):
    """Describes the runs that hang, or that ended wrongly."""
    found = []
    for run_id, task in users.following.items():
        if not task.done():
            try:
                run = await client.get(run_id)
                nodes = {node.id: (node.state, len(node.attempts)) for node in run.nodes}
                found.append(f"hung: {run_id} is {run.state} at event {run.seq}, with {nodes}")
            except (Refused, Unreachable, Malformed) as error:
                found.append(f"hung: {run_id} cannot be read: {error}")
        elif task.exception():
            found.append(f"wrong or lost: {run_id}: {task.exception()!r:.1500}")
    return found


def end_forgotten_tasks(site, losses):
    """Ends the tasks whose start the journal has lost, which nothing else can. Returns their runs."""
    found = set()
    for process in site.strays():
        with suppress(psutil.Error):
            if losses.commits[run_id := process.environ().get("REFLOAT_RUN_ID")]:
                send(process, signal.SIGKILL)
                found.add(run_id)
    return found


async def leftovers(site, client, runs, losses):
    bus = client._bus
    found = [f"left: the process {process}" for process in site.strays()]
    for name in ("commands", "reports", "work", "timers"):
        if (state := (await bus.js.stream_info(STREAMS[name], ">")).state).messages:
            found.append(f"left: messages in {name}: {state.subjects}")
    found += (f"left: the ticket {each}" for each in (await PoolLedger(bus, "default").read())[0])
    listed = {run.run_id: run.state for run in await client.list()}
    for run in runs:
        state = listed.pop(run.run_id, None)
        # A run that has lost a blob, and then its journal's end, fails although it had succeeded.
        is_beyond_repair = run.run_id in losses.blobs and losses.commits[run.run_id]
        if state != run.state and not (is_beyond_repair and state == "failed"):
            found.append(f"left: {run.run_id} has {run.state}, and is listed as {state}")
    dead = (await bus.js.stream_info(bus.topology.dead_stream)).state
    for position in range(dead.first_seq, dead.first_seq + dead.messages):
        letter = json.loads((await bus.js.get_msg(bus.topology.dead_stream, position)).data)
        lacks_blob = any(f'"{run_id}"' in letter["data"] for run_id in losses.blobs)
        if not lacks_blob and SEND_AGAIN not in letter["reason"]:
            found.append(f"left: a dead letter on {letter['subject']}: {letter['reason']}")
    return found + [f"left: the folder {name}" for name in site.folders()]


async def wrong_endings(client, runs, losses):
    """Deletes every third run, and then compares the feed with the epochs that the runs have had."""
    for run in runs[::3]:
        with suppress(Refused):  # An earlier try has taken effect.
            await retry_until_answered(partial(client.delete, run.run_id))
    feed = await retry_until_answered(
        lambda: call_bus(client._bus, lambda: endings_on(client._bus))
    )
    counts = Counter((each["run_id"], each["run_uid"], each["epoch"]) for each in feed)
    states = {(each["run_uid"], each["epoch"]): each["state"] for each in feed}
    found = [f"ending: {key} is there {count} times" for key, count in counts.items() if count > 1]
    for run in runs:
        for epoch in range(1, run.epoch + 1):
            if (run.run_uid, epoch) not in states:
                found.append(f"ending: {run.run_id} has none for its epoch {epoch}")
        # The feed keeps the first end of an epoch, also if the journal then loses that.
        if states.get((run.run_uid, run.epoch)) != run.state and not losses.commits[run.run_id]:
            found.append(f"ending: {run.run_id} has {run.state}, and the feed says otherwise")
    return found


def name_of(run, node, attempt):
    """Returns what the attempt records when it starts."""
    about = {"run_id": run.run_id, "run_uid": run.run_uid, "node_id": node.id}
    event = NodeScheduled(**about, attempt=attempt.number, inputs={}, identity="")
    return f"{run.run_id}/{attempt_names(event).label}"


def wrong_starts(starts, attempts, losses):
    """An attempt may start once more for each time that its claim was destroyed."""
    found = []
    for name, count in starts.items():
        run_id, (_, digest, number) = name.partition("/")[0], name.rsplit("-", 2)
        if count > 1 + sum(
            n for key, n in losses.claims.items() if key.endswith(f".{digest}.{number}")
        ):
            found.append(f"repeated: {name} started {count} times")
        if name not in attempts and not losses.commits[run_id] and run_id not in losses.blobs:
            found.append(f"unknown: {name} started, and its run has no such attempt")
    return found


def wrong_charges(attempts, losses):
    return [
        f"charged: {name} is {each.failure.verdict} by {each.failure.rule}: {each.facts!r:.500}"
        for name, each in attempts.items()
        if each.failure
        and each.failure.verdict != "system"
        and each.facts.exit_code != workload.OWN_FAULT
        and name.partition("/")[0] not in losses.blobs
    ]


def tracebacks(site):
    return [
        f"traceback: {replica}: {line[:200]} ... {line[-300:]}"
        for replica in REPLICAS
        for line in site.log(replica).splitlines()
        if "Traceback" in line
    ]


@pytest.mark.slow
@pytest.mark.timeout(ROUNDS * 200 + 3 * RECOVERY)
@pytest.mark.parametrize("servers", [1, 3])
async def test_nothing_is_lost_repeated_or_left_behind(cli, tmp_path, servers):
    async with Installation(cli, servers) as site, Client(site.url("user")) as client:
        injector = FaultInjector(site, SEED, lambda: users.live, ONLY)
        losses = injector.losses
        users = Users(client, tmp_path, losses)
        await (schedules := Schedules(client, losses)).deploy()
        submitting = asyncio.create_task(users.keep_submitting(SEED))
        try:
            await injector.inject(ROUNDS)
            await aio.cancel_and_wait(submitting)
            calm_since = time.monotonic()
            users.look_again()
            misfired = await schedules.finish(RECOVERY)
            await asyncio.wait(users.following.values(), timeout=RECOVERY)
            recovery = time.monotonic() - calm_since
            problems = misfired + await unfinished_runs(client, users)
            ended = [task for task in users.following.values() if task.done()]
            runs = [task.result() for task in ended if not task.exception()]
        finally:
            await aio.cancel_and_wait(submitting, *users.following.values())
        forgotten = set()
        while not problems:
            forgotten |= end_forgotten_tasks(site, losses)
            left = await retry_until_answered(lambda: leftovers(site, client, runs, losses))
            if not left or time.monotonic() > calm_since + recovery + RECOVERY / 2:
                problems += left
                break
            await asyncio.sleep(2)
        problems = problems or await wrong_endings(client, runs, losses)

    attempts = {
        name_of(run, node, each): each
        for run in runs
        for node in run.nodes
        for each in node.attempts
    }
    starts, ids = Counter(lines(tmp_path / "starts")), {run.run_id for run in runs}
    known = {name: count for name, count in starts.items() if name.partition("/")[0] in ids}
    problems += wrong_starts(known, attempts, losses) + wrong_charges(attempts, losses)
    problems += tracebacks(site)
    totals = {
        "faults": injector.faults,
        "work": {
            f"runs on {servers} of nats-server {site.version}": len(users.following),
            "runs that triggers started": len(schedules.runs),
            "attempts": len(attempts),
            "services that exited by themselves": site.exits.total(),
        },
        "verdicts": Counter(each.failure.rule for each in attempts.values() if each.failure),
        "destroyed": {
            "claims": losses.claims.total(),
            "ends of journals": losses.commits.total(),
            "whole journals": losses.journals.total(),
            "runs with a lost blob": len(losses.blobs),
        },
        "excused": {
            "second starts, after a claim was destroyed": starts.total() - len(starts),
            "runs whose task outlived the journal's record of it": len(forgotten),
        },
        "failures": Counter(problem.partition(":")[0] for problem in problems),
    }
    (tmp_path / "totals.json").write_text(json.dumps(totals))
    print(f"\n{json.dumps(totals)}\nThe last run ended {recovery:.0f} s after the last fault.")
    assert not problems, "\n".join(problems)
    assert injector.faults.keys() == injector.kinds.keys()
    # Three servers make so little progress under faults that some seeds hit no running task.
    assert ONLY or servers > 1 or totals["verdicts"]["executor-lost"]
