"""A run's page says only what is so, and leads to all that the run has."""

import json
import re
import signal

import pytest
from playwright.async_api import expect

from tests.support.browser import MARKUP, drawn, save, visit
from tests.support.pipelines import HOLD, write
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def state_of(page):
    return page.locator(".heading .state").first


async def test_a_run_that_nothing_is_running_says_so_and_goes_on(cli, browser_page):
    page, path = browser_page, write(cli.folder, "tasks: {t: {script: 'HOLD'}}")
    running = cli.start("run", path, "--id", "left")
    await eventually(lambda: " t started" in running.out)
    running.signal(signal.SIGKILL)
    ui = cli.start("ui", "--no-browser")
    await eventually(lambda: "Ctrl-C" in ui.out)
    await page.goto(next(word for word in ui.out.split() if "signin=" in word))
    halted = page.get_by_role("region", name="Runs that nothing is running")
    await halted.get_by_role("link", name="left").click()
    await expect(state_of(page)).to_contain_text("interrupted")
    await expect(page.locator(".node")).to_have_text(re.compile(r"interrupted$"))
    (cli.folder / "gate").touch()
    await page.get_by_role("button", name="Retry").click()
    await expect(state_of(page)).to_contain_text("succeeded")


async def test_a_cancel_that_cleans_up_a_gateway_that_hangs_and_a_run_that_is_gone(page, refloat):
    source = {"tasks": {"t": {"script": HOLD}}, "finally": {"tidy": {"script": HOLD}}}
    await visit(page, f"runs/{await refloat.submit(source, run_id='r')}")
    await refloat.held()
    await refloat.client.cancel("r")
    await expect(state_of(page)).to_contain_text("cancelling")
    await refloat.held(2)
    await page.get_by_role("button", name="Stop the clean-up").click()
    await expect(page.get_by_role("dialog")).to_contain_text("stays behind")
    await page.get_by_role("button", name="Stop the clean-up too").click()
    await expect(state_of(page)).to_contain_text("cancelled")

    hung = []
    await page.route("**/api/v1/me*", lambda route: hung.append(route))
    await expect(page.get_by_role("alert")).to_contain_text("may be out of date")
    for route in hung:
        await route.continue_()
    await page.unroute_all(behavior="ignoreErrors")
    await expect(page.get_by_role("alert")).to_have_count(0)

    await refloat.client.delete("r")
    await expect(page.get_by_role("alert")).to_contain_text("may have been deleted")
    await expect(page.locator("main").get_by_role("button")).to_have_count(0)
    await page.get_by_role("button", name="Sign out").click()
    await page.reload()
    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


async def test_failures_inside_groups_are_found_and_shown_on_a_narrow_screen(page, refloat):
    inner = """
        params: {n: 0}
        tasks:
          a-task-whose-name-is-far-too-long-for-a-box:
            command: [test, "${{ params.n }}", "!=", "2"]
            retry: {limit: 1, backoff: 0}
        """
    write(refloat.folder, inner, "inner.yaml")
    divides = """
        tasks: {t: {script: 'echo 0 > "$REFLOAT_OUTPUTS/n"', outputs: {n: int}}}
        outputs: {share: "${{ 1 / tasks.t.outputs.n }}"}
        """
    write(refloat.folder, divides, "divides.yaml")
    each = {"for_each": [1, 2], "pipeline": "inner.yaml", "params": {"n": "${{ item }}"}}
    await refloat.run({"tasks": {"each": each}}, run_id="loop")
    await refloat.run({"tasks": {"group": {"pipeline": "divides.yaml"}}}, run_id="outputs")

    await visit(page, "runs/outputs")
    await expect(page.locator(".node.failed")).to_contain_text("failed")
    await page.locator(".node.failed").click()
    await expect(page.get_by_role("complementary", name="Node")).to_contain_text("zero")

    await page.set_viewport_size({"width": 600, "height": 700})
    await visit(page, "runs/loop?state=failed")
    deep = "each[1]/a-task-whose-name-is-far-too-long-for-a-box"
    await expect(page.get_by_role("table", name="Nodes")).to_contain_text(deep)
    await visit(page, f"runs/loop?tab=timeline&node={deep}&attempt=1&view=inputs")
    await page.get_by_role("region", name="Root cause").get_by_role("link").click()
    await expect(page.get_by_label("Attempt")).to_have_value("2")
    await expect(page.get_by_label("Log")).to_be_in_viewport()
    await expect(page.locator(".node.failed")).to_contain_text(deep.partition("/")[2])
    assert await page.evaluate("document.documentElement.scrollWidth") <= 600


