"""One suite for both transports: the bus, and HTTPS through a real reverse proxy."""

import asyncio
import os
from contextlib import aclosing

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from refloat import BlockingClient, Client, Unreachable
from refloat.client.http_connection import HttpConnection
from refloat.common.errors import RefloatError
from refloat_cli import follow
from refloat_cli.commands.logs import logs
from refloat_gateway import slow_answers
from tests.support.credentials import certificate
from tests.support.nats import free_port
from tests.support.nginx import nginx
from tests.support.pipelines import Runner, write
from tests.support.proxies import TcpProxy
from tests.support.teams import refusal
from tests.support.waiting import eventually

REFUSAL = '{"error":{"code":"%s","message":"no","may_apply":false},"problems":[]}'
COPIES = """
    params: {data: {type: path}, fail: true}
    tasks:
      copy:
        env: {DATA: "${{ params.data }}"}
        script: cp -R "$DATA/" "$REFLOAT_OUTPUTS/o"
        outputs: {o: path}
      check: {after: [copy], command: [test, "${{ params.fail }}", "=", "false"], retry: 0}
"""
STEPS = """
    import refloat

    @refloat.task
    def add(a: int, b: int) -> int:
        print("adding")
        return a + b

    @refloat.pipeline
    def total() -> int:
        return add(1, 2)
"""


@pytest.fixture(params=["bus", pytest.param("https", marks=pytest.mark.slow)])
async def way(request, team, nats, tmp_path, monkeypatch):
    """Sets the variables with which clients and commands reach the project vision as its admin."""
    monkeypatch.setenv("REFLOAT_PROJECT", "vision")
    if request.param == "bus":
        monkeypatch.setenv("REFLOAT_NATS_URL", nats.url)
        yield
        return
    with nginx(tmp_path / "nginx", port := free_port(), team.url) as cert:
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        monkeypatch.setenv("REFLOAT_URL", f"https://127.0.0.1:{port}")
        monkeypatch.setenv("REFLOAT_TOKEN", token := await team.session("vision-admin"))
        yield
    assert token not in (tmp_path / "nginx/access.log").read_text()


@pytest.fixture
async def user(way, tmp_path):
    async with Client() as client:
        yield Runner(client, tmp_path)


@pytest.mark.slow
async def test_large_data_goes_up_and_comes_down_and_a_failed_run_resumes(user, tmp_path):
    client, files = user.client, {"large": os.urandom(40 * 2**20), "é &?#%": b"odd", "empty": b""}
    (data := tmp_path / "data").mkdir()
    for name, content in files.items():
        (data / name).write_bytes(content)
    assert (await user.run(COPIES, {"data": data}, run_id="r", labels={"k": "v"})).state == "failed"
    forecast = await client.forecast("r", params={"fail": False})
    assert {each.node_id: each.action for each in forecast} == {"copy": "keep", "check": "run"}
    assert await client.retry("r", params={"fail": False}) == 2
    run = await user.wait("r")
    assert (run.state, run.project, run == await client.get("r")) == ("succeeded", "vision", True)
    saved = await client.download("r", "copy", "o", tmp_path / "saved")
    assert {path.name: path.read_bytes() for path in saved.iterdir()} == files
    assert [node.id for node in await client.nodes("r", offset=1)] == [run.nodes[1].id]
    assert [each.run_id for each in await client.list(labels={"k": "v"})] == ["r"]
    assert "cp -R" in await client.source("r")
    assert (await refusal(user.submit("tasks: {t: {sleep: 0s}}", run_id="r")))[0] == "conflict"
    await client.delete("r")
    assert (await refusal(client.get("missing")))[0] == "not_found"


async def test_progress_and_logs_arrive_while_a_task_runs(user):
    run_id = await user.submit("tasks: {t: {script: 'echo first; HOLD; echo last'}}")
    await user.until(run_id, "NodeStarted")
    async with aclosing(user.client.logs(run_id, "t", follow=True)) as log:
        assert await anext(log) == b"first\n"
        (user.folder / "gate").touch()
        assert b"".join([chunk async for chunk in log]) == b"last\n"
    await user.wait(run_id)
    numbers = [event.seq for event in await user.events(run_id)]
    assert numbers == sorted(set(numbers)) and numbers[0] == 1


