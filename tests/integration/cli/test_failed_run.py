"""What the commands show of a run that fails, is fixed and is resumed.

Each command takes about a second to start, so the tests share one run and do not change it.
"""

from types import SimpleNamespace

import pytest

from tests.support.cli import Cli
from tests.support.environment import isolate
from tests.support.pipelines import lines, write

CHAIN = """
tasks:
  a: {script: 'echo a >> "$SCRATCH/ran"; echo table > "$REFLOAT_OUTPUTS/data"', outputs: {data: path}}
  b:
    script: echo b >> "$SCRATCH/ran"; echo "try $REFLOAT_ATTEMPT"; test -e "$SCRATCH/fixed"
    after: [a]
  c: {script: echo c >> "$SCRATCH/ran", after: [b]}
"""


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Lets the run `r` fail, resumes it, and records what the commands printed on the way."""
    folder = tmp_path_factory.mktemp("failed-run")
    cli = Cli(folder)
    try:
        with pytest.MonkeyPatch.context() as monkeypatch:
            isolate(monkeypatch, folder)
            failed = cli("run", write(folder, CHAIN), "--id", "r", code=1)
            why, why_json = cli("why", "r").out, cli("why", "r", "--json").json
            (folder / "fixed").touch()
            run = cli("retry", "r", "--json").json
        attempt_folders = list((folder / "home/attempts").iterdir())
        yield SimpleNamespace(
            cli=cli,
            failed=failed,
            why=why,
            why_json=why_json,
            run=run,
            attempt_folders=attempt_folders,
        )
    finally:
        cli.close()


@pytest.fixture
def cli(history, isolated, monkeypatch):
    """Runs commands in the home of the shared run, and checks that they leave no process."""
    cli = history.cli
    isolate(monkeypatch, cli.folder)
    yield cli
    assert cli.survivors() == []


def test_run_and_why_explain_the_failure(history):
    failed, why = history.failed, history.why
    for phrase in ("b failed on attempt 1", "exited with code 1", "try 1", "refloat retry r"):
        assert phrase in failed.out
        assert phrase in why
    assert history.why_json["cause"]["node_id"] == "b"


def test_retry_runs_only_the_nodes_that_had_not_succeeded(cli):
    assert lines(cli.folder / "ran") == ["a", "b", "b", "c"]


def test_attempts_leave_no_folder_behind(history):
    assert history.attempt_folders == []


def test_retry_prints_the_run_with_the_attempts_of_both_epochs(history):
    run = history.run
    assert {
        "run_id",
        "name",
        "state",
        "started_at",
        "finished_at",
        "outputs",
        "problems",
    } <= run.keys()
    first, second = run["nodes"][1]["attempts"]
    assert (run["state"], first["failure"]["verdict"], second["failure"]) == (
        "succeeded",
        "user",
        None,
    )


def test_get_and_watch_print_the_same_run_as_retry(cli, history):
    run = history.run
    assert cli("get", "r", "--json").json == run
    assert cli("watch", "r", "--json").json == run


def test_logs_prints_the_latest_attempt_unless_another_is_named(cli):
    assert cli("logs", "r", "b").out == "try 2\n"
    assert cli("logs", "r", "b", "--attempt", 1).out == "try 1\n"


def test_list_shows_a_resumed_run_once(cli):
    assert [each["run_id"] for each in cli("list", "--json").json["runs"]] == ["r"]


def test_download_saves_an_artifact_of_a_kept_node(cli):
    cli("download", "r", "a", "data")
    assert (cli.folder / "data").read_text() == "table\n"


def test_retry_refuses_a_run_that_has_succeeded(cli):
    assert cli("retry", "r", "--json", code=2).json["error"]["code"] == "not_retryable"
