"""A task's own rules, declarations and checkpoints, as processes."""

import asyncio
import shutil
from datetime import timedelta

import pytest

from refloat_executor.storage import stable_copy
from refloat_executor.storage.store import Store
from tests.support.kubernetes import job
from tests.support.pipelines import verdicts
from tests.support.waiting import eventually


async def test_rules_and_declarations(refloat):
    refloat.configure(
        rules=[{"name": "bad-gpu", "log": "ECC error", "verdict": "system", "advice": "Drain it."}]
    )
    run = await refloat.run("""
        defaults: {retry: {limit: 1, system_limit: 1, backoff: 0}}
        tasks:
          code: {script: exit 42, retry: {rules: [{exit_codes: [41, 42], verdict: fatal, name: no-data}]}}
          early: {script: echo KeyError; seq 5000; exit 1, retry: {rules: [{log: ^KeyError$, verdict: fatal}]}}
          passed-up: {script: exit 127, retry: {rules: [{exit_codes: 127, verdict: user}]}}
          operators: {script: echo uncorrectable ECC error; exit 1}
          fatal:
            script: |
              echo '{"fatal": true, "message": "no rows"}' > "$REFLOAT_FAILURE"; exit 1
          delay:
            script: |
              echo '{"retry_after": "300ms"}' > "$REFLOAT_FAILURE"; exit 1
          words: {script: echo the table is locked > "$REFLOAT_FAILURE"; exit 2}
        """)
    assert {node.id: verdicts(node) for node in run.nodes} == {
        "code": [("fatal", "no-data")],
        "early": [("fatal", "task-rule-1")],
        "passed-up": [("user", "task-rule-1")] * 2,
        "operators": [("system", "bad-gpu")] * 2,
        "fatal": [("fatal", "declared-fatal")],
        "delay": [("user", "declared-delay")] * 2,
        "words": [("user", "exit-code")] * 2,
    }
    assert run.node("words").reason == "exited with code 2: the table is locked"
    assert run.node("operators").attempts[0].failure.advice == "Drain it."
    failure = await refloat.until(run.run_id, "NodeFailed", node_id="delay")
    judged = await refloat.until(run.run_id, "FailureJudged", node_id="delay")
    assert judged.retry_at - failure.time == timedelta(milliseconds=300)


async def test_a_job_runs_as_a_process(refloat):
    words = {"args": ["${{ params.text }}", "$(N) $$"], "env": [{"name": "N", "value": 5}]}
    resource = job('echo "$0|$1"; test $REFLOAT_ATTEMPT = 2', container=words, backoffLimit=1)
    run = await refloat.run(
        {
            "params": {"text": "$(N) $$"},
            "tasks": {"t": {"resource": resource, "retry": {"backoff": 0}}},
        }
    )
    assert verdicts(run.node("t")) == [("user", "exit-code"), None]
    assert await refloat.log(run, "t") == "$(N) $$|5 $\n"


async def test_a_checkpoint_goes_on_across_attempts_and_retry(refloat, tmp_path):
    run = await refloat.run("""
        tasks:
          t:
            script: cd "$REFLOAT_CHECKPOINT"; ln -sfn gone dangling; ln -sfn log latest; echo $REFLOAT_ATTEMPT >> latest; cat log; test $REFLOAT_ATTEMPT = 3
            checkpoint: {every: 1h}
            retry: {limit: 1, backoff: 0}
        """)
    [saved] = (tmp_path / "home/store").glob("**/checkpoints/*/*/log")
    half = saved.parent.with_name("000000009-0")  # A later save that was cut short.
    half.mkdir()
    (half / "log").write_text("torn")
    await refloat.client.retry(run.run_id)
    assert await refloat.log(await refloat.wait(run.run_id), "t") == "1\n2\n3\n"
    await eventually(lambda: not saved.parent.parent.exists())


@pytest.mark.slow
async def test_a_task_whose_machine_is_lost_goes_on_from_its_last_interval(
    start, runner, cli, nats, tmp_path
):
    await start("compiler", "scheduler", "retry")
    store = tmp_path / "store"
    lost = cli.start(
        "serve",
        "executor",
        "--home",
        tmp_path / "lost",
        "--store",
        store,
        REFLOAT_NATS_URL=nats.url,
    )
    run_id = await runner.submit("""
        tasks:
          t: {script: 'cd "$REFLOAT_CHECKPOINT"; cat step 2>&- && exit; echo 41 > new; mv new step; HOLD', checkpoint: {every: 0.1}}
        """)
    await eventually(
        lambda: [
            path for path in store.glob("**/*.saved") if (path.with_suffix("") / "step").exists()
        ]
    )
    await asyncio.to_thread(lost.kill)
    await start("executor", store=str(store))
    run = await runner.wait(run_id)
    assert verdicts(run.node("t")) == [("system", "executor-lost"), None]
    assert await runner.log(run, "t") == "41\n"


def test_a_folder_that_changes_while_it_is_copied_is_copied_again(tmp_path, monkeypatch):
    folder, real_copy = tmp_path / "folder", shutil.copytree
    folder.mkdir()
    (folder / "weights").write_text("half")

    def copy_while_the_task_writes(source, target, **options):
        real_copy(source, target, **options)
        if (folder / "weights").read_text() == "half":
            (folder / "weights").write_text("whole")

    monkeypatch.setattr(shutil, "copytree", copy_while_the_task_writes)
    stable_copy.save_snapshot(folder, tmp_path / "scratch", Store(tmp_path / "store"), "key", "")
    assert (tmp_path / "store/key/weights").read_text() == "whole"
