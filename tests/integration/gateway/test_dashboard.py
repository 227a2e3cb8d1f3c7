"""The dashboard in a real browser."""

import asyncio
import json

import pytest
from playwright.async_api import expect

from tests.support.browser import MARKUP
from tests.support.pipelines import HOLD
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

NEEDS_PARAMETER = "params: {n: {type: int}}\ntasks: {t: {command: ['true']}}"


async def watch_a_run_fail(page, refloat):
    tasks = {
        "prepare": {
            "script": 'echo "$X" | tee "$REFLOAT_OUTPUTS/data"',
            "env": {"X": MARKUP},
            "outputs": {"data": "path"},
        },
        "train": {
            "script": f'{HOLD}; echo "bad rate $RATE"; test "$RATE" = 1',
            "env": {"RATE": "${{ params.rate }}"},
            "after": ["prepare"],
        },
    }
    await refloat.submit(
        {"name": MARKUP, "params": {"rate": MARKUP}, "tasks": tasks}, run_id="watched"
    )
    await page.get_by_role("link", name="watched").click()
    await expect(page.locator(".node.running")).to_contain_text("train")
    (refloat.folder / "gate").touch()
    cause = page.get_by_role("region", name="Root cause")
    for text in ("train: exited with code 1", f"bad rate {MARKUP}", "Fix: Read the log"):
        await expect(cause).to_contain_text(text)


async def retry_by_keyboard_alone(page):
    cause = page.get_by_role("region", name="Root cause")
    await page.get_by_role("button", name="Retry", exact=True).press("Enter")
    await expect(page.get_by_label("rate")).to_be_focused()
    await page.keyboard.press("Control+a")
    await page.keyboard.type("1")
    await expect(page.get_by_role("dialog")).to_contain_text("1 to run, 1 kept")
    await page.keyboard.press("Enter")
    await expect(page.locator(".heading .state")).to_contain_text("succeeded")
    await expect(cause).to_have_count(0)


async def read_a_log_an_output_and_the_timeline(page):
    await page.locator(".node", has_text="prepare").click()
    await page.reload()
    await expect(page.get_by_label("Log")).to_have_text(MARKUP)
    await page.get_by_role("link", name="Outputs").click()
    async with page.expect_download() as saving:
        await page.get_by_role("button", name="Download data").click()
    assert (await (await saving.value).path()).read_text() == f"{MARKUP}\n"
    await page.get_by_role("link", name="Timeline").click()
    await expect(page.locator(".track .span.broke")).to_have_count(1)


async def test_a_run_fails_is_retried_and_succeeds(page, refloat):
    await watch_a_run_fail(page, refloat)
    await retry_by_keyboard_alone(page)
    await read_a_log_an_output_and_the_timeline(page)


async def test_submitting_a_search_and_cancelling_it(page, refloat):
    search = {
        "space": {"x": [MARKUP, "b", "hold"], "n": [1]},
        "minimize": "loss",
        "algorithm": "grid",
    }
    task = {
        "search": search,
        "env": {"X": "${{ item.x }}"},
        "script": f'if [ "$X" = hold ]; then {HOLD}; fi; echo loss=${{#X}}',
    }
    (path := refloat.folder / "search.json").write_text(
        json.dumps({"tasks": {"tune": task}, "nmae": "a"}, indent=1)
    )
    await page.get_by_role("link", name="Submit", exact=True).click()
    await page.get_by_label("Pipeline").set_input_files(path)
    await expect(page.get_by_role("status")).to_contain_text(
        f"line {len(path.read_text().splitlines()) - 1}"
    )
    await page.get_by_label("Source").fill(path.read_text().replace("nmae", "name"))
    await expect(page.get_by_role("status")).to_contain_text("a is valid")
    await page.get_by_role("button", name="Run it").click()
    await page.get_by_role("link", name="Trials").click()
    rows = page.get_by_role("table", name="Leaderboard").locator("tbody tr")
    await expect(rows).to_contain_text(["succeeded1b", MARKUP, "running"])
    await expect(page.locator(".chart canvas")).to_have_count(2)
    await page.get_by_role("button", name="Cancel").click()
    await page.get_by_role("button", name="Cancel the run").click()
    await expect(page.locator(".heading .state")).to_contain_text("cancelled")
    await expect(page.get_by_role("dialog")).to_have_count(0)
    await page.get_by_role("button", name="Delete").click()
    await page.get_by_role("button", name="Delete the run").click()
    await expect(page.get_by_text("There are no runs yet")).to_be_visible()


async def test_a_parameter_that_leaves_the_source_leaves_the_form(page):
    source = NEEDS_PARAMETER
    await page.get_by_role("link", name="Submit", exact=True).click()
    await page.get_by_label("Source").fill(source)
    await page.get_by_label("n", exact=True).fill("1")
    await page.get_by_label("Source").fill(source.partition("\n")[2])
    await expect(page.get_by_label("n", exact=True)).to_have_count(0)
    await expect(page.get_by_role("status")).to_contain_text("is valid")


async def test_a_rejected_run_gets_its_missing_parameter_and_is_opened_by_keyboard(
    page, refloat, gateway
):
    source = NEEDS_PARAMETER
    await page.goto(f"{gateway.url}/#/runs/{(await refloat.run(source)).run_id}")
    await page.get_by_role("button", name="Retry", exact=True).click()
    await page.get_by_label("n", exact=True).fill("1")
    await page.get_by_role("button", name="Retry now").click()
    await page.locator(".node.succeeded").press("Enter")
    await expect(page.get_by_role("complementary", name="Node")).to_be_focused()
    await page.keyboard.press("Escape")
    await expect(page.locator(".node")).to_be_focused()


async def test_a_run_says_which_service_it_lacks(page, refloat, gateway):
    run_id = await refloat.submit("tasks: {t: {image: a, command: [b]}}", backend="kubernetes")
    await page.goto(f"{gateway.url}/#/runs/{run_id}")
    await expect(page.get_by_role("alert")).to_contain_text("executor --backend kubernetes")


async def test_a_run_of_ten_thousand_nodes_is_shown_a_page_at_a_time(page, refloat, gateway):
    await refloat.run(
        {
            "tasks": {
                "each": {"for_each": "${{ range(10000) }}", "when": "false", "command": ["true"]}
            }
        },
        run_id="wide",
    )
    await page.goto(f"{gateway.url}/#/runs/details/wide")
    await page.locator(".node", has_text="10,000").click()
    await page.get_by_role("link", name="Next").click()
    await expect(page.get_by_text("200 of 10,000")).to_be_visible()
    assert await page.locator("*").count() < 2000


async def test_the_ui_command_signs_the_browser_in_and_runs_what_it_submits(cli, browser_page):
    ui = cli.start("ui", "--no-browser")
    await eventually(lambda: "Ctrl-C" in ui.out)
    await browser_page.goto(ui.out.splitlines()[1].partition("#")[0])
    await expect(browser_page.get_by_role("heading", name="Sign in")).to_be_visible()
    await browser_page.goto((await asyncio.to_thread(cli, "ui", "--no-browser")).out.split()[-1])
    await browser_page.get_by_role("link", name="Submit a pipeline").click()
    await browser_page.get_by_label("Source").fill("tasks: {t: {command: ['true']}}")
    await browser_page.get_by_role("button", name="Run it").click()
    await expect(browser_page.locator(".heading .state")).to_contain_text("succeeded")
