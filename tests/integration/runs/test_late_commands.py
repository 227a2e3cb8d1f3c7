"""A duplicate of a command, or a purge, that arrives late does no harm to a newer run."""

import json

from refloat.bus.run_index import RunIndex
from refloat_scheduler.deletion import purge
from tests.support.pipelines import write

TRUE = "tasks: {t: {command: ['true']}}"


async def answer(bus, kind, command_id, **fields):
    """Sends a command about the run `r`, and returns "accepted" or the code of its refusal."""
    replies = await bus.nc.subscribe(f"refloat.replies.{command_id}")
    command = {"type": kind, "run_id": "r", "command_id": command_id, **fields}
    await bus.js.publish(f"refloat.commands.{kind}", json.dumps(command).encode())
    reply = json.loads((await replies.next_msg(60)).data)
    await replies.unsubscribe()
    return reply.get("code", "accepted")


async def test_a_copy_of_a_command_gets_the_first_answer_and_changes_nothing(refloat):
    bus, client = refloat.client._bus, refloat.client
    await refloat.submit("tasks: {t: {command: [sleep, '600']}}", run_id="r")
    assert await answer(bus, "RunDeleteRequested", "early") == "not_finished"
    await client.cancel("r")
    await refloat.wait("r")
    assert await answer(bus, "RunDeleteRequested", "early") == "not_finished"
    assert (await client.get("r")).state == "cancelled"

    assert await answer(bus, "RunDeleteRequested", "in-time") == "accepted"
    await refloat.run(TRUE, run_id="r")
    assert await answer(bus, "RunDeleteRequested", "in-time") == "accepted"
    assert (await client.get("r")).state == "succeeded"


async def test_a_late_purge_spares_a_new_run_of_the_same_id(refloat, tmp_path):
    bus, client = refloat.client._bus, refloat.client
    write(tmp_path, "text", "note")
    source = "{params: {big: ''}, files: [note], tasks: {t: {script: cat note; test $REFLOAT_ATTEMPT = 2}}}"
    await refloat.run(source, {"big": "x" * 300_000}, run_id="r")
    deleted = await RunIndex(bus).get("r")
    await client.delete("r")
    await refloat.run(source, {"big": "x" * 300_000}, run_id="r")
    await purge(bus, deleted)
    assert [run.run_id for run in await client.list()] == ["r"]
    await client.retry("r")
    assert (await refloat.wait("r")).state == "succeeded"
