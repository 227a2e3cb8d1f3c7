"""A small program that starts, reaps and cleans up after the processes of one executor.

It is a process of its own for two reasons. Starting a process and removing a folder are blocking
calls, which would hold up the executor's event loop. And it can kill the tasks when the executor
cannot: when the executor dies in any way, which closes the socket, and when the executor's lease
ends.

Standard input is a socket to groups.py, used in both directions. Each message is a list of tuples.
A request is the name of a method of `Spawner` and its arguments. A report is `running`, `ended`,
`refused` or `expired`, then the number of the process, and then the arguments of the method
`on_<report>` of `Group`.

It imports nothing of Refloat's, so that it starts quickly.
"""

import marshal
import math
import os
import resource
import select
import signal
import sys
import time
from contextlib import suppress

TYPE_CHECKING = False  # Importing `typing` would slow its start.
if TYPE_CHECKING:
    from typing import Any

_START_REPORT_DELAY = 0.1
"""Seconds before a start is reported. If the process ends sooner, only its end is reported."""
_DISCARD_STDERR = (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)
_TASK_SIGNALS = (
    signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2,
)  # fmt: skip
"""The signals that are blocked in bubblewrap and in sandbox/entry.py, but not in the task.

Those two are in the task's group, and must survive them.
"""
# A task may leave folders that it has made read-only, as Go does in its home.
_REMOVE = 'rm -rf -- "$@" || { chmod -R u+rwX -- "$@"; rm -rf -- "$@"; }'
_LEASE_CHECK_INTERVAL = 0.5
"""The longest that the spawner sleeps, in seconds, while a lease covers running processes."""
_REMOVAL_DELAY = 0.25
"""Seconds for which folders are gathered, so that one `rm` removes many of them."""
_REMOVAL_BATCH = 200


def pack(message: list[tuple[object, ...]]) -> bytes:
    """Encode a message, with its length in front."""
    data = marshal.dumps(message)
    return len(data).to_bytes(8) + data


def unpack(buffer: bytearray) -> "list[Any]":
    """Remove the complete messages from `buffer`, and return the tuples in them."""
    items = []
    while len(buffer) >= (end := 8 + int.from_bytes(buffer[:8])):
        items += marshal.loads(buffer[8:end])
        del buffer[:end]
    return items


def clock() -> float:
    """The clock for leases. On Linux it keeps counting while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def _uptime(boot: float) -> float:
    """Seconds since boot. On Linux this is unaffected by changes to the system's date."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.time() - boot


class Spawner:
    def __init__(self, boot: float) -> None:
        self._boot = boot
        self._path = os.pathsep.join([os.defpath, *os.get_exec_path()])
        self._running: dict[int, tuple[int, float]] = {}
        """By pid: the executor's number for the process, and when it started."""
        self._pids: dict[int, int] = {}
        """The pid for each of the executor's numbers."""
        self._unreported: dict[int, float] = {}
        """By pid: when to report that the process is running."""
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
        is_supervised: bool,
    ) -> None:
        """Start a process in a new group, with both its output streams appended to `log`."""
        if clock() >= self._lease_ends:
            self._reports.append(("expired", number, None))
            return
        files = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            # The log is a named pipe, and opening one write-only blocks until it has a reader.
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
                setsigmask=_TASK_SIGNALS if is_supervised else (),
            )
        except (OSError, ValueError) as error:
            self._reports.append(("refused", number, getattr(error, "strerror", str(error))))
            return
        self._running[pid] = (number, started)
        self._pids[number] = pid
        self._unreported[pid] = time.monotonic() + _START_REPORT_DELAY
        # Record the group, so that the next executor can kill it if this spawner and its executor
        # both die. The record is a symbolic link, whose text is written atomically and with one
        # call.
        with suppress(OSError):
            os.symlink(f"{pid} {_uptime(self._boot)} {self._boot}", record)

    def set_lease_end(self, moment: float) -> None:
        self._lease_ends = moment

    def signal(self, number: int, which: int) -> None:
        if number in self._pids:
            _signal_group(self._pids[number], which)

    def remove(self, folder: str) -> None:
        """Remove a folder soon."""
        self._to_remove.append(folder)
        self._remove_at = min(self._remove_at, time.monotonic() + _REMOVAL_DELAY)
        if len(self._to_remove) >= _REMOVAL_BATCH:
            self._remove_folders()

    def serve(self) -> None:
        """Handle requests and reap processes until the executor closes the socket."""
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
        """Kill every group, and wait for all children, including those that remove folders."""
        for pid in self._running:
            _signal_group(pid, signal.SIGKILL)
        self._remove_folders()
        with suppress(ChildProcessError):
            while True:
                os.wait()

    def _enforce_lease(self) -> None:
        if clock() >= self._lease_ends:
            self._reap()  # A process that has already ended keeps its exit code.
            for pid in self._running:
                _signal_group(pid, signal.SIGKILL)
                self._expired.add(pid)

    def _remove_folders(self) -> None:
        """Start `rm` for the gathered folders, so that this loop does not wait for the disk."""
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
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[2]), most_files))
    spawner = Spawner(float(sys.argv[1]))
    try:
        with suppress(ConnectionError):
            spawner.serve()
    finally:
        spawner.close()
