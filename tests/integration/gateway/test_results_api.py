"""The routes that find runs, and that give their metrics, logs, artifacts and troubles."""

import io
import tarfile
from datetime import timedelta

import aiohttp
import pytest

from refloat.bus.run_index import RunIndex
from refloat.client import bus_reader
from refloat.client.reading import every_run
from refloat.common.model import utc_now
from refloat.config.settings import load_settings
from refloat_gateway import attention
from refloat_gateway.service import Gateway
from tests.support.http import ask
from tests.support.waiting import eventually

TRAINS = """
    name: train
    params: {rate: 1}
    tasks:
      fit:
        cache: true
        env: {RATE: "${{ params.rate }}"}
        script: |
          echo "reported metrics: step=1 loss=9 norm=1"
          echo "reported metrics: step=2 loss=$RATE norm=nan"
          cd "$REFLOAT_OUTPUTS"; mkdir plots; echo "$RATE" | tee plots/é.svg plots/b.svg > model
        outputs: {model: path, plots: [path]}
      each:
        for_each: [only]
        script: echo x > "$REFLOAT_OUTPUTS/copy"
        outputs: {copy: path}
    outputs: {model: "${{ tasks.fit.outputs.model }}"}
"""


async def get(http, path, status=200, **params):
    return await ask(http, "GET", path, status, params=params)


