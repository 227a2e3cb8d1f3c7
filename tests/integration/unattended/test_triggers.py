"""Each kind of trigger, with real services. The rules themselves are in tests/unit/triggers."""

import asyncio
import json
from collections import Counter
from contextlib import nullcontext
from datetime import timedelta

import fsspec
import pytest

from refloat_triggers import firing as firing_module
from tests.support import buckets
from tests.support.pipelines import lines, write
from tests.support.waiting import eventually

RECORD = """
    params: {what: {type: %s, default: %s}}
    tasks: {a: {env: {WHAT: "${{ params.what }}"}, script: '%s >> "$SCRATCH/runs"'}}
"""
ECHO, CAT = RECORD % ("json", "0", 'echo "$WHAT"'), RECORD % ("path", "/dev/null", 'cat "$WHAT"')


async def deploy(runner, name, trigger, rest=ECHO):
    return await runner.client.deploy(
        write(runner.folder, f"    triggers: [{trigger}]{rest}", f"{name}.yaml")
    )


async def firings(client, name, count):
    """Waits for that many firings to be carried out. Returns them, the oldest first."""

    async def look():
        found = [each for each in (await client.pipeline(name)).firings if each.state != "starting"]
        return found[::-1] if len(found) >= count else None

    return await eventually(look)


async def recorded(folder, count):
    await eventually(lambda: len(lines(folder / "runs")) >= count)
    return lines(folder / "runs")


@pytest.mark.slow
async def test_two_replicas_start_one_run_for_each_time_and_a_backfill_fills_only_the_gaps(
    refloat, start, client, tmp_path
):
    await start("triggers")
    await deploy(
        refloat,
        "tick",
        "{every: 1s, overlap: allow, catch_up: 1h, params: {what: '${{ trigger.time }}'}}",
    )
    first = (await firings(client, "tick", 3))[0]
    await client.pause("tick")
    start_at = first.time.replace(microsecond=0).timestamp() - 2
    await client.backfill("tick", start_at, first.time)
    await eventually(lambda: _has_backfilled(client, 3))
    found = await firings(client, "tick", 6)
    assert [each.state for each in found if each.backfill] == ["started", "started", "skipped"]
    started = [each for each in found if each.state == "started"]
    assert max(Counter(await recorded(tmp_path, len(started))).values()) == 1
    assert {each.trigger.time for each in await client.list()} >= {each.time for each in started}


async def _has_backfilled(client, count):
    return (
        sum(
            each.backfill and each.state != "starting"
            for each in (await client.pipeline("tick")).firings
        )
        == count
    )


async def test_an_event_starts_one_run_also_if_it_came_while_the_service_was_down(
    start, runner, client, tmp_path
):
    await start()
    await client.publish("data.arrived", {"rows": 9})  # It is from before the trigger.
    trigger = "{event: data.arrived, overlap: allow, when: trigger.data.rows > 0, params: {what: '${{ trigger.data.rows }}'}}"
    await deploy(runner, "load", trigger)
    live = await client._bus.nc.subscribe("refloat.firings.load")
    await start.stop()
    for rows, event_id in ((1, "a"), (1, "a"), (0, None)):
        await client.publish("data.arrived", {"rows": rows}, event_id=event_id)
    await client._bus.js.publish("refloat.events.data.arrived", b"rows=2")
    await start()
    found = await firings(client, "load", 3)
    assert [(each.state, each.reason[:22]) for each in found] == [
        ("started", ""),
        ("skipped", "its condition is false"),
        ("failed", "the event is not JSON:"),
    ]
    assert json.loads((await live.next_msg(60)).data)["run_id"] == found[0].run_id
    await client.pause("load")
    await client.publish("data.arrived", {"rows": 3})
    assert (await firings(client, "load", 4))[-1].reason == "the pipeline was paused"
    assert await recorded(tmp_path, 1) == ["1"]


@pytest.mark.slow
async def test_a_submission_that_a_dead_replica_had_decided_on_is_sent_by_the_next(
    start, runner, client, tmp_path
):
    await start("compiler", "executor", "triggers")
    await deploy(runner, "p", "{event: go}")
    await client.publish("go")
    await eventually(lambda: _state_of_last(client, "starting"))
    await start.stop()
    await client._bus.js.purge_stream("REFLOAT_COMMANDS")
    await start()
    [firing] = await firings(client, "p", 1)
    assert (await runner.wait(firing.run_id)).state == "succeeded"
    assert lines(tmp_path / "runs") == ["0"]


