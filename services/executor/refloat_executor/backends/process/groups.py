"""Starts and stops process groups, through the spawner.

Each task runs in a process group of its own, so that whatever it starts can be killed with it. The
executor does not start a task itself. It sends requests over a socket to spawner.py, and this
module is the executor's side of that socket.
"""

import asyncio
import itertools
import math
import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import psutil

from refloat.common import aio
from refloat.common.pids import is_running
from refloat_executor.attempts.context import STOP_GRACE
from refloat_executor.backends.process import spawner
from refloat_executor.backends.process.sandbox.supervision import Supervision
from refloat_executor.failures import Failed, facts


class Group:
    """One process group. `Groups` calls the `on_*` methods with the spawner's reports."""

    def __init__(
        self,
        groups: "Groups",
        number: int,
        program: str,
        record: Path,
        supervision: Supervision | None,
    ) -> None:
        self.started_at: datetime | None = None
        self.finished_at: datetime | None = None
        self._groups, self._number, self._program, self._record = groups, number, program, record
        self._supervision = supervision
        self.expired = False
        """Whether the spawner killed or refused the group because the lease had ended."""
        self._code: int | None = None
        self._start_error: str | None = None
        self._reported, self._ended = asyncio.Event(), asyncio.Event()

    async def wait_started(self) -> datetime:
        """Return the time of the start, once the process has run for 0.1 s or has ended."""
        await self._reported.wait()
        if self._start_error is not None:
            message = f"cannot start {self._program!r}: {self._start_error}"
            raise Failed(facts("start", "StartError", message))
        if self.started_at is None:
            raise self._lost()
        return self.started_at

    async def wait(self) -> int:
        """Wait for the first process to end, and return its exit code or minus its signal."""
        await self.wait_started()
        await self._ended.wait()
        if self._code is None:
            raise self._lost()
        if self._supervision:
            return self._supervision.exit_code(self._code, self._program)
        return self._code

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def signal(self, number: signal.Signals) -> None:
        self._groups.send("signal", self._number, int(number))

    async def stop(self) -> None:
        """Send SIGTERM, then SIGKILL after `STOP_GRACE` seconds, and wait for the group's end."""
        if not self._ended.is_set():
            self.signal(signal.SIGTERM)
            self.signal(signal.SIGCONT)  # It may have been paused.
            try:
                await aio.wait_for_event(self._ended, STOP_GRACE)
            finally:  # Kill it even if this wait is cancelled, as at a hurried shutdown.
                self.signal(signal.SIGKILL)
            await self._ended.wait()
        # No exit was reported, so the spawner may have died and left the group running.
        if self._code is None and self._start_error is None:
            await kill_recorded(self._record)

    def on_running(self, started: float) -> None:
        self.started_at = datetime.fromtimestamp(started, UTC)
        self._reported.set()

    def on_ended(self, started: float, finished: float, code: int) -> None:
        self.on_running(started)
        self.finished_at = datetime.fromtimestamp(finished, UTC)
        self._code = code
        self._ended.set()

    def on_expired(self, started: float | None) -> None:
        self.expired = True
        if started is not None:
            self.on_running(started)
        self.on_refused(None)

    def on_refused(self, reason: str | None) -> None:
        """The process could not be started. With no `reason`, its outcome is lost instead."""
        self._start_error = reason
        self._reported.set()
        self._ended.set()

    def _lost(self) -> Failed:
        message = "the process that watched the attempt was killed"
        if self.expired:
            message = "the process was killed, because its executor had lost touch with the bus"
        return Failed(facts("run", "ExecutorLost", message))


