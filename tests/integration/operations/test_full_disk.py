"""Embedded mode on a disk that is really full, and its one server."""

import shutil
import signal
from pathlib import Path

import psutil
import pytest

from refloat.common.errors import Refused
from refloat.config.embedded_endpoint import endpoint_file, read_endpoint
from refloat.config.settings import load_settings
from refloat_cli.embedded import server as server_module
from refloat_cli.embedded.server import Server
from tests.support.disks import fill, small_disk
from tests.support.pipelines import held_pids, is_alive, lines, write
from tests.support.waiting import wait_until

HELD = """
tasks:
  a: {script: 'HOLD'}
  b: {script: 'echo b >> "$SCRATCH/ran"', after: [a]}
"""
QUICK = "tasks: {q: {script: 'echo hello'}}"
GREEDY = "while true; do head -c 50000000 /dev/zero >> {} || true; done"
"""A script that goes on writing, whatever errors it meets."""


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """The home, on a disk of its own."""
    monkeypatch.setenv("REFLOAT_MIN_FREE", "32Mi")
    with small_disk(tmp_path / "home", 160) as disk:
        yield disk


def rules(node):
    return [each["failure"] and each["failure"]["rule"] for each in node["attempts"]]


@pytest.mark.slow
def test_a_task_that_prints_for_ever_does_not_fill_the_disk(disk, cli, tmp_path):
    source = "tasks: {t: {script: 'yes | head -c 500000000; echo last'}}"
    cli("run", write(tmp_path, source), "--id", "r")
    assert cli("logs", "r", "t").out.endswith("y\nlast\n")


@pytest.mark.parametrize(
    "script",
    ["yes > $REFLOAT_OUTPUTS/big", pytest.param(GREEDY.format("big"), marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_a_task_that_fills_the_disk_fails_alone(disk, cli, tmp_path, script):
    other = cli.start("run", write(tmp_path, HELD), "--json")
    held_pids(tmp_path)
    source = write(tmp_path, f"tasks:\n t:\n  script: {script}", "filler.yaml")
    failed = cli("run", source, "--json", code=1)
    assert rules(failed.json["nodes"][0]) == ["filled-disk"]
    assert f"filled the disk of {disk}" in failed.err
    (tmp_path / "gate").touch()
    assert [rules(node) for node in other.finish().json["nodes"]] == [[None], [None]]
    assert shutil.disk_usage(disk).free > 100 << 20


@pytest.mark.slow
def test_work_is_paused_and_goes_on_once_there_is_room(disk, cli, tmp_path):
    running = cli.start("run", write(tmp_path, HELD), "--id", "r", "--json")
    [pid] = held_pids(tmp_path)
    filler = fill(disk)
    wait_until(lambda: f"the disk of {disk} is full" in running.err)
    assert psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP)
    assert "is full" in cli("why", "r").out

    def refusal():
        submitting = cli.start("submit", write(tmp_path, QUICK, "quick.yaml"))
        return submitting.process.wait() and submitting.finish(2).err

    # For a moment, the scheduler goes by the room that it found for the first run.
    assert "REFLOAT_MIN_FREE" in wait_until(refusal)
    (tmp_path / "gate").touch()
    filler.unlink()
    assert [rules(node) for node in running.finish().json["nodes"]] == [[None], [None]]


@pytest.mark.slow
def test_a_task_that_fails_on_a_full_disk_is_tried_again_when_there_is_room(disk, cli, tmp_path):
    script = f"test $REFLOAT_ATTEMPT = 2 || ! fallocate -l $(($(stat -f -c %a*%S {disk}) - 4000000)) {disk}/x"
    running = cli.start("run", write(tmp_path, f"tasks:\n t:\n  script: {script}"), "--json")
    wait_until(lambda: f"the disk of {disk} is full" in running.err)
    (disk / "x").unlink()
    assert rules(running.finish().json["nodes"][0]) == ["disk-full", None]


@pytest.mark.slow
def test_cancel_and_delete_work_while_a_task_wants_every_byte(disk, cli, tmp_path):
    source = f"tasks:\n t:\n  script: {GREEDY.format(disk / 'elsewhere')}"
    running = cli.start("run", write(tmp_path, source), "--id", "r")
    wait_until(lambda: "is full" in running.out)
    assert cli("cancel", "r", "--json").json["state"] == "cancelled"
    running.finish(1)
    cli("delete", "r")
    assert cli.survivors() == []


@pytest.mark.slow
def test_cancel_and_delete_work_on_a_disk_that_filled_up_between_commands(disk, cli, tmp_path):
    running = cli.start("run", write(tmp_path, HELD), "--id", "r")
    held_pids(tmp_path)
    running.signal(signal.SIGINT).finish(130)
    for command in ("cancel", "delete"):
        fill(disk)
        cli(command, "r")
    assert cli("list", "--json").json["runs"] == []


@pytest.mark.slow
def test_a_run_outlasts_a_disk_on_which_the_server_cannot_write(disk, cli, tmp_path):
    running = cli.start("run", write(tmp_path, HELD), "--id", "r", "--json")
    held_pids(tmp_path)
    first = read_endpoint(disk)
    # While the command is stopped, nothing makes room for the server or replaces it.
    running.signal(signal.SIGSTOP)
    (disk / "server/reserve").unlink()
    filler = fill(disk)
    large = write(tmp_path, f"{QUICK} # {'x' * 50_000}", "large.yaml")
    cli.start("submit", large, REFLOAT_NATS_URL=first.url)
    wait_until(lambda: "no space left" in (disk / "server/server.log").read_text())
    running.signal(signal.SIGCONT)
    wait_until(lambda: fill(disk) and f"the disk of {disk} is full" in running.err)

    (tmp_path / "gate").touch()
    filler.unlink()
    assert running.finish().json["state"] == "succeeded"
    assert lines(tmp_path / "ran") == ["b"]
    assert not first.alive


def test_with_no_room_at_all_a_command_says_so(disk, cli):
    filler = fill(disk)
    assert f"the disk of {disk} is full" in cli("list", code=2).err
    assert cli.survivors() == []
    filler.unlink()
    cli("list")


def test_a_server_that_cannot_be_recorded_is_stopped(cli, tmp_path, monkeypatch):
    def write_private(path, text):
        # The endpoint's file alone meets a full disk.
        (path if path.name != "endpoint.json" else Path("/dev/full")).write_text(text)

    before = psutil.Process().children()
    monkeypatch.setattr(server_module, "write_private", write_private)
    with pytest.raises(Refused, match="is full"), Server(load_settings()):
        pass
    assert psutil.Process().children() == before


@pytest.mark.slow
def test_a_server_that_is_not_recorded_is_replaced(cli, tmp_path):
    up = cli.start("up").ready()
    orphan = read_endpoint(tmp_path / "home")
    up.kill()
    endpoint_file(tmp_path / "home").unlink()
    cli("list")
    assert not is_alive(orphan.pid)
    assert cli.survivors() == []
