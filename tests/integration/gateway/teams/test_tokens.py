"""API tokens, and what happens to those who fail to sign in."""

import asyncio
import re
from contextlib import aclosing

import aiohttp
import pytest
import structlog

from refloat import Client, Refused
from refloat.client.asynchronous import transport_of
from refloat_gateway.auth.failures import MOST
from tests.support.http import ask
from tests.support.teams import refusal
from tests.support.waiting import TIMEOUT, eventually


async def test_a_token_is_shown_once_and_is_neither_stored_nor_logged(team, tmp_path):
    admin = await team.http(await team.session("vision-admin"))
    with structlog.testing.capture_logs() as logged:
        created = await ask(admin, "POST", "tokens", 201, json={"name": "ci", "role": "runner"})
        secret = created.pop("token")
        run = await (await team.runner(secret)).run("tasks: {t: {sleep: 0s}}")
        await ask(await team.http(f"{secret[:-1]}x"), "GET", "runs", 401)
    assert (run.state, run.project, run.submitted_by) == ("succeeded", "vision", "token:ci")
    assert await ask(admin, "GET", "tokens") == {"tokens": [created]}
    await ask(admin, "POST", "tokens", 409, json={"name": "ci", "role": "viewer"})

    random = secret.rpartition(".")[2][:-1]
    assert "a sign-in failed" in str(logged) and random not in str(logged)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"secrets.vision.ci" in stored and random.encode() not in stored


async def test_a_token_has_only_its_own_role_and_none_of_everybodys(team):
    team.config["projects"]["audio"]["roles"]["viewer"] = ["*"]
    team.save()
    http = await team.http(await team.token("ci", "runner"))
    assert (await ask(http, "GET", "me"))["projects"] == {"vision": ["runner", "viewer"]}
    await ask(http, "GET", "runs?project=audio", 403)
    await ask(http, "POST", "auth/confirm", 403, json={"code": "AAAA-AAAA-AAAA-AAAA"})


async def test_a_token_expires_and_cannot_make_another(team):
    lasting = await team.http(await team.token("day", "admin", expires="1d"))
    await ask(lasting, "POST", "tokens", 403, json={"name": "next", "role": "admin"})
    brief = await team.token("brief", "viewer", expires="1s")

    async def has_expired():
        return await team.access.identity_named("vision", "token:brief") is None

    await eventually(has_expired)
    await ask(await team.http(brief), "GET", "runs", 401)


async def test_revoking_a_token_ends_its_open_streams_and_its_download_links(team):
    secret = await team.token("ci", "runner")
    program, http = await team.runner(secret), await team.http(secret)
    await program.until(await program.submit("tasks: {t: {sleep: 1h}}", run_id="r"), "GateReached")
    ticket = await ask(http, "POST", "tickets", params={"target": "/api/v1/runs/r/source"})
    link, anonymous = f"runs/r/source?ticket={ticket}", await team.http(None)
    await ask(anonymous, "GET", link)

    admin = await team.member("vision-admin")
    async with (
        asyncio.timeout(TIMEOUT),
        http.get("runs/r/events") as stream,
        aclosing(program.client.events("r")) as events,
    ):
        while (await anext(events)).type != "GateReached":
            pass
        await ask(await team.http(await team.session("vision-admin")), "DELETE", "tokens/ci", 204)
        await ask(http, "GET", "runs", 401)
        await ask(anonymous, "GET", link, 401)
        with pytest.raises(aiohttp.ClientPayloadError):
            await stream.read()
        with pytest.raises(Refused, match="revoked"):
            await anext(events)
    assert (await admin.client.summary("r")).state == "running"


async def test_a_request_whose_body_comes_after_a_revocation_is_refused(team):
    http, admin = (
        await team.http(await team.token("ci", "runner")),
        await team.member("vision-admin"),
    )

    async def late_body():
        yield b'{"source": '
        await ask(http, "GET", "me")
        await team.access.revoke_token("vision", "ci", "the test")
        await asyncio.sleep(0.1)  # One check covers a twentieth of a second.
        yield b'"tasks: {t: {sleep: 0s}}"}'

    headers = {"Content-Type": "application/json"}
    await ask(http, "POST", "runs", 401, data=late_body(), headers=headers)
    assert await admin.client.list() == []


async def test_a_session_ends_with_its_provider_or_at_an_admins_wish(team):
    first, second = [await team.http(await team.session("vision-viewer", name=n)) for n in "ab"]
    await transport_of((await team.member("platform")).client).sign_out("a")
    await ask(first, "GET", "runs", 401)
    await ask(second, "GET", "runs")
    team.config["auth"]["oidc"]["issuer"] += "/another"
    team.save()
    await ask(second, "GET", "runs", 401)


def test_a_token_without_a_gateway_does_not_run_anything_here(monkeypatch):
    monkeypatch.setenv("REFLOAT_TOKEN", "meant-for-a-gateway")
    with pytest.raises(Refused, match="Set REFLOAT_URL"):
        Client()


async def test_a_task_inherits_no_token(start, runner, monkeypatch):
    for name in ("TOKEN", "HTTP_TOKEN", "OIDC_SECRET"):
        monkeypatch.setenv(f"REFLOAT_{name}", "a-long-secret")
    await start()
    printed = await runner.log(await runner.run("tasks: {t: {script: env}}"), "t")
    assert "REFLOAT_OUTPUTS" in printed and not re.search("REFLOAT.*(TOKEN|SECRET)", printed)


async def test_failed_sign_ins_are_limited_without_locking_valid_tokens_out(team):
    guesser = await team.http("a guess")
    for _ in range(MOST):
        await ask(guesser, "GET", "runs", 401)
    async with guesser.get("runs") as reply:
        assert (reply.status, 0 < int(reply.headers["Retry-After"]) <= 60) == (429, True)
    await ask(await team.http(await team.token("ci", "viewer")), "GET", "runs")


async def test_a_short_installation_token_cannot_be_found_by_guessing_on(team, start):
    team.url = (await start("gateway", http_token="short")).url
    for _ in range(MOST):
        assert (await refusal(team.runner("guess")))[0] == "unauthorized"
    await ask(await team.http("short"), "GET", "runs", 429)
