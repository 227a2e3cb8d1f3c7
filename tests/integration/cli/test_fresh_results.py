"""From the command line: a run gets the data, the variables and the back end that it was given."""

import json
import shutil
import signal
import subprocess

import pytest

from tests.support.pipelines import held_pids, write

pytestmark = pytest.mark.slow

READ = """
    params: {data: {type: path}}
    tasks:
      read: {env: {D: "${{ params.data }}"}, script: 'echo "$(cat "$D") $TABLE" > "$REFLOAT_OUTPUTS/text"', outputs: {text: str}}
      hold:
        env: {T: "${{ tasks.read.outputs.text }}"}
        script: HOLD
    outputs: {text: "${{ tasks.read.outputs.text }}"}
"""


def test_an_interrupted_run_goes_on_with_the_data_as_it_is_now(cli, tmp_path):
    path, data = write(tmp_path, READ), write(tmp_path, "v1", "d.csv")
    assert cli("check", path, "-p", "data=./d.csv").out.endswith("2 tasks.\n")
    running = cli.start("run", path, "-p", "data=./d.csv", "--id", "r", TABLE="dev")
    held_pids(tmp_path)
    running.signal(signal.SIGINT).finish(130)
    data.write_text("v2")
    (tmp_path / "gate").touch()
    assert cli("retry", "r", "--json", TABLE="dev").json["outputs"] == {"text": "v2 dev"}
    preview = cli("retry", "r", "--from", "hold", "--dry-run", TABLE="prod").out
    assert "the variable TABLE has changed" in preview
    assert "TABLE was set when" in cli("retry", "r", "--from", "hold", code=2).err

    path.write_text(f"{path.read_text()}# A comment.\n")
    assert f"--file {path}" in cli("retry", "r", "--from", "hold", code=2).err
    cli("retry", "r", "--from", "hold", "--as-submitted", TABLE="dev")


def test_submit_passes_the_shells_variables_but_no_credential(cli, tmp_path):
    path = write(tmp_path, READ.replace("$TABLE", "$TABLE${API_TOKEN:+!}"))
    write(tmp_path, "v1", "d.csv")
    (tmp_path / "gate").touch()
    submitted = cli(
        "submit", path, "-p", "data=d.csv", "--id", "r", TABLE="prod", API_TOKEN="t0k3n-v4lue"
    )
    assert "API_TOKEN is not stored" in submitted.err
    (tmp_path / "d.csv").unlink()
    cli.start("up", TABLE="dev").ready()
    assert cli("watch", "r", "--json").json["outputs"] == {"text": "v1 prod"}
    files = (path for path in (tmp_path / "home").rglob("*") if path.is_file())
    assert [path for path in files if b"t0k3n-v4lue" in path.read_bytes()] == []


def test_a_run_does_not_take_another_commands_back_end(cli, tmp_path):
    other = cli.start("ui", "--no-browser", "--backend", "kubernetes")
    held = write(tmp_path, "tasks:\n t:\n  script: HOLD", "held.yaml")
    running = cli.start("run", held)
    held_pids(tmp_path)
    path = write(tmp_path, "tasks: {t: {command: ['true']}}")
    for _ in range(3):
        assert cli("submit", path, "--json").json["backend"] == "process"
    assert cli("run", path, "--json").json["backend"] == "process"
    (tmp_path / "gate").touch()
    running.finish()
    assert other.process.poll() is None


def test_a_store_that_is_read_only_refuses_new_runs_and_deletes(cli, tmp_path):
    path = write(tmp_path, "tasks: {t: {command: [echo, hi]}}")
    cli("run", path, "--id", "r")
    store = tmp_path / "home/store"

    def read_only(*words):
        sandbox = [shutil.which("bwrap"), "--dev-bind", "/", "/", "--ro-bind", store, store]
        done = subprocess.run(
            [*sandbox, cli.program, *words, "--json"], capture_output=True, check=False
        )
        return done.returncode, json.loads(done.stdout)["error"]["code"]

    assert read_only("run", path) == read_only("delete", "r") == (2, "store")
    assert cli("logs", "r", "t").out == "hi\n"
