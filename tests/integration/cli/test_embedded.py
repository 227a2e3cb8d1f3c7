"""Embedded mode, in which a command runs the bus and the services itself: signals and sharing."""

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

HELD = """
tasks:
  a: {script: echo "a$WHO" >> "$SCRATCH/ran"}
  b: {script: 'HOLD', after: [a], retry: {system_limit: 1}}
  c: {script: echo "c$WHO" >> "$SCRATCH/ran", after: [b]}
"""
QUICK = 'tasks: {q: {script: \'echo "q$WHO" >> "$SCRATCH/ran"\'}}'


@pytest.mark.slow
def test_a_run_starts_in_a_home_that_a_separate_executor_has_served(cli, tmp_path):
    up = cli.start("up").ready()
    url = read_endpoint(tmp_path / "home").url
    executor = cli.start("serve", "executor", REFLOAT_NATS_URL=url).ready()
    for command in (executor, up):
        command.signal(signal.SIGTERM).process.wait()
    cli("run", write(tmp_path, QUICK))
    assert lines(tmp_path / "ran") == ["q"]


@pytest.mark.slow
def test_python_steps_can_be_submitted_again_under_the_same_id(cli, tmp_path):
    source = "import refloat\n@refloat.task\ndef one():\n    return 1\n"
    (folder := tmp_path / "codebase").mkdir()
    cli("run", path := write(folder, source, "one.py"), "--id", "r")
    assert "Run r succeeded" in cli("run", path, "--id", "r").out
    path = write(folder, source.replace("1", "2"), "one.py")
    assert "exists" in cli("run", path, "--id", "r", code=2).err


@pytest.mark.slow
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


@pytest.mark.slow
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
