"""Exit handlers, ignore_upstream_failure, retries and time limits."""

import pytest

from tests.support.kfp import compile_to, nodes_of, notes, run_kfp, shown
from tests.support.pipelines import HOLD, verdicts

pytestmark = pytest.mark.slow


def status(run):
    [node] = nodes_of(run, "status-of")
    return node.outputs["Output"]


async def test_an_exit_task_sees_the_failure_and_then_the_retrys_success(refloat, tmp_path):
    script = 'cat "$SCRATCH/fixed"'
    run = await run_kfp(refloat, "failures:guarded", {"script": script}, "failed", run_id="r")
    assert status(run) == {
        "state": "FAILED",
        "pipeline_job_resource_name": "guarded-r",
        "pipeline_task_name": "exit-handler-1",
        "error_code": 2,
        "error_message": f"exit-handler-1/shell: {run.cause.message}",
        "note": "n!",
    }
    (tmp_path / "fixed").write_text("mended")
    await refloat.client.retry("r")
    run = await refloat.wait("r")
    assert (run.state, shown(run)) == ("succeeded", ["mended"])
    assert (status(run)["state"], status(run)["error_message"]) == ("SUCCEEDED", None)


async def test_an_exit_task_runs_on_a_cancel(refloat, tmp_path):
    run_id = await refloat.submit(compile_to(tmp_path, "failures:guarded"), {"script": HOLD})
    await refloat.held()
    await refloat.client.cancel(run_id)
    run = await refloat.wait(run_id)
    assert (run.state, status(run)["state"]) == ("cancelled", "CANCELLED")


async def test_each_handler_has_its_own_outcome_and_may_be_a_pipeline(refloat):
    run = await run_kfp(refloat, "failures:handlers", state="failed")
    assert shown(run) == ["inside", "second handler", "tidied", "tidied again"]
    assert status(run)["state"] == "SUCCEEDED"


async def test_an_exit_pipeline_branches_on_the_status(refloat):
    assert shown(await run_kfp(refloat, "failures:alarming", state="failed")) == ["alarm"]


async def test_ignoring_a_failure_takes_defaults_and_does_not_rescue_the_run(refloat):
    run = await run_kfp(refloat, "failures:ignoring", state="failed")
    assert shown(run) == [repr(["lost", "kept", None]), "default"]
    assert (run.cause.node_id, len(run.node("salvage").attempts)) == ("broken", 1)
    assert (status(run)["state"], status(run)["pipeline_task_name"]) == ("FAILED", "broken")


async def test_retry_policies(refloat):
    run = await run_kfp(refloat, "failures:retries", state="failed")
    assert {node.id: (len(node.attempts), node.state) for node in nodes_of(run, "shell")} == {
        "shell": (3, "succeeded"),
        "shell-2": (2, "failed"),
        "shell-3": (1, "failed"),
        "shell-4": (1, "failed"),
        "flaky/shell": (1, "succeeded"),
        "flaky/shell-2": (3, "succeeded"),
    }
    assert shown(run) == ["lucky"]


async def test_a_task_and_a_run_have_time_limits(refloat):
    run = await run_kfp(refloat, "pods:slow", state="failed")
    assert verdicts(run.node("shell")) == [("user", "timeout")]
    run = await run_kfp(refloat, "pods:overdue", state="failed")
    assert "deadline" in run.cause.rule
    assert "time to live" in notes(run)


async def test_a_handler_written_for_kfps_own_back_end_sees_complete(refloat):
    run = await run_kfp(refloat, "failures:completing")
    assert run.node("is-complete").outputs == {"Output": True}
