"""The feed has the end of each epoch once, whatever happens to the run and to the scheduler."""

import asyncio
import json
from dataclasses import replace
from datetime import timedelta

import pytest
from cloudevents.core.bindings.http import HTTPMessage, from_http_event

from refloat import Refused
from refloat.bus import endings
from refloat.common.model import utc_now
from refloat.protocol.endings import RunEnded
from refloat.protocol.events import RunDeleteRequested
from refloat.protocol.internal import ReconcileRequested
from refloat_scheduler import outbox
from refloat_scheduler.last_resort import apply_urgent
from tests.support.journals import endings_on
from tests.support.waiting import eventually

FLAKY = "tasks: {t: {script: test $REFLOAT_ATTEMPT != 1, retry: 0}}\noutputs: {n: 1}"


async def ends(client):
    return [(e["run_id"], e["epoch"], e["state"]) for e in await endings_on(client._bus)]


async def forget_ids(client):
    """The server drops a copy by its id only for a while, so the tests must not rely on that."""
    config = (await client._bus.js.stream_info("REFLOAT_ENDED")).config
    config.duplicate_window = 0.1
    await client._bus.js.update_stream(config)


async def test_each_kind_of_end_is_there_once_and_outlives_its_run(refloat):
    client = refloat.client
    await forget_ids(client)
    await refloat.run(FLAKY, run_id="a", labels={"team": "vision"})
    await client.retry("a")
    run = await refloat.wait("a")
    await refloat.run("tasks: 1", run_id="b")
    for force in (False, True):
        await refloat.submit("tasks: {t: {script: 'HOLD'}}", run_id="c")
        await refloat.until("c", "NodeStarted")
        await client.cancel("c", force=force)
        await refloat.wait("c")
        await client.delete("c")
    for run_id in "ab":
        await client.delete(run_id)
    cancelled = ("c", 1, "cancelled")
    expected = [
        ("a", 1, "failed"),
        ("a", 2, "succeeded"),
        ("b", 1, "rejected"),
        cancelled,
        cancelled,
    ]
    assert await ends(client) == expected
    failed, succeeded, rejected, *_ = await endings_on(client._bus)
    assert (failed["cause"]["node_id"], failed["resumed_at"]) == ("t", None)
    assert (succeeded["outputs"], succeeded["labels"]) == ({"n": 1}, {"team": "vision"})
    assert failed["finished_at"] < succeeded["resumed_at"] < succeeded["finished_at"]
    assert rejected["problems"][0]["path"] == "tasks"
    stored = await client._bus.js.get_msg("REFLOAT_ENDED", 2)
    event = from_http_event(HTTPMessage(stored.headers, stored.data))
    assert event.get_id() == stored.headers["Nats-Msg-Id"] == f"{run.run_uid}.2"
    assert (event.get_type(), event.get_subject()) == ("refloat.run.succeeded", "a")
    assert (event.get_time(), event.get_data()) == (run.finished_at, json.loads(stored.data))


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("is_stored", [False, True])
async def test_a_failure_around_the_write_loses_and_repeats_nothing(
    refloat, monkeypatch, is_stored, force
):
    calls = []

    async def failing_once(bus, ending, *, again):
        calls.append(ending)
        if len(calls) > 1 or is_stored:
            await endings.announce(bus, ending, again=again)
        if len(calls) == 1:
            raise ConnectionError

    await forget_ids(refloat.client)
    monkeypatch.setattr(outbox, "announce", failing_once)
    await refloat.submit("tasks: {t: {script: 'HOLD'}}", run_id="r")
    await refloat.client.cancel("r", force=force)
    await refloat.wait("r")
    await refloat.client.delete("r")
    assert (len(calls) > 1, await ends(refloat.client)) == (True, [("r", 1, "cancelled")])


async def test_retention_leaves_the_ending_and_a_large_output_is_named(start, runner):
    await start(retention=0.2)
    big = "${{ range(50000) }}"
    await runner.submit(
        {"tasks": {"t": {"script": "exit"}}, "outputs": {"big": big, "n": 1}}, run_id="r"
    )
    await eventually(lambda: endings_on(runner.client._bus))

    async def is_gone():
        return not await runner.client.list()

    await eventually(is_gone)
    [ending] = await endings_on(runner.client._bus)
    assert (ending["outputs"], ending["omitted_outputs"]) == ({"n": 1}, ["big"])


