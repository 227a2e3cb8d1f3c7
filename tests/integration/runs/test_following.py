"""Following a run, on a journal and a status subject that the test writes itself."""

import asyncio
from contextlib import aclosing

import pytest

from refloat import Refused, RunCancelled, RunResumed, RunStarted
from refloat.bus.cursor import Cursor
from refloat.bus.journal import Journal
from refloat.client import following
from refloat.client.following import RunFollower
from tests.support.waiting import TIMEOUT

FIELDS = {RunStarted: {"name": "n", "params": {}, "nodes": []}, RunResumed: {"nodes": []}}


class Writer:
    """Stands in for the scheduler of the run `r`."""

    def __init__(self, bus, uid="a"):
        self.bus, self.uid, self.seq, self.journal = bus, uid, 0, Journal(bus, "r")

    async def write(self, kind, *, announce=True):
        self.seq += 1
        event = kind(run_id="r", run_uid=self.uid, seq=self.seq, **FIELDS.get(kind, {}))
        data = event.model_dump_json().encode()
        await self.journal.append([data])
        if announce:
            await self.bus.nc.publish(self.bus.topology.status("r", event.type), data)


@pytest.fixture
async def writer(start, client):
    await start("retry")
    writer = Writer(client._bus)
    await writer.write(RunStarted, announce=False)
    return writer


def follow(writer, **options):
    return aclosing(RunFollower(writer.bus, "r", **{"stop": asyncio.Event()} | options).events())


async def seqs(events, count=None):
    """The next `count` events' numbers, or all that remain."""
    found = []
    async with asyncio.timeout(TIMEOUT):
        async for event in events:
            found += [event.seq] if event else []
            if len(found) == count:
                break
    return found


async def test_announced_events_need_no_read_of_the_journal(writer, monkeypatch):
    monkeypatch.setattr(following, "_IDLE_TIMEOUT", TIMEOUT)
    async with follow(writer) as events:
        assert await seqs(events, 1) == [1]
        monkeypatch.delattr(Journal, "read")
        await writer.write(RunStarted)
        await writer.write(RunCancelled)
        assert await seqs(events) == [2, 3]


@pytest.mark.parametrize("last_is_announced", [True, False])
async def test_lost_announcements_are_read_from_the_journal(writer, last_is_announced):
    async with follow(writer) as events:
        assert await seqs(events, 1) == [1]
        await writer.write(RunStarted, announce=False)
        await writer.write(RunCancelled, announce=last_is_announced)
        assert await seqs(events) == [2, 3]


@pytest.mark.parametrize(("after", "wanted"), [(1, [2, 3]), (2, [3]), (9, [])])
async def test_a_follower_starts_at_its_bookmark(writer, after, wanted):
    start = await Cursor(writer.bus, "r").end()
    await writer.write(RunStarted)
    await writer.write(RunCancelled)
    async with follow(writer, start=start, after=after) as events:
        assert await seqs(events) == wanted


async def test_one_that_stays_sends_keep_alives_and_sees_a_resume_until_it_is_stopped(writer):
    stop = asyncio.Event()
    await writer.write(RunCancelled)
    async with follow(writer, stay=True, stop=stop) as events:
        assert await seqs(events, 2) == [1, 2]
        assert await anext(events) is None
        await writer.write(RunResumed)
        stop.set()
        assert await seqs(events) == [3]


@pytest.mark.parametrize("new_events", [0, 3])
async def test_a_deleted_run_is_not_mistaken_for_a_new_one_with_its_id(writer, new_events):
    async with follow(writer) as events:
        assert await seqs(events, 1) == [1]
        await writer.journal.purge()
        successor = Writer(writer.bus, "b")
        for _ in range(new_events):
            await successor.write(RunStarted)
        with pytest.raises(Refused, match="there is no run"):
            await seqs(events, 1)


async def test_a_follower_outlasts_a_restart_of_the_server(writer, nats):
    async with follow(writer) as events:
        assert await seqs(events, 1) == [1]
        await writer.write(RunCancelled, announce=False)
        nats.kill()
        rest = asyncio.create_task(seqs(events))
        await asyncio.to_thread(nats.start)
        assert await rest == [2]