@pytest.mark.slow
async def test_a_firing_for_which_there_is_no_room_starts_once_there_is(
    start, runner, client, monkeypatch
):
    monkeypatch.setattr(firing_module, "AFTER_NO_ROOM", timedelta(0))
    await start(min_free="1000Ti")
    await deploy(runner, "p", "{event: go}")
    await client.publish("go")

    async def says_why():
        return any("no room" in each.reason for each in (await client.pipeline("p")).firings)

    await eventually(says_why)
    await start.stop()
    await start()
    [firing] = await firings(client, "p", 1)
    assert (firing.reason, (await runner.wait(firing.run_id)).state) == ("", "succeeded")


async def _state_of_last(client, state):
    return [each.state for each in (await client.pipeline("p")).firings] == [state]


@pytest.mark.parametrize(
    ("overlap", "states"), [("skip", ["running", None]), ("replace", ["cancelled", "running"])]
)
async def test_an_event_that_comes_while_the_last_run_is_under_way(
    refloat, client, overlap, states
):
    await deploy(
        refloat, "p", f"{{event: go, overlap: {overlap}}}", "\n    tasks: {a: {approval: ''}}"
    )
    for count in (1, 2):
        await client.publish("go")
        await firings(client, "p", count)

    async def is_as_expected():
        return [each.run_state for each in await firings(client, "p", 2)] == states

    assert await eventually(is_as_expected)


async def test_a_runs_end_starts_the_next_with_its_data_and_a_circle_is_stopped(
    refloat, client, tmp_path
):
    ingest = """
    name: ingest
    tasks: {a: {script: 'echo rows > "$REFLOAT_OUTPUTS/data"', outputs: {data: path}}}
    outputs: {data: "${{ tasks.a.outputs.data }}"}
    """
    await deploy(
        refloat, "train", "{run: ingest, params: {what: '${{ trigger.run.outputs.data }}'}}", CAT
    )
    await deploy(refloat, "ingest", "{run: train, when: \"trigger.run.state != ''\"}", ingest)
    await deploy(refloat, "mend", "{run: ingest, state: [failed, rejected]}")
    first = await client.submit("ingest@1")
    [stopped] = await firings(client, "ingest", 1)
    assert stopped.state == "failed" and "ingest -> train -> ingest" in stopped.reason
    [firing] = await firings(client, "train", 1)
    assert (await client.summary(firing.run_id)).trigger.source == first
    await client.delete(first)  # The run that was given its artifact owns that too.
    await client.retry(firing.run_id, from_nodes=["a"])
    assert await recorded(tmp_path, 2) == ["rows", "rows"]
    assert (await client.pipeline("mend")).firings == []


@pytest.mark.slow
@pytest.mark.parametrize("place", ["folder", "gcs"])
async def test_each_new_file_gets_one_run_although_they_come_together(
    start, runner, client, tmp_path, monkeypatch, place
):
    with (
        nullcontext(tmp_path / "folder")
        if place == "folder"
        else getattr(buckets, place)(monkeypatch) as root
    ):

        async def put(name, text):
            files, path = fsspec.url_to_fs(f"{root}/in/{name}")
            await asyncio.to_thread(files.pipe, path, f"{text}\n".encode())

        (tmp_path / "folder/in").mkdir(parents=True)
        await put("old.csv", "old")
        await start()
        rest = CAT if place == "folder" else RECORD % ("str", "x", 'basename "$WHAT" .csv')
        await deploy(
            runner,
            "load",
            f"{{files: '{root}/in/*.csv', every: 1s, params: {{what: '${{{{ trigger.uri }}}}'}}}}",
            rest,
        )
        for name in ("a.csv", "b.csv", "c.txt"):
            await put(name, name[0])
        assert sorted(await recorded(tmp_path, 2)) == ["a", "b"]
        await put("a.csv", "a ")
        assert (await recorded(tmp_path, 3))[2:] == ["a"]
        if place == "folder":
            (tmp_path / "folder/in").rename(tmp_path / "away")
            assert "cannot look for files" in (await firings(client, "load", 4))[-1].reason
        await start.stop()
