"""The dashboard of a run whose tasks are pods."""

import pytest
from playwright.async_api import expect

from tests.support.browser import MARKUP, chromium, save, sign_in, visit

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.own_pod]


async def test_a_pod_says_what_it_waits_for_and_has_a_manifest_and_a_log(refloat, start, cluster):
    task = {
        "image": "python:3.11",
        "env": {"KEY": {"secret": "late", "key": "k"}, "TEXT": MARKUP},
        "script": 'echo "$TEXT"; echo reported metrics: loss=0.5; echo 41 > "$REFLOAT_OUTPUTS/o"',
        "outputs": {"o": "path"},
    }
    await refloat.submit({"tasks": {"t": task}}, run_id="r")
    gateway = await start("gateway")
    async with chromium() as page:
        await sign_in(page, gateway.url, gateway.token)
        await visit(page, "runs/r")
        await page.locator(".node.waiting").click()
        panel = page.get_by_role("complementary", name="Node")
        await expect(panel.locator(".banner")).to_contain_text('"late" not found')
        await expect(panel.locator(".banner")).to_contain_text("Verdict wait, by config-missing")
        await panel.get_by_role("link", name="Manifest").click()
        await expect(page.get_by_label("Manifest")).to_contain_text('"secretKeyRef"')

        await cluster.do("create", "secret", "generic", "late", "--from-literal=k=v")
        await panel.get_by_role("link", name="Log").click()
        await expect(page.get_by_label("Log")).to_contain_text(MARKUP)
        await expect(page.locator(".heading .state").first).to_contain_text("succeeded")
        await expect(panel.locator(".banner")).to_have_count(0)
        await panel.get_by_role("link", name="Outputs").click()
        assert (await save(page, "Download o"))[1].read_text() == "41\n"
    assert (await refloat.client.get("r")).metrics == {"t.loss": 0.5}
