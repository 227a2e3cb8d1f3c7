"""Fix and resume, from the command line."""

import signal

import pytest

from tests.support.pipelines import held_pids, write

SOURCE = """
tasks:
  first: {command: ["true"]}
  second: {script: 'HOLD', after: first}
"""


@pytest.mark.slow
def test_an_interrupted_run_is_fixed_with_a_file(cli, tmp_path):
    running = cli.start("run", write(tmp_path, SOURCE), "--id", "r")
    held_pids(tmp_path)
    running.signal(signal.SIGINT).finish(130)

    broken = write(tmp_path, SOURCE.replace("script", "scirpt"), "broken.yaml")
    assert "broken.yaml:4: tasks.second.scirpt" in cli("retry", "r", "--file", broken, code=2).err
    fixed = write(tmp_path, SOURCE.replace("HOLD", "true"), "fixed.yaml")
    out = cli("retry", "r", "--file", fixed).out
    assert ("first kept" in out, "second succeeded" in out) == (True, True)
    assert cli("get", "r", "--source").out == fixed.read_text()
    forecast = cli("retry", "r", "--from", "second", "--dry-run", "--json").json["nodes"]
    assert [(each["node_id"], each["action"]) for each in forecast] == [
        ("first", "keep"),
        ("second", "run"),
    ]
