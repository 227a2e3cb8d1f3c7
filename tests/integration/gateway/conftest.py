"""A gateway, and an HTTP session or a browser page that is signed in to it."""

import aiohttp
import pytest

from tests.support.browser import chromium, sign_in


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
    """A blank page in Chromium."""
    async with chromium() as page:
        yield page


@pytest.fixture
async def page(browser_page, gateway):
    """The dashboard, signed in and showing its empty list of runs."""
    await sign_in(browser_page, gateway.url, gateway.token)
    return browser_page
