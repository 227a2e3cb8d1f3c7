"""Reading journals and the run index, also while they change or the bus fails."""

import pytest

from refloat.bus.journal import Journal
from refloat.bus.publisher import SequenceConflict
from refloat.bus.run_index import RunIndex
from refloat.common.model import utc_now
from refloat.protocol.events import RunCancelled
from refloat.runs.models import ListedRun


async def commit(journal, uid, *seqs):
    for seq in seqs:
        event = RunCancelled(run_id="r", run_uid=uid, seq=seq)
        await journal.append([event.model_dump_json().encode()])


async def read(journal):
    return [(event.run_uid, event.seq) async for events in journal.read() for event in events]


@pytest.fixture
async def bus(start, client):
    """A connection to a bus with its streams. No scheduler runs, so only the test writes journals."""
    await start("retry")
    return client._bus


@pytest.mark.parametrize("length", [1, 2, 33, 34, 65, 66, 200])
async def test_every_commit_is_read_once_however_many_there_are(bus, length):
    writer, reader = Journal(bus, "r"), Journal(bus, "r")
    for first in (1, length + 1):
        await commit(writer, "a", *range(first, first + length))
        await commit(Journal(bus, f"other{first}"), "b", 1)
        assert await read(reader) == [("a", seq) for seq in range(first, first + length)]
    assert await read(reader) == []
    with pytest.raises(SequenceConflict):
        await commit(Journal(bus, "r"), "a", 1)


async def test_a_new_run_of_the_same_id_is_read_from_its_start(bus):
    await commit(writer := Journal(bus, "r"), "a", 1, 2)
    await read(reader := Journal(bus, "r"))
    await writer.purge()
    await commit(Journal(bus, "r"), "b", 1, 2, 3)
    assert await read(reader) == [("b", 1), ("b", 2), ("b", 3)]


async def test_a_run_that_is_replaced_while_it_is_read_gives_no_gap(bus):
    await commit(writer := Journal(bus, "r"), "a", 1, 2, 3)
    await anext(commits := Journal(bus, "r").read())
    await writer.purge()
    await commit(Journal(bus, "r"), "b", 1)
    with pytest.raises(ConnectionError):
        await anext(commits)


async def test_a_fault_after_an_earlier_epochs_end_does_not_end_the_wait(refloat, monkeypatch):
    run = await refloat.run("tasks: {t: {script: test $REFLOAT_ATTEMPT = 2}}")
    await refloat.client.retry(run.run_id)
    await refloat.wait(run.run_id)
    real, faults = Journal.read, [TimeoutError()]

    async def failing(journal):
        async for events in real(journal):
            if faults and events[0].epoch == 2:
                raise faults.pop()
            yield events

    monkeypatch.setattr(Journal, "read", failing)
    assert ((await refloat.wait(run.run_id)).state, faults) == ("succeeded", [])


async def test_a_long_list_has_each_run_once_and_the_latest_first(bus, client):
    index, now = RunIndex(bus), utc_now()
    for number in range(500):
        for seq in range(1 + number % 3):
            await index.put(ListedRun(run_id=f"r{number}", started_at=now, seq=seq))
    listed = [row.run_id async for row in index.latest()]
    assert listed == [f"r{number}" for number in reversed(range(500))]
    assert {run.run_id for run in await client.list(3)} == set(listed[:3])
