"""The client sends a command once, and says truthfully what became of one that got no reply."""

import asyncio
import json

import pytest

from refloat import Refused, Unreachable
from refloat.bus import command_replies
from refloat.client import sending
from refloat.protocol.events import CommandRefused, RunCancelRequested, RunRetryRequested
from tests.support.waiting import eventually

TRUE = "tasks: {t: {command: ['true']}}"


@pytest.fixture
async def bus(start, client, monkeypatch):
    """The client's connection to an installation that has no scheduler."""
    await start("compiler")
    monkeypatch.setattr(sending, "_LOOK_INTERVAL", 0.01)
    return client._bus


async def queued(bus):
    return (await bus.js.stream_info("REFLOAT_COMMANDS")).state.messages


async def test_a_stored_command_is_not_sent_again(bus, client, start, monkeypatch):
    monkeypatch.setattr(sending, "_TIMEOUT", 0.1)
    monkeypatch.setattr(sending, "_RESUME_TIMEOUT", 0.1)
    with pytest.raises(Unreachable, match="run r may have been applied, or may still be"):
        await client.submit(TRUE, run_id="r")
    with pytest.raises(Unreachable, match="changed nothing"):
        await sending.send_command(bus, RunRetryRequested(run_id="r", dry_run=True))
    assert await queued(bus) == 2
    await start("scheduler")
    await eventually(client.list)


async def test_a_command_whose_ack_is_lost_is_stored_once(bus, client, monkeypatch):
    monkeypatch.setattr(sending, "_TIMEOUT", 0)
    publish = bus.js.publish

    async def lose_ack(*args, **options):
        await publish(*args, **options)
        raise TimeoutError

    monkeypatch.setattr(bus.js, "publish", lose_ack)
    with pytest.raises(Unreachable, match="may still be"):
        await client.cancel("r")
    assert await queued(bus) == 1


async def test_a_command_that_no_stream_took_is_said_to_change_nothing(client):
    with pytest.raises(Unreachable, match="changed nothing"):
        await client.cancel("r")


async def test_a_reply_that_a_reconnect_may_have_lost_is_asked_for_again(bus, client):
    async def has(count):
        return await queued(bus) == count

    command = RunCancelRequested(run_id="r", command_id="c")
    sent = asyncio.create_task(sending.send_command(bus, command))
    await eventually(lambda: has(1))
    await bus.nc.force_reconnect()
    await eventually(lambda: bus.reconnects and has(2))
    # This is what a scheduler leaves if it dies between recording a refusal and sending it.
    refusal = CommandRefused(run_id="r", command_id="c", code="finished", message="it has ended")
    await command_replies.store_reply(bus, refusal)
    with pytest.raises(Refused, match="it has ended"):
        await sent
    assert await has(2)


async def test_large_params_are_refused_from_python_and_over_nats(refloat):
    bus, params = refloat.client._bus, {"x": [0] * 3_000_000}
    with pytest.raises(Refused, match="may have 4 MiB"):
        await refloat.submit(TRUE, params)
    envelope = {"type": "RunSubmitted", "run_id": "r", "command_id": "c"}
    whole = json.dumps(envelope | {"source": TRUE, "params": params}).encode()
    envelope["stored"] = await bus.blobs.put("r", "command", whole)
    replies = await bus.nc.subscribe("refloat.replies.c")
    await bus.js.publish("refloat.commands.RunSubmitted", json.dumps(envelope).encode())
    assert "may have 4 MiB" in json.loads((await replies.next_msg(60)).data)["message"]


async def test_a_long_forecast_leaves_no_blob(refloat, monkeypatch):
    run, js = await refloat.run("tasks: {t: {command: ['false']}}"), refloat.client._bus.js
    encode = type(refloat.client._bus).encode

    async def lengthen(self, message):
        if getattr(message, "forecast", None):
            message.forecast *= 10_000
        return await encode(self, message)

    monkeypatch.setattr(type(refloat.client._bus), "encode", lengthen)
    assert len(await refloat.client.forecast(run.run_id)) == 10_000
    assert (await js.stream_info("OBJ_REFLOAT_BLOBS")).state.messages == 0
