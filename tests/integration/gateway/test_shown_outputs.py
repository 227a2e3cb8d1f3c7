"""The dashboard shows and saves what runs have made, in every format and from every store."""

import shutil
import sys
import tarfile
from datetime import date

import pytest
from playwright.async_api import expect

from tests.support import buckets
from tests.support.browser import MARKUP, chromium, drawn, save, sign_in, visit
from tests.support.cli import REPOSITORY
from tests.support.kfp import run_kfp
from tests.support.nats import free_port
from tests.support.nginx import nginx
from tests.support.pipelines import HOLD, stored_files, write

pytestmark = pytest.mark.slow

TRACKER = "http://127.0.0.1:5000/#/experiments/1/runs/a"
FILES = """
    params: {code: 0}
    tasks:
      make:
        env: {CODE: "${{ params.code }}"}
        script: |
          cd "$REFLOAT_OUTPUTS"; mkdir -p parts
          echo 41 > model; echo a > parts/a.txt; echo b > parts/b.txt; exit $CODE
        outputs: {model: path, parts: [path]}
    outputs: {final: "${{ tasks.make.outputs.model }}"}
    """


async def run_with_each_kind(refloat):
    shutil.copy(REPOSITORY / "tests/fixtures/outputs_to_show.py", refloat.folder)
    outputs = dict.fromkeys(
        ("picture", "table", "tabs", "torn", "notes", "report", "weights"), "path"
    )
    task = {
        "command": [sys.executable, "outputs_to_show.py", TRACKER],
        "outputs": outputs | {"tracker": "str"},
    }
    run = await refloat.run({"files": ["outputs_to_show.py"], "tasks": {"t": task}})
    assert run.state == "succeeded", run.cause or run.problems
    return run.run_id


async def check_sandbox(page):
    report = page.frame_locator("iframe")
    await expect(report.locator("#found")).to_have_text("worked: own")
    await expect(report.locator("#plot")).to_have_js_property("naturalWidth", 40)


async def test_each_kind_of_output_is_shown_and_html_reaches_nothing(page, refloat):
    await visit(page, f"runs/{await run_with_each_kind(refloat)}?tab=results")
    shown = page.get_by_role("region", name="t", exact=True)
    await expect(shown.get_by_role("img", name="plot.svg")).to_have_js_property("naturalWidth", 40)
    table = shown.get_by_role("table", name="scores.csv")
    await expect(table.locator("th, td")).to_have_text(["class", "score", f"café; {MARKUP}", "0.5"])
    notes = shown.get_by_role("group", name="README.md")
    await expect(notes.get_by_role("heading")).to_have_text("Findings")
    await expect(notes).to_contain_text(MARKUP)
    await expect(notes.get_by_role("img")).to_have_js_property("naturalWidth", 40)
    await expect(notes.get_by_role("link")).to_have_count(0)
    await expect(shown.get_by_role("table", name="tabs.tsv").locator("td")).to_have_text(
        ["1,5", "2", '"Big" one', "3"]
    )
    await expect(shown.get_by_role("alert")).to_contain_text("row 2 has a stray quote")
    await shown.get_by_role("link", name=TRACKER).scroll_into_view_if_needed()
    await check_sandbox(page)
    await shown.get_by_role("button", name="Show it").click()
    await expect(shown).to_contain_text("It is not text")


async def test_a_curve_grows_while_its_task_runs(page, refloat):
    report = "echo reported metrics: step={} loss={}".format
    script = f"{report(1, 0.9)}; {report(2, 0.5)}; {HOLD}; {report(3, 0.25)}"
    await refloat.submit({"tasks": {"train": {"script": script}}}, run_id="r")
    await visit(page, "runs/r?tab=results")
    curve = page.get_by_role("figure")
    await expect(curve).to_have_text("loss 0.5 after 2 reports")
    assert await drawn(curve) == [{"": [[1, 0.9], [2, 0.5]]}, False]
    (refloat.folder / "gate").touch()
    await expect(curve).to_have_text("loss 0.25 after 3 reports")
    await expect(page.get_by_role("region", name="Metrics")).to_contain_text("train.loss0.25")