async def test_an_ending_that_has_expired_does_not_come_back(start, runner, monkeypatch):
    await start(endings_kept=3600)
    bus = runner.client._bus
    assert (await bus.js.stream_info("REFLOAT_ENDED")).config.max_age == 3600
    await forget_ids(runner.client)
    await runner.run(FLAKY, run_id="r")
    await eventually(lambda: endings_on(bus))
    await bus.js.purge_stream("REFLOAT_ENDED")
    monkeypatch.setattr(endings, "utc_now", lambda: utc_now() + timedelta(hours=1))
    await runner.client.delete("r")
    assert await ends(runner.client) == []


async def test_a_late_copy_is_not_stored_after_the_ending_of_a_new_run_with_its_id(refloat):
    bus = refloat.client._bus
    await forget_ids(refloat.client)
    for _ in range(2):
        await refloat.run(FLAKY, run_id="r")
        await refloat.client.delete("r")
    for ending in (before := await endings_on(bus)):
        for again in (False, True):
            assert not await endings.announce(bus, RunEnded(**ending), again=again)
    assert (len(before), await endings_on(bus)) == (2, before)


async def test_an_id_that_the_stream_remembers_does_not_stand_for_an_ending(refloat):
    bus = refloat.client._bus
    await refloat.run(FLAKY, run_id="r")
    [ending] = await eventually(lambda: endings_on(bus))
    await bus.js.purge_stream("REFLOAT_ENDED")
    assert await endings.announce(bus, RunEnded(**ending), again=True)
    assert await endings_on(bus) == [ending]


async def test_a_run_is_not_deleted_while_the_feed_has_no_room_for_its_end(refloat):
    bus = refloat.client._bus
    await refloat.run(FLAKY, run_id="first")
    await eventually(lambda: endings_on(bus))
    feed = await bus.js.stream_info("REFLOAT_ENDED")
    await refloat.submit("tasks: {t: {script: 'HOLD'}}", run_id="r", labels={"a": "b"})
    await refloat.until("r", "NodeStarted")
    await bus.js.update_stream(replace(feed.config, max_bytes=feed.state.bytes + 10))
    await bus.js.purge_stream("KV_REFLOAT_RUNS")
    await refloat.client.cancel("r", force=True)
    delete = RunDeleteRequested(run_id="r", command_id="d")
    assert (await apply_urgent(bus, outbox.Outbox(bus), delete)).code == "full"
    await bus.js.update_stream(feed.config)
    await refloat.client.delete("r")
    assert [each["labels"] for each in await endings_on(bus)] == [{}, {"a": "b"}]


@pytest.mark.parametrize("then", [ReconcileRequested, RunDeleteRequested])
async def test_a_run_whose_journal_is_lost_gets_an_ending(refloat, then):
    bus = refloat.client._bus
    await refloat.submit("tasks: {t: {script: 'HOLD'}}", run_id="r", labels={"a": "b"})
    await refloat.until("r", "NodeStarted")
    await bus.js.purge_stream("REFLOAT_JOURNAL")
    await bus.report(then(run_id="r"))
    [ending] = await eventually(lambda: endings_on(bus))
    assert (ending["state"], ending["labels"]) == ("failed", {"a": "b"})
    assert "journal is lost" in ending["cause"]["message"]


async def test_labels_find_runs_and_are_checked(refloat, cli, nats):
    client, source = refloat.client, "tasks: {t: {script: exit}}"
    await refloat.run(source, run_id="a", labels={"team": "vision", "tier": ""})
    (file := refloat.folder / "p.yaml").write_text(source)

    async def command(*arguments, **options):
        return await asyncio.to_thread(cli, *arguments, REFLOAT_NATS_URL=nats.url, **options)

    await command("submit", file, "--id", "b", "--label", "team=a=b [x]")
    assert (await client.summary("b")).labels == {"team": "a=b [x]"}
    assert [run.run_id for run in await client.list(labels={"team": "vision"})] == ["a"]
    listed = (await command("list", "--label", "team", "--label", "team=a=b [x]")).out
    assert ("team=a=b [x]" in listed, "vision" in listed) == (True, False)
    for labels, said in (
        ({"a b": ""}, "not a label's name"),
        ({"a": 1}, "labels.a"),
        ({"a": "x" * 257}, "256"),
    ):
        with pytest.raises(Refused, match=said):
            await refloat.submit(source, labels=labels)
    with pytest.raises(Refused, match="exists"):
        await refloat.submit(source, run_id="a", labels={"team": "other"})
