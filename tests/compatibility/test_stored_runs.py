"""Today's code opens, reads, resumes and deletes the runs that a release has stored."""

import json

import pytest

from tests.compatibility.old_home import STATES, expect

pytestmark = pytest.mark.slow

TABLE = "1,2\n3,4\n"
EVERYTHING = {"report": f"hello\nweights\na\nb\n0\n1\n{TABLE}300000\n[0,10]\n4"}
OUTPUTS = {
    "failed": EVERYTHING,
    "revised": EVERYTHING,
    "rejected": EVERYTHING,
    "submitted": EVERYTHING,
    "borrower": {"read": "made by lender"},
    "orphan": {"read": "made by deleted"},
    "kfp-failed": {"Output": "3 rows: 0 1 2"},
    "argo": {"read": "weights 1"},
    "katib-failed": {},
    **{
        run: {"resumed": "data\nsaved by attempt 1"}
        for run in ("cancelled", "interrupted", "killed")
    },
    "backoff": {"read": "data"},
    "long-backoff": {"read": "data"},
}
"""Each run that is resumed, with the outputs that it must then have."""
FIXES = {
    "revised": ("-p", "failures=0"),
    "rejected": ("-p", "failures=0"),
    "search": ("--trials", "5"),
}
MAY_RUN_AGAIN = {
    "notify",  # It is in `finally`.
    "ingest",  # It reads a `path` parameter, and the release did not record what that held.
    "called/square",  # Compiled again, it gets the `files` of the pipeline that names it.
}


def nodes(run):
    return {node["id"]: node for node in run["nodes"]}


def finished_work(run):
    """When each attempt of each task that has succeeded began, and the run whose result it has."""
    parents = {node["parent"] for node in run["nodes"]}
    return {
        node["id"]: ([attempt["started_at"] for attempt in node["attempts"]], node["cached_from"])
        for node in run["nodes"]
        if node["state"] == "succeeded" and node["id"] not in parents | MAY_RUN_AGAIN
    }


def test_stored_runs_are_shown_as_the_release_showed_them(old_home, cli):
    then = {run: nodes(shown["get"]) for run, shown in old_home.shown.items()}
    assert then["borrower"]["make"]["cached_from"] == "lender"
    assert then["orphan"]["make"]["cached_from"] == "deleted"
    assert then["backoff"]["flaky"]["state"] == then["long-backoff"]["flaky"]["state"] == "waiting"
    assert then["killed"]["train"]["state"] == "running"
    assert len(then["failed"]["large"]["outputs"]["text"]) > 192 * 1024

    assert {run["run_id"] for run in cli("list", "--json").json["runs"]} == STATES.keys()
    assert old_home.differences(cli) == []


def delete_a_run_whose_result_another_has_cached(old_home, cli):
    cli("delete", "lender")
    assert old_home.differences(cli, ["borrower", "orphan", "long-backoff"]) == []


def resume_every_run_and_keep_its_finished_work(old_home, cli):
    cli("cancel", "long-backoff")
    resumed = [*OUTPUTS, "search"]
    printed = expect(cli, *((0, "retry", run, *FIXES.get(run, ()), "--json") for run in resumed))
    now = dict(zip(resumed, map(json.loads, printed), strict=True))
    for run_id, run in now.items():
        wanted = OUTPUTS.get(run_id, {})
        assert (run_id, run["state"]) == (run_id, "succeeded")
        assert {name: run["outputs"].get(name) for name in wanted} == wanted, run_id
        before, after = finished_work(old_home.shown[run_id]["get"]), finished_work(run)
        assert before or run_id in ("rejected", "submitted")
        assert {node: after.get(node) for node in before} == before, f"{run_id} lost finished work"
    assert len(now["search"]["outputs"]["trials"]) == 5
    assert now["katib-failed"]["outputs"]["best"]["params"] == {"width": 3}
    assert old_home.differences(cli, ["succeeded", "kfp", "katib"]) == []


def delete_every_run_and_leave_nothing(old_home, cli):
    *_, listing, diagnosis = expect(
        cli,
        *((0, "delete", run) for run in STATES if run != "lender"),
        (0, "list", "--json"),
        (0, "doctor", "--json"),
    )
    assert (json.loads(listing)["runs"], json.loads(diagnosis)["dead_letters"]) == ([], [])
    assert [path for path in old_home.path.glob("store/**/*") if not path.is_dir()] == []


def test_stored_runs_are_resumed_and_then_deleted(old_home, cli):
    delete_a_run_whose_result_another_has_cached(old_home, cli)
    resume_every_run_and_keep_its_finished_work(old_home, cli)
    delete_every_run_and_leave_nothing(old_home, cli)


def test_refloat_up_goes_on_with_stored_runs(old_home, cli):
    cli.start("up").ready()
    unfinished = ["submitted", "interrupted", "killed", "backoff"]
    printed = expect(cli, *((0, "watch", run, "--json") for run in unfinished))
    assert [json.loads(run)["outputs"] for run in printed] == [OUTPUTS[run] for run in unfinished]
    assert old_home.differences(cli, ["long-backoff"]) == []