async def test_downloads_have_names_and_a_missing_one_is_not_saved(page, refloat):
    await refloat.run(FILES, run_id="r")
    await visit(page, "runs/r?tab=results")
    name, path = await save(page, "Download final")
    assert (name, path.read_text()) == ("model", "41\n")
    name, path = await save(page, "Download parts")
    with tarfile.open(path) as archive:
        files = {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}
    assert (name, files) == ("parts.tar", {"parts/a.txt": b"a\n", "parts/b.txt": b"b\n"})

    await refloat.run(FILES, {"code": 1}, run_id="failed")
    await visit(page, "runs/failed?node=make&view=outputs")
    await expect(page.get_by_role("region", name="Outputs of attempt 1")).to_contain_text("failed")
    assert (await save(page, "Download model"))[1].read_text() == "41\n"

    for path in stored_files(refloat.folder):
        if path.name == "model":
            path.unlink()
    await visit(page, "runs/r?tab=results")
    await page.get_by_role("button", name="Download final").click()
    outputs = page.get_by_role("region", name="Outputs")
    await expect(outputs.get_by_role("alert")).to_contain_text("makes it again")


async def test_behind_a_tls_proxy_and_with_a_bucket(start, runner, monkeypatch):
    with buckets.gcs(monkeypatch) as bucket:
        await start(store=f"{bucket}/refloat")
        url = f"https://127.0.0.1:{(port := free_port())}"
        gateway = await start("gateway")
        with nginx(runner.folder / "nginx", port, gateway.url):
            async with chromium(ignore_https_errors=True) as page:
                await sign_in(page, url, gateway.token)
                await page.get_by_role("link", name="Submit", exact=True).click()
                source = FILES.replace("exit $CODE", f"echo held; {HOLD}")
                await page.get_by_label("Source").fill(source)
                await page.get_by_role("button", name="Run it").click()
                await page.locator(".node.running", has_text="make").click()
                await expect(page.get_by_label("Log")).to_have_text("held")
                (runner.folder / "gate").touch()
                await expect(page.locator(".heading .state")).to_contain_text("succeeded")
                await page.get_by_role("link", name="Outputs").click()
                await expect(page.get_by_label("a.txt", exact=True)).to_have_text("a")
                assert (await save(page, "Download model"))[1].read_text() == "41\n"
                await visit(page, f"runs/{await run_with_each_kind(runner)}?node=t&view=outputs")
                await page.get_by_role("link", name=TRACKER).scroll_into_view_if_needed()
                await check_sandbox(page)
        assert stored_files(runner.folder) == []
        assert gateway.token not in (runner.folder / "nginx/access.log").read_text()
        await start.stop()


async def test_kfps_metrics_curves_matrices_and_reports_are_drawn(page, refloat):
    await visit(page, f"runs/{(await run_kfp(refloat, 'visual:drawn')).run_id}?tab=results")
    await expect(page.get_by_role("region", name="Metrics")).to_contain_text("evaluate.auc0.875")
    await expect(page.get_by_role("img", name="ROC curve").locator("canvas")).to_be_visible()
    matrix = page.get_by_role("table", name="Confusion matrix")
    await expect(matrix.locator("tbody tr")).to_have_text(["cat71", "dog29"])
    await page.keyboard.press("End")
    await expect(page.get_by_role("heading", name="Findings")).to_be_visible()
    await expect(page.frame_locator("iframe").get_by_role("heading")).to_have_text("A page")


async def test_a_flyte_deck_is_shown(page, refloat):
    flow = """
        from flytekit import Deck, task, workflow

        @task(enable_deck=True, deck_fields=[])
        def score() -> float:
            Deck("report", "<p>All is well.</p>")
            return 0.5

        @workflow
        def scored() -> float:
            return score()
        """
    (folder := refloat.folder / "codebase").mkdir()
    await visit(page, f"runs/{(await refloat.run(write(folder, flow, 'flow.py'))).run_id}")
    await page.get_by_role("link", name="Results").click()
    await expect(page.frame_locator("iframe").get_by_text("All is well.")).to_be_visible()


