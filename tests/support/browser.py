"""Chromium, for the tests of the dashboard."""

import shutil
from contextlib import asynccontextmanager

from refloat_gateway.auth.tickets import ticket
from tests.support.waiting import TIMEOUT

MARKUP = "<img src=x onerror=alert(1)>"
"""Text that the dashboard must not take for HTML. `chromium` looks for its image."""

# These keep Chromium from making network requests of its own.
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_LOCAL = ("http://127.0.0.1:", "https://127.0.0.1:", "data:")


@asynccontextmanager
async def chromium(**options):
    """Yields a blank page.

    Afterwards it fails if a script raised an error, if a request left the loopback interface, or if
    `MARKUP` has become an image.
    """
    from playwright.async_api import async_playwright, expect

    program = shutil.which("chromium")
    assert program, "chromium is not installed; scripts/test --slow installs it"
    expect.set_options(timeout=TIMEOUT * 1000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_QUIET)
        page, faults = await browser.new_page(**options), []
        page.on("pageerror", lambda error: faults.append(error))

        def check(request):
            # A Flyte deck asks for fonts, and the sandbox's policy keeps that from being sent.
            if not request.url.startswith(_LOCAL) and request.failure != "csp":
                faults.append((request.url, request.failure))

        page.on("requestfinished", check)
        page.on("requestfailed", check)
        yield page
        assert not faults, faults
        assert await page.locator("img[src=x]").count() == 0
        await browser.close()


async def sign_in(page, url, token):
    """Opens the list of runs, as the link that `refloat ui` prints does."""
    await page.goto(f"{url}/#/runs?signin={ticket(token, '/api/v1/token')}")
    await page.get_by_role("heading", name="Runs").wait_for()


async def visit(page, place):
    """Goes to another page of the dashboard, such as `runs/r?tab=results`."""
    await page.goto(f"{page.url.partition('#')[0]}#/{place}")


async def save(page, button):
    """Clicks a download's button, and returns the file's name and its path."""
    async with page.expect_download() as saving:
        await page.get_by_role("button", name=button, exact=True).first.click()
    download = await saving.value
    return download.suggested_filename, await download.path()


async def drawn(figure):
    """The points of each series of a chart, by its name, and whether the chart has a legend."""
    await figure.locator("canvas").wait_for()
    return await figure.locator(".chart").evaluate(
        """async (element) => {
            const { init } = await import("./dashboard/vendor/charts.js");
            const { series, legend } = init(element).getOption();
            const points = series.map(({ name, data }) => [name?.includes("\\0") ? "" : name ?? "", data]);
            return [Object.fromEntries(points), legend[0].show];
        }"""
    )
