"""Stored pipelines, events, approvals and pools over HTTP."""

import json

import pytest

from tests.support.http import ask
from tests.support.waiting import eventually

LARGE = 2**53 + 1
NIGHTLY = """\
name: nightly
params: {day: {type: str}, rows: {type: int}, rate: 0.5}
triggers:
  - {cron: "0 2 1 1 *", timezone: Europe/Berlin, params: {day: "${{ trigger.date }}"}}
  - {event: data.arrived, overlap: allow, params: {day: now, rows: "${{ trigger.data.rows }}"}}
tasks: {nap: {sleep: 0s}}
"""
REVIEW = {
    "tasks": {
        "review": {"approval": {"message": "Publish?", "inputs": {"copies": "int"}}},
        "audit": {"approval": "Lawful?"},
    }
}


def key(text):
    return {"Idempotency-Key": text}


async def runs_of(http, query):
    return (await ask(http, "GET", f"runs?{query}"))["runs"]


async def refusal(http, path, status, **options):
    return json.dumps(await ask(http, "POST", path, status, **options))


@pytest.mark.slow
async def test_a_pipeline_is_deployed_run_paused_and_undeployed(http, refloat):
    body = {"source": NIGHTLY, "params": {"rows": 7}, "by": "ci", "priority": 2}
    first = await ask(http, "POST", "pipelines", json=body, headers=key("a"))
    assert (first["version"], first["changed"]) == (1, True)
    assert [t[4:] for t in first["triggers"][0]["next_times"]] == ["-01-01T02:00:00+01:00"] * 3
    assert not (await ask(http, "POST", "pipelines", json=body))["changed"]
    await ask(http, "POST", "pipelines", json=body | {"source": f"{NIGHTLY}# Revised."})
    # A repeat gets the first answer, and does not put the old source back.
    assert await ask(http, "POST", "pipelines", json=body, headers=key("a")) == first
    assert (await ask(http, "GET", "pipelines/nightly"))["version"] == 2
    assert await ask(http, "GET", "pipelines/nightly/source?version=1") == NIGHTLY.encode()
    assert await ask(http, "GET", "pipelines/nightly/params") == {
        "pipeline": "nightly@2",
        "params": {
            "day": {"type": "str", "required": True, "default": None},
            "rows": {"type": "int", "required": False, "default": 7},
            "rate": {"type": "float", "required": False, "default": 0.5},
        },
    }

    assert not (await ask(http, "POST", "check", json={"pipeline": "nightly@1"}))["valid"]
    submission = {"pipeline": "nightly@latest", "params": {"day": "x"}, "priority": 5}
    run = await ask(http, "POST", "runs", 201, json=submission, headers=key("c"))
    assert (run["pipeline"], run["priority"], run["params"]["rows"]) == ("nightly@2", 5, 7)
    await refloat.wait(run["run_id"])
    await ask(http, "POST", "pipelines", json=body)
    again = await ask(http, "POST", "runs", 201, json=submission, headers=key("c"))
    assert (again["run_id"], again["pipeline"]) == (run["run_id"], "nightly@2")
    assert len(await runs_of(http, "pipeline=nightly")) == 1
    assert await runs_of(http, "pipeline=nightly@1") == []

    assert (await ask(http, "POST", "pipelines/nightly/pause", headers=key("b")))["paused"]
    await ask(http, "POST", "pipelines/nightly/unpause", 422, headers=key("b"))
    await ask(http, "POST", "pipelines/nightly/unpause")
    await ask(http, "POST", "pipelines/nightly/pause", headers=key("b"))
    await ask(http, "POST", "pipelines", json=body | {"name": "other"})
    for query, names, total in (
        ("limit=1", ["nightly"], 2),
        ("offset=1", ["other"], 2),
        ("search=NIGHT", ["nightly"], 1),
    ):
        page = await ask(http, "GET", f"pipelines?{query}")
        assert [(p["name"], p["paused"]) for p in page["pipelines"]] == [(n, False) for n in names]
        assert page["total"] == total
    await ask(http, "DELETE", "pipelines/nightly")
    await ask(http, "GET", "pipelines/nightly", 404)
    await ask(http, "POST", "runs", 404, json=submission)
    assert (await ask(http, "GET", "pipelines"))["total"] == 1