async def test_a_katib_experiment_of_argo_workflows_is_submitted_and_read(page, refloat):
    source = (REPOSITORY / "examples/katib_argo.yaml").read_text()
    path = write(refloat.folder, source.replace('min: "1"', 'min: "4"'))
    await page.get_by_role("link", name="Submit", exact=True).click()
    await page.get_by_label("Pipeline").set_input_files(path)
    await page.get_by_role("button", name="Run it").click()
    await expect(page.locator(".heading .state")).to_contain_text("succeeded")
    await page.get_by_role("link", name="Trials").click()
    best = page.get_by_role("table", name="Leaderboard").locator("tbody tr").first
    await expect(best).to_contain_text("succeeded04")
    await best.get_by_role("link").click()
    await page.get_by_role("table", name="Tasks").get_by_role("link", name="benchmark").click()
    await expect(page.get_by_label("Log")).to_have_text("loss = 0")


async def test_an_argo_workflow_gets_its_parameter_and_shows_its_artifact(page):
    source = """
    apiVersion: argoproj.io/v1alpha1
    kind: Workflow
    metadata: {generateName: greet-}
    spec:
      entrypoint: main
      arguments: {parameters: [{name: tone, value: calm, enum: [calm, loud]}]}
      templates:
        - {name: main, dag: {tasks: [{name: say, template: say}]}}
        - name: say
          container: {image: a, command: [sh, -c, "echo {{workflow.parameters.tone}} > /tmp/said.txt"]}
          outputs: {artifacts: [{name: said, path: /tmp/said.txt}]}
    """
    await page.get_by_role("link", name="Submit", exact=True).click()
    await page.get_by_label("Source").fill(source)
    await page.get_by_label("tone").select_option("loud")
    await page.get_by_role("button", name="Run it").click()
    await page.get_by_role("link", name="Results").click()
    await expect(page.get_by_role("region", name="say").locator("pre")).to_have_text("loud")


async def test_metadata_that_is_shaped_like_an_element_or_a_pickle_stays_data(page, refloat):
    element = {"constructor": None, "__v": 1, "type": "img", "props": {"src": "x"}}
    described = {
        "pickle": {"python": "list", "outline": {}, "text": element},
        "model": {"python": "3.11", "auc": 0.5},
    }
    outputs = {n: {"type": "path", "uri": None, "metadata": m} for n, m in described.items()}

    async def with_those_outputs(route):
        await route.fulfill(json=await (await route.fetch()).json() | {"outputs": outputs})

    await refloat.run("tasks: {t: {command: ['true']}}", run_id="r")
    await page.route("**/node?*", with_those_outputs)
    await visit(page, "runs/r?node=t&view=outputs")
    panel = page.get_by_role("complementary", name="Node")
    await expect(panel).to_contain_text('"props":{"src":"x"}} a pickled list')
    await expect(panel.locator(".tiles")).to_have_text("auc0.5")
    await page.unroute_all(behavior="ignoreErrors")


async def test_a_parquet_file_is_shown_as_it_was_written(page, refloat):
    import pyarrow.parquet

    columns = {
        "day": [date(2020, 1, 2)],
        "share": pyarrow.array([0.1], pyarrow.float32()),
        "ids": [[2**53 + 1]],
    }
    path = refloat.folder / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.table(columns), path, compression="zstd")
    task = {"script": f'cp {path} "$REFLOAT_OUTPUTS"', "outputs": {path.name: "path"}}
    await visit(page, f"runs/{(await refloat.run({'tasks': {'t': task}})).run_id}?tab=results")
    cells = page.get_by_role("table", name=path.name).locator("td")
    await expect(cells).to_have_text(["2020-01-02", "0.1", f"[{2**53 + 1}]"])
