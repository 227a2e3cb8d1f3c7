"""A process in a group of its own, so that whatever it starts can be ended with it."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from refloat.processes import born, is_running
from refloat_executor.attempt import STOP_GRACE


class Group:
    def __init__(self, argv: list[str], env: Mapping[str, str], cwd: Path, log: Path) -> None:
        """Raises OSError if the program cannot be started."""
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                argv,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def record(self, path: Path) -> None:
        """Leave what `kill_recorded` needs, should this executor die."""
        path.write_text(f"{self._process.pid} {born(self._process.pid)} {psutil.boot_time()}")

    async def wait(self) -> int:
        """The leader's exit code, or minus its signal. The rest of the group dies with it."""
        if self._process.returncode is None:
            await _exit_of(self._process)
            _signal(self._process.pid, signal.SIGKILL)
        return self._process.wait()

    async def stop(self) -> None:
        if self._process.returncode is not None:
            return
        _signal(self._process.pid, signal.SIGTERM)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wait(), STOP_GRACE)
        finally:  # Also when the executor itself is in a hurry to end.
            if self._process.returncode is None:
                _signal(self._process.pid, signal.SIGKILL)
        await self.wait()


async def kill_recorded(path: Path) -> None:
    """Kill the group that a dead executor left, if it is still that group."""
    try:
        number, since, boot = path.read_text().split()
    except (OSError, ValueError):
        return
    pid = int(number)
    if abs(float(boot) - psutil.boot_time()) > 60:
        return
    # An id is not reused while a group bears it, so a group without a leader is still the same.
    if is_running(pid, float(since)) or not psutil.pid_exists(pid):
        _signal(pid, signal.SIGKILL)
        while is_running(pid, float(since)):
            await asyncio.sleep(0.02)


def _signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


async def _exit_of(process: "subprocess.Popen[bytes]") -> None:
    loop, exited = asyncio.get_running_loop(), asyncio.Event()
    try:
        descriptor = os.pidfd_open(process.pid)
    except (AttributeError, OSError):  # Not Linux, or an old one.
        delay = 0.002
        while process.poll() is None:
            await asyncio.sleep(delay := min(delay * 1.5, 0.1))
        return
    loop.add_reader(descriptor, exited.set)
    try:
        await exited.wait()
    finally:
        loop.remove_reader(descriptor)
        os.close(descriptor)
