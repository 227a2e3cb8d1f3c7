"""Stored pipelines, approvals, sleeps and pools in a real browser."""

import json
import re

import pytest
from playwright.async_api import expect

from tests.support.browser import MARKUP
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

LARGE = 2**53 + 1
ON_EVENT = {
    "description": MARKUP,
    "params": {"rows": {"type": "int"}},
    "triggers": [
        {
            "event": "data.arrived",
            "when": "trigger.data.rows > 0",
            "params": {"rows": "${{ trigger.data.rows }}"},
        }
    ],
    "tasks": {"nap": {"sleep": "0s"}},
}


async def press(page, name):
    await page.get_by_role("button", name=name, exact=True).click()


async def follow(page, name):
    await page.get_by_role("link", name=name, exact=True).click()


async def fill(page, values):
    for label, text in values.items():
        await page.get_by_label(label, exact=True).fill(text)


async def deploy_with_a_schedule(page):
    await follow(page, "Pipelines")
    await follow(page, "Deploy a pipeline")
    await fill(page, {"Source": json.dumps(ON_EVENT), "Name": "nightly", "Cron": "61 2 1 1 *"})
    await expect(page.get_by_role("alert")).to_contain_text("61")
    await fill(page, {"Cron": "0 2 1 1 *", "Time zone": "Asia/Tokyo", "Your name": MARKUP})
    await expect(page.get_by_role("status").locator("time")).to_contain_text(["2:00:00"] * 3)
    await press(page, "Deploy it")
    await expect(page.locator(".misfit")).to_contain_text("gives it no value")
    await fill(page, {"rows": "7", "Priority": "2"})
    await press(page, "Deploy it")
    await expect(page.get_by_text("Deployed nightly@1.")).to_be_visible()
    await expect(page.get_by_label("Triggers").locator("time")).to_contain_text(["2:00:00"] * 3)


async def fire_by_events_and_a_backfill(page, refloat):
    firings = page.get_by_label("Firings")
    for rows in (0, LARGE):
        await press(page, "Send data.arrived")
        await fill(page, {"Data, as JSON": f'{{"rows": {rows}}}'})
        await press(page, "Send it")
        await expect(page.get_by_role("dialog")).to_have_count(0)
    await press(page, "Backfill")
    await fill(page, {"From": "2020-01-01", "To": "2020-01-01"})
    await press(page, "Start the backfill")
    await expect(page.get_by_text("has 1 time")).to_be_visible()
    for text in ("Its condition is false", "nightly-20200101-020000"):
        await expect(firings).to_contain_text(text)
    link = firings.locator("tr", has_text="the event").get_by_role("link", name="nightly-")
    run = await refloat.wait(await link.inner_text())
    assert run.params == {"rows": LARGE}
    await link.click()
    await expect(page.locator(".facts")).to_contain_text("triggered by the event data.arrived")
    await expect(page.locator(".facts")).to_contain_text("priority 2")


async def test_a_pipeline_is_deployed_fired_run_paused_and_undeployed(page, refloat):
    await deploy_with_a_schedule(page)
    await fire_by_events_and_a_backfill(page, refloat)
    await follow(page, "nightly@1")
    await expect(page.locator(".source")).to_contain_text(MARKUP)
    await press(page, "Run this version")
    await expect(page.get_by_label("rows", exact=True)).to_have_value("7")
    await fill(page, {"rows": "8", "Priority": "9"})
    await press(page, "Run it")
    await expect(page.locator(".facts")).to_contain_text("priority 9")
    assert (await refloat.wait(page.url.rpartition("/")[2])).params == {"rows": 8}
    await follow(page, "nightly@1")
    await page.get_by_label("Views").get_by_role("link", name="Runs").click()
    await expect(page.get_by_role("table", name="Runs").locator("tbody tr")).to_have_count(3)
    await press(page, "Pause")
    await expect(page.get_by_role("button", name="Unpause")).to_be_visible()
    await follow(page, "Pipelines")
    await expect(page.get_by_role("row", name="nightly")).to_contain_text("paused")
    await follow(page, "nightly")
    await press(page, "Undeploy")
    await press(page, "Undeploy nightly")
    await expect(page.get_by_text("There are no stored pipelines yet")).to_be_visible()


