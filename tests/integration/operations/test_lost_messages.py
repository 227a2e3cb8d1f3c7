"""A run ends although the bus loses one of its messages, or cannot deliver it."""

import json
import shutil

import pytest
import structlog

from refloat import Refused
from refloat.bus.peeking import peek, subjects_of
from refloat.bus.run_index import RunIndex
from refloat.service import delivery
from refloat_scheduler import core, partition, patrol
from tests.support.pipelines import is_alive, lines, verdicts
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

ONE = "tasks: {a: {script: 'echo ran >> $SCRATCH/starts'}}"
FLAKY = "tasks: {a: {script: 'test $REFLOAT_ATTEMPT -gt 1', retry: {limit: 1, backoff: 0.1}}}"
SEARCH = """
    tasks:
      a:
        script: 'echo 1 > $REFLOAT_OUTPUTS/loss'
        outputs: {loss: float}
        search: {space: {x: [1, 2]}, minimize: loss, algorithm: grid}
"""
SERVICES = {"compiler", "scheduler", "executor", "retry", "tuner"}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(partition, "RECONCILE_AFTER", 0.1)
    monkeypatch.setattr(partition, "_IDLE_CHECK_INTERVAL", 0.05)
    monkeypatch.setattr(partition, "_DELAY_AFTER_FAILURE", 0.01)
    for module in (partition, delivery):  # Rendering the expected tracebacks takes seconds.
        monkeypatch.setattr(module, "log", structlog.ReturnLogger())
    monkeypatch.setattr(patrol, "DELAY", 0.2)
    monkeypatch.setattr(delivery, "_DELAY_AFTER_FAILURE", 0.01)


@pytest.fixture
def bus(runner):
    return runner.client._bus


async def queued(bus, stream, subject):
    """Waits for a message on this subject, and returns its position."""
    return min(await eventually(lambda: peek(bus, f"REFLOAT_{stream}", f"refloat.{subject}")))


@pytest.mark.parametrize(
    ("source", "absent", "stream", "subject"),
    [
        (ONE, "compiler", "WORK", "work.compile"),
        (ONE, "executor", "WORK", "work.attempts.>"),
        (FLAKY, "retry", "WORK", "work.verdicts"),
        (SEARCH, "tuner", "WORK", "work.proposals"),
    ],
    ids=["compile", "attempt", "verdict", "proposal"],
)
async def test_lost_work_is_published_again(start, runner, bus, source, absent, stream, subject):
    await start(*SERVICES - {absent})
    run_id = await runner.submit(source)
    await bus.js.delete_msg(f"REFLOAT_{stream}", await queued(bus, stream, subject))
    await start(absent)
    assert (await runner.wait(run_id)).state == "succeeded"


async def test_work_that_is_only_waiting_is_not_multiplied(start, runner, bus, monkeypatch):
    passes, real = [], RunIndex.correct

    async def counting(*args):
        passes.append(await real(*args))

    monkeypatch.setattr(RunIndex, "correct", counting)
    await start("scheduler", "compiler")
    await runner.submit(ONE)
    await eventually(lambda: len(passes) >= 3)
    assert list((await subjects_of(bus, "REFLOAT_WORK")).values()) == [1]


async def test_a_lost_timer_is_set_again(refloat, bus):
    run_id = await refloat.submit("tasks: {a: {script: 'HOLD', timeout: 1.5}}")
    await queued(bus, "TIMERS", "timers.>")
    await bus.js.purge_stream("REFLOAT_TIMERS")
    assert (await refloat.wait(run_id)).cause.rule == "timeout"


async def test_an_attempt_whose_outcome_is_lost_is_retried_at_no_cost(start, runner, bus):
    scheduler = await start("compiler", "retry", "scheduler")
    run_id = await runner.submit(ONE)
    await queued(bus, "WORK", "work.attempts.>")
    await scheduler.stopping()
    await start("executor")

    async def is_acked():
        return not await subjects_of(bus, "REFLOAT_WORK")

    await eventually(is_acked)
    await bus.js.purge_stream("REFLOAT_REPORTS")
    await start("scheduler")
    run = await runner.wait(run_id)
    assert verdicts(run.node("a")) == [("system", "outcome-lost"), None]
    assert run.state == "succeeded"


