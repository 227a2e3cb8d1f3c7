"""The gateway refuses requests that are unauthorised, too large or malformed, and hides its token."""

import aiohttp
import pytest

from refloat_gateway.auth.tickets import ticket
from refloat_gateway.bodies import BODY_BYTES
from tests.support.http import ask


async def test_the_api_needs_the_token_or_a_valid_ticket_for_the_same_url(gateway):
    good, old = (
        ticket(gateway.token, "/api/v1/runs?limit=1", "", expires) for expires in (None, 1)
    )
    async with aiohttp.ClientSession(f"{gateway.url}/api/v1/") as anonymous:
        for path, status in (
            ("runs", 401),
            (f"runs?limit=1&ticket={good}", 200),
            (f"runs?limit=2&ticket={good}", 401),
            (f"runs?limit=1&ticket={old}", 401),
            (f"token?ticket={good}", 401),
        ):
            await ask(anonymous, "GET", path, status)
        await ask(anonymous, "GET", "runs", 401, headers={"Authorization": "Bearer é"})
        await ask(anonymous, "GET", "/apis/v2beta1/runs", 401)
        assert b"<title>" in await ask(anonymous, "GET", "/")


async def test_another_host_or_origin_is_forbidden(gateway, http):
    await ask(http, "GET", "runs", 403, headers={"Host": "elsewhere.example"})
    await ask(http, "GET", "runs", 403, headers={"Origin": "http://127.0.0.1:1"})
    await ask(http, "GET", "runs", headers={"Origin": gateway.url})


async def test_a_body_that_is_too_large_is_refused(http):
    async def endless():
        for _ in range(BODY_BYTES // 2**20 + 1):
            yield bytes(2**20)

    await ask(http, "POST", "runs", 413, data=endless())


async def test_a_malformed_body_is_refused_with_the_reason(http):
    refusal = await ask(http, "POST", "runs", 400, data='{"source": ""}')
    assert "Content-Type" in refusal["error"]["message"]
    refusal = await ask(http, "POST", "runs", 400, json={"source": "", "parms": {}})
    assert "parms" in refusal["error"]["message"]
    await ask(http, "POST", "runs", 400, json={"source": "", "params": {"a": "\ud800"}})


@pytest.mark.parametrize("left_open", [False, True])
async def test_the_gateways_files_are_private(start, tmp_path, left_open):
    home = tmp_path / "elsewhere"
    if left_open:
        (home / "gateway").mkdir(parents=True)
        (home / "gateway").chmod(0o755)
        (home / "gateway/token").write_text("restored")
        (home / "gateway/token").chmod(0o644)
    await start("gateway", home=home)
    own = [home / "gateway", *(home / "gateway").iterdir(), *([] if left_open else [home])]
    assert {"token", "address.json"} <= {path.name for path in own}
    assert [path.name for path in own if path.stat().st_mode & 0o077] == []
