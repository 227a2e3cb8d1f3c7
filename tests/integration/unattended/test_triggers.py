"""Each kind of trigger, with real services. The rules themselves are in tests/unit/triggers."""

import asyncio
import json
from collections import Counter
from contextlib import contextmanager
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


HELD = """
    params: {what: x}
    tasks: {a: {approval: "${{ params.what }}"}}
"""


@pytest.mark.slow
async def test_events_with_data_wait_their_turn_through_a_pause_and_a_restart(
    start, runner, client
):
    await start()
    await deploy(runner, "p", "{event: go, params: {what: '${{ trigger.data }}'}}", HELD)
    for each in "abc":
        await client.publish("go", each)

    async def has_queued():
        return (await client.pipeline("p")).triggers[0].queued == 2

    await eventually(has_queued)
    await client.pause("p")
    await start.stop()
    await start()
    await client.unpause("p")
    for count, each in enumerate("abc", 1):
        *_, firing = found = await firings(client, "p", count)
        await runner.until(firing.run_id, "GateReached")
        assert (len(found), (await client.get(firing.run_id)).params) == (count, {"what": each})
        await client.approve(firing.run_id, "a")


@pytest.mark.slow
async def test_a_backfill_repeats_a_failed_time_and_a_pause_keeps_its_firings(refloat, client):
    await deploy(refloat, "p", "{cron: '@yearly'}", HELD)
    await client.backfill("p", "2020-01-01", "2021-01-01")
    [first] = await firings(client, "p", 1)
    await client.pause("p")
    await refloat.until(first.run_id, "GateReached")
    await client.reject(first.run_id, "a")
    await refloat.wait(first.run_id)
    await client.backfill("p", "2020-01-01", "2020-01-01")
    found = await firings(client, "p", 2)
    assert [(each.time.year, each.state) for each in found] == [(2020, "started")] * 2
    assert found[0].run_id != found[1].run_id


@pytest.mark.slow
async def test_a_deploy_names_what_it_drops_and_a_new_pattern_keeps_the_waiting_files(
    refloat, client, tmp_path
):
    def source(pattern):
        return f"    triggers: [{{files: '{tmp_path}/in/{pattern}', every: 1s}}]{ECHO}"

    (tmp_path / "in").mkdir()
    (tmp_path / "in/old.csv").touch()
    await client.deploy(write(tmp_path, source("*.csv")), {"what": 1}, name="p")
    await client.pause("p")
    (tmp_path / "in/new.csv").touch()
    (tmp_path / "in/a.txt").touch()
    stored = await client.deploy(write(tmp_path, source("*")), name="p")
    assert "p@1 had -p what, and this version does not" in [each.message for each in stored.notes]
    await client.unpause("p")
    assert (await firings(client, "p", 1))[0].source.endswith("new.csv")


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


@contextmanager
def opened(place, folder, monkeypatch):
    """Gives the URI of an empty folder or bucket, which the executor can read."""
    if place == "folder":
        yield folder / "folder"
    elif place == "gcs":
        with buckets.gcs(monkeypatch) as root:
            yield root
    else:
        (folder / "s3").mkdir()
        with buckets.s3(monkeypatch, folder / "s3") as (address, files):
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", buckets.S3_KEYS["key"])
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", buckets.S3_KEYS["secret"])
            files.mkdir("inbox")
            yield "s3://inbox"


@pytest.mark.slow
@pytest.mark.parametrize(
    "place",
    [
        "folder",
        "gcs",
        pytest.param("s3", marks=pytest.mark.skipif(not buckets.WEED, reason="needs SeaweedFS")),
    ],
)
async def test_each_new_file_gets_one_run_although_they_come_together(
    start, runner, client, tmp_path, monkeypatch, place
):
    with opened(place, tmp_path, monkeypatch) as root:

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
