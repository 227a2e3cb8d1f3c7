"""Deleting a run, by a command or after the retention period, removes all that only it needs."""

import pytest

from refloat import Refused, RunSummary
from refloat.bus.run_index import RunIndex
from refloat.bus.streams import own_streams
from refloat.common.model import utc_now
from refloat.protocol.internal import ClaimsExpired
from tests.support.pipelines import stored_files, write
from tests.support.waiting import eventually

MAKE = """
    params: {padding: ""}
    files: [note]
    tasks:
      make: {script: 'echo made; echo data > "$REFLOAT_OUTPUTS/data"', outputs: {data: path}, cache: true}
"""


async def test_deleting_leaves_nothing_and_frees_the_id(refloat):
    write(refloat.folder, "text", "note")
    client = refloat.client
    run = await refloat.run(MAKE, {"padding": "x" * 300_000}, run_id="once")
    await client.delete("once")
    await eventually(lambda: not stored_files(refloat.folder))
    await client._bus.report(ClaimsExpired(run_id="once", run_uid=run.run_uid))

    async def only_the_timer_and_the_answers_are_left():
        counts = {each.config.name: each.state.messages for each in await own_streams(client._bus)}
        claims = await client._bus.js.stream_info("KV_REFLOAT_CLAIMS", ">")
        of_the_run = [key for key in claims.state.subjects if "once" in key or run.run_uid in key]
        left = {name for name, count in counts.items() if count and name != "KV_REFLOAT_CLAIMS"}
        kept = {"REFLOAT_TIMERS", "REFLOAT_ENDED", "REFLOAT_AUDIT", "KV_REFLOAT_REPLIES"}
        return (left, of_the_run) == (kept, [])

    await eventually(only_the_timer_and_the_answers_are_left)
    assert await client.list() == []
    with pytest.raises(Refused, match="no run"):
        await client.delete("once")
    again = await refloat.run("tasks: {other: {command: ['true']}}", run_id="once")
    assert (again.state, again.epoch, [node.id for node in again.nodes]) == (
        "succeeded",
        1,
        ["other"],
    )


async def test_an_artifact_stays_for_the_run_that_had_it_from_the_cache(refloat):
    write(refloat.folder, "text", "note")
    maker, borrower = await refloat.run(MAKE), await refloat.run(MAKE)
    assert borrower.node("make").cached_from == maker.run_id
    await refloat.client.delete(maker.run_id)
    await eventually(lambda: "log" not in [path.name for path in stored_files(refloat.folder)])
    path = await refloat.client.download(borrower.run_id, "make", "data", refloat.folder / "copy")
    assert path.read_text() == "data\n"
    await refloat.client.delete(borrower.run_id)
    await eventually(lambda: not stored_files(refloat.folder))


async def test_finished_runs_expire_and_a_live_one_is_never_cut(start, runner):
    await start(retention="100ms")
    live = await runner.submit("tasks: {t: {script: 'HOLD'}}")
    await runner.held()
    with pytest.raises(Refused, match="still running"):
        await runner.client.delete(live)
    await runner.submit("tasks: {t: {script: 'echo logged; touch $SCRATCH/ran'}}")

    async def only_the_live_one_is_left():
        listed = [run.run_id for run in await runner.client.list()]
        return (
            (runner.folder / "ran").exists()
            and listed == [live]
            and not stored_files(runner.folder)
        )

    await eventually(only_the_live_one_is_left)
    assert (await runner.client.get(live)).state == "running"


async def test_listing_pages_backwards_through_the_index(start, client):
    await start("scheduler")
    index = RunIndex(client._bus)
    for number in [*range(400), 7]:
        await index.put(
            RunSummary(run_id=f"r{number}", seq=await index.count(), started_at=utc_now())
        )
    assert [run.run_id for run in await client.list(3)] == ["r7", "r399", "r398"]
    assert len(await client.list()) == await index.count() == 400