class Groups:
    """The executor's connection to its spawner, which is started again if it dies."""

    def __init__(self, env: dict[str, str]) -> None:
        self._env = env
        self._lease_ends = math.inf
        self._numbers = itertools.count()
        self._live: dict[int, Group] = {}
        self._requests: list[tuple[object, ...]] = []
        self._writer: asyncio.StreamWriter | None = None
        self._ended_writer: asyncio.StreamWriter | None = None
        """The spawner behind it is exiting, and takes no more requests, such as a late renewal."""
        self._listening: asyncio.Task[None] | None = None

    def open(self) -> None:
        """Start the spawner, unless it is running."""
        if self._listening is None or self._listening.done():
            ours, theirs = socket.socketpair()
            with theirs:
                argv = [sys.executable, "-I", "-S", f"-Xutf8={sys.flags.utf8_mode}"]
                argv += [spawner.__file__, str(psutil.boot_time()), str(_raise_file_limit())]
                child = subprocess.Popen(
                    argv,
                    env=self._env,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,
                )
            self._listening = asyncio.create_task(self._listen(ours, child))
            self._requests.insert(0, ("set_lease_end", self._lease_ends))

    async def close(self) -> None:
        """Let the spawner exit. Returns when every group is dead and every folder is removed."""
        while self._listening and not self._listening.done():
            if self._writer:
                self._flush()
                self._ended_writer = self._writer
                with suppress(OSError):
                    self._writer.write_eof()
            await asyncio.wait([self._listening], timeout=0.05)

    def start(
        self,
        argv: list[str],
        env: dict[str, str],
        cwd: Path,
        log: Path,
        record: Path,
        supervision: Supervision | None,
    ) -> Group:
        """Ask the spawner to start `argv`. It writes the group's id to `record`."""
        number = next(self._numbers)
        command = supervision.command_for(argv) if supervision else argv
        self.send("start", number, command, env, str(cwd), str(log), str(record), bool(supervision))
        return self._live.setdefault(number, Group(self, number, argv[0], record, supervision))

    def set_lease_end(self, moment: float) -> None:
        """Have every group killed at `moment` of `spawner.clock`, unless a later call moves it."""
        self._lease_ends = moment
        self.send("set_lease_end", moment)

    def send(self, *request: object) -> None:
        """Queue a request, which is the name of a method of `Spawner` and its arguments.

        The requests of one turn of the event loop are sent in one write.
        """
        self.open()
        if not self._requests:
            asyncio.get_running_loop().call_soon(self._flush)
        self._requests.append(request)

    def _flush(self) -> None:
        is_open = self._writer is not self._ended_writer
        if self._writer and self._requests and is_open and not self._writer.is_closing():
            self._writer.write(spawner.pack(self._requests))
            self._requests = []

    async def _listen(self, connection: socket.socket, child: "subprocess.Popen[bytes]") -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=connection)
        self._flush()
        buffer = bytearray()
        try:
            with suppress(ConnectionError):
                while data := await reader.read(1 << 16):
                    buffer += data
                    for verb, number, *arguments in spawner.unpack(buffer):
                        group = self._live[number] if verb == "running" else self._live.pop(number)
                        getattr(group, f"on_{verb}")(*arguments)
        finally:
            self._writer.transport.abort()
            self._writer = None
            self._requests = []
            while self._live:
                self._live.popitem()[1].on_refused(None)
            with suppress(subprocess.TimeoutExpired):
                child.wait(1)


async def kill_recorded(path: Path) -> None:
    """Kill the process group that a dead spawner recorded at `path`, and wait for its leader.

    It does nothing if the group's id may belong to another process by now.
    """
    try:
        number, since, boot = str(path.readlink()).split()
    except (OSError, ValueError):
        return
    pid, running_at = int(number), float(since)
    # Another boot time means that the machine has restarted since the record was written.
    if abs(float(boot) - psutil.boot_time()) > 60:
        return
    # A pid is not reused while a group has it as its id. So if the leader is gone, a group with
    # that id is still the recorded one.
    if is_running(pid, running_at, or_earlier=True) or not psutil.pid_exists(pid):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        while is_running(pid, running_at, or_earlier=True):
            await asyncio.sleep(0.02)


@cache
def _raise_file_limit() -> int:
    """Let the executor open as many files as it may, and return the limit that it started with.

    Each running task takes several, so the usual limit would allow only a few hundred. The spawner
    restores the old limit, so tasks get what they would in the user's shell.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports no hard limit, and then refuses that.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return soft
