"""Signing in through a real OpenID Connect provider, by plain HTTP and in a browser."""

import asyncio
import re
import subprocess

import aiohttp
import pytest
from yarl import URL

from refloat_gateway.auth import people
from refloat_gateway.auth.failures import MOST
from tests.support.http import ask
from tests.support.node import npm_project
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

PEOPLE = {
    "runner": {"email": "Runner@example.com", "groups": ["vision-runner", "audio-viewer"]},
    "lead": {"email": "lead@example.com", "groups": ["vision-approver"]},
    "unproven": {"email": "runner@example.com", "email_verified": False},
}


@pytest.fixture(scope="session")
def provider_folder(tmp_path_factory):
    return npm_project("tests/provider", tmp_path_factory.mktemp("provider"))


@pytest.fixture
async def provider(team, provider_folder):
    """Starts the team's provider. `await provider(seconds=1)` changes its state."""
    argv = ["node", "provider.js"]
    with subprocess.Popen(argv, cwd=provider_folder, stdout=subprocess.PIPE, text=True) as node:
        try:
            issuer = (await asyncio.to_thread(node.stdout.readline)).strip()
            team.config["auth"]["oidc"]["issuer"] = issuer
            team.save()

            async def change(**state):
                async with aiohttp.ClientSession() as session:
                    await ask(session, "POST", f"{issuer}/state", json=state)

            back = {"redirect_uris": [f"{team.url}/auth/callback"]}
            await change(people=PEOPLE, client=back | {"token_endpoint_auth_method": "none"})
            yield change
        finally:
            node.kill()


async def visit_provider(team, account):
    """Goes there and back as a browser does. Returns the body for auth/finish."""
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as browser:
        begun = await ask(browser, "POST", f"{team.url}/api/v1/auth/start", json={})
        assert URL(begun["url"]).query["code_challenge_method"] == "S256"
        async with browser.get(begun["url"]) as page:
            assert "Log in" in await page.text()
        async with browser.post(page.url, data={"login": account}) as back:
            return {"attempt": begun["attempt"], "answer": dict(back.history[-1].url.query)}


async def finish(team, body, status=200):
    answer = await ask(await team.http(None), "POST", "auth/finish", status, json=body)
    return answer if status == 200 else answer["error"]["message"]


async def signed_in(team, account):
    return await team.http(await finish(team, await visit_provider(team, account)))


async def test_only_the_providers_own_token_for_this_client_and_this_attempt_counts(team, provider):
    await provider(forged={})  # Signing the same claims again does no harm by itself.
    me = await ask(await signed_in(team, "runner"), "GET", "me")
    assert (me["name"], me["projects"]["audio"]) == ("runner@example.com", ["viewer"])
    for forged, word in (
        ({"claims": {"aud": "another-client"}}, "aud"),
        ({"claims": {"aud": ["refloat", "another-client"]}}, "aud|azp"),
        ({"claims": {"iss": "https://elsewhere.example"}}, r"\biss\b"),
        ({"claims": {"exp": 1}}, "expired"),
        ({"claims": {"nonce": "another"}}, "nonce"),
        ({"isOtherKey": True}, "signature"),
        ({"alg": "none"}, "alg"),
    ):
        await provider(forged=forged)
        assert re.search(word, await finish(team, await visit_provider(team, "runner"), 401))

    await provider(forged=None, rotate=True)
    first, second = [await visit_provider(team, "runner") for _ in range(2)]
    crossed = first | {"answer": second["answer"]}
    assert "not for the sign-in that this browser began" in await finish(team, crossed, 401)
    mixed_up = first | {"answer": first["answer"] | {"iss": "https://elsewhere.example"}}
    assert "another issuer" in await finish(team, mixed_up, 401)
    await finish(team, first)
    assert "invalid_grant" in await finish(team, first, 401)


async def test_failures_are_limited_and_a_name_stays_with_its_account(team, provider):
    assert "no such account" in await finish(team, await visit_provider(team, "nobody"), 401)
    for number in range(1, MOST + 1):
        await finish(team, {"attempt": "", "answer": {}}, 401 if number < MOST else 429)
    await signed_in(team, "runner")
    await provider(people={"twin": {"email": "runner@example.com"}})
    assert "another account" in await finish(team, await visit_provider(team, "twin"), 403)
    await team.access.forget("Runner@example.com")
    await signed_in(team, "twin")


