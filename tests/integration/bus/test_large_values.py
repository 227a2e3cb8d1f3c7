"""Large values are stored once for each run, and come back as they were."""

import asyncio
import json
import secrets

import pytest
from nats.js.errors import APIError

from refloat.bus import large_values
from refloat.bus.connection import INLINE_BYTES, Malformed
from refloat.bus.journal import Journal
from refloat.plan.model import Task
from refloat.plan.search import Study, Trial, in_pages
from refloat.protocol.events import NodeFinished, NodeSucceeded, RunSucceeded
from refloat.protocol.internal import AttemptRequest, NodeScheduled, ProposalRequest

BLOBS = "OBJ_REFLOAT_BLOBS"
NODE = {"run_id": "r", "run_uid": "u", "node_id": "n", "attempt": 1}
TEXT = secrets.token_hex(50_000)


def scheduled(seq=1, **inputs):
    return NodeScheduled(**NODE, seq=seq, identity="", inputs=inputs)


async def stored(bus):
    return (await bus.js.stream_info(BLOBS)).state.bytes


async def chunk_subjects(bus):
    return list((await bus.js.stream_info(BLOBS, "$O.*.C.>")).state.subjects or ())


@pytest.mark.parametrize(
    "value",
    [TEXT, list(range(20_000)), {f"key{n}": [n] for n in range(7000)}],
    ids=["text", "list", "mapping"],
)
async def test_a_value_is_stored_once_wherever_it_stands(bus, value):
    for message in (
        scheduled(a=value, b=value, n=1),
        scheduled(items=[1, value, None, {"deep": [value]}], n=2),
        AttemptRequest(**NODE, body=Task(), inputs={"other": value}),
        NodeSucceeded(**NODE, finished_at="2026-01-01T00:00:00Z", outputs={"o": [value] * 3}),
    ):
        data = await bus.encode(message)
        assert await bus.decode(data) == message
        assert data.startswith(b'{"type":')
        assert NODE.items() <= json.loads(data).items()
        assert len(data) < 2000
    assert await stored(bus) < len(json.dumps(value)) + 2000


async def test_a_script_that_attempts_share_is_not_queued_with_each(bus):
    for number in range(3):
        request = AttemptRequest(**NODE, body=Task(script=TEXT), inputs={"n": number})
        assert len(data := await bus.encode(request)) < 2000
        assert await bus.decode(data) == request
    assert await stored(bus) < len(TEXT) + 2000


async def test_a_value_that_looks_like_a_reference_stays_that_value(bus):
    fields = json.loads(await bus.encode(scheduled(a=TEXT)))
    for extra in ({}, {"large": TEXT}, {"inner": fields | {"large": TEXT}}):
        message = scheduled(whole=fields, stored="r/x", shared=fields["shared"], **extra)
        assert await bus.decode(await bus.encode(message)) == message


async def test_odd_values_come_back_as_they_do_from_a_small_message(bus):
    odd = {"nan": float("nan"), "keys": {1: TEXT, 'é"': []}, "tuple": (TEXT, 2**70), "": {}}
    message = scheduled(**odd, escapes=["\0" * 3000] * 2, many=[[n, "x"] for n in range(9000)])
    expected = NodeScheduled.model_validate_json(message.model_dump_json())
    assert await bus.decode(await bus.encode(message)) == expected
    assert json.loads(large_values.write_whole(message)) == json.loads(message.model_dump_json())


async def test_many_small_values_still_fit_in_a_message(bus):
    message = scheduled(large=TEXT, **{f"v{n}": f"{n}" * 4000 for n in range(100)})
    assert len(data := await bus.encode(message)) < INLINE_BYTES
    assert await bus.decode(data) == message


async def test_a_long_search_does_not_store_its_trials_with_each_request(bus):
    study = Study(
        space={},
        objective={"metric": "m", "maximize": True},
        strategies={},
        collector={"names": []},
    )
    trials = [Trial(number=n, params={"x": f"{n:0200}"}) for n in range(1100)]
    for count in range(1000, 1100, 10):
        request = ProposalRequest(**NODE, study=study, trials=in_pages(trials[:count]), count=1)
        assert await bus.decode(await bus.encode(request)) == request
    assert await stored(bus) < 1.1 * len(request.model_dump_json())


@pytest.mark.parametrize("copies", [1, 3])
async def test_a_public_event_is_whole_for_a_program_with_only_nats(bus, copies):
    event = RunSucceeded(run_id="r", run_uid="u", seq=5, outputs={"o": [TEXT] * copies})
    fields = json.loads(await bus.encode(event))
    assert ("stored" in fields) == (copies == 3)
    if "stored" in fields:
        store = await bus.js.object_store("REFLOAT_BLOBS")
        assert [each.name for each in await store.list()] == [fields["stored"]]
        fields = json.loads((await store.get(fields["stored"])).data)
    assert fields == event.model_dump(mode="json")


