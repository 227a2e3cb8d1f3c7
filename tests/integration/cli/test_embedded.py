"""The command with no NATS URL, where it runs the server and the services itself."""

import json
import os
import signal
import stat
import subprocess
import sys

import pexpect
import psutil
import pytest

from refloat.config.embedded_endpoint import read_endpoint
from tests.support.cli import REPOSITORY
from tests.support.pipelines import held_pids, is_alive, lines, write
from tests.support.waiting import wait_until

CHAIN = """
tasks:
  a: {script: 'echo a >> "$SCRATCH/ran"; echo table > "$REFLOAT_OUTPUTS/data"', outputs: {data: path}}
  b:
    script: echo b >> "$SCRATCH/ran"; echo "try $REFLOAT_ATTEMPT"; test -e "$SCRATCH/fixed"
    after: [a]
  c: {script: echo c >> "$SCRATCH/ran", after: [b]}
"""
HELD = """
tasks:
  a: {script: echo "a$WHO" >> "$SCRATCH/ran"}
  b: {script: 'HOLD', after: [a], retry: {system_limit: 1}}
  c: {script: echo "c$WHO" >> "$SCRATCH/ran", after: [b]}
"""
QUICK = 'tasks: {q: {script: \'echo "q$WHO" >> "$SCRATCH/ran"\'}}'


def test_fail_look_fix_and_retry(cli, tmp_path):
    failed = cli("run", write(tmp_path, CHAIN), "--id", "r", code=1)
    why = cli("why", "r").out
    for said in ("b failed on attempt 1", "exited with code 1", "try 1", "refloat retry r"):
        assert said in failed.out
        assert said in why
    assert cli("why", "r", "--json").json["cause"]["node_id"] == "b"

    (tmp_path / "fixed").touch()
    run = cli("retry", "r", "--json").json
    assert lines(tmp_path / "ran") == ["a", "b", "b", "c"]
    assert list((tmp_path / "home/attempts").iterdir()) == []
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

    assert cli("get", "r", "--json").json == run
    assert cli("watch", "r", "--json").json == run
    assert cli("logs", "r", "b").out == "try 2\n"
    assert cli("logs", "r", "b", "--attempt", 1).out == "try 1\n"
    assert [each["run_id"] for each in cli("list", "--json").json["runs"]] == ["r"]
    cli("download", "r", "a", "data")
    assert (tmp_path / "data").read_text() == "table\n"
    assert cli("retry", "r", "--json", code=2).json["error"]["code"] == "not_retryable"
    assert cli.survivors() == []


@pytest.mark.slow
def test_bad_input_exits_2_and_an_absent_server_3(cli, tmp_path):
    bad = write(tmp_path, "tasks:\n  fit: {command: [a], resources: {memory: 4GB}}")
    assert f"{bad}:2: tasks.fit.resources.memory" in cli("check", bad, code=2).err
    assert not (tmp_path / "home").exists()
    run = cli("run", bad, "--json", code=2).json
    assert (run["state"], run["nodes"], run["problems"][0]["line"]) == ("rejected", [], 2)
    assert "No such file" in cli("check", "absent.yaml", code=2).err
    assert "name=value" in cli("check", bad, "-p", "n", code=2).err
    assert "REFLOAT_BACKEND" in cli("list", code=2, REFLOAT_BACKEND="slurm").err
    assert "KUBECONFIG" in cli("run", bad, "--backend", "kubernetes", code=2).err
    assert "apt install nats-server" in cli("list", code=3, REFLOAT_NATS_SERVER="absent").err
    assert "REFLOAT_NATS_URL" in cli("serve", "retry", code=3).err


@pytest.mark.slow
def test_a_run_starts_in_a_home_that_a_separate_executor_has_served(cli, tmp_path):
    up = cli.start("up").ready()
    url = read_endpoint(tmp_path / "home").url
    executor = cli.start("serve", "executor", REFLOAT_NATS_URL=url).ready()
    for command in (executor, up):
        command.signal(signal.SIGTERM).process.wait()
    cli("run", write(tmp_path, QUICK))
    assert lines(tmp_path / "ran") == ["q"]


