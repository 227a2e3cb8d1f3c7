"""A commit is never lost, doubled or forked, and an attempt starts at most once.

Each test injects, against a real NATS server, the fault that one of these rules guards against.
"""

import json
from datetime import UTC, datetime

import pytest

from refloat import NodeSucceeded, RunSubmitted
from refloat.bus.claims import Claims
from refloat.bus.connect import connect
from refloat.bus.journal import Journal
from refloat.bus.queues import ensure_queue
from refloat.bus.streams import provision
from refloat.bus.topology import partition_of
from refloat.config.settings import load_settings
from refloat.protocol.events import RunCancelRequested
from refloat.protocol.internal import Compilation
from refloat_compiler.compile import compile_source
from refloat_executor.attempts.claims import ClaimManager
from refloat_scheduler.outbox import Outbox
from refloat_scheduler.writer import RunWriter
from tests.support.pipelines import lines
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SOURCE = "tasks: {a: {command: ['true']}, b: {command: ['true'], after: [a]}}"
RUN = {"run_id": "r", "run_uid": "u"}
SUBMITTED = RunSubmitted(**RUN, source=SOURCE)
COMPILED = Compilation(**RUN, plan=compile_source(SOURCE).plan, params={})


def succeeded(node):
    return NodeSucceeded(**RUN, node_id=node, attempt=1, finished_at=datetime.now(UTC), outputs={})


class WriterHarness:
    """Gives real reports to a run's writers one batch at a time, as the scheduler does."""

    async def open(self, url):
        self.bus = await connect(load_settings(nats_url=url))
        await provision(self.bus)
        queue = self.bus.topology.reports(partition_of("r"))
        await ensure_queue(self.bus.js, queue)
        self.reports = await self.bus.js.pull_subscribe_bind(queue.name, queue.stream)

    def writer(self):
        return RunWriter(self.bus, Outbox(self.bus), "r")

    async def batch(self, *inputs):
        for each in inputs:
            await self.bus.report(each)
        return await self.reports.fetch(len(inputs))

    async def journal(self):
        return [event.type async for commit in Journal(self.bus, "r").read() for event in commit]

    async def attempts_queued(self):
        info = await self.bus.js.stream_info("REFLOAT_WORK", "refloat.work.attempts.>")
        return sum((info.state.subjects or {}).values())


@pytest.fixture
async def harness(nats):
    harness = WriterHarness()
    await harness.open(nats.url)
    yield harness
    await harness.bus.nc.close()


def fail_once(monkeypatch, owner, method, *, after):
    """Makes a method time out once: before it has any effect, or `after` it has taken effect."""
    real = getattr(owner, method)

    async def failing(*args):
        monkeypatch.setattr(owner, method, real)
        if after:
            await real(*args)
        raise TimeoutError

    monkeypatch.setattr(owner, method, failing)


@pytest.mark.parametrize(
    ("owner", "method", "after"),
    [
        (Journal, "append", False),
        (Journal, "append", True),
        (Outbox, "publish", False),
        (Outbox, "publish", True),
    ],
    ids=[
        "commit lost",
        "commit stored but its ack lost",
        "work lost",
        "work stored but its ack lost",
    ],
)
async def test_a_failed_commit_is_neither_lost_nor_doubled(
    harness, monkeypatch, owner, method, after
):
    writer = harness.writer()
    await writer.process(await harness.batch(SUBMITTED))
    batch = await harness.batch(COMPILED)
    fail_once(monkeypatch, owner, method, after=after)
    with pytest.raises(TimeoutError):
        await writer.process(batch)
    assert not batch[0].is_acked

    await writer.process(batch)
    assert batch[0].is_acked
    assert await harness.journal() == ["RunSubmitted", "RunCompiled", "RunStarted", "NodeScheduled"]
    assert await harness.attempts_queued() == 1


async def test_a_stale_writer_cannot_fork_the_journal(harness):
    stale, other = harness.writer(), harness.writer()
    await stale.process(await harness.batch(SUBMITTED, COMPILED))
    await other.process(await harness.batch(succeeded("a")))
    await stale.process(await harness.batch(succeeded("a")))
    assert (await harness.journal()).count("NodeSucceeded") == 1


async def test_a_stale_writer_does_not_drop_a_report_that_it_cannot_place(harness):
    stale, other = harness.writer(), harness.writer()
    await stale.process(await harness.batch(SUBMITTED, COMPILED))
    await other.process(await harness.batch(succeeded("a")))
    await stale.process(await harness.batch(succeeded("b")))
    assert (await harness.journal())[-1] == "RunSucceeded"


async def test_a_burst_of_events_is_split_into_commits_that_fit(harness):
    source = "tasks:\n" + "".join(f"  t{n}: {{command: ['true']}}\n" for n in range(4000))
    compiled = Compilation(**RUN, plan=compile_source(source).plan, params={})
    await harness.writer().process(
        await harness.batch(SUBMITTED, compiled, RunCancelRequested(**RUN))
    )
    count = (await harness.bus.js.stream_info("REFLOAT_JOURNAL")).state.messages
    commits = [(await harness.bus.js.get_msg("REFLOAT_JOURNAL", n + 1)).data for n in range(count)]
    assert count > 1
    assert max(map(len, commits)) <= 512 * 1024
    numbers = [event["seq"] for commit in commits for event in json.loads(commit)["events"]]
    assert numbers == list(range(1, len(numbers) + 1))


async def test_a_stop_that_comes_first_keeps_the_attempt_from_starting(harness):
    claims, claim_manager = Claims(harness.bus), ClaimManager(harness.bus, "executor")
    assert (await claims.stop("early")).state == "withdrawn"
    assert (await claim_manager.acquire("early")).action == "drop"
    assert (await claim_manager.acquire("late")).action == "run"
    assert (await claims.stop("late")).model_dump(include={"state", "stop"}) == {
        "state": "held",
        "stop": True,
    }


async def test_an_attempt_starts_once_however_often_its_work_arrives(start, runner, tmp_path):
    await start()
    await start("executor")
    bus = runner.client._bus
    work = await bus.nc.subscribe("refloat.work.attempts.>")
    run_id = await runner.submit("tasks: {once: {script: 'HOLD'}}")
    first = await work.next_msg(60)

    async def repeat():
        for _ in range(6):
            await bus.js.publish(first.subject, first.data)

    async def drained():
        return (await bus.js.stream_info("REFLOAT_WORK")).state.messages == 0

    await repeat()
    await runner.held()
    (tmp_path / "gate").touch()
    run = await runner.wait(run_id)
    await repeat()
    await eventually(drained)
    assert (run.state, len(run.node("once").attempts)) == ("succeeded", 1)
    assert len(lines(tmp_path / "pids")) == 1


async def test_replicas_share_the_runs(start, runner):
    await start()
    await start("compiler", "scheduler", "executor", "retry")
    ids = [await runner.submit(SOURCE) for _ in range(20)]
    runs = [await runner.wait(run_id) for run_id in ids]
    assert {(run.state, len(node.attempts)) for run in runs for node in run.nodes} == {
        ("succeeded", 1)
    }