async def test_bad_requests_are_refused_and_no_file_of_the_gateway_is_read(
    http, refloat, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.yaml").write_text(plain := "tasks: {nap: {sleep: 0s}}\n")
    for body, words in (
        ({"source": str(tmp_path / "own.yaml")}, "does not compile"),
        (
            {"source": f"{plain}params: {{d: {{type: path}}}}", "params": {"d": "own.yaml"}},
            "is not a path",
        ),
        ({"source": "files: [own.yaml]\ntasks: {t: {command: [ls]}}"}, "own.yaml"),
        ({"source": f"{plain}triggers: [{{files: '*.yaml'}}]"}, "is a relative path"),
        ({"source": plain, "folder": str(tmp_path)}, "folder"),
        ({"source": plain, "cron": "61 * * * *"}, "61"),
        ({"source": plain, "cron": "\ud800"}, "nicode"),
        ({"source": plain, "name": "a b"}, "cannot name"),
    ):
        assert words in await refusal(http, "pipelines", 400, json=body)
    await ask(http, "POST", "pipelines", json={"source": plain, "name": "p", "cron": "0 0 1 1 *"})
    for path, body, words in (
        ("runs", {}, "source"),
        ("runs", {"pipeline": "p@1", "source": plain}, "has its own"),
        ("runs", {"source": plain, "trigger": {}}, "trigger: Extra"),
        ("pipelines/p/backfill", {"start": "soon", "end": "2020-01-01"}, "start"),
        ("pipelines/p/pause", {"until": "2020-01-01"}, "until"),
        ("events/a b", {}, "not an event's name"),
    ):
        assert words in await refusal(http, path, 400, json=body)
    assert "not JSON" in await refusal(http, "events/a", 400, data="rows=1")
    assert "256 KiB" in await refusal(http, "events/a", 413, json="x" * 2**18)
    for path in ("p/source?version=2", "p/params?version=2", "p@1/source", "q"):
        await ask(http, "GET", f"pipelines/{path}", 404)


@pytest.mark.slow
async def test_events_and_a_backfill_start_each_run_once(http, refloat):
    await ask(http, "POST", "pipelines", json={"source": NIGHTLY, "params": {"rows": 7}})
    for name, rows, status in (
        ("data.arrived", LARGE, 202),
        ("data.arrived", LARGE, 202),
        ("data.arrived", 1, 422),
        ("other", 1, 202),
    ):
        await ask(http, "POST", f"events/{name}", status, json={"rows": rows}, headers=key("1"))
    span = {"start": "2019-06-01", "end": "2020-01-01"}  # Its last day counts in full.
    await ask(http, "POST", "pipelines/nightly/backfill", json=span)

    async def firings(count):
        found = (await ask(http, "GET", "pipelines/nightly"))["firings"]
        return len(found) == count and all(f["state"] != "starting" for f in found) and found

    runs = [await refloat.wait(each["run_id"]) for each in await eventually(lambda: firings(2))]
    assert {(r.trigger.kind, r.params["day"], r.params["rows"]) for r in runs} == {
        ("event", "now", LARGE),
        ("cron", "2020-01-01", 7),
    }
    own = {"Refloat-Run": runs[0].run_id}
    await ask(http, "POST", "events/data.arrived", 202, json={"rows": 1}, headers=own)
    assert "circle" in (await eventually(lambda: firings(3)))[0]["reason"]


async def test_approvals_are_listed_and_answered_once(http, refloat):
    await refloat.submit(REVIEW, run_id="r")
    await refloat.run("tasks: {nap: {sleep: 0s}}")
    [run] = await eventually(lambda: runs_of(http, "waiting=true"))
    assert (run["run_id"], run["approvals"]) == ("r", 2)
    path, good = "runs/r/approve?node=review", {"by": "lead", "params": {"copies": "3"}}
    assert "params.copies" in await refusal(http, path, 400, json={"by": "lead"})
    await ask(http, "POST", path, 409, json=good | {"if_epoch": 2})
    for _ in range(2):
        await ask(http, "POST", path, 204, json=good | {"if_epoch": 1}, headers=key("a"))
    assert "lead approved it" in await refusal(http, path, 409, json=good)
    await ask(http, "POST", "runs/r/reject?node=audit", 400, json=good)
    await ask(http, "POST", "runs/r/reject?node=audit", 204, json={"by": "legal", "comment": "no"})
    run = await refloat.wait("r")
    assert run.node("review").outputs == {"copies": 3, "by": "lead"}
    assert run.cause.message == "legal rejected it: no"
    assert await runs_of(http, "waiting=true") == []


async def test_the_pools_name_their_holders_and_waiters(http, refloat):
    refloat.configure(pools={"gpu": 2})
    assert await ask(http, "GET", "pools") == {"pools": []}
    source = "tasks: {fit: {script: 'HOLD', pool: {name: gpu, units: 2}}}"
    await refloat.submit(source, run_id="first")
    await refloat.held()
    await refloat.submit(source, run_id="low")
    await refloat.submit(source, run_id="high", priority=3)

    async def full_line():
        [pool] = (await ask(http, "GET", "pools"))["pools"]
        return len(pool["waiters"]) == 2 and pool

    pool = await eventually(full_line)
    assert pool["holders"] == [{"run_id": "first", "node_id": "fit", "units": 2, "priority": 0}]
    assert (pool["name"], [each["run_id"] for each in pool["waiters"]]) == ("gpu", ["high", "low"])


class TestWithoutTheOtherServices:
    @pytest.fixture
    async def gateway(self, start):
        return await start("gateway")

    async def test_a_change_says_that_the_triggers_service_is_absent(self, http):
        error = (await ask(http, "POST", "pipelines", 424, json={"source": NIGHTLY}))["error"]
        assert (error["code"], error["may_apply"]) == ("absent", False)
        assert "refloat serve triggers" in error["message"]
        assert await ask(http, "GET", "absences/triggers") == [error["message"]]
        assert await ask(http, "GET", "pipelines") == {"pipelines": [], "total": 0}