async def test_a_reader_holds_one_copy_and_no_other_sees_its_changes(bus):
    value = list(range(20_000))
    data = [await bus.encode(scheduled(seq, a=value)) for seq in (1, 2)]
    await Journal(bus, "r").append(data)
    [[first, second]] = [commit async for commit in Journal(bus, "r").read()]
    assert first.inputs["a"] is second.inputs["a"]
    first.inputs["a"].clear()
    (await bus.decode(data[0])).inputs["a"].clear()
    assert (await bus.decode(data[0])).inputs["a"] == value
    assert (await anext(Journal(bus, "r").read()))[0].inputs["a"] == value


def test_the_values_that_were_used_longest_ago_are_forgotten():
    recent = large_values.Recent(10)
    for name in "aab":
        recent.add(name, name, 4)
    recent.get("a")
    recent.add("c", "c", 4)
    assert [recent.get(name) for name in "abc"] == ["a", None, "c"]


@pytest.mark.parametrize(
    ("lost", "phrase"), [("$O.*.>", "is not in the store"), ("$O.*.C.>", "has lost a part")]
)
async def test_a_lost_value_is_malformed_until_it_is_stored_again(bus, lost, phrase):
    data = await bus.encode(message := scheduled(a=TEXT))
    await bus.js.purge_stream(BLOBS, subject=lost)
    with pytest.raises(Malformed, match=f"a large value of a NodeScheduled cannot .* {phrase}"):
        await bus.decode(data)
    await bus.encode(message)
    assert await bus.decode(data) == message


async def test_a_reference_that_makes_no_sense_is_malformed(bus):
    fields = json.loads(await bus.encode(scheduled(a=TEXT)))
    digest = fields["shared"]["holes"][0][1]
    forms = [{"value": {}, "holes": holes} for holes in ([1], [[1]], [[["a", "b"], digest]])]
    for shared in (None, {}, {"value": 1, "holes": []}, *forms):
        with pytest.raises(Malformed, match="makes no sense"):
            await bus.decode(json.dumps(fields | {"shared": shared}).encode())


async def test_writers_of_the_same_blob_leave_one_copy_that_can_always_be_read(bus):
    data = TEXT.encode() * 4

    async def write_and_read():
        return await bus.fetch_blob(await bus.blobs.put("r", "d", data))

    assert await asyncio.gather(*(write_and_read() for _ in range(6))) == [data] * 6
    assert len(await chunk_subjects(bus)) == 1


@pytest.mark.parametrize("room", [200_000, 400_500], ids=["for a chunk", "for the metadata"])
async def test_a_write_that_finds_no_room_leaves_no_chunks(bus, room):
    config = (await bus.js.stream_info(BLOBS)).config
    await bus.js.update_stream(config.evolve(max_bytes=room))
    with pytest.raises(APIError):
        await bus.blobs.put("r", "d", TEXT.encode() * 4)
    assert await stored(bus) == 0


async def test_the_chunks_of_a_writer_that_died_go_with_the_run(bus):
    await bus.blobs.put("other", "d", b"x")
    writing = asyncio.create_task(bus.blobs.put("r", "d", bytes(50_000_000)))
    while len(await chunk_subjects(bus)) < 2:
        pass
    writing.cancel()
    await (await bus.js.object_store("REFLOAT_BLOBS")).put("r/by-a-user", b"x")
    await bus.blobs.register("r/by-a-user")
    for stream, subject in await bus.blobs.subjects_of("r"):
        await bus.js.purge_stream(stream, subject=subject)
    assert (await bus.js.stream_info(BLOBS)).state.messages == 2
    assert await bus.fetch_blob("other/d") == b"x"


@pytest.mark.parametrize("kind", [NodeScheduled, NodeFinished])
async def test_a_list_of_outputs_is_never_written_in_one_call(bus, monkeypatch, kind):
    """One call holds Python's lock, and so the event loop, even if a thread makes it."""
    sizes, to_json = [], large_values._to_json

    def measured(value):
        sizes.append(len(data := to_json(value)))
        return data

    monkeypatch.setattr(large_values, "_to_json", measured)
    values = {"all": {"nested": [[TEXT] * 20] * 2}}
    await bus.encode(
        kind(**NODE, seq=1, identity="", state="succeeded", inputs=values, outputs=values)
    )
    assert max(sizes) == len(TEXT) + 2
