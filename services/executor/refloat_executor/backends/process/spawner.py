"""A small program that starts, reaps and clears up after the processes of one executor.

Each of those holds up its caller, so the executor leaves them to this one. And when the executor
dies, however it does, this one sees its input end and kills what is still running. It does
the same when the executor's lease ends.

It imports nothing of Refloat's, so that it starts at once. Each message is a list of tuples.
"""

import marshal
import math
import os
import select
import signal
import sys
import time
from contextlib import suppress

TYPE_CHECKING = False  # Importing `typing` would slow its start.
if TYPE_CHECKING:
    from typing import Any

_START_REPORT_DELAY = 0.1
"""Of a process that ends this soon, only the end is told."""
_DISCARD_STDERR = (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)
_TASK_SIGNALS = (
    signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2,
)  # fmt: skip
"""Bubblewrap must outlive these, since it is in the task's group. See entry.py."""
# A task may leave folders that it has made read-only, as Go does in its home.
_REMOVE = 'rm -rf -- "$@" || { chmod -R u+rwX -- "$@"; rm -rf -- "$@"; }'
_LEASE_CHECK_INTERVAL = 0.5
_REMOVAL_DELAY = 0.25
_REMOVAL_BATCH = 200


def pack(message: list[tuple[object, ...]]) -> bytes:
    data = marshal.dumps(message)
    return len(data).to_bytes(8) + data


def unpack(buffer: bytearray) -> "list[Any]":
    """Takes the whole messages out of `buffer`."""
    items = []
    while len(buffer) >= (end := 8 + int.from_bytes(buffer[:8])):
        items += marshal.loads(buffer[8:end])
        del buffer[:end]
    return items


def clock() -> float:
    """The time in which leases are told. It goes on while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def _uptime(boot: float) -> float:
    """Unlike the date, Linux's clock for it never shifts."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.time() - boot


class Spawner:
    def __init__(self, boot: float) -> None:
        self._boot = boot
        self._path = os.pathsep.join([os.defpath, *os.get_exec_path()])
        self._running: dict[int, tuple[int, float]] = {}
        """By pid: the executor's number for it, and when it started."""
        self._pids: dict[int, int] = {}
        self._unreported: dict[int, float] = {}
        self._to_remove: list[str] = []
        self._remove_at = math.inf
        self._lease_ends = math.inf
        self._expired: set[int] = set()
        """The pids that were killed because the lease had ended."""
        self._reports: list[tuple[object, ...]] = []

    def start(
        self,
        number: int,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        log: str,
        record: str,
        sandboxed: bool,
    ) -> None:
        if clock() >= self._lease_ends:
            self._reports.append(("expired", number, None))
            return
        files = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            # The log may be a pipe, and opening one only to write waits until it has a reader.
            (os.POSIX_SPAWN_OPEN, 1, log, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        started = time.time()
        try:
            os.chdir(cwd)
            os.putenv("PATH", env.get("PATH", os.defpath))
            pid = os.posix_spawnp(
                argv[0],
                argv,
                env,
                file_actions=files,
                setpgroup=0,  # Not `setsid`, which the Python of conda-forge lacks.
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
                setsigmask=_TASK_SIGNALS if sandboxed else (),
            )
        except (OSError, ValueError) as error:
            self._reports.append(("refused", number, getattr(error, "strerror", str(error))))
            return
        self._running[pid] = (number, started)
        self._pids[number] = pid
        self._unreported[pid] = time.monotonic() + _START_REPORT_DELAY
        # For when both die. The text of a link is written whole, and with one call.
        with suppress(OSError):
            os.symlink(f"{pid} {_uptime(self._boot)} {self._boot}", record)

    def set_lease_end(self, moment: float) -> None:
        self._lease_ends = moment

    def signal(self, number: int, which: int) -> None:
        if number in self._pids:
            _signal_group(self._pids[number], which)

    def remove(self, folder: str) -> None:
        self._to_remove.append(folder)
        self._remove_at = min(self._remove_at, time.monotonic() + _REMOVAL_DELAY)
        if len(self._to_remove) >= _REMOVAL_BATCH:
            self._remove_folders()

    def serve(self) -> None:
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        buffer = bytearray()
        while True:
            due = min(next(iter(self._unreported.values()), math.inf), self._remove_at)
            if self._running and self._lease_ends < math.inf:
                # The timeout of `select` stands still during a suspend, so it is kept short.
                due = min(due, time.monotonic() + _LEASE_CHECK_INTERVAL)
            timeout = None if due == math.inf else max(due - time.monotonic(), 0)
            ready = select.select([0, woken], [], [], timeout)[0]
            self._enforce_lease()
            if woken in ready:
                os.read(woken, 4096)
            if 0 in ready:
                if not (data := os.read(0, 1 << 16)):
                    return
                buffer += data
                for verb, *arguments in unpack(buffer):
                    getattr(self, verb)(*arguments)
            self._reap()
            self._send_reports()
            if time.monotonic() >= self._remove_at:
                self._remove_folders()

    def close(self) -> None:
        for pid in self._running:
            _signal_group(pid, signal.SIGKILL)
        self._remove_folders()
        with suppress(ChildProcessError):
            while True:
                os.wait()

    def _enforce_lease(self) -> None:
        if clock() >= self._lease_ends:
            self._reap()  # What has ended by itself keeps its result.
            for pid in self._running:
                _signal_group(pid, signal.SIGKILL)
                self._expired.add(pid)

    def _remove_folders(self) -> None:
        """Removing waits for the disk, so it is left to `rm`."""
        folders, self._to_remove = self._to_remove, []
        self._remove_at = math.inf
        if folders:
            with suppress(OSError):
                argv = ["sh", "-c", _REMOVE, "sh", *folders]
                os.posix_spawn(
                    "/bin/sh", argv, {"PATH": self._path}, file_actions=[_DISCARD_STDERR]
                )

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (pid := ended[0]) in self._running:
                    _signal_group(pid, signal.SIGKILL)  # The rest of a group dies with its leader.
                    number, started = self._running.pop(pid)
                    del self._pids[number]
                    self._unreported.pop(pid, None)
                    code = os.waitstatus_to_exitcode(ended[1])
                    if pid in self._expired:
                        self._expired.remove(pid)
                        self._reports.append(("expired", number, started))
                    else:
                        self._reports.append(("ended", number, started, time.time(), code))

    def _send_reports(self) -> None:
        now = time.monotonic()
        for pid in [pid for pid, due in self._unreported.items() if due <= now]:
            del self._unreported[pid]
            self._reports.append(("running", *self._running[pid]))
        if self._reports:
            data, self._reports = pack(self._reports), []
            while data:
                data = data[os.write(0, data) :]


def _signal_group(group: int, which: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, which)


if __name__ == "__main__":
    spawner = Spawner(float(sys.argv[1]))
    try:
        with suppress(ConnectionError):
            spawner.serve()
    finally:
        spawner.close()
