"""A process's log is capped, and all that reads the log still works."""

from contextlib import suppress

import pytest

from refloat_executor.storage import capped_log
from tests.support.pipelines import held_pids, verdicts, write
from tests.support.waiting import wait_until


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(capped_log, "START_BYTES", 10_000)
    monkeypatch.setattr(capped_log, "END_BYTES", 10_000)


async def test_following_masking_and_log_rules(small_limits, start, runner, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "inherited-key")
    await start()
    run_id = await runner.submit("""
        tasks:
          t:
            script: echo first; seq -f "$HF_TOKEN %g" 200000; HOLD; echo bad data; false
            retry: {limit: 1, rules: [{name: mine, log: bad data, verdict: fatal}]}
    """)
    await runner.until(run_id, "NodeStarted")
    followed = ""
    async for chunk in runner.client.logs(run_id, "t", follow=True):
        followed += chunk.decode()
        if "too long to keep" in followed:
            (tmp_path / "gate").touch()
    run = await runner.wait(run_id)

    assert followed == await runner.log(run, "t")
    assert followed.startswith("first\n*** 1\n")
    assert followed.endswith("*** 200000\nbad data\n")
    assert len(followed) < 200_000
    assert "inherited" not in followed
    assert verdicts(run.node("t")) == [("fatal", "mine")]


async def test_a_metric_in_the_part_that_is_left_out_counts(small_limits, refloat):
    task = {
        "search": {"space": {"x": [1]}, "minimize": "loss", "algorithm": "grid"},
        "script": "seq 50000; echo loss=0.25; seq 50000",
    }
    run = await refloat.run({"tasks": {"tune": task}})
    assert run.node("tune").outputs["best"]["metrics"]["loss"] == 0.25


@pytest.mark.slow
def test_the_end_of_a_long_log_outlives_its_executor(cli, tmp_path):
    source = "tasks: {t: {script: 'yes | head -c 200000000; echo last; HOLD'}}"
    running = cli.start("run", write(tmp_path, source), "--id", "r")
    held_pids(tmp_path)
    [folder] = (tmp_path / "home/attempts").iterdir()

    def has_the_last_line():
        with suppress(FileNotFoundError):  # The file is renamed whenever it is full.
            return (folder / "log.newer").read_bytes().endswith(b"last\n")

    wait_until(has_the_last_line)
    running.kill()
    cli("cancel", "r")
    log = cli("logs", "r", "t").out
    assert log.endswith("y\nlast\n")
    assert len(log) < 70 << 20