async def roll_back_journal(bus, to):
    """Removes every commit after the first one that has an event of the type `to`."""
    positions = await peek(bus, "REFLOAT_JOURNAL", "refloat.journal.*")
    commits = [await bus.js.get_msg("REFLOAT_JOURNAL", position) for position in positions]
    await bus.js.purge_stream("REFLOAT_JOURNAL")
    for commit in commits:
        await bus.js.publish(commit.subject, commit.data)
        if any(event["type"] == to for event in json.loads(commit.data)["events"]):
            return


async def test_a_run_whose_journal_lost_its_end_ends_again_by_itself(start, runner, bus):
    await start()
    run = await runner.run("tasks: {a: {command: ['true']}, b: {command: ['true'], after: [a]}}")
    await start.stop()
    await roll_back_journal(bus, "NodeScheduled")
    await start()
    again = await runner.wait(run.run_id)
    assert again.state == "succeeded"
    assert [each.seq for each in await runner.client.list()] == [again.seq]


async def test_a_deleted_run_whose_first_commits_come_back_does_not_run_again(start, runner, bus):
    await start()
    run = await runner.run(ONE)
    first = await bus.js.get_msg("REFLOAT_JOURNAL", 1)
    await runner.client.delete(run.run_id)
    await start.stop()
    await bus.js.publish(first.subject, first.data)
    await start()

    async def is_gone():
        return not await subjects_of(bus, "REFLOAT_JOURNAL")

    await eventually(is_gone)
    assert (await runner.client.list(), lines(runner.folder / "starts")) == ([], ["ran"])


async def test_a_run_that_the_index_has_lost_is_listed_again(start, runner, bus):
    await start()
    run = await runner.run(ONE)
    await start.stop()
    await bus.js.purge_stream("KV_REFLOAT_RUNS")
    await start()
    [listed] = await eventually(runner.client.list)
    assert (listed.run_id, listed.state) == (run.run_id, "succeeded")


async def test_a_run_that_has_lost_its_whole_journal_stops_and_can_be_deleted(start, runner, bus):
    await start()
    run_id = await runner.submit("tasks: {a: {script: 'HOLD'}}")
    [pid] = await runner.held()
    await runner.until(run_id, "NodeStarted")
    await bus.js.purge_stream("REFLOAT_JOURNAL")
    await start("scheduler")
    await eventually(lambda: not is_alive(pid))

    async def is_shown_as_failed():
        return [each.state for each in await runner.client.list()] == ["failed"]

    await eventually(is_shown_as_failed)
    await runner.client.delete(run_id)
    assert await runner.client.list() == []


async def test_messages_that_a_consumer_has_skipped_are_delivered(start, runner, bus, nats):
    await start()
    for _ in range(3):
        await runner.run(ONE)
    await start.stop()
    nats.kill()
    # The stream starts its numbering again, and its consumers remember the old one.
    shutil.rmtree(nats.folder / "jetstream/$G/streams/REFLOAT_COMMANDS/msgs")
    nats.start()
    await eventually(lambda: bus.reconnects)
    for number in range(4):
        command = {"type": "RunSubmitted", "run_id": f"late-{number}", "source": ONE}
        await bus.js.publish("refloat.commands.RunSubmitted", json.dumps(command).encode())
    await start()

    async def have_all_succeeded():
        return [each.state for each in await runner.client.list()] == ["succeeded"] * 7

    await eventually(have_all_succeeded)


async def damage(bus, subject):
    """Replaces a queued message by one whose label can be read, but whose content cannot."""
    position = await queued(bus, "WORK", subject)
    stored = await bus.js.get_msg("REFLOAT_WORK", position)
    fields = json.loads(stored.data) | {"stored": "gone/0"}
    await bus.js.publish(stored.subject, json.dumps(fields).encode())
    await bus.js.delete_msg("REFLOAT_WORK", position)


@pytest.mark.parametrize(
    ("source", "absent", "subject", "state", "rule"),
    [
        (ONE, "compiler", "work.compile", "rejected", None),
        (ONE, "executor", "work.attempts.>", "failed", "dead-letter"),
        (FLAKY, "retry", "work.verdicts", "failed", "dead-letter"),
        (SEARCH, "tuner", "work.proposals", "failed", "tuner-failed"),
    ],
    ids=["compile", "attempt", "verdict", "proposal"],
)
async def test_a_dead_letter_fails_what_waits_for_it(
    start, runner, bus, source, absent, subject, state, rule
):
    await start(*SERVICES - {absent})
    run_id = await runner.submit(source)
    await damage(bus, subject)
    await start(absent)
    run = await runner.wait(run_id)
    assert (run.state, run.cause and run.cause.rule) == (state, rule)
    assert "gone/0" in (run.cause or run.problems[0]).message


