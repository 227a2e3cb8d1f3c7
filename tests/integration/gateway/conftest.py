import shutil

import aiohttp
import pytest

from refloat_gateway.auth import ticket
from tests.support.waiting import TIMEOUT

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture
async def gateway(refloat, start):
    return await start("gateway")


@pytest.fixture
async def http(gateway):
    headers = {"Authorization": f"Bearer {gateway.token}"}
    async with aiohttp.ClientSession(f"{gateway.url}/api/v1/", headers=headers) as session:
        yield session


@pytest.fixture
async def browser_page():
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
    await browser_page.goto(f"{gateway.url}/#/runs?signin={ticket(gateway.token, '/api/v1/token')}")
    await browser_page.get_by_text("There are no runs yet").wait_for()
    return browser_page
