"""A cancel stops every node of a run, and the run can be resumed afterwards."""

import pytest

from tests.support.pipelines import is_alive, lines

TRUE = "tasks: {only: {command: ['true']}}"


async def test_cancel_stops_what_runs_and_what_is_queued_and_can_be_resumed(
    start, runner, tmp_path
):
    await start(slots=1)
    run_id = await runner.submit("""
        tasks:
          backing-off: {script: test "$REFLOAT_ATTEMPT" = 2, retry: {limit: 1, backoff: 1h}}
          running: {script: 'trap "" TERM; HOLD'}
          queued: {script: echo queued >> "$SCRATCH/ran"}
          later: {command: ["true"], after: [running]}
        """)
    [pid] = await runner.held()
    await runner.until(run_id, "FailureJudged")
    await runner.client.cancel(run_id)
    run = await runner.wait(run_id)
    assert {run.state, *(node.state for node in run.nodes)} == {"cancelled"}
    assert not is_alive(pid)

    (tmp_path / "gate").touch()
    await runner.client.retry(run_id)
    assert (await runner.wait(run_id)).state == "succeeded"
    assert lines(tmp_path / "ran") == ["queued"]


@pytest.mark.parametrize("services", [["scheduler"], ["scheduler", "compiler"]])
async def test_cancel_needs_no_other_service(start, runner, services):
    await start(*services)
    run_id = await runner.submit(TRUE)
    await runner.until(run_id, "NodeScheduled" if "compiler" in services else "RunSubmitted")
    await runner.client.cancel(run_id)
    assert (await runner.wait(run_id)).state == "cancelled"
    await start()
    await runner.client.retry(run_id)
    run = await runner.wait(run_id)
    assert (run.state, sum(a.started_at is not None for a in run.nodes[0].attempts)) == (
        "succeeded",
        1,
    )
