"""Who gets a slot that comes free, judged by the order in which tasks start."""

import asyncio
import signal
from collections import Counter
from contextlib import suppress

import pytest
from nats.js.errors import NotFoundError

from refloat import Client
from refloat.bus.queues import count_by_run
from refloat.common.model import utc_now
from refloat.config.settings import load_settings
from refloat.protocol.events import Leftover
from refloat.protocol.internal import RemovalRequested
from refloat_cli.services import ServiceName, create_service
from refloat_executor.attempts import runner as runner_module
from refloat_executor.attempts.run_queue import pause_in_line
from refloat_executor.attempts.runner import AttemptRunner
from refloat_executor.backends.process.backend import ProcessBackend
from refloat_executor.failures import Blocked, facts
from tests.support.pipelines import Runner, lines
from tests.support.waiting import eventually

CONTROL = ("scheduler", "compiler", "retry")


class Tasks:
    """Submits runs whose tasks record their start, and each go on until the test ends it."""

    def __init__(self, runner):
        self.runner, self.bus, self.ended = runner, runner.client._bus, set()

    @property
    def started(self):
        """The run and the process id of each task, in the order of their starts."""
        return [tuple(each.split(":")) for each in lines(self.runner.folder / "starts")]

    @property
    def running(self):
        return [each for each in self.started if each not in self.ended]

    async def submit(self, run_id, size):
        """Returns once the attempts are queued."""
        script = f'echo {run_id}:$$ >> "$SCRATCH/starts"; until [ -e "$SCRATCH/end-$$" ]; do sleep 0.05; done'
        task = {"for_each": list(range(size)), "script": script}
        await self.runner.submit({"tasks": {"t": task}}, run_id=run_id)

        async def is_queued():
            return (await self.queued()).get(run_id, 0) >= min(size, 128)

        await eventually(is_queued)

    async def queued(self):
        return await count_by_run(self.bus.js, self.bus.topology.attempts("process"))

    async def until_started(self, count):
        await eventually(lambda: len(self.started) >= count)

    async def free_a_slot(self, index=0):
        """Ends a running task, and returns the run that gets its slot."""
        count, task = len(self.started), self.running[index]
        self.ended.add(task)
        (self.runner.folder / f"end-{task[1]}").touch()
        await self.until_started(count + 1)
        return self.started[count][0]


@pytest.fixture
async def tasks(start, runner):
    await start(*CONTROL)
    return Tasks(runner)


async def check_fair_shares(tasks, freed):
    """With four slots in all: a new run is next, and then two loops come to hold two each."""
    await tasks.submit("first", 200)
    await tasks.until_started(4)
    await tasks.submit("new", 1)
    assert await tasks.free_a_slot(freed) == "new"
    await tasks.submit("second", 200)
    for _ in range(6):
        await tasks.free_a_slot()
    assert Counter(run for run, _ in tasks.running) == {"first": 2, "second": 2}


async def test_one_executor_shares_its_slots(start, tasks):
    await start("executor", slots=4)
    await check_fair_shares(tasks, 0)


@pytest.mark.parametrize("freed", [0, pytest.param(3, marks=pytest.mark.slow)])
async def test_two_executors_share_their_slots(start, tasks, freed):
    for _ in range(2):
        await start("executor", slots=2)
    await check_fair_shares(tasks, freed)


@pytest.mark.slow
async def test_up_shares_its_slots(cli, tmp_path):
    cli.start("up", REFLOAT_HTTP_PORT="0", REFLOAT_SLOTS="4").ready()
    async with Client() as client:
        await check_fair_shares(Tasks(Runner(client, tmp_path)), 0)


@pytest.mark.slow
async def test_a_new_run_goes_ahead_of_more_loops_than_there_are_slots(start, tasks):
    await start("executor", slots=2)
    for number in range(6):
        await tasks.submit(f"loop-{number}", 200)
    while len({run for run, _ in tasks.started}) < 6:
        await tasks.free_a_slot()
    assert len(tasks.started) == 7
    await tasks.submit("new", 1)
    assert await tasks.free_a_slot() == "new"


