"""In a real browser: the front page, and finding, comparing and tracing runs."""

import asyncio
import tarfile

import pytest
from playwright.async_api import expect

from tests.support.browser import MARKUP, drawn, save, visit
from tests.support.pipelines import write

pytestmark = pytest.mark.slow

TRAIN = """
    name: train
    params: {rate: 0.5, rows: 3}
    tasks:
      prepare:
        command: [sh, -c, 'seq $0 > "$REFLOAT_OUTPUTS/data"', "${{ params.rows }}"]
        outputs: {data: path}
        cache: true
      fit:
        env: {RATE: "${{ params.rate }}", DATA: "${{ tasks.prepare.outputs.data }}"}
        script: |
          echo reported metrics: loss=1; echo reported metrics: loss=$RATE
          cp "$DATA" "$REFLOAT_OUTPUTS/model"
        outputs: {model: path}
    labels: {good: "${{ params.rate < 0.3 }}"}
    outputs: {model: "${{ tasks.fit.outputs.model }}"}
    """


def listed(page):
    return page.get_by_role("table", name="Runs").locator(".title > a")


async def test_runs_are_filtered_sorted_compared_and_traced(page, refloat):
    await refloat.run(TRAIN, {"rate": 0.25}, run_id="first")
    await refloat.run(TRAIN.replace("cp ", "cp -p "), {"rate": 0.125}, run_id="second")
    await refloat.run(TRAIN, {"rows": 4}, run_id="third")
    await refloat.run("name: trainer\ntasks: {t: {oops: 1}}", run_id="refused")

    await page.get_by_label("Search").press_sequentially("trainer", delay=70)
    await expect(listed(page)).to_have_text(["refused"])
    await expect(page.get_by_label("Search")).to_have_value("trainer")
    await expect(page.get_by_role("row", name="refused")).to_contain_text("trainer")
    await visit(page, "runs")
    await page.reload()
    await page.get_by_label("Pipeline").select_option("train")
    await page.get_by_role("columnheader", name="fit.loss").get_by_role("link").click()
    await expect(listed(page)).to_have_text(["third", "first", "second"])
    await page.get_by_label("Label", exact=True).press_sequentially("good=true")
    await page.keyboard.press("Enter")
    await expect(listed(page)).to_have_text(["first", "second"])

    for run_id in ("first", "second"):
        await page.get_by_label(f"Compare {run_id}").press("Space")
    await page.get_by_role("link", name="Compare 2 runs").press("Enter")
    await expect(page.get_by_role("row", name="fit.loss")).to_contain_text(
        "0.125 \N{MINUS SIGN}0.125"
    )
    await expect(page.get_by_role("row", name="rate")).to_contain_text("0.250.125")
    await expect(page.get_by_role("row", name="rows")).to_have_count(0)
    await expect(page.locator(".diff .added")).to_contain_text("cp -p")
    lines = {"first": [[1, 1], [2, 0.25]], "second": [[1, 1], [2, 0.125]]}
    assert await drawn(page.get_by_role("figure")) == [lines, True]

    await visit(page, "runs/second?tab=results")
    await page.get_by_role("region", name="Outputs").get_by_role("link", name="Lineage").click()
    await expect(page.get_by_role("region", name="prepare of second")).to_contain_text(
        "of run first"
    )
    await expect(page.get_by_role("region", name="prepare of first")).to_contain_text("rows")
    with tarfile.open((await save(page, "Download its code"))[1]) as code:
        assert [b"cp -p" in code.extractfile(each).read() for each in code if each.isfile()] == [
            True
        ]


async def test_a_stored_pipeline_shows_its_trends(page, refloat):
    await refloat.client.deploy(write(refloat.folder, TRAIN))
    for rate in (0.5, 0.25):
        await refloat.wait(await refloat.client.submit("train@latest", {"rate": rate}))
    await visit(page, "pipelines/train")
    trends = page.get_by_role("region", name="Trends")
    expected = ["Duration 2 of the last 2 runs succeeded", "fit.loss last 0.25"]
    await expect(trends.get_by_role("figure")).to_have_text(expected)
    series, _ = await drawn(trends.get_by_role("figure").last)
    assert [point[1] for point in series[""]] == [0.5, 0.25]


async def test_back_returns_to_the_same_place_in_the_list(page, refloat):
    await asyncio.gather(*(refloat.run("tasks: {t: {sleep: 0s}}") for _ in range(30)))
    await expect(listed(page)).to_have_count(30)
    await listed(page).last.click()
    await expect(page.locator(".node")).to_be_visible()
    await page.go_back()
    await expect(listed(page).last).to_be_in_viewport()


async def test_the_front_page_groups_failures_and_leads_to_an_approval(page, refloat):
    await refloat.run("tasks: {t: {sleep: 0s}}")
    await page.get_by_role("link", name="Home").click()
    await expect(page.get_by_text("Nothing needs you.")).to_be_visible()
    for said in ("no row 17", "no row 4", MARKUP):
        failing = {"command": ["sh", "-c", 'echo "$0"; exit 1', said]}
        await refloat.run({"name": MARKUP, "tasks": {"t": failing}})
    naps = {"for_each": "${{ range(201) }}", "sleep": "1h"}
    asking = await refloat.submit({"tasks": {"nap": naps, "ask": {"approval": MARKUP}}})
    await refloat.until(asking, "GateReached", node_id="ask")
    await page.reload()
    causes = page.get_by_role("region", name="Causes of failure").get_by_role("listitem")
    await expect(causes.filter(has_text="no row 4")).to_contain_text("2 runs")
    await expect(causes.filter(has_not_text="no row")).to_contain_text("1 run")
    await page.get_by_role("link", name=f"Answer ask of {asking}").click()
    await page.get_by_role("button", name="Approve").press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("Give your name")
    await expect(page.get_by_role("button", name="Approve")).to_be_focused()
    await page.get_by_label("Your name").fill("reviewer")
    await page.get_by_role("button", name="Approve").click()
    await refloat.until(asking, "NodeFinished", node_id="ask", state="succeeded")
    await expect(page.get_by_role("complementary", name="Node")).to_be_focused()
