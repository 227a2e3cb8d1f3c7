"""What a program that has only NATS sends: commands in any state of repair, and reads."""

import hashlib
import json

import pytest
from nats.js.errors import ObjectNotFoundError

from tests.support.contracts import fits
from tests.support.waiting import TIMEOUT, eventually


async def send(nc, data, command_id="c1", kind="RunSubmitted"):
    replies = await nc.subscribe(f"refloat.replies.{command_id}", max_msgs=1)
    await nc.jetstream().publish(f"refloat.commands.{kind}", data)
    return json.loads((await replies.next_msg(TIMEOUT)).data)


async def test_every_command_whose_id_can_be_found_is_answered(refloat):
    start = b'{"type": "RunSubmitted", "run_id": "r", "command_id": "c1", '
    broken = [
        start + b'"source": "\\ud83d"}',
        start + b'"source": "\xff"}',
        start + b'"params": {"a": NaN}}',
        start + b'"source": "cut sho',
        start + b'"params": ' + b"[" * 5000 + b"]" * 5000 + b"}",
        b'{"params": {"command_id": "other", "a": NaN}, "run_id": "\\ud83d", "command_id": "c1"}',
        start.replace(b'"r"', b'"s"') + b'"stored": "' + b"x" * 10_000 + b'"}',
    ]
    nc = refloat.client._bus.nc
    for data in broken:
        assert (await send(nc, data))["code"] == "invalid", data[:100]
    for given in (7, "a.b"):
        command = {"type": "RunSubmitted", "run_id": "r", "source": "", "command_id": given}
        assert "command_id" in (await send(nc, json.dumps(command).encode(), given))["message"]


@pytest.mark.parametrize("name", ["my command.json", "*/>", "r/mine"])
async def test_a_stored_command_goes_with_its_run_or_its_refusal(refloat, name):
    bus = refloat.client._bus
    store = await bus.js.object_store("REFLOAT_BLOBS")
    other = await refloat.run({"params": {"p": "x" * 300_000}, "tasks": {"t": {"script": "exit"}}})
    before = (await store.status()).size

    async def send_stored(command_id, **fields):
        whole = {"type": "RunSubmitted", "run_id": "r", "command_id": command_id} | fields
        await store.put(name, json.dumps(whole).encode())
        envelope = {"type": whole["type"], "run_id": "r", "stored": name}
        return await send(bus.nc, json.dumps(envelope).encode(), command_id, whole["type"])

    assert (await send_stored("c1"))["code"] == "invalid"
    assert (await store.status()).size == before
    assert (await send_stored("c2", type="RunRetryRequested"))["code"] == "not_found"
    assert (await store.status()).size == before
    assert (await send_stored("c3", source="tasks: {t: {script: exit}}"))["epoch"] == 1
    await refloat.wait("r")
    await refloat.client.delete("r")
    with pytest.raises(ObjectNotFoundError):
        await store.get_info(name)
    assert (await store.status()).size == before
    assert (await refloat.client.get(other.run_id)).params == other.params


async def test_a_command_cannot_have_another_runs_blob_removed(refloat):
    bus = refloat.client._bus
    await refloat.run(
        {"params": {"p": "x" * 300_000}, "tasks": {"t": {"script": "exit"}}}, run_id="a"
    )
    first = json.loads((await bus.js.get_msg("REFLOAT_JOURNAL", 1)).data)["events"][0]
    envelope = {"type": "RunCancelRequested", "run_id": "b", "stored": first["stored"]}
    await bus.js.publish("refloat.commands.RunCancelRequested", json.dumps(envelope).encode())

    async def is_set_aside():
        return (await bus.js.stream_info("REFLOAT_DEAD")).state.messages

    await eventually(is_set_aside)
    await refloat.run("tasks: {t: {script: exit}}")
    assert await bus.blobs.get(first["stored"])