async def test_an_executor_that_starts_late_serves_every_run(start, tasks):
    for run_id, size in (("a", 50), ("b", 50), ("z", 1)):
        await tasks.submit(run_id, size)
    await start("executor", slots=5)
    await tasks.until_started(5)
    assert Counter(run for run, _ in tasks.started) == {"a": 2, "b": 2, "z": 1}


async def test_a_full_executor_keeps_nothing_from_one_that_has_room(start, tasks):
    await start("executor", slots=1)
    await tasks.submit("a", 3)
    await tasks.until_started(1)
    await tasks.submit("b", 1)
    await start("executor", slots=4)
    await tasks.until_started(4)
    await tasks.submit("c", 1)
    await tasks.until_started(5)


@pytest.mark.slow
async def test_parked_attempts_do_not_starve_another_run(start, tasks, monkeypatch):
    parked = []

    def park(runner):
        if runner.attempt.request.run_id == "parked":
            parked.append(runner)
            raise Blocked(facts("prepare", "AwaitingRoom"))

    monkeypatch.setattr(AttemptRunner, "_check_room", park)
    await start("executor", slots=1)
    await tasks.submit("parked", 300)
    await eventually(lambda: len(parked) > 200)
    await tasks.submit("loop", 10)
    await tasks.until_started(1)
    before = len(parked)
    for _ in range(5):
        assert await tasks.free_a_slot() == "loop"
    assert len(parked) - before <= 6


@pytest.mark.slow
async def test_a_removal_behind_withdrawn_attempts_needs_no_slot(start, tasks, monkeypatch):
    executor, removed = await start("executor", slots=1), asyncio.Queue()
    monkeypatch.setattr(executor._backend, "remove_leftover", removed.put)
    await tasks.submit("loop", 50)
    await tasks.until_started(1)
    await tasks.submit("ending", 50)
    await tasks.runner.client.cancel("ending")
    leftover = Leftover(path="/api/v1/namespaces/n/configmaps/c", uid="u", holds_data=False)
    removal = RemovalRequested(run_id="ending", node_id="t", attempt=1, leftover=leftover)
    await tasks.bus.send(tasks.bus.topology.attempts("process", "ending").subject, removal)
    assert await eventually(removed.qsize) == 1
    assert len(tasks.started) == 1


@pytest.mark.slow
async def test_a_dead_executors_attempt_is_taken_over_without_a_slot(start, tasks, cli, nats):
    doomed = cli.start("serve", "executor", REFLOAT_NATS_URL=nats.url, REFLOAT_SLOTS="2").ready()
    await tasks.submit("orphans", 50)
    await tasks.until_started(2)
    await start("executor", slots=1)
    await tasks.until_started(3)
    await tasks.submit("loop", 50)
    doomed.signal(signal.SIGKILL).process.wait()
    for node in ("t[0]", "t[1]"):
        failed = await tasks.runner.until("orphans", "NodeFailed", node_id=node)
        assert failed.facts.reason == "ExecutorLost"
    assert len(tasks.started) == 3


@pytest.mark.slow
async def test_a_deleted_consumer_starts_nothing_twice_and_loses_nothing(start, tasks):
    await start("executor", slots=1)
    await tasks.submit("loop", 3)
    queue = tasks.bus.topology.attempts("process", "loop")
    await tasks.until_started(1)
    for _ in range(2):
        await tasks.bus.js.delete_consumer(queue.stream, queue.name)
        await tasks.free_a_slot()
    (tasks.runner.folder / f"end-{tasks.running[0][1]}").touch()
    assert (await tasks.runner.wait("loop")).state == "succeeded"
    assert len(tasks.started) == 3

    async def is_empty():
        return not await tasks.queued()

    await eventually(is_empty)


