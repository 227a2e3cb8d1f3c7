"""Migrating from the first stored format, and the refusals when two formats meet."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest

from refloat import Client, Refused
from refloat.bus.connect import connect
from refloat.bus.journal import Journal
from refloat.bus.stored_format import stored_format
from refloat.bus.streams import provision
from refloat.config.settings import load_settings
from refloat.plan.nesting import every_node
from refloat.protocol import internal
from refloat.protocol.events import FORMAT_VERSION
from refloat_cli.embedded.server import Server
from tests.compatibility.old_home import STATES

TRUE = "tasks: {t: {command: ['true']}}"


async def journals(bus):
    return {run: [e async for commit in Journal(bus, run).read() for e in commit] for run in STATES}


@pytest.mark.slow
async def test_a_migration_that_is_cut_short_or_made_twice_at_once_loses_nothing(old_home, cli):
    async with AsyncExitStack() as stack:
        settings = load_settings()
        url = stack.enter_context(Server(settings)).endpoint.url

        async def connected():
            bus = await connect(settings.model_copy(update={"nats_url": url}), migrating=True)
            stack.push_async_callback(bus.nc.close)
            return bus

        with pytest.raises(Refused, match=r"stores format 1, .* Upgrade the services"):
            await Client(url).__aenter__()
        before = await journals(reader := await connected())

        for writes in (1, 30, 60):
            bus = await connected()
            post, left = bus.post, [writes]

            async def failing(*args, bus=bus, post=post, left=left, **options):
                left[0] -= 1
                if left[0] < 0:
                    await bus.nc.close()
                return await post(*args, **options)

            bus.post = failing
            with pytest.raises(Exception, match="closed"):
                await provision(bus)
            assert await stored_format(reader) == 1
        await asyncio.gather(provision(await connected()), provision(await connected()))

        after = await journals(reader)
        assert await stored_format(reader) == FORMAT_VERSION
        for run, events in after.items():
            assert [(e.seq, e.type, e.time) for e in events] == [
                (e.seq, e.type, e.time) for e in before[run]
            ]
            assert {event.version for event in events} == {FORMAT_VERSION}
            plan = next((e.plan for e in events if isinstance(e, internal.RunCompiled)), None)
            nodes = every_node(plan) if plan else ()
            isolated = {node.body.isolated for node in nodes if node.body.kind == "task"}
            assert isolated <= {run.startswith(("kfp", "argo", "katib"))}, run
    assert await asyncio.to_thread(old_home.differences, cli, ["failed", "kfp", "orphan"]) == []
    assert "newer Refloat" in old_home.old_cli("get", "failed", code=2).err


@pytest.mark.slow
def test_nothing_is_migrated_while_the_release_is_running(old_home, cli):
    old_home.old_cli.start("up").ready()
    assert "older Refloat" in cli("list", code=3).err
    assert json.loads(old_home.old_cli("get", "failed", "--json").out)["state"] == "failed"


async def test_a_later_format_is_refused_by_clients_and_services(start, runner, nats):
    await start()
    await runner.run(TRUE)
    await runner.client._bus.put("REFLOAT_CLAIMS", "format", b"%d" % (FORMAT_VERSION + 1))
    for connecting in (Client(nats.url).__aenter__, lambda: start("retry")):
        with pytest.raises(Refused, match="Upgrade Refloat here") as refusal:
            await connecting()
        assert refusal.value.code == "wrong_format"


async def test_a_journal_that_cannot_be_read_does_not_hold_the_migration_up(start, runner):
    await start("retry")
    bus = runner.client._bus
    await bus.js.purge_stream("KV_REFLOAT_CLAIMS", subject="$KV.REFLOAT_CLAIMS.format")
    for run_id, last in (("damaged", "RunFinished"), ("half-deleted", "RunDeleteRequested")):
        events = [{"version": 1, "stored": f"{run_id}/gone"}, {"version": 1, "type": last}]
        await bus.js.publish(bus.topology.journal(run_id), json.dumps({"events": events}).encode())

    await provision(bus)

    assert await stored_format(bus) == FORMAT_VERSION
    assert await Journal(bus, "damaged").end()
    assert not await Journal(bus, "half-deleted").end()


async def test_a_service_of_the_first_format_holds_the_migration_up(start, runner):
    await start("retry")
    bus = runner.client._bus
    await bus.js.purge_stream("KV_REFLOAT_CLAIMS", subject="$KV.REFLOAT_CLAIMS.format")

    async def answer(message):
        await message.respond(b'{"role": "tuner", "id": "1", "host": "h", "version": "0.1.0"}')

    old = await bus.nc.subscribe("refloat.services.tuner", cb=answer)
    await bus.nc.flush()
    with pytest.raises(Refused, match=r"older Refloat are still running: tuner\."):
        await start("compiler")
    await old.unsubscribe()
    await start("compiler")
    assert await stored_format(bus) == FORMAT_VERSION
