"""Embedded mode syncs each write, whichever servers are installed or were left running."""

import fcntl
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from refloat import Unreachable
from refloat.common.pids import start_time
from refloat.config.embedded_endpoint import Endpoint, endpoint_file, read_endpoint
from refloat_cli.embedded import server_program
from tests.support.cli import REPOSITORY
from tests.support.nats import Nats
from tests.support.pipelines import lines, write

pytestmark = pytest.mark.slow

CHAIN = """
tasks:
  a: {script: 'echo a >> "$SCRATCH/ran"; echo table > "$REFLOAT_OUTPUTS/data"', outputs: {data: path}}
  b: {script: 'test -e "$SCRATCH/fixed" && cat "$DATA"', env: {DATA: "${{ tasks.a.outputs.data }}"}}
"""
needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def synced_streams(cli, folder, *args):
    """Runs a command with its server traced, and checks that each write of messages is synced."""
    trace = folder / "trace"
    # With -D the server keeps the process id that Refloat started.
    strace = f"strace -D -f --seccomp-bpf -y -s0 -e trace=pwrite64,fsync -o {trace}"
    traced = script(folder / "traced", f'exec {strace} {server_program.find_server()} "$@"')
    cli(*args, REFLOAT_NATS_SERVER=str(traced))
    calls = {}
    for call, stream in re.findall(
        r"(\w+)\(\d+<\S+/streams/(\S+)/msgs/\d+\.blk>", trace.read_text()
    ):
        calls[stream] = calls.get(stream, "") + call[0]
    for stream, letters in calls.items():
        assert re.fullmatch("(p?f)+", letters), f"{stream} has a write without a sync: {letters}"
    return " ".join(stream.lower() for stream, letters in calls.items() if "p" in letters)


@needs_strace
def test_each_write_of_a_run_is_synced(cli, tmp_path):
    (tmp_path / "fixed").touch()
    synced = synced_streams(cli, tmp_path, "run", write(tmp_path, CHAIN))
    for stream in ("commands", "journal", "claims", "runs", "work", "reports"):
        assert stream in synced


@needs_strace
def test_a_home_that_nats_2_9_wrote_opens_whole_and_is_synced(cli, tmp_path):
    old = subprocess.run([REPOSITORY / "scripts/lab/nats", "--old"], capture_output=True, text=True)
    if old.returncode and "ID=debian" not in Path("/etc/os-release").read_text():
        pytest.skip("only Debian has a package of nats-server 2.9")
    assert old.returncode == 0, old.stderr
    # This starts the old server as the first release did, without the option that it rejects.
    disguised = f"""
        test "$1" = --version && exec echo nats-server: v2.10.0
        sed -i /sync_interval/d "$2" && exec {old.stdout.strip()} "$@"
        """
    env = {"REFLOAT_NATS_SERVER": str(script(tmp_path / "old", disguised))}
    run = cli("run", write(tmp_path, CHAIN), "--id", "r", "--json", code=1, **env).json
    cli("run", write(tmp_path, "tasks: {t: {script: 'true'}}", "t.yaml"), "--id", "gone", **env)
    cli("delete", "gone", **env)
    assert "too old to sync each write" in cli("doctor", code=1, **env).out
    listed = cli("list", "--json", **env).json

    assert cli("get", "r", "--json").json == run
    assert cli("list", "--json").json == listed
    cli("get", "gone", code=2)
    (tmp_path / "fixed").touch()
    synced = synced_streams(cli, tmp_path, "retry", "r")
    assert all(stream in synced for stream in ("commands", "journal", "claims", "runs"))
    assert lines(tmp_path / "ran") == ["a"]
    assert cli("logs", "r", "b").out == "table\n"


def test_the_first_server_that_is_new_enough_is_chosen(tmp_path, monkeypatch):
    old = script(tmp_path / "old/nats-server", "echo 'nats-server: v2.9.10'")
    broken = script(tmp_path / "broken/nats-server", "exit 1")
    monkeypatch.setenv("PATH", f"{old.parent}:{broken.parent}")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/python"))
    monkeypatch.setattr(server_program, "_SYSTEM_FOLDERS", ())
    phrase = (
        f"{old} is version 2.9.10, and {broken} does not tell.* 2.10 or later.*nats.io/download"
    )
    with pytest.raises(Unreachable, match=phrase):
        server_program.find_server()

    new = script(tmp_path / "venv/nats-server", "echo 'nats-server: v2.10.0'")
    assert server_program.find_server() == str(new)
    with pytest.raises(Unreachable, match="unset REFLOAT_NATS_SERVER"):
        server_program.find_server(old)


def test_a_server_that_does_not_sync_is_replaced_once_nobody_uses_it(cli, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    with Nats(home / "server") as server:
        # These are the files that the first release keeps beside its server.
        shutil.copy(server.folder / "conf", server.folder / "server.conf")
        pid = server.process.pid
        left = Endpoint(port=server.port, token=server.token, pid=pid, born=start_time(pid))
        endpoint_file(home).write_text(left.model_dump_json())
        with (server.folder / "users.lock").open("w") as users:
            fcntl.flock(users, fcntl.LOCK_SH)
            assert "an older Refloat is running" in cli("list", code=3).err
            assert left.alive

        cli.start("up").ready()
        assert not left.alive
        assert read_endpoint(home).alive
        assert "sync_interval: always" in (server.folder / "server.conf").read_text()