@pytest.mark.slow
async def test_parked_attempts_and_new_ones_of_one_run_take_turns(start, tasks, monkeypatch):
    tries = []

    def park(runner):
        if runner.attempt.request.run_id == "mixed":
            tries.append(node := runner.attempt.request.node_id)
            if node.startswith("gpu"):
                raise Blocked(facts("prepare", "AwaitingRoom"))

    monkeypatch.setattr(AttemptRunner, "_check_room", park)
    await start("executor", slots=2)
    pipeline = {
        "gpu": {"for_each": list(range(20)), "command": ["true"]},
        "gate": {"script": 'until [ -e "$SCRATCH/go" ]; do sleep 0.05; done'},
        "later": {"after": ["gate"], "for_each": list(range(100)), "command": ["true"]},
    }
    await tasks.runner.submit({"tasks": pipeline}, run_id="mixed")
    await eventually(lambda: len(set(tries)) == 21)
    loop = {"for_each": list(range(200)), "command": ["sleep", "1"]}
    for run_id in ("a", "b"):
        await tasks.runner.submit({"tasks": {"t": loop}}, run_id=run_id)
        await tasks.runner.until(run_id, "NodeStarted")
    await tasks.runner.until("a", "NodeSucceeded", node_id="t[1]")  # By now, all are due.
    (tasks.runner.folder / "go").touch()
    await tasks.runner.until("mixed", "NodeSucceeded", node_id="gate")
    tries.clear()
    await eventually(lambda: "later[0]" in tries)
    assert tries.index("later[0]") <= 3
    tries.clear()
    await eventually(lambda: any(node.startswith("gpu") for node in tries))
    assert len(tries) < 50


@pytest.mark.slow
@pytest.mark.parametrize("consumer_expires", [False, True])
async def test_adopted_attempts_get_their_slots_first(tasks, nats, monkeypatch, consumer_expires):
    actions = []

    async def run_like_a_pod(runner, acquired):
        if acquired.action != "adopt":
            await runner.attempt.regain_slot()
        actions.append(acquired.action)
        await runner.attempt.report_started(utc_now())
        await asyncio.Event().wait()

    monkeypatch.setattr(AttemptRunner, "_produce_outputs", run_like_a_pod)
    monkeypatch.setattr(ProcessBackend, "outlives_executor", True)
    settings = load_settings(nats_url=nats.url, drain=0, slots=4)
    queue = tasks.bus.topology.attempts("process", "a")

    async def has_handed_one_back():
        return (await tasks.bus.js.consumer_info(queue.stream, queue.name)).num_ack_pending > 4

    async with create_service(ServiceName("executor"), settings):
        await tasks.submit("a", 20)
        await eventually(lambda: len(actions) == 4)
        await tasks.submit("b", 20)
        await eventually(has_handed_one_back)
    if consumer_expires:
        await tasks.bus.js.delete_consumer(queue.stream, queue.name)
    actions.clear()
    async with create_service(ServiceName("executor"), settings):
        await eventually(lambda: actions.count("adopt") == 4)
        await asyncio.sleep(0.5)
        assert actions == ["adopt"] * 4


async def test_a_run_in_a_long_line_looks_at_its_queue_before_its_consumer_expires(client):
    expires_after = client._bus.topology.attempts("process", "r").expires_after
    assert pause_in_line(100_000) < expires_after


@pytest.mark.slow
async def test_waiting_for_a_slot_does_not_lengthen_a_park(start, tasks, monkeypatch):
    delays, nak = [], runner_module.nak
    queue = tasks.bus.topology.attempts("process", "parked")

    def park(runner):
        if runner.attempt.request.run_id == "parked":
            raise Blocked(facts("prepare", "AwaitingRoom"))

    async def record(message, delay=0):
        delays.append(delay)
        await nak(message, delay)

    async def was_looked_at():
        with suppress(NotFoundError):
            return (
                await tasks.bus.js.consumer_info(queue.stream, queue.name)
            ).delivered.consumer_seq

    monkeypatch.setattr(AttemptRunner, "_check_room", park)
    monkeypatch.setattr(runner_module, "nak", record)
    await start("executor", slots=1)
    await tasks.submit("first", 1)
    await tasks.until_started(1)
    await tasks.submit("parked", 1)
    await eventually(was_looked_at)
    (tasks.runner.folder / f"end-{tasks.running[0][1]}").touch()
    await eventually(lambda: len(delays) >= 2)
    assert delays[:2] == pytest.approx([0.5, 1], rel=0.21)
