"""Large bodies and large runs take bounded memory and storage, and hold up no other request."""

import asyncio
import io
import json
import time
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refloat.bus import blobs
from refloat.bus.journal import Journal
from refloat.client import bus_reader
from refloat.client.bus_reader import BusReader
from refloat.runs.models import Node
from refloat.runs.outline import Outline
from refloat.runs.projection import RunProjection
from refloat_gateway.bodies import BodyMeter
from refloat_gateway.long_lists import with_long_list
from tests.support.http import ask

pytestmark = pytest.mark.slow

SOURCE = "{params: {x: ''}, tasks: {t: {command: [echo]}}}"


@given(st.lists(st.text('\\",[{a'), min_size=1), st.integers(1, 7))
def test_values_are_counted_wherever_the_body_is_cut(texts, step):
    body, meter = json.dumps(texts).encode(), BodyMeter()
    for start in range(0, len(body), step):
        meter.add(body[start : start + step])
    assert meter.values == len(texts)


async def test_a_body_past_a_limit_is_refused_in_little_memory(http):
    for field, value, status, phrase in [
        ("params", '{"x": [' + "[]," * 3_000_000 + "0]}", 413, "1,000,000 JSON values"),
        ("params", json.dumps({"x": "a" * 9_000_000}), 400, "may have 4 MiB"),
        ("files", json.dumps(dict.fromkeys(range(100_000))), 400, "files: it has 100,000 entries"),
    ]:
        body = io.BytesIO(f'{{"source": "{SOURCE}", "{field}": {value}}}'.encode())
        tracemalloc.start()
        try:
            headers = {"Content-Type": "application/json"}
            refusal = await ask(http, "POST", "runs", status, data=body, headers=headers)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert phrase in refusal["error"]["message"]
        assert peak < 100_000_000


async def test_a_check_leaves_no_blob_and_removes_those_of_dead_checks(http, gateway):
    bus = gateway.bus

    async def stored():
        markers = await bus.js.stream_info("KV_REFLOAT_CLAIMS", "$KV.REFLOAT_CLAIMS.blobs.>")
        objects = await bus.js.stream_info("OBJ_REFLOAT_BLOBS")
        return len(markers.state.subjects or ()), objects.state.messages

    await bus.blobs.put(
        f"check--{int(time.time()) - 2 * blobs._CHECK_SECONDS:08x}-abcdef", "d", b"x"
    )
    source = SOURCE.replace("''", "a" * 300_000)
    async with bus.blobs.for_check() as under_way:
        await bus.blobs.put(under_way, "d", b"x")
        checked, form = await asyncio.gather(
            *(ask(http, "POST", route, json={"source": source}) for route in ("check", "form"))
        )
        assert len(checked["params"]["x"]) == len(form["fields"][0]["text"]) == 300_000
        assert await stored() == (1, 2)
    assert await stored() == (0, 0)


@pytest.fixture
def replayed(monkeypatch):
    """The id of the run, for each time that the gateway applies a run's first event."""
    found, apply = [], Outline.apply

    def counting(self, event, position):
        found.extend([event.run_id] * (event.seq == 1))
        apply(self, event, position)

    monkeypatch.setattr(Outline, "apply", counting)
    return found


async def store_run(bus, run_id, size=0, commits=1):
    journal = Journal(bus, run_id)
    for seq in range(1, commits + 1):
        event = {"type": "RunSubmitted", "run_id": run_id, "run_uid": "u", "source": "a" * size}
        await journal.append([json.dumps(event | {"seq": seq}).encode()])


async def test_the_cache_is_bounded_by_size_and_not_by_count(start, replayed, monkeypatch):
    bus = (await start("gateway")).bus
    monkeypatch.setattr(bus_reader, "_MAX_BYTES", 1_000_000)
    cache, small = BusReader(bus), [f"small-{number}" for number in range(40)]
    for run_id in small:
        await store_run(bus, run_id)
    await store_run(bus, "huge", 500_000, commits=4)
    for run_id in ["huge", *small] * 2:
        await cache.summary(run_id)
    assert replayed == ["huge", *small]

    large = [f"large-{number}" for number in range(4)]
    for run_id in large:
        await store_run(bus, run_id, 400_000)
        await cache.summary(run_id)
    assert list(cache._open) == large[1:]


async def test_other_tasks_get_a_turn_between_the_commits_of_a_replay(start, monkeypatch):
    bus, turns = (await start("gateway")).bus, []
    await store_run(bus, "r", commits=100)
    apply = Outline.apply

    def noting(self, event, position):
        turns.append("commit")
        asyncio.get_running_loop().call_soon(turns.append, "other")
        apply(self, event, position)

    monkeypatch.setattr(Outline, "apply", noting)
    await BusReader(bus).summary("r")
    assert turns == ["commit", "other"] * 100


async def test_polling_a_log_replays_its_run_once(http, refloat, replayed):
    run_id = await refloat.submit("tasks: {t: {script: 'echo one; HOLD'}}")
    await refloat.printed(run_id, "t", "one")
    replayed.clear()
    for _ in range(3):
        assert await ask(http, "GET", f"runs/{run_id}/logs?node=t") == b"one\n"
    assert replayed == [run_id]


async def test_other_tasks_get_turns_while_a_large_run_is_serialised():
    nodes, pieces, turns = [Node(id=f"n[{n}]") for n in range(1050)], [], []
    response = with_long_list({"notes": [], "nodes": []}, nodes)
    async for piece in response.body_iterator:
        pieces.append(piece)
        asyncio.get_running_loop().call_soon(lambda: turns.append(len(pieces)))
    document = json.loads(b"".join(pieces))
    assert document == {"notes": [], "nodes": [node.model_dump() for node in nodes]}
    assert len(set(turns)) > 10


async def test_polling_a_whole_run_replays_it_once(http, refloat, monkeypatch):
    run_id, applied, apply = (
        await refloat.submit("tasks: {t: {script: 'HOLD'}}"),
        [],
        RunProjection.apply,
    )
    await refloat.until(run_id, "NodeStarted")
    monkeypatch.setattr(RunProjection, "apply", lambda p, e: (applied.append(e.seq), apply(p, e)))
    for _ in range(2):
        assert (await ask(http, "GET", f"runs/{run_id}"))["nodes"][0]["state"] == "running"
    (refloat.folder / "gate").touch()
    ended = await refloat.until(run_id, "RunSucceeded")
    assert (await ask(http, "GET", f"runs/{run_id}"))["nodes"][0]["state"] == "succeeded"
    assert applied == list(range(1, ended.seq + 1))
