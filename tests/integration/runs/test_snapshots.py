"""Snapshots spare a reader the replay, and nothing that happens to one can make a read wrong."""

import asyncio
import io
import shutil
import zlib
from contextlib import aclosing
from datetime import timedelta

import pytest
from rich.console import Console

from refloat import Client, Refused
from refloat.bus import snapshots
from refloat.bus.cursor import Cursor
from refloat.bus.journal import Journal
from refloat.bus.streams import provision
from refloat.client import following
from refloat.client.bus_reader import BusReader
from refloat.protocol import events
from refloat.runs.models import Node, RunSummary
from refloat.runs.outline import Outline
from refloat.runs.views import NodeQuery
from refloat_cli.follow import follow
from refloat_cli.session import Session
from refloat_scheduler.snapshot_writer import SnapshotWriter
from tests.support.journals import Compiled, loop, replayed, store
from tests.support.waiting import TIMEOUT, eventually

pytestmark = pytest.mark.slow

INTERVAL = 40
STREAM = "KV_REFLOAT_SNAPSHOTS"
EVERYTHING = NodeQuery(deep=True, attempted=False, limit=1000)


@pytest.fixture
async def bus(client, monkeypatch):
    monkeypatch.setattr(snapshots, "INTERVAL", INTERVAL)
    monkeypatch.setattr(following, "_IDLE_TIMEOUT", 0.05)
    await provision(client._bus)
    return client._bus


@pytest.fixture
def applied(monkeypatch):
    """The `seq` of each event that any outline is given."""
    found, apply = [], Outline.apply

    def counting(self, event, position):
        found.append(event.seq)
        apply(self, event, position)

    monkeypatch.setattr(Outline, "apply", counting)
    return found


def simulated(size=60, failing="each[27]", later=0, **options):
    simulation = Compiled(
        loop(size), lambda node, _: "fatal" if node == failing else "ok", **options
    )
    simulation.now += timedelta(seconds=later)
    simulation.drain()
    return simulation.commits


def flat(commits):
    return [event for commit in commits for event in commit]


async def write_snapshot(bus):
    end = await Cursor(bus, "r").end()
    writer = SnapshotWriter(bus)
    writer.on_commit(RunSummary(run_id="r", run_uid="u", seq=end.seq, state="failed"))
    await asyncio.gather(*(task for _, task in writer._runs.values()))


async def stored(bus):
    return (await bus.js.stream_info(STREAM)).state


async def assert_reads_as(reader, commits):
    run = replayed(flat(commits))
    page, overview = await reader.nodes("r", EVERYTHING), await reader.overview("r")
    assert [Node(**dict(node)) for node in page.nodes] == run.nodes
    assert (overview.seq, overview.state, overview.cause) == (run.seq, run.state, run.cause)
    why = [node for node in run.nodes if node.state in ("failed", "waiting")]
    assert (await reader.explain("r")).nodes == why


async def roll_back(bus, commits):
    """Replaces the journal's stream, so that its positions are used again."""
    await bus.js.delete_stream("REFLOAT_JOURNAL")
    await bus.js.add_stream(name="REFLOAT_JOURNAL", subjects=[bus.topology.journal("*")])
    await store(bus, commits)


async def test_a_reader_replays_only_the_tail(bus, applied):
    await store(bus, commits := simulated())
    await write_snapshot(bus)
    applied.clear()
    await assert_reads_as(reader := BusReader(bus), commits)
    assert (await reader.submission("r")).source == commits[0][0].source
    assert len(applied) < INTERVAL < len(flat(commits)) / 5


async def test_a_small_run_gets_no_snapshot_and_no_background_task(bus):
    await store(bus, commits := simulated(3))
    (writer := SnapshotWriter(bus)).on_commit(replayed(flat(commits)))
    assert (writer._runs, (await stored(bus)).last_seq) == ({}, 0)


async def test_a_growing_run_has_each_segment_written_once_and_no_values(bus):
    commits = simulated(100, written={"v": "value" * 2000})
    for start in range(0, len(commits), 20):  # Each time, another scheduler has taken over.
        await store(bus, commits[start : start + 20])
        await write_snapshot(bus)
    state = await stored(bus)
    assert state.last_seq == state.messages <= len(flat(commits)) // INTERVAL
    data = [(await bus.js.get_msg(STREAM, n + 1)).data for n in range(state.messages)]
    assert not any(b"value" in zlib.decompress(each) for each in data)
    assert state.bytes < 100 * 100


@pytest.mark.parametrize("harm", ["missing", "garbage", "cut", "version", "bucket"])
async def test_a_harmed_snapshot_is_only_slower_and_is_mended(bus, applied, monkeypatch, harm):
    monkeypatch.setattr(snapshots, "_PART_BYTES", 200)
    await store(bus, commits := simulated())
    await write_snapshot(bus)
    key = "u.1.1"
    if harm == "missing":
        await bus.js.purge_stream(STREAM, subject=f"$KV.REFLOAT_SNAPSHOTS.{key}")
    elif harm == "version":
        monkeypatch.setattr(snapshots, "_VERSION", "later")
    elif harm == "bucket":
        await bus.js.delete_stream(STREAM)
    else:
        await bus.put("REFLOAT_SNAPSHOTS", key, b"garbage" * 30 if harm == "garbage" else b"")
    applied.clear()
    await assert_reads_as(BusReader(bus), commits)
    assert len(applied) > INTERVAL
    await provision(bus)
    await write_snapshot(bus)
    applied.clear()
    await assert_reads_as(BusReader(bus), commits)
    assert len(applied) < INTERVAL