def test_ctrl_c_leaves_no_process_and_only_retry_goes_on(cli, tmp_path):
    running = cli.start("run", write(tmp_path, HELD), "--id", "r")
    held_pids(tmp_path)
    running.signal(signal.SIGINT).finish(130)
    assert "refloat retry r" in running.err
    assert cli.survivors() == []

    (tmp_path / "gate").touch()
    cli("run", write(tmp_path, QUICK, "other.yaml"))
    assert "refloat retry r" in cli("watch", "r", code=3).err
    assert lines(tmp_path / "ran") == ["a", "q"]

    attempts = cli("retry", "r", "--json").json["nodes"][1]["attempts"]
    assert lines(tmp_path / "ran") == ["a", "q", "c"]
    assert (attempts[0]["failure"]["rule"], attempts[0]["budget"]) == ("interrupted", None)


def test_a_task_dies_with_a_command_that_is_killed(cli, tmp_path):
    running = cli.start("run", write(tmp_path, HELD), "--id", "r")
    [pid] = held_pids(tmp_path)
    running.kill()
    wait_until(lambda: not is_alive(pid))


def test_if_its_spawner_is_killed_too_the_next_command_clears_up(cli, tmp_path):
    running = cli.start("run", write(tmp_path, HELD), "--id", "r")
    [pid] = held_pids(tmp_path)
    wait_until(lambda: "b started" in running.out)
    running.signal(signal.SIGSTOP)
    psutil.Process(pid).parent().kill()
    running.kill()
    assert is_alive(pid)
    assert cli("cancel", "r", "--json").json["state"] == "cancelled"
    assert cli.survivors() == []


def test_a_killed_spawner_costs_a_system_retry_and_leaves_nothing(cli, tmp_path):
    running = cli.start("run", write(tmp_path, HELD), "--json")
    [pid] = held_pids(tmp_path)
    wait_until(lambda: "b started" in running.err)
    psutil.Process(pid).parent().kill()
    held_pids(tmp_path, 2)
    assert not is_alive(pid)
    (tmp_path / "gate").touch()
    first, _ = running.finish().json["nodes"][1]["attempts"]
    assert first["failure"]["verdict"] == "system"
    assert cli.survivors() == []


@pytest.mark.slow
def test_two_terminals_work_whichever_ends_first(cli, tmp_path):
    held = write(tmp_path, HELD)
    first = cli.start("run", held, "--id", "first", WHO="1")
    held_pids(tmp_path)
    second = cli.start("run", held, "--id", "second", WHO="2")
    held_pids(tmp_path, 2)
    cli("run", write(tmp_path, QUICK, "quick.yaml"), WHO="3")  # A later one ends first.
    cli("cancel", "first")
    first.finish(1)  # The one that started the server ends first.
    (tmp_path / "gate").touch()
    second.finish()
    assert lines(tmp_path / "ran") == ["a1", "a2", "q3", "c2"]
    assert cli.survivors() == []


@pytest.mark.slow
def test_up_takes_what_was_submitted_and_outlives_its_server(cli, tmp_path):
    submitted = cli("submit", write(tmp_path, HELD), "--id", "r")
    assert (submitted.out, lines(tmp_path / "ran")) == ("r\n", [])
    up = cli.start("up", WHO="!").ready()
    held_pids(tmp_path)

    file = tmp_path / "home/server/endpoint.json"
    endpoint = json.loads(file.read_text())
    server = psutil.Process(endpoint["pid"])
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert {each.laddr.ip for each in server.net_connections()} == {"127.0.0.1"}
    assert endpoint["token"] not in " ".join(server.cmdline()) + up.err
    cli("list", code=3, REFLOAT_NATS_URL=f"nats://127.0.0.1:{endpoint['port']}")

    server.kill()
    (tmp_path / "gate").touch()
    wait_until(lambda: lines(tmp_path / "ran") == ["a!", "c!"])
    example = [sys.executable, REPOSITORY / "examples/client.py"]
    assert "slope" in subprocess.run(example, capture_output=True, text=True, check=True).stdout
    up.signal(signal.SIGTERM).finish()
    assert cli.survivors() == []


def test_a_terminal_gets_a_live_view(cli, tmp_path):
    argv = ["run", str(write(tmp_path, HELD))]
    env = os.environ | {"TERM": "xterm"}
    with pexpect.spawn(str(cli.program), argv, env=env, timeout=90, encoding="utf-8") as screen:
        screen.expect("1 succeeded, 1 running, 1 pending")
        (tmp_path / "gate").touch()
        screen.expect(pexpect.EOF)
        assert "b started" not in screen.before
    assert screen.exitstatus == 0
