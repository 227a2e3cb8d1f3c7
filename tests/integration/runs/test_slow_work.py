"""A command, a compile, a proposal or a transfer that is slow holds up no other run."""

import asyncio
import json
import threading
from dataclasses import replace

import pytest

from refloat.bus import blobs
from refloat.bus.connection import Bus
from refloat.bus.topology import Topology
from refloat.protocol.events import RunSubmitted
from refloat.protocol.internal import CompileRequest
from refloat.service.doctor import dead_letters
from refloat_compiler import service as compiler
from refloat_executor.storage.content import ContentStore
from refloat_tuner import service as tuner
from tests.support.waiting import TIMEOUT, eventually

pytestmark = pytest.mark.slow

TRUE = "tasks: {only: {command: ['true']}}"
SEARCH = """
tasks:
  tune:
    search: {space: {x: [1, 2]}, minimize: loss, trials: 1, algorithm: grid}
    script: echo loss=1
"""
ACK_WAIT = 0.6


@pytest.fixture
def short_ack_waits(monkeypatch):
    create = Topology.__init__

    def create_and_shorten(self, prefix):
        create(self, prefix)
        for name in ("commands", "compile", "proposals"):
            setattr(self, name, replace(getattr(self, name), ack_wait=ACK_WAIT))

    monkeypatch.setattr(Topology, "__init__", create_and_shorten)


class Gate:
    """Blocks the threads that call a function for a run whose id begins with `slow`."""

    def __init__(self, monkeypatch):
        self.calls, self.open, self._monkeypatch = [], threading.Event(), monkeypatch

    def block(self, owner, name, run_of):
        function = getattr(owner, name)

        def blocked(*arguments):
            if "slow" in (run := run_of(*arguments)):
                self.calls.append(run)
                self.open.wait(TIMEOUT)
            return function(*arguments)

        self._monkeypatch.setattr(owner, name, blocked)


@pytest.fixture
def gate(monkeypatch):
    gate = Gate(monkeypatch)
    yield gate
    gate.open.set()


@pytest.mark.parametrize(
    ("module", "name", "source"),
    [(compiler, "_compile", TRUE), (tuner, "answer", SEARCH)],
    ids=["compile", "proposal"],
)
async def test_a_slow_request_delays_no_other_and_is_not_repeated(
    short_ack_waits, refloat, gate, module, name, source
):
    gate.block(module, name, lambda request, *_: request.run_id)
    await refloat.submit(source, run_id="slow")
    await eventually(lambda: gate.calls)
    assert (await refloat.run(source)).state == "succeeded"
    await asyncio.sleep(2 * ACK_WAIT)
    assert (gate.calls, (await refloat.client.get("slow")).finished) == (["slow"], False)
    gate.open.set()
    assert (await refloat.wait("slow")).state == "succeeded"


async def test_a_slow_check_delays_no_other(start, gate):
    bus = (await start("compiler")).bus
    gate.block(compiler, "_compile", lambda request, _: request.run_id)

    async def check(run_id):
        request = CompileRequest(run_id=run_id, submission=RunSubmitted(run_id=run_id, source=TRUE))
        reply = await bus.nc.request(
            bus.topology.check_requests, await bus.encode(request), TIMEOUT
        )
        return (await bus.decode(reply.data)).problems

    slow = asyncio.create_task(check("slow"))
    await eventually(lambda: gate.calls)
    assert (await check("quick"), slow.done()) == ([], False)
    gate.open.set()
    assert await slow == []


async def test_slow_transfers_leave_threads_for_other_attempts(start, runner, gate):
    count = 33  # Python's own pool never has more than 32 threads.
    await start(slots=count + 1)
    gate.block(ContentStore, "put", lambda _, tree, owner, *rest: owner)
    task = {"script": 'echo > "$REFLOAT_OUTPUTS/o"', "outputs": {"o": "path"}}
    await runner.submit({"tasks": {"a": task | {"for_each": list(range(count))}}}, run_id="slow")
    await eventually(lambda: len(gate.calls) == count)
    assert (await runner.run({"tasks": {"a": task}})).state == "succeeded"
    gate.open.set()
    assert (await runner.wait("slow")).state == "succeeded"


async def large_submission(bus):
    """Returns the envelope of a submission of the run `large`, and the subject of its chunks."""
    source = f"{TRUE}\n# {'x' * 400_000}"
    envelope = await bus.encode(RunSubmitted(run_id="large", source=source, command_id="first"))
    store = await bus.js.object_store(bus.topology.blobs_bucket)
    info = await store.get_info(json.loads(envelope)["stored"])
    return envelope, f"$O.{info.bucket}.C.{info.nuid}"


async def submit_and_cancel(bus, envelope):
    """Publishes both commands without waiting, and returns a subscription to each one's reply."""
    replies = await bus.nc.subscribe("refloat.replies.first")
    second = await bus.nc.subscribe("refloat.replies.second")
    cancel = {"type": "RunCancelRequested", "run_id": "large", "command_id": "second"}
    await bus.js.publish("refloat.commands.RunSubmitted", envelope)
    await bus.js.publish("refloat.commands.RunCancelRequested", json.dumps(cancel).encode())
    return replies, second


async def reply(subscription):
    return json.loads((await subscription.next_msg(TIMEOUT)).data)


@pytest.mark.parametrize(
    ("kept", "added", "phrase"),
    [(0, 0, "has lost"), (2, 0, "has lost"), (3, 1, "is damaged")],
    ids=["all chunks lost", "some chunks lost", "a chunk changed"],
)
async def test_a_command_whose_blob_is_damaged_is_refused(start, kept, added, phrase):
    bus = (await start("scheduler")).bus
    envelope, chunks = await large_submission(bus)
    await bus.js.purge_stream("OBJ_REFLOAT_BLOBS", subject=chunks, keep=kept or None)
    for _ in range(added):
        await bus.js.publish(chunks, b"other data")
    first, second = await submit_and_cancel(bus, envelope)
    refusal = await reply(first)
    assert (refusal["code"], phrase in refusal["message"]) == ("invalid", True)
    assert (await reply(second))["code"] == "not_found"
    assert (await dead_letters(bus, 0))[0] == 1


async def test_a_slow_command_delays_only_its_own_run(short_ack_waits, refloat, monkeypatch):
    bus, fetch, reads, arrives = refloat.client._bus, Bus.fetch_blob, [], asyncio.Event()

    async def fetch_slowly(self, name):
        reads.append(name)
        await arrives.wait()
        return await fetch(self, name)

    monkeypatch.setattr(Bus, "fetch_blob", fetch_slowly)
    envelope, _ = await large_submission(bus)
    first, second = await submit_and_cancel(bus, envelope)
    assert (await refloat.run(TRUE)).state == "succeeded"
    assert (len(reads), second.pending_msgs) == (1, 0)
    arrives.set()
    assert [(await reply(each))["type"] for each in (first, second)] == ["CommandAccepted"] * 2


async def test_a_command_that_never_arrives_is_refused_and_so_is_its_copy(start, monkeypatch):
    bus = (await start("scheduler")).bus
    envelope, _ = await large_submission(bus)

    async def time_out(*_):
        raise TimeoutError

    with monkeypatch.context() as patch:
        patch.setattr(blobs.BlobStore, "get", time_out)
        first, _ = await submit_and_cancel(bus, envelope)
        assert "cannot be read" in (await reply(first))["message"]
    assert (await dead_letters(bus, 0))[0] == 1
    await bus.js.publish("refloat.commands.RunSubmitted", envelope)
    assert (await reply(first))["type"] == "CommandRefused"