async def test_a_timeline_tells_the_time_of_its_page_from_that_of_the_run(page, refloat):
    each = {"for_each": "${{ range(101) }}", "sleep": "0s"}
    await refloat.run(
        {"tasks": {"each": each, "last": {"sleep": "1s", "after": "each"}}}, run_id="r"
    )
    await visit(page, "runs/r?tab=timeline")
    whole = await page.locator(".facts > span").first.inner_text()
    await expect(page.locator(".legend")).to_contain_text(f"on this page, and {whole} in all")


async def test_only_the_end_of_a_long_log_is_fetched_and_its_terminal_codes_go(page, refloat):
    link = "http://127.0.0.1:5000/#/experiments/1/runs/a"
    script = f"seq 1000000; printf '\\033[31mred\\033[0m\\nView run at: {link}.\\n'"
    await refloat.run({"tasks": {"t": {"script": script}}}, run_id="r")
    async with page.expect_response("**/logs?*") as answer:
        await visit(page, "runs/r?node=t")
    assert len(await (await answer.value).body()) < 400_000
    log = page.get_by_label("Log")
    await expect(log).to_contain_text(re.compile(r"1000000\nred\nView run"))
    await expect(log.get_by_role("link")).to_have_attribute("href", link)
    _, saved = await save(page, "Download all")
    assert saved.read_text().startswith("1\n2\n")


async def test_a_search_draws_its_front_and_a_trial_of_several_tasks_leads_to_their_logs(
    page, refloat
):
    trial = {
        "params": {"x": 0},
        "tasks": {
            "fit": {"command": ["echo", MARKUP, "${{ params.x }}"]},
            "score": {
                "after": "fit",
                "env": {"X": "${{ params.x }}"},
                "script": 'cd "$REFLOAT_OUTPUTS"; echo $X > size; echo $((X == 2 ? 1 : 5)) > loss',
                "outputs": {"size": "float", "loss": "float"},
            },
        },
        "outputs": {name: f"${{{{ tasks.score.outputs.{name} }}}}" for name in ("size", "loss")},
    }
    write(refloat.folder, json.dumps(trial), "trial.yaml")
    search = {"space": {"x": [1, 2, 3]}, "minimize": ["loss", "size"], "algorithm": "grid"}
    tune = {"search": search, "pipeline": "trial.yaml", "params": {"x": "${{ item.x }}"}}
    run = await refloat.run({"tasks": {"tune": tune}}, run_id="r")
    assert run.state == "succeeded", run.cause or run.problems
    await visit(page, "runs/r?tab=trials")
    front = page.get_by_role("figure").filter(has_text="The Pareto front")
    await expect(front).to_contain_text("2 trials")
    points = {"beaten": [[5, 3, 2]], "on the front": [[1, 2, 1], [5, 1, 0]]}
    assert await drawn(front) == [points, True]
    beaten = page.get_by_role("row").filter(has_text="succeeded", has_not_text="on the front")
    await beaten.get_by_role("link").click()
    await page.get_by_role("table", name="Tasks").get_by_role("link", name="fit").click()
    await expect(page.get_by_label("Log")).to_have_text(f"{MARKUP} 3")


async def test_what_a_retry_has_skipped_shows_no_earlier_result_as_its_own(page, refloat):
    source = """
        params: {wanted: true}
        tasks:
          made:
            when: ${{ params.wanted }}
            script: echo old > "$REFLOAT_OUTPUTS/word"
            outputs: {word: str}
          cached: {when: "${{ params.wanted }}", command: ["true"], cache: true}
          broken: {when: "${{ params.wanted }}", command: ["false"], after: [made, cached]}
        """
    await refloat.run(source)
    assert (await refloat.run(source, run_id="r")).node("cached").cached_from
    await refloat.client.retry("r", params={"wanted": False})
    assert (await refloat.wait("r")).node("cached").cached_from is None
    async with page.expect_response("**/nodes?*"):
        await visit(page, "runs/r?tab=results&node=broken")
    panel = page.get_by_role("complementary", name="Node")
    await expect(panel).to_contain_text("skipped")
    await expect(panel).not_to_contain_text("Verdict")
    await page.get_by_label("Attempt").select_option("1")
    await expect(panel).to_contain_text("Verdict")
    await expect(page.get_by_role("region", name="made")).to_have_count(0)


async def test_the_root_cause_is_listed_although_it_is_on_a_later_page(page, refloat):
    tasks = {f"t{n}": {"when": "false", "command": ["true"]} for n in range(120)}
    await refloat.run({"tasks": tasks | {"last": {"command": ["false"]}}}, run_id="r")
    await visit(page, "runs/r")
    await page.get_by_role("region", name="Root cause").get_by_role("link").click()
    await expect(page.get_by_role("row", name="last")).to_be_in_viewport()