@pytest.mark.parametrize("kept", [30, 90, None])
async def test_readers_and_snapshots_notice_a_journal_that_went_back(bus, kept):
    await store(bus, old := simulated())
    await write_snapshot(bus)
    await assert_reads_as(warm := BusReader(bus), old)
    # It has the same positions, and at first the same events, but later others.
    new = [*old[:20], *simulated(failing="each[50]", later=1)[20:]][:kept]
    await roll_back(bus, new)
    await assert_reads_as(warm, new)
    await assert_reads_as(BusReader(bus), new)
    await write_snapshot(bus)
    await assert_reads_as(BusReader(bus), new)


@pytest.mark.parametrize("stored_again", [5, 60])
async def test_wait_starts_again_when_the_journal_goes_back(bus, client, stored_again, monkeypatch):
    old, new = simulated(30), simulated(30, failing=None, later=1)
    await store(bus, old[:50])
    seen, followed = [], client.events

    async def noting(run_id):
        async for event in followed(run_id):
            seen.append(event.seq)
            yield event

    monkeypatch.setattr(client, "events", noting)
    monkeypatch.setattr(following, "_IDLE_TIMEOUT", TIMEOUT)
    waiting = asyncio.create_task(client.wait("r", timeout=TIMEOUT))

    async def has_seen(count):
        async def check():
            return len(seen) >= count

        await eventually(check)

    async def announce(event):
        await bus.nc.publish(bus.topology.status("r", event.type), await bus.encode(event))

    await has_seen(len(flat(old[:50])))
    await roll_back(bus, new[:stored_again])
    await announce(new[stored_again - 1][-1])
    await has_seen(len(flat(old[:50] + new[:stored_again])))
    await store(bus, new[stored_again:])
    await announce(new[-1][-1])
    assert (await waiting, seen.count(1)) == (replayed(flat(new)), 2)


async def test_a_command_starts_again_when_the_server_comes_back_with_older_data(
    bus, nats, client, tmp_path
):
    old, new = simulated(30), simulated(30, failing=None, later=1)
    await store(bus, old[:1])
    shutil.copytree(nats.folder / "jetstream", tmp_path / "older")
    await store(bus, old[1:50])
    out = Console(file=io.StringIO(), width=200)
    following = asyncio.create_task(follow(Session(client, None), "r", out, lambda _: True))

    async def has_shown():
        return "each[9] started" in out.file.getvalue()

    await eventually(has_shown)
    nats.kill()
    shutil.rmtree(nats.folder / "jetstream")
    shutil.copytree(tmp_path / "older", nats.folder / "jetstream")
    await asyncio.to_thread(nats.start)
    async with Client(nats.url) as other:
        await store(other._bus, new[1:])
    async with asyncio.timeout(TIMEOUT):
        assert await following == replayed(flat(old[:1] + new[1:]))
    assert out.file.getvalue().count("The server has lost") == 1


async def test_a_large_run_is_read_whole_by_several_callers(bus, client, monkeypatch):
    monkeypatch.setattr("refloat.client.whole_runs._LARGE", INTERVAL)
    await store(bus, commits := simulated())
    assert await asyncio.gather(client.get("r"), client.get("r")) == [replayed(flat(commits))] * 2


async def test_a_follower_that_claims_to_be_ahead_gets_every_event(bus):
    await store(bus, simulated(3)[:4])
    async with aclosing(BusReader(bus).follow("r", 99)) as followed:
        assert (await anext(followed)).seq == 1


async def test_following_from_near_the_end_reads_only_the_tail(bus, monkeypatch):
    await store(bus, commits := simulated())
    await write_snapshot(bus)
    last, read, seen = len(flat(commits)), Journal.read, []

    async def counting(self):
        async for commit in read(self):
            seen.extend(commit)
            yield commit

    monkeypatch.setattr(Journal, "read", counting)
    for after in (last - 2, last):
        found = [each.seq async for each in BusReader(bus).follow("r", after) if each]
        assert found == list(range(after + 1, last + 1))
    assert len(seen) < 4 * INTERVAL


async def test_a_segment_that_is_stored_late_does_not_outlive_a_delete(bus, monkeypatch):
    await store(bus, commits := simulated())
    extend = snapshots.Snapshots.extend

    async def late(self, snapshot, end):
        seq = commits[-1][-1].seq + 1
        await store(bus, [[events.RunDeleteRequested(run_id="r", run_uid="u", seq=seq)]])
        await self.purge()
        await extend(self, snapshot, end)

    monkeypatch.setattr(snapshots.Snapshots, "extend", late)
    await write_snapshot(bus)
    state = await stored(bus)
    assert (state.last_seq, state.messages) == (1, 0)


async def test_a_damaged_journal_is_refused_with_what_to_do(bus, client):
    await store(bus, simulated(3)[:4])
    await bus.js.publish(bus.topology.journal("r"), b"garbage")
    for read in (client.get, client.summary, client.wait):
        with pytest.raises(Refused, match="refloat delete r"):
            await read("r")


async def test_a_real_run_gets_a_snapshot_that_goes_with_it(bus, refloat, client, applied):
    run = await refloat.run(loop(30, command=["test", "${{ item }}", "!=", "4"]))

    async def is_written():
        return (await stored(bus)).messages >= run.seq // INTERVAL - 1

    await eventually(is_written)
    assert await client.summary(run.run_id) == RunSummary(**dict(run))
    assert await client.nodes(run.run_id, offset=2, limit=5) == run.nodes[2:7]
    assert await client.nodes(run.run_id, inside="each", state="failed") == [run.node("each[4]")]
    with pytest.raises(Refused, match="limit: "):
        await client.nodes(run.run_id, limit=0)
    with pytest.raises(Refused, match="Did you mean 'each'"):
        await client.nodes(run.run_id, inside="eahc")
    await client.delete(run.run_id)
    assert (await stored(bus)).messages == 0
