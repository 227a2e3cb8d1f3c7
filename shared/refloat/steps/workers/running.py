"""Starts the processes of a worker pod's attempts, and sees that none outlives its attempt."""

from __future__ import annotations

import array
import contextlib
import dataclasses
import json
import marshal
import os
import re
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from refloat.steps.workers import programs, tidying
from refloat.steps.workers.fork_server import OWN_FILES, SOCKET, note_of
from refloat.steps.workers.forked import exit_code

_START = os.path.join(os.path.dirname(os.path.dirname(__file__)), "start.py")
_OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")


class Processes:
    def __init__(self, folder: str) -> None:
        """`folder` is for the fork server."""
        self._folder = folder
        self._reaped = threading.Condition()
        self._codes: dict[int, int] = {}
        self._server: tuple[Any, int] | None = None
        """What it was started for, and its pid. One is all that memory allows."""
        os.mkdir(folder)

    @property
    def note(self) -> str:
        return note_of(self._folder) if self._server else ""

    def tidy(self) -> None:
        """An attempt writes to the server's folder if a library has made a folder in there."""
        tidying.empty(self._folder, OWN_FILES if self._server else ())

    def reap(self) -> None:
        """The agent calls this on SIGCHLD."""
        with self._reaped, contextlib.suppress(ChildProcessError):
            self._reaped.notify_all()
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._codes[ended[0]] = exit_code(ended[1])

    def run(
        self,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        log: int,
        on_start: Callable[[int], None],
    ) -> int:
        """Returns the exit code, or minus the signal. Raises OSError if it cannot start."""
        if not (program := programs.recognise(argv, env, cwd)) and self._server:
            self._server = None  # Its libraries would take up the memory of this command.
            self.kill_the_rest()
        start = {"argv": argv, "env": env, "cwd": cwd}
        code = self._fork(program, start, log, on_start) if program else None
        return self.run_afresh(argv, env, cwd, log, on_start) if code is None else code

    def run_afresh(
        self,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        log: int,
        on_start: Callable[[int], None],
    ) -> int:
        on_start(pid := _spawn(argv, env, cwd, log))
        with self._reaped:
            self._reaped.wait_for(lambda: pid in self._codes)
            return self._codes.pop(pid)

    def kill_the_rest(self) -> None:
        """Whatever has left its group is now a child of the agent, or of one of those."""
        server = self._server and self._server[1]
        while strays := [
            pid for pid, parent in _parents() if parent in (1, server) and pid != server
        ]:
            for pid in strays:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.001)
        with self._reaped:
            self._codes = {pid: code for pid, code in self._codes.items() if pid == server}

    def _fork(
        self,
        program: programs.Program,
        start: dict[str, Any],
        log: int,
        on_start: Callable[[int], None],
    ) -> int | None:
        """None if nothing has started."""
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answers:
            try:
                server = self._serve(program, start["env"])
                on_start(server)  # A stop during its imports must not wait for them.
                connection.connect(os.path.join(self._folder, SOCKET))
                request = dataclasses.asdict(program)
                request.update(start, folder=self._folder, joins=False)
                passed = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [log]))]
                connection.sendmsg(
                    [len(data := marshal.dumps(request, 2)).to_bytes(8, "big")], passed
                )
                connection.sendall(data)
                pid = int(answers.readline())
            except (OSError, ValueError):
                return None
            on_start(pid)
            return int(answers.readline() or -signal.SIGKILL)

    def _serve(self, program: programs.Program, env: dict[str, str]) -> int:
        """Returns the pid of a server for the program, once that listens."""
        env = programs.server_variables(program, env)
        key = program.python, program.preloads, env
        if self._server and (self._server[0] != key or self._server[1] in self._codes):
            self._server = None
            self.kill_the_rest()
        if self._server is None:
            self.tidy()
            argv = [program.python, _START, "fork", json.dumps(program.preloads)]
            self._server = key, _spawn(argv, env, self._folder, 2)
        listening = os.path.join(self._folder, SOCKET)
        while not (os.path.exists(listening) or self._server[1] in self._codes):
            time.sleep(0.002)
        return self._server[1]


def _spawn(argv: list[str], env: dict[str, str], cwd: str, log: int) -> int:
    os.chdir(cwd)
    os.putenv("PATH", env.get("PATH", os.defpath))
    return os.posix_spawnp(
        argv[0],
        argv,
        env,
        file_actions=[(os.POSIX_SPAWN_DUP2, log, 1), (os.POSIX_SPAWN_DUP2, 1, 2)],
        setpgroup=0,
        setsigmask=(),
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )


def _parents() -> list[tuple[int, int]]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stream:
            found.append((int(name), int(stream.read().rpartition(b")")[2].split()[1])))
    return found


def oom_kills() -> int:
    """How many of the container's processes the kernel has killed for want of memory."""
    for path in filter(os.path.exists, _OOM_COUNTERS):
        with open(path, encoding="ascii") as stream:
            return sum(map(int, re.findall(r"(?m)^oom_kill (\d+)", stream.read())))
    return 0


def expand(word: str, env: dict[str, str]) -> str:
    """As Kubernetes does, read `$$` as `$`, and `$(NAME)` as a variable if there is one."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else env.get(m[1], m[0]), word
    )
