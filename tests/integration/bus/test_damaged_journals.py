"""A journal with a gap or an unreadable commit, and one whose stream was rolled back."""

import pytest

from refloat.bus.connection import Malformed
from refloat.bus.journal import Journal, JournalWentBack
from refloat.protocol.events import RunSucceeded
from refloat.protocol.internal import NodeScheduled


async def write(bus, *seqs, note=""):
    """Appends a commit for each `seq`, and returns their positions."""
    positions = []
    for seq in seqs:
        event = RunSucceeded(run_id="r", run_uid="a", seq=seq, outputs={"note": note})
        data = b'{"events":[%b]}' % await bus.encode(event)
        positions.append((await bus.js.publish(bus.topology.journal("r"), data)).seq)
    return positions


async def read(journal, into):
    async for commit in journal.read():
        into += (event.seq for event in commit)
    return into


async def roll_back(bus, kept):
    """Leaves the stream as it was after its first `kept` messages, so positions are used again."""
    stream = bus.topology.journal_stream
    messages = [await bus.js.get_msg(stream, position + 1) for position in range(kept)]
    config = (await bus.js.stream_info(stream)).config
    await bus.js.delete_stream(stream)
    await bus.js.add_stream(config)
    for message in messages:
        await bus.js.publish(message.subject, message.data)


@pytest.mark.parametrize(("length", "lost"), [(4, 1), (4, 2), (4, 3), (50, 20)])
async def test_nothing_is_read_past_a_gap(bus, length, lost):
    await write(bus, *range(1, length + 1))
    await bus.js.delete_msg(bus.topology.journal_stream, lost)
    with pytest.raises(Malformed, match=f"run r has lost its event {lost}"):
        await read(Journal(bus, "r"), seen := [])
    assert seen == list(range(1, lost))


@pytest.mark.parametrize("is_last", [False, True])
async def test_an_unreadable_commit_is_malformed(bus, is_last):
    for data in (
        b"", b"[]", b"{}", b'{"events":[]}', b'{"events":[1]}', b'{"events":"text"}',
        b'{"events":[{"seq":"2","run_uid":"a"}]}',
        b'{"events":[{"type":"Unknown","seq":2,"run_uid":"a"}]}',
    ):  # fmt: skip
        await bus.js.purge_stream(bus.topology.journal_stream)
        await write(bus, 1)
        await bus.js.publish(bus.topology.journal("r"), data)
        await write(bus, *([] if is_last else [3]))
        with pytest.raises(Malformed, match="run r"):
            await read(Journal(bus, "r"), [])


@pytest.mark.parametrize("rewritten", [[], [3], [3, 4], [3, 4, 5]])
async def test_a_reader_notices_a_rollback(bus, rewritten):
    await write(bus, 1, 2, 3, 4)
    await read(reader := Journal(bus, "r"), [])
    await roll_back(bus, kept=2)
    await write(bus, *rewritten, note="another")
    for _ in range(2):
        with pytest.raises(JournalWentBack):
            await read(reader, [])
    assert await read(Journal(bus, "r"), []) == [1, 2, *rewritten]


async def test_a_bookmark_holds_only_while_its_commit_does(bus):
    await write(bus, 1, 2, 3, 4)
    await roll_back(bus, kept=2)
    await bus.js.publish(bus.topology.journal("other"), b"")
    await write(bus, 3, 4)
    assert await read(Journal(bus, "r", seq=2, position=2), []) == [3, 4]
    for stale in (3, 4, 9):
        with pytest.raises(JournalWentBack):
            await read(Journal(bus, "r", seq=stale, position=stale), [])


async def test_a_run_that_is_deleted_while_it_is_read_is_not_damaged(bus):
    await write(bus, 1)
    event = NodeScheduled(
        run_id="r", run_uid="a", seq=2, node_id="n", attempt=1, identity="",
        inputs={"x": "x" * 50_000},
    )  # fmt: skip
    await Journal(bus, "r", 1, 1).append([await bus.encode(event)])
    await anext(commits := (reader := Journal(bus, "r")).read())
    for stream in (f"OBJ_{bus.topology.blobs_bucket}", bus.topology.journal_stream):
        await bus.js.purge_stream(stream)
    assert ([commit async for commit in commits], reader.exists) == ([], False)