async def test_a_client_secret_is_sent_and_an_unproven_address_names_nobody(team, provider, start):
    team.url = (await start("gateway", oidc_secret="shared")).url
    await provider(
        client={"client_secret": "shared", "redirect_uris": [f"{team.url}/auth/callback"]}
    )
    assert (await ask(await signed_in(team, "unproven"), "GET", "me"))["name"] == "unproven"


async def test_a_session_follows_what_the_provider_says_later(team, provider):
    await provider(seconds=1)
    http = await signed_in(team, "runner")

    async def comes_to(expected):
        async def look():
            async with http.get("me") as reply:
                return (await reply.json()).get("projects", reply.status) == expected

        await eventually(look)

    moved = {"runner": PEOPLE["runner"] | {"groups": ["vision-viewer"]}}
    await provider(people=moved, rotate=True)
    await comes_to({"vision": ["viewer"]})
    await provider(people={})
    await comes_to(401)


async def test_a_provider_that_keeps_failing_counts_as_refusing(team, provider, monkeypatch):
    monkeypatch.setattr(people, "_LONGEST_SILENCE", 2)
    await provider(seconds=1)
    await signed_in(team, "runner")
    await provider(forged={"isOtherKey": True})

    async def has_no_role():
        return await team.access.identity_named("vision", "runner@example.com") is None

    await eventually(has_no_role)
    assert (await team.access.person("runner@example.com"))[0], "it may yet answer again"


async def log_in(page, account):
    await page.get_by_role("button", name="Continue with single sign-on").click()
    await page.get_by_label("Account").fill(account)
    await page.get_by_role("button", name="Log in").click()


async def test_people_sign_in_and_out_in_a_browser(team, provider, browser_page):
    from playwright.async_api import expect

    page, owner = browser_page, await team.member("vision-runner", name="owner")
    await owner.until(await owner.submit("tasks: {t: {approval: Go?}}", run_id="r"), "GateReached")
    await page.goto(f"{team.url}/#/runs/r?node=t")
    await log_in(page, "runner")
    await expect(page.get_by_text("Answering needs the role approver")).to_be_visible()
    await expect(page.get_by_label("Project")).to_have_value("vision")
    assert "code=" not in page.url
    await page.get_by_label("Project").select_option("audio")
    await expect(page.get_by_text("There are no runs yet")).to_be_visible()
    await expect(page.get_by_role("link", name="Submit", exact=True)).to_have_count(0)

    token = await page.evaluate("localStorage.token")
    await page.get_by_role("button", name="Sign out").click()
    await log_in(page, "lead")  # The provider asks again, although it remembers the first.
    await ask(await team.http(token), "GET", "me", 401)
    await page.get_by_role("link", name="r", exact=True).first.click()
    await page.get_by_label("Approvals").get_by_role("link", name="t").click()
    await expect(page.get_by_label("Your name")).to_have_count(0)
    await page.get_by_role("button", name="Approve").click()
    await expect(page.get_by_text("Approved by lead@example.com")).to_be_visible()
    await page.get_by_role("link", name="by owner").click()
    await expect(page.get_by_role("row")).to_contain_text(["Who", "approved", "submitted"])

    team.config["auth"]["oidc"]["session"] = "3s"
    team.save()
    await page.get_by_role("button", name="Sign out").click()
    await log_in(page, "lead")
    await page.wait_for_url(f"{team.url}/**")
    await page.wait_for_function("() => localStorage.token")
    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


async def test_a_terminal_signs_in_and_out(team, provider, cli, browser_page, tmp_path):
    login = cli.start("login", team.url, "--no-browser", "--project", "vision")
    code, link = (await eventually(lambda: re.search(r"code (\S+):\n(\S+)\n", login.out))).groups()
    await browser_page.goto(link)
    await log_in(browser_page, "runner")
    await browser_page.get_by_text(code).wait_for()
    await browser_page.get_by_role("button", name="Confirm").click()
    assert "as runner@example.com" in (await asyncio.to_thread(login.finish)).out

    saved = tmp_path / "home/gateway/login.json"
    assert saved.stat().st_mode & 0o077 == 0
    token = re.search(r"refloat\.[\w.-]+", saved.read_text())[0]
    (tmp_path / "p.yaml").write_text("tasks: {t: {script: 'true'}}")
    run = (await asyncio.to_thread(cli, "run", "p.yaml", "--json")).json
    assert (run["project"], run["submitted_by"]) == ("vision", "runner@example.com")
    assert "* audio" in (await asyncio.to_thread(cli, "login", "--project", "audio")).out
    await asyncio.to_thread(cli, "logout")
    await ask(await team.http(token), "GET", "me", 401)
    assert not saved.exists()