async def test_large_events_fit_the_schema_and_a_loop_tells_its_size(refloat):
    live = await refloat.client._bus.nc.subscribe("refloat.status.r.*")
    write = """python3 -c 'print(list(range(60000)))' > "$REFLOAT_OUTPUTS/o\""""
    tasks = {
        "t": {"script": write, "outputs": {"o": "list"}},
        "loop": {"for_each": ["a" * 20_000, "b"], "script": "exit"},
    }
    await refloat.run({"tasks": tasks, "outputs": {"o": "${{ tasks.t.outputs.o }}"}}, run_id="r")
    seen = {}
    while "RunSucceeded" not in seen:
        message = await live.next_msg(TIMEOUT)
        assert fits(message.subject, message.data)
        event = json.loads(message.data)
        seen[event["type"], event.get("node_id")] = seen[event["type"]] = event
    assert "stored" in seen["RunSucceeded"]
    assert "outputs" not in seen["NodeSucceeded", "t"]
    assert seen["NodeExpanded"]["size"] == 2
    del seen["RunSucceeded"]["stored"]
    assert not fits("refloat.status.r.RunSucceeded", json.dumps(seen["RunSucceeded"]))


async def read(nc, what, **request):
    """Returns all the bytes, the last reply's headers, and the number of pieces."""
    data, pieces = b"", 0
    while True:
        body = json.dumps(request | {"offset": len(data)}).encode()
        reply = await nc.request(f"refloat.read.{what}", body, TIMEOUT)
        if "Refloat-Error" in reply.headers or not reply.data:
            return data + reply.data, reply.headers, pieces
        data, pieces = data + reply.data, pieces + 1


async def test_logs_and_outputs_are_read_in_pieces(refloat):
    nc = refloat.client._bus.nc
    await refloat.submit(
        """
        tasks:
          make:
            script: |
              seq 200000; cd "$REFLOAT_OUTPUTS"; seq 200000 > file; echo 5 > n
              mkdir -p folder/in; echo inner > 'folder/in/a b'; HOLD
            outputs: {file: path, folder: path, n: int}
        outputs: {pair: ["${{ tasks.make.outputs.n }}", x]}
        """,
        run_id="r",
    )
    await refloat.held()
    await refloat.printed("r", "make", "200000")
    about, numbers = (
        {"run_id": "r", "node_id": "make"},
        "".join(f"{n}\n" for n in range(1, 200_001)).encode(),
    )
    data, headers, pieces = await read(nc, "log", **about)
    assert (data, headers["Refloat-Finished"], pieces > 1) == (numbers, "false", True)
    assert b"it is running" in (await read(nc, "output", **about, output="n"))[0]
    (refloat.folder / "gate").touch()
    await refloat.wait("r")
    assert (await read(nc, "log", **about))[1]["Refloat-Finished"] == "true"
    data, headers, pieces = await read(nc, "output", **about, output="file")
    assert (data, headers["Refloat-Size"], pieces > 1) == (numbers, str(len(numbers)), True)
    assert headers["Refloat-Digest"] == hashlib.sha256(numbers).hexdigest()
    data, headers, _ = await read(nc, "output", **about, output="folder")
    listed = [(each["name"], each["size"]) for each in json.loads(data)]
    assert (headers["Refloat-Kind"], listed) == ("folder", [("in", None), ("in/a b", 6)])
    assert (await read(nc, "output", **about, output="folder", file="in/a b"))[0] == b"inner\n"
    assert (await read(nc, "output", run_id="r", output="pair"))[0] == b'[5, "x"]'
    for what, request, code, said in (
        ("log", {"run_id": "other", "node_id": "make"}, "not_found", b"no run"),
        ("log", about | {"node_id": "mak"}, "not_found", b"Did you mean 'make'"),
        ("log", about | {"ofset": 1}, "invalid", b"ofset"),
        ("output", about | {"output": "folder", "file": "../file"}, "not_found", b"has no file"),
        ("logs", about, "invalid", b"`log` or `output`"),
    ):
        data, headers, _ = await read(nc, what, **request)
        assert (headers["Refloat-Error"], said in data) == (code, True), data


async def test_an_id_that_is_used_again_is_answered_and_not_taken_for_done(refloat):
    nc = refloat.client._bus.nc

    async def command(kind, command_id, **fields):
        fields |= {"type": kind, "run_id": "r", "command_id": command_id}
        return await send(nc, json.dumps(fields).encode(), command_id, kind)

    await command(
        "RunSubmitted", "x", source="params: {n: 1}\ntasks: {t: {script: exit 1, retry: 0}}"
    )
    await refloat.wait("r")
    assert (await command("RunDeleteRequested", "x"))["code"] == "conflict"
    for _ in range(2):
        assert (await command("RunRetryRequested", "q", params={"n": 2}, dry_run=True))["forecast"]
    assert (await command("RunRetryRequested", "q", params={"n": 2}))["epoch"] == 2
