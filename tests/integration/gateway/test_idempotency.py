"""A request with an Idempotency-Key applies once, and an unanswered one says if it may apply."""

import asyncio
import json

import aiohttp
import pytest

from refloat.client import sending
from tests.support.http import ask
from tests.support.pipelines import HOLD, lines, write

pytestmark = pytest.mark.slow

FAILING = {"source": "tasks: {t: {script: 'echo x >> $SCRATCH/ran; false'}}"}


def key(text):
    return {"Idempotency-Key": text}


@pytest.fixture
async def other(gateway, start):
    """A session with a second replica of the gateway."""
    replica = await start("gateway", http_port=0)
    headers = {"Authorization": f"Bearer {replica.token}"}
    async with aiohttp.ClientSession(f"{replica.url}/api/v1/", headers=headers) as session:
        yield session


async def test_each_command_applies_once_whichever_replica_gets_it(http, other, refloat, tmp_path):
    async def both(method, path, status, name, **options):
        asked = (ask(s, method, path, status, headers=key(name), **options) for s in (http, other))
        return await asyncio.gather(*asked)

    first, second = await both("POST", "runs", 201, "submit", json=FAILING)
    assert first["run_id"] == second["run_id"]
    path = f"runs/{first['run_id']}"
    await refloat.wait(first["run_id"])
    await ask(http, "POST", f"{path}/retry", json={"dry_run": True}, headers=key("retry"))
    for _ in range(2):
        assert [r["epoch"] for r in await both("POST", f"{path}/retry", 200, "retry")] == [2, 2]
        await refloat.wait(first["run_id"])
    await both("DELETE", path, 204, "delete")
    await both("POST", "runs", 404, "submit", json=FAILING)
    assert (await refloat.client.list(), lines(tmp_path / "ran")) == ([], ["x", "x"])

    await refloat.run("tasks: {t: {command: [echo]}}", run_id=first["run_id"])
    await both("DELETE", path, 204, "delete")
    assert (await ask(http, "GET", path))["state"] == "succeeded"


async def test_a_key_is_refused_for_any_other_request(http, other, refloat):
    async def submit(session, number):
        body = FAILING | {"source": f"{FAILING['source']} # {number}"}
        async with session.post("runs", json=body, headers=key("k")) as reply:
            return reply.status

    assert sorted(await asyncio.gather(submit(http, 1), submit(other, 2))) == [201, 422]
    [run] = await refloat.client.list()
    refusal = await ask(http, "DELETE", f"runs/{run.run_id}", 422, headers=key("k"))
    assert refusal["error"]["code"] == "key_reused"
    refusal = await ask(http, "POST", "runs", 400, json=FAILING, headers=key(""))
    assert "Idempotency-Key" in refusal["error"]["message"]


async def test_a_repeated_cancel_spares_finally(http, refloat, tmp_path):
    source = {"tasks": {"t": {"script": HOLD}}, "finally": {"tidy": {"script": HOLD}}}
    await ask(http, "POST", "runs", 201, json={"source": json.dumps(source), "run_id": "r"})
    for count in (1, 2):
        await refloat.held(count)
        await ask(http, "POST", "runs/r/cancel", 204, headers=key("k"))
    (tmp_path / "gate").touch()
    assert (await refloat.wait("r")).node("tidy").state == "succeeded"


async def test_a_repeated_retry_is_answered_although_files_have_changed(http, refloat, tmp_path):
    await refloat.run(write(tmp_path, FAILING["source"]), run_id="r")
    await ask(http, "POST", "runs/r/retry", headers=key("k"))
    write(tmp_path, FAILING["source"] + " # changed")
    assert (await ask(http, "POST", "runs/r/retry", headers=key("k")))["epoch"] == 2
    assert (await ask(http, "POST", "runs/r/retry", 409))["error"]["code"] == "changed"


async def test_a_late_repeat_on_a_kfp_route_undoes_nothing(http, gateway, refloat):
    await refloat.run(FAILING["source"], run_id="r")
    run = f"{gateway.url}/apis/v2beta1/runs/r"
    for verb in ("retry", "archive", "unarchive", "archive", "retry"):
        await ask(http, "POST", f"{run}:{verb}", headers=key(verb))
        assert (await refloat.wait("r")).epoch == 2
    assert (await ask(http, "GET", run))["storage_state"] == "AVAILABLE"
    for _ in range(2):
        await ask(http, "DELETE", run, headers=key("delete"))


async def test_an_unanswered_submission_applies_once_after_a_restart(start, runner, monkeypatch):
    async def submit(status):
        gateway = await start("gateway")
        headers = {"Authorization": f"Bearer {gateway.token}"} | key("k")
        async with aiohttp.ClientSession(f"{gateway.url}/api/v1/", headers=headers) as http:
            return await ask(http, "POST", "runs", status, json=FAILING)

    with monkeypatch.context() as patch:
        patch.setattr(sending, "_TIMEOUT", 0)
        error = (await submit(503))["error"]
    assert (error["code"], error["may_apply"]) == ("unreachable", True)
    await start.stop()
    await start()
    run_id = (await submit(201))["run_id"]
    assert run_id in error["message"]
    await runner.wait(run_id)
    assert [run.run_id for run in await runner.client.list()] == [run_id]
