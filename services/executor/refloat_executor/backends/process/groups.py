"""A process in a group of its own, so that whatever it starts can be ended with it."""

import asyncio
import itertools
import math
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil

from refloat.common import aio
from refloat.common.pids import is_running
from refloat_executor.attempts.context import STOP_GRACE
from refloat_executor.backends.process import spawner
from refloat_executor.backends.process.sandbox.launcher import Sandbox
from refloat_executor.failures import Failed, facts


class Group:
    def __init__(
        self, groups: "Groups", number: int, program: str, record: Path, sandbox: Sandbox | None
    ) -> None:
        self.started_at: datetime | None = None
        self.finished_at: datetime | None = None
        self._groups, self._number, self._program, self._record = groups, number, program, record
        self._sandbox = sandbox
        self.expired = False
        """Whether the spawner killed it, or did not start it, because the lease had ended."""
        self._code: int | None = None
        self._start_error: str | None = None
        self._reported, self._ended = asyncio.Event(), asyncio.Event()

    async def wait_started(self) -> datetime:
        """When it started. This returns once it has run for a moment, or has ended."""
        await self._reported.wait()
        if self._start_error is not None:
            message = f"cannot start {self._program!r}: {self._start_error}"
            raise Failed(facts("start", "StartError", message))
        if self.started_at is None:
            raise self._lost()
        return self.started_at

    async def wait(self) -> int:
        """The leader's exit code, or minus its signal."""
        await self.wait_started()
        await self._ended.wait()
        if self._code is None:
            raise self._lost()
        return self._sandbox.exit_code(self._code, self._program) if self._sandbox else self._code

    async def stop(self) -> None:
        if not self._ended.is_set():
            self._groups.send("signal", self._number, int(signal.SIGTERM))
            try:
                await aio.wait_for_event(self._ended, STOP_GRACE)
            finally:  # Also when the executor itself is in a hurry to end.
                self._groups.send("signal", self._number, int(signal.SIGKILL))
            await self._ended.wait()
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
        """With no reason, the spawner has died."""
        self._start_error = reason
        self._reported.set()
        self._ended.set()

    def _lost(self) -> Failed:
        message = "the process that watched the attempt was killed"
        if self.expired:
            message = "the process was killed, because its executor had lost touch with the bus"
        return Failed(facts("run", "ExecutorLost", message))


class Groups:
    """The executor's end of the line to its spawner, which is started again if it dies."""

    def __init__(self, env: dict[str, str]) -> None:
        self._env = env
        self._lease_ends = math.inf
        self._numbers = itertools.count()
        self._live: dict[int, Group] = {}
        self._requests: list[tuple[object, ...]] = []
        self._writer: asyncio.StreamWriter | None = None
        self._listening: asyncio.Task[None] | None = None

    def open(self) -> None:
        if self._listening is None or self._listening.done():
            ours, theirs = socket.socketpair()
            with theirs:
                argv = [sys.executable, "-I", "-S", f"-Xutf8={sys.flags.utf8_mode}"]
                argv += [spawner.__file__, str(psutil.boot_time())]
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
        """Returns when every group is dead, and every folder removed."""
        while self._listening and not self._listening.done():
            if self._writer:
                self._flush()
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
        sandbox: Sandbox | None,
    ) -> Group:
        number = next(self._numbers)
        command = sandbox.command_for(argv, cwd) if sandbox else argv
        self.send("start", number, command, env, str(cwd), str(log), str(record), bool(sandbox))
        return self._live.setdefault(number, Group(self, number, argv[0], record, sandbox))

    def set_lease_end(self, moment: float) -> None:
        """Have every group killed at that time of the spawner's clock, unless it is put off."""
        self._lease_ends = moment
        self.send("set_lease_end", moment)

    def send(self, *request: object) -> None:
        self.open()
        if not self._requests:
            asyncio.get_running_loop().call_soon(self._flush)
        self._requests.append(request)

    def _flush(self) -> None:
        if self._writer and self._requests and not self._writer.is_closing():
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
    """Kill the group that a dead spawner left, if it is still that group."""
    try:
        number, since, boot = str(path.readlink()).split()
    except (OSError, ValueError):
        return
    pid, running_at = int(number), float(since)
    if abs(float(boot) - psutil.boot_time()) > 60:
        return
    # An id is not reused while a group bears it, so a group without a leader is still the same.
    if is_running(pid, running_at, or_earlier=True) or not psutil.pid_exists(pid):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        while is_running(pid, running_at, or_earlier=True):
            await asyncio.sleep(0.02)
