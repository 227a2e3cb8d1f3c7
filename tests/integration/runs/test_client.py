"""The Python client's inputs, timeouts, prefixes and connection errors."""

import pytest

from refloat import Client, Unreachable
from refloat.bus.run_index import RunIndex
from tests.support.nats import free_port

TRUE = "tasks: {only: {command: ['true']}}"


async def test_two_prefixes_share_a_server_and_nothing_else(start, nats, runner):
    await start()
    await start(prefix="team-b")
    async with Client(nats.url, prefix="team-b") as other:
        await runner.run(TRUE, run_id="mine")
        assert await other.list() == []


async def test_the_client_says_what_is_missing(nats, client):
    with pytest.raises(Unreachable, match="never run on this NATS server"):
        await client.get("any")
    with pytest.raises(Unreachable, match="refloat up"):
        await Client().__aenter__()
    for url in (f"nats://secret@127.0.0.1:{free_port()}", nats.url.replace(nats.token, "secret")):
        with pytest.raises(Unreachable, match="cannot connect") as error:
            await Client(url).__aenter__()
        assert "secret" not in str(error.value)


async def test_the_client_takes_text_and_mappings_and_does_not_wait_for_ever(refloat, tmp_path):
    client = refloat.client
    code = "def f():\n    raise ValueError('no rows')\nf()"
    run = await refloat.wait(
        await client.submit({"tasks": {"t": {"command": ["python3", "-c", code]}}})
    )
    assert run.cause.message == "exited with code 1: ValueError: no rows"
    assert (
        repr(run)
        == f"Run({run.run_id!r}, state='failed', nodes=<1 failed>, cause={run.cause.message!r})"
    )
    run_id = await client.submit("tasks: {t: {command: [sleep, '600']}}")
    with pytest.raises(TimeoutError, match=f"run {run_id} is still"):
        await client.wait(run_id, timeout=0.2)


async def test_a_run_that_changes_while_the_runs_are_listed_is_not_left_out(refloat, monkeypatch):
    run = await refloat.run("tasks: {a: {command: ['true']}}")
    real = RunIndex._get_each

    async def change_first(index, start, end):
        monkeypatch.setattr(RunIndex, "_get_each", real)
        stored = await index.get(run.run_id)
        await index.put(stored.model_copy(update={"seq": stored.seq + 1}))
        return await real(index, start, end)

    monkeypatch.setattr(RunIndex, "_get_each", change_first)
    assert [each.run_id for each in await refloat.client.list()] == [run.run_id]
