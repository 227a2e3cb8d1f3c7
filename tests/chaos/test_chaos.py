"""Runs of many kinds end with the right results while services and servers keep failing.

REFLOAT_TEST_CHAOS_RUNS and REFLOAT_TEST_CHAOS_SEED give a longer or a different test.
"""

import asyncio
import os
import random
import time
from collections import Counter
from contextlib import ExitStack, suppress

import pytest

from refloat import Client, Refused, Unreachable
from tests.chaos import workload
from tests.chaos.faults import FaultInjector
from tests.support.nats import Nats, three_nodes
from tests.support.pipelines import Runner, lines
from tests.support.waiting import eventually

RUNS = int(os.environ.get("REFLOAT_TEST_CHAOS_RUNS", 35))
SEED = int(os.environ.get("REFLOAT_TEST_CHAOS_SEED", 1))
RECOVERY = 240
"""Seconds that the runs get to finish once all have been submitted."""


async def retry_until_answered(call):
    """Repeats a command while the bus is unreachable, as a user would. It must be safe to repeat."""
    while True:
        with suppress(Unreachable):
            return await call()
        await asyncio.sleep(0.2)


async def run_to_end(runner, kind, number, delay):
    """Submits one run after `delay`, cancels or resumes it if its kind says so, and checks its end."""
    client, run_id = runner.client, f"{kind.__name__}-{number}"
    source, expected = workload.pipeline(kind, number)
    await asyncio.sleep(delay)
    await retry_until_answered(lambda: runner.submit(source, run_id=run_id))
    if kind is workload.cancelled:
        await asyncio.sleep(number % 3)
        with suppress(Refused):  # An earlier try has taken effect.
            await retry_until_answered(lambda: client.cancel(run_id))
    run = await retry_until_answered(lambda: client.wait(run_id))
    if kind is workload.resumed and run.state == "failed":
        with suppress(Refused):
            await retry_until_answered(lambda: client.retry(run_id, if_epoch=1))
        run = await retry_until_answered(lambda: client.wait(run_id))
    assert (run.state, run.outputs.get("n")) == (
        "cancelled" if expected is None else "succeeded",
        expected,
    ), run
    return run


async def has_settled(bus):
    """Whether no message waits, and none is redelivered within a busy queue's longest ack wait.

    It does not ask for zero unacked messages, because after kill -9 nats-server 2.9 may go on
    counting a message that is gone.
    """

    async def look():
        streams = (bus.topology.commands, bus.topology.reports(0), bus.topology.compile)
        queues = [queue for each in streams for queue in await bus.js.consumers_info(each.stream)]
        return [
            (each.num_pending, each.num_ack_pending, each.delivered.consumer_seq) for each in queues
        ]

    before = await look()
    if any(held for _, held, _ in before):
        await asyncio.sleep(bus.topology.proposals.ack_wait + 1)
    return before == await look() and not any(waiting for waiting, _, _ in before)


async def check_nothing_is_left_behind(cli, client, runs):
    await eventually(lambda: has_settled(client._bus))
    assert [process.cmdline() for process in cli.survivors()] == []
    assert {run.run_id: run.state for run in await client.list()} == {
        run.run_id: run.state for run in runs
    }
    assert (await client._bus.js.stream_info("REFLOAT_DEAD")).state.messages == 0


def check_each_start_is_one_known_attempt(folder, attempts):
    starts = Counter(lines(folder / "starts"))
    assert [name for name, count in starts.items() if count > 1 or name not in attempts] == []


def check_users_pay_only_for_their_own_failures(failures):
    assert [
        each
        for each in failures
        if each.failure.verdict != "system" and each.facts.exit_code != workload.OWN_FAULT
    ] == []


def check_no_service_printed_a_traceback(injector):
    assert [
        line
        for command in injector.commands
        for line in command.err.splitlines()
        if "Traceback" in line
    ] == []


def check_the_faults_took_place(injector, rules):
    assert injector.faults.keys() >= {"scheduler", "executor", "pause", "server", "cut"}
    assert rules["executor-lost"]


@pytest.mark.slow
@pytest.mark.timeout(RUNS + 2 * RECOVERY)
@pytest.mark.parametrize("nodes", [1, 3])
async def test_nothing_is_lost_repeated_or_left_behind(cli, tmp_path, nodes):
    rng, stop = random.Random(SEED), asyncio.Event()
    with ExitStack() as stack:
        servers = [
            stack.enter_context(s)
            for s in (three_nodes(tmp_path) if nodes == 3 else [Nats(tmp_path / "nats")])
        ]
        async with (
            FaultInjector(cli, servers, SEED) as injector,
            Client(",".join(server.url for server in servers)) as client,
        ):
            runner, began = Runner(client, tmp_path), time.monotonic()
            injecting = asyncio.create_task(injector.inject_until(stop))
            asyncio.get_running_loop().call_later(RUNS + 5, stop.set)
            kinds = [workload.KINDS[number % len(workload.KINDS)] for number in range(RUNS)]
            following = [
                asyncio.create_task(run_to_end(runner, kind, n, rng.uniform(0, RUNS)))
                for n, kind in enumerate(kinds)
            ]
            await asyncio.wait([*following, injecting], timeout=RUNS + RECOVERY)
            hung = [
                f"{kind.__name__}-{n}" for n, kind in enumerate(kinds) if not following[n].done()
            ]
            assert not hung, [await runner.client.get(run_id) for run_id in hung[:2]]
            runs, took = await asyncio.gather(*following), time.monotonic() - began

            await check_nothing_is_left_behind(cli, client, runs)

    attempts = {
        f"{run.run_id}/{node.id}/{each.number}": each
        for run in runs
        for node in run.nodes
        for each in node.attempts
    }
    failures = [each for each in attempts.values() if each.failure]
    rules = Counter(each.failure.rule for each in failures)
    check_each_start_is_one_known_attempt(tmp_path, attempts)
    check_users_pay_only_for_their_own_failures(failures)
    check_no_service_printed_a_traceback(injector)
    check_the_faults_took_place(injector, rules)
    print(
        f"\n{RUNS} runs, {len(attempts)} attempts, {took:.0f} s; faults {dict(injector.faults)}; verdicts {dict(rules)}"
    )