async def test_nodes_say_what_they_wait_for_and_approvals_are_answered(page, refloat, gateway):
    refloat.configure(pools={"gpu": 1})
    await refloat.submit("tasks: {fit: {script: 'HOLD', pool: gpu}}", run_id="holder")
    await refloat.held()
    inputs = {
        "copies": "int",
        "stage": {"choices": ["test", MARKUP]},
        "seed": {"type": "int", "choices": [1, LARGE], "default": 1},
        "urgent": {"type": "bool", "default": False, "description": MARKUP},
    }
    tasks = {
        "review": {"approval": {"message": MARKUP, "inputs": inputs}, "timeout": "1h"},
        "audit": {"for_each": [1], "approval": "Lawful?"},
        "nap": {"sleep": "1h"},
        "fit": {"command": ["true"], "pool": "gpu"},
    }
    await refloat.submit({"tasks": tasks}, run_id="asking")
    await page.get_by_label("Needs approval").check()
    await expect(page.locator("tbody tr")).to_have_text([re.compile("asking.*needs approval")])
    await follow(page, "Pools")
    await expect(page.locator("tbody tr")).to_contain_text(["holdsholder", "waitsasking"])
    panel = page.get_by_role("complementary", name="Node")
    for node, words in (("fit", "held by fit of run holder"), ("nap", "It sleeps until")):
        await page.goto(f"{gateway.url}/#/runs/asking?node={node}")
        await expect(panel).to_contain_text(words)

    await page.get_by_label("Approvals").get_by_role("link", name="review").click()
    await fill(page, {"copies": "many", "Your name": "lead", "Comment": MARKUP})
    await press(page, "Approve")
    await expect(panel.locator(".misfit")).to_contain_text(["many", "needs this value"])
    await fill(page, {"copies": "3"})
    await page.get_by_label("stage", exact=True).select_option(label=MARKUP)
    await page.get_by_label("seed", exact=True).select_option(label=str(LARGE))
    await press(page, "Approve")
    await expect(panel).to_contain_text("Approved by lead")
    review = (await refloat.client.get("asking")).node("review")
    assert review.outputs == {
        "copies": 3,
        "stage": MARKUP,
        "seed": LARGE,
        "urgent": False,
        "by": "lead",
    }
    assert review.approval.comment == MARKUP

    await page.goto(f"{gateway.url}/#/runs/asking?node=audit%5B0%5D")  # A notification's link.
    await expect(panel).to_contain_text("Lawful?")
    await press(page, "Reject")
    await expect(panel).to_contain_text("Rejected by lead")


async def test_the_ui_command_deploys_and_runs_but_says_that_nothing_fires(cli, browser_page):
    ui, page = cli.start("ui", "--no-browser"), browser_page
    await eventually(lambda: "Ctrl-C" in ui.out)
    await page.goto(ui.out.splitlines()[1])
    await follow(page, "Submit")
    await page.get_by_label("Action").select_option("deploy")
    source = "tasks: {ask: {approval: Go?}, t: {command: ['true'], after: [ask]}}"
    await fill(page, {"Source": source, "Cron": "0 2 * * *"})
    await press(page, "Deploy it")
    await expect(page.get_by_role("alert")).to_contain_text("only while refloat up is running")
    await press(page, "Run")
    await press(page, "Run it")
    await page.get_by_label("Approvals").get_by_role("link", name="ask").click()
    await fill(page, {"Your name": "lead"})
    await press(page, "Approve")
    await expect(page.locator(".heading .state")).to_contain_text("succeeded")