def names_in(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        return sorted(each.name for each in opened if each.isfile())


async def test_metrics_logs_and_artifacts_come_from_the_run_that_has_them(refloat, http):
    made = await refloat.run(TRAINS, {"rate": 2}, run_id="made")
    cached = await refloat.run(TRAINS, {"rate": 2}, run_id="cached")
    await refloat.run(TRAINS, run_id="other")
    assert cached.node("fit").cached_from == "made"
    assert made.metrics == cached.metrics == {"fit.loss": 2, "fit.norm": None}
    assert cached.node("fit").metrics == {"loss": 2, "norm": None}
    curve = await get(http, "runs/cached/reports", node="fit")
    assert [(row["step"], row["loss"]) for row in curve["rows"]] == [(1, 9), (2, 2)]

    log = await get(http, "runs/made/logs", node="fit")
    for tail in (0, 9, 10_000):
        async with http.get("runs/made/logs", params={"node": "fit", "tail": tail}) as reply:
            offset = int(reply.headers["Refloat-Offset"])
            assert (offset, await reply.read()) == (max(len(log) - tail, 0), log[offset:])
    assert await get(http, "runs/made/logs", node="each[0]", tail=9) == b""

    plots = await get(http, "runs/made/output", node="fit", name="plots")
    assert names_in(plots) == ["plots/b.svg", "plots/é.svg"]
    assert names_in(await get(http, "runs/made/output", node="each", name="copy")) == ["copy/0"]
    assert await get(http, "runs/made/output", name="model") == b"2\n"

    uri = made.node("fit").outputs["plots"][1]["uri"]
    async with http.get("runs/cached/artifact", params={"uri": uri}) as reply:
        assert await reply.read() == b"2\n"
        assert reply.content_disposition.filename == "é.svg"
    assert (await get(http, "runs/made/artifact/files", uri=uri))["total"] == 1
    store = uri.partition("/content/")[0]
    folder = f"{store.rpartition('/')[0]}/made-{made.run_uid}"
    for theirs in (uri, uri.rpartition("/")[0], store, folder):
        for route in ("artifact", "artifact/files"):
            refusal = await get(http, f"runs/other/{route}", 404, uri=theirs)
            assert "no artifact of run other" in refusal["error"]["message"]


@pytest.mark.slow
async def test_the_gateways_copy_of_the_index_follows_runs_and_deletes(
    refloat, client, http, monkeypatch
):
    async def listed(**query):
        return "".join(run["run_id"] for run in (await get(http, "runs", **query))["runs"])

    async def run(run_id, auc):
        source = "params: {auc: 0.0}\ntasks: {t: {sleep: 0s}}\noutputs: {auc: '${{ params.auc }}'}"
        await refloat.run(source, {"auc": auc}, run_id=run_id)

        async def is_listed():
            return run_id in await listed(state="succeeded")

        await eventually(is_listed)

    async def delete(run_id):
        await client.delete(run_id)

        async def is_gone():
            return await RunIndex(client._bus).get(run_id) is None

        await eventually(is_gone)

    for run_id, auc in (("a", 0.5), ("b", 0.9), ("c", 0.7)):
        await run(run_id, auc)
    assert (await listed(), await listed(sort="-metrics.auc")) == ("cba", "bca")
    # On the bus, a list turns to such a copy once it has passed over too many runs.
    for most in (0, 10):
        monkeypatch.setattr(bus_reader, "_MAX_PASSED_OVER", most)
        found, total = await every_run(client._reader, search="a")
        assert ([run.run_id for run in found], total) == (["a"], 1)
    await delete("c")
    await delete("a")
    await run("a", 1.0)
    assert (await listed(), await listed(sort="params.auc")) == ("ab", "ba")
    await delete("a")
    assert (await listed(), (await get(http, "runs"))["total"]) == ("b", 1)
    assert "not a column" in (await get(http, "runs", 400, sort="auc"))["error"]["message"]


@pytest.mark.slow
async def test_the_front_page_has_failures_by_cause_approvals_and_triggers_in_trouble(
    refloat, client, http, monkeypatch
):
    def failing(name):
        task = "{retry: 0, command: [sh, -c, 'exit ${{ params.code }}']}"
        return f"name: {name}\nparams: {{code: 3}}\ntasks: {{t: {task}}}"

    trigger = "triggers: [{run: nightly, state: failed, when: '${{ trigger.run.name }}'}]"
    await client.deploy(f"{trigger}\n{failing('mend')}")
    await client.deploy(failing("nightly"))
    await client.deploy(f"triggers: [{{cron: '0 0 29 2 *'}}]\n{failing('rare')}")
    await refloat.wait(await client.submit("nightly@1"))
    for name, code in (("nightly", 3), ("nightly", 4), ("hourly", 3), ("hourly", 0)):
        await refloat.run(failing(name), {"code": code})
    await refloat.submit("tasks: {g: {tasks: {ask: {approval: Go?}}}}", run_id="asks")

    async def settled():
        page = await get(http, "attention")
        return page if page["approvals"] and page["triggers"] else None

    page = await eventually(settled)
    groups = [(g["pipelines"], g["count"], g["has_passed"]) for g in page["failures"]]
    assert groups == [
        (["nightly"], 1, False),
        (["nightly"], 2, False),
        (["hourly"], 1, True),
    ]
    [asked] = page["approvals"]
    assert (asked["node_id"], asked["message"], asked["may_answer"]) == ("g/ask", "Go?", True)
    [trouble] = page["triggers"]
    assert (trouble["pipeline"], trouble["state"], page["halted"]) == ("mend", "failed", [])
    nobodys = await get(http, "attention", by="nobody")
    assert (nobodys["failures"], len(nobodys["approvals"])) == ([], 1)

    monkeypatch.setattr(attention, "utc_now", lambda: utc_now() + timedelta(days=8 * 366))
    troubles = (await get(http, "attention"))["triggers"]
    assert [(each["pipeline"], each["state"]) for each in troubles[1:]] == [("rare", "late")]


@pytest.mark.slow
async def test_a_run_that_nothing_runs_is_halted_and_can_be_continued(start, runner, nats):
    await start("compiler", "scheduler", "retry")
    continued = []

    async def run_attempts(run_id, _):
        continued.append(run_id)
        await start("executor")

    settings = load_settings(nats_url=nats.url)
    async with (
        Gateway(settings) as deployed,
        Gateway(settings, run_attempts, has_executor=lambda run_id, _: run_id in continued) as ui,
        aiohttp.ClientSession(headers={"Authorization": f"Bearer {ui.token}"}) as http,
    ):
        await runner.submit("tasks: {t: {script: 'HOLD'}}", run_id="r", backend="process")
        await eventually(lambda: runner.client.list(state="running"))
        assert await get(http, f"{deployed.url}/api/v1/halted") == {"r": "stuck"}
        assert await get(http, f"{ui.url}/api/v1/halted") == {"r": "interrupted"}
        await ask(http, "POST", f"{deployed.url}/api/v1/runs/none/continue", 404)
        await ask(http, "POST", f"{ui.url}/api/v1/runs/r/continue", 204)
        await runner.held()
        for gateway in (deployed, ui):
            assert await get(http, f"{gateway.url}/api/v1/halted") == {}
