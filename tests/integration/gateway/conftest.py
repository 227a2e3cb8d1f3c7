"""A gateway, and an HTTP session or a browser page that is signed in to it."""

import shutil

import aiohttp
import pytest

from refloat_gateway.auth.tickets import ticket
from tests.support.waiting import TIMEOUT

# These keep Chromium from making network requests of its own.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture
async def gateway(refloat, start):
    """A gateway, with all the other services running."""
    return await start("gateway")


@pytest.fixture
async def http(gateway):
    """An HTTP session that has the gateway's token. Its paths are relative to /api/v1/."""
    headers = {"Authorization": f"Bearer {gateway.token}"}
    async with aiohttp.ClientSession(f"{gateway.url}/api/v1/", headers=headers) as session:
        yield session


@pytest.fixture
async def browser_page():
    """A blank page in Chromium.

    Afterwards the test fails if a script raised an error, if a request left the loopback interface,
    or if the page has an image, which would mean that a test's markup was not escaped.
    """
    from playwright.async_api import async_playwright, expect

    program = shutil.which("chromium")
    assert program, "chromium is not installed; scripts/test --slow installs it"
    expect.set_options(timeout=TIMEOUT * 1000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=QUIET)
        page, faults = await browser.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request",
            lambda request: (
                request.url.startswith("http://127.0.0.1:") or faults.append(request.url)
            ),
        )
        yield page
        assert (faults, await page.locator("main img").count()) == ([], 0)
        await browser.close()


@pytest.fixture
async def page(browser_page, gateway):
    """The dashboard, signed in and showing its empty list of runs."""
    await browser_page.goto(f"{gateway.url}/#/runs?signin={ticket(gateway.token, '/api/v1/token')}")
    await browser_page.get_by_text("There are no runs yet").wait_for()
    return browser_page