@pytest.mark.slow
async def test_every_command_works(way, cli, tmp_path):
    def refloat(*args, **options):
        return asyncio.to_thread(cli, *args, **options)

    write(tmp_path, STEPS, "steps.py")
    write(tmp_path, "triggers: [{event: go}]\ntasks: {t: {approval: Go?}}", "asks.yaml")
    await refloat("run", "steps.py", "--id", "r")
    assert "adding" in (await refloat("logs", "r", "add")).out
    assert (await refloat("get", "r", "--json")).json["outputs"] == {"result": 3}
    await refloat("deploy", "asks.yaml")
    await refloat("submit", "asks@1", "--id", "q")

    def blocking():
        with BlockingClient() as client:
            next(event for event in client.events("q") if event.type == "GateReached")
            return client.load("r", None)

    assert await asyncio.to_thread(blocking) == 3
    await refloat("approve", "q", "t")
    await refloat("watch", "q")
    assert (await refloat("token", "create", "two", "--role", "viewer")).out.startswith("refloat.")
    await refloat("token", "revoke", "two")
    entries = (await refloat("audit", "-n", "6", "--json")).json["entries"]
    actions = "submitted deployed submitted approved created revoked"
    assert [each["action"] for each in reversed(entries)] == actions.split()


async def test_a_follower_goes_on_after_its_connection_breaks(team, tmp_path):
    async with TcpProxy("127.0.0.1", int(team.url.rpartition(":")[2])) as proxy:
        team.url = f"http://127.0.0.1:{proxy.port}"
        user, seen = await team.member("vision-runner"), []
        run_id = await user.submit("tasks: {t: {script: 'HOLD'}}")
        async for event in user.client.events(run_id):
            seen.append(event)
            if event.type == "NodeStarted":
                proxy.cut()
                proxy.is_cut = False
                (tmp_path / "gate").touch()
        assert seen == await user.events(run_id)
        assert seen[-1].type == "RunSucceeded"


async def test_a_followed_log_says_that_it_waits_for_the_gateway(
    team, tmp_path, monkeypatch, capfd
):
    monkeypatch.setattr(follow, "_QUIET_SECONDS", 0.05)
    shown = ["", ""]

    def has_shown(text):
        shown[:] = [old + new for old, new in zip(shown, capfd.readouterr(), strict=True)]
        return text in "".join(shown)

    async with TcpProxy("127.0.0.1", int(team.url.rpartition(":")[2])) as proxy:
        team.url = f"http://127.0.0.1:{proxy.port}"
        user = await team.member("vision-runner")
        run_id = await user.submit("tasks: {t: {script: 'echo first; HOLD; echo last'}}")
        await user.until(run_id, "NodeStarted")
        command = asyncio.create_task(logs(user.client._settings, run_id, "t", follow=True))
        await eventually(lambda: has_shown("first"))
        proxy.cut()
        await eventually(lambda: has_shown("Waiting: Refloat does not answer"))
        proxy.is_cut = False
        (tmp_path / "gate").touch()
        assert await command == 0
    assert has_shown("last") and shown[0].count("first") == 1 and "Waiting" not in shown[0]


async def test_a_slow_answer_comes_whole_and_so_does_a_slow_refusal(team, monkeypatch):
    monkeypatch.setattr(slow_answers, "PATIENCE", 0.001)
    user = await team.member("vision-runner")
    assert (await user.run("tasks: {t: {sleep: 0s}}", run_id="r")).state == "succeeded"
    assert (await refusal(user.client.cancel("r")))[0] == "finished"


@pytest.mark.parametrize(
    ("answers", "said"),
    [
        ([(504, ""), (401, REFUSAL % "unauthorized")], "may have been applied"),
        ([(200, "  "), (503, REFUSAL % "unreachable")], "may have been applied"),
        ([(504, ""), (409, REFUSAL % "conflict")], "^no$"),
        ([(302, "")], "which no gateway does"),
    ],
)
async def test_a_command_that_is_sent_again_says_whether_it_may_have_been_applied(answers, said):
    keys = []

    async def answer(request):
        keys.append(request.headers["Idempotency-Key"])
        status, text = answers[len(keys) - 1]
        return web.Response(status=status, text=text)

    async with RawTestServer(answer) as proxy:
        connection = HttpConnection(f"http://127.0.0.1:{proxy.port}", "token", None)
        with pytest.raises(RefloatError, match=said):
            await connection.change("client/RunSubmitted", b"{}")
        await connection.close()
    assert keys == keys[:1] * len(answers)


async def test_the_gateway_serves_tls_itself(team, start, tmp_path, monkeypatch):
    cert, key = certificate(tmp_path, "gateway")
    team.url = (await start("gateway", http_cert=cert, http_key=key)).url
    assert team.url.startswith("https://")
    with pytest.raises(Unreachable, match="SSL_CERT_FILE"):
        await team.member("vision-viewer")
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    assert await (await team.member("vision-viewer")).client.list() == []