async def test_a_handler_that_keeps_failing_fails_its_node(refloat, monkeypatch):
    monkeypatch.setattr("refloat_retry.service.judge", lambda *_: 1 / 0)
    run = await refloat.run(FLAKY)
    assert (run.cause.rule, "ZeroDivisionError" in run.cause.message) == ("dead-letter", True)


async def test_a_report_on_which_the_core_fails_fails_its_node(refloat, monkeypatch):
    real = core.decide
    monkeypatch.setattr(
        core, "decide", lambda run, e: 1 / 0 if e.type == "NodeSucceeded" else real(run, e)
    )
    run = await refloat.run(ONE)
    assert (run.cause.node_id, run.cause.rule) == ("a", "dead-letter")


async def test_a_run_on_which_the_core_keeps_failing_fails_and_can_be_resumed(refloat, monkeypatch):
    real = core.advance
    with monkeypatch.context() as patch:
        patch.setattr(
            core,
            "advance",
            lambda run, *a, **k: 1 / 0 if "b" in run.ending else real(run, *a, **k),
        )
        run = await refloat.run(
            "tasks: {a: {script: 'echo ran >> $SCRATCH/starts'}, b: {command: ['true'], after: [a]}}"
        )
    assert run.cause.rule == "scheduler-fault"
    await refloat.client.retry(run.run_id)
    assert (await refloat.wait(run.run_id)).state == "succeeded"
    assert lines(refloat.folder / "starts") == ["ran"]


async def test_a_run_whose_journal_cannot_be_read_can_be_ended_and_deleted(start, runner, bus):
    await start("scheduler", "compiler")
    run_id = await runner.submit(f"# {'x' * 300_000}\n{ONE}")
    await queued(bus, "WORK", "work.attempts.>")
    await start.stop()
    await bus.js.purge_stream("OBJ_REFLOAT_BLOBS")
    await start("scheduler")

    async def has_failed():
        return [each.state for each in await runner.client.list()] == ["failed"]

    await eventually(has_failed)
    with pytest.raises(Refused, match="cannot be read") as refused:
        await runner.client.cancel(run_id)
    assert refused.value.code == "internal"
    await runner.client.delete(run_id)
    assert await runner.client.list() == []
    assert await subjects_of(bus, "REFLOAT_JOURNAL") == {}


async def test_an_attempt_on_which_the_executor_keeps_failing_fails(refloat, monkeypatch):
    monkeypatch.setattr("refloat_executor.service.AttemptRunner", lambda *_: 1 / 0)
    run = await refloat.run(ONE)
    assert (run.cause.rule, "ZeroDivisionError" in run.cause.message) == ("dead-letter", True)


async def test_a_deleted_runs_dead_letter_leaves_a_new_run_of_that_id_alone(start, runner):
    await start("scheduler")
    await runner.submit(f"# {'x' * 300_000}\n{ONE}", run_id="job")
    await runner.client.cancel("job", force=True)
    await runner.client.delete("job")
    await runner.submit(ONE, run_id="job")
    await start("compiler", "executor", "retry")
    assert (await runner.wait("job")).state == "succeeded"


async def test_a_run_whose_last_commit_cannot_be_read_fails_and_can_be_deleted(start, runner, bus):
    await start("scheduler", "compiler")
    run_id = await runner.submit(ONE)
    await runner.until(run_id, "NodeScheduled")
    await bus.js.publish(bus.topology.journal(run_id), b'{"events":[{"ty')

    async def has_failed():
        return [each.state for each in await runner.client.list()] == ["failed"]

    await eventually(has_failed)
    with pytest.raises(Refused, match="Delete the run"):
        await runner.client.cancel(run_id, force=True)
    await runner.client.delete(run_id)
    assert await runner.client.list() == []
    assert await subjects_of(bus, "REFLOAT_WORK", "refloat.work.attempts.>") == {}
