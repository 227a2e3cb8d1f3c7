"""A run that a release has stored can be listed, traced, compared and found by `previous`."""

import json

import pytest

from tests.compatibility.old_home import expect
from tests.support.pipelines import write

OLD = """
    name: train
    params: {rate: 1}
    tasks:
      fit:
        env: {RATE: "${{ params.rate }}"}
        script: echo "model $RATE" > "$REFLOAT_OUTPUTS/model"
        outputs: {model: path}
    outputs: {model: "${{ tasks.fit.outputs.model }}"}
"""
NEW = """
    name: train
    previous: {last: {}}
    tasks: {read: {command: [cat, "${{ previous.last.outputs.model }}"]}}
"""


@pytest.mark.slow
def test_an_old_runs_artifact_stays_while_either_run_does(release, cli, tmp_path):
    old, new = write(tmp_path, OLD, "old.yaml"), write(tmp_path, NEW, "new.yaml")
    today, cli.program = cli.program, release.program
    expect(cli, (0, "run", old, "--id", "old"))
    cli.program = today
    listed, traced, _, _, compared, *_, log = expect(
        cli,
        (0, "list", "--name", "train", "--sort", "duration", "--json"),
        (0, "lineage", "old", "model", "--json"),
        (0, "get", "old", "--files", "code"),
        (0, "run", new, "--id", "short"),
        (0, "compare", "old", "short"),
        (0, "delete", "short"),
        (0, "run", new, "--id", "new"),
        (0, "delete", "old"),
        (0, "retry", "new", "--from", "read"),
        (0, "logs", "new", "read"),
    )
    assert [run["run_id"] for run in json.loads(listed)["runs"]] == ["old"]
    [maker] = json.loads(traced)["makers"]
    assert (maker["node_id"], maker["inputs"][0]["value"]) == ("fit", 1)
    assert [path.read_text() for path in (tmp_path / "code").iterdir()] == [old.read_text()]
    assert "previous.last" in compared and "model 1" in log
