"""File locks with which the commands of one home agree on who runs each run's attempts.

Only the command that holds a run's lock takes its attempts. So they get that command's environment
and end with its Ctrl-C, and no command starts a run that it was not asked for.

A run's lock is one byte of a lock file, at an offset that is a hash of its id. The kernel releases
it as soon as its holder dies, so there is never anything to clean up.
"""

import fcntl
import hashlib
from pathlib import Path
from typing import Final

from refloat.plan.model import BackendName

_UP_BYTES: Final[dict[BackendName, int]] = {"process": 0, "kubernetes": 1}
"""The byte on which each `refloat up` holds a shared lock, by its back end."""


class RunLocks:
    def __init__(self, home: Path) -> None:
        self._file = (home / "server" / "runs.lock").open("a+")
        self.held: set[str] = set()
        """The ids of the runs whose locks this command holds."""
        self._up_backend: BackendName | None = None
        """The back end, if this command is `refloat up`."""

    def close(self) -> None:
        self._file.close()

    def acquire(self, run_id: str) -> bool:
        """Try to lock a run, without waiting. Returns whether this command holds the lock."""
        if self._try_lock(_byte(run_id)):
            self.held.add(run_id)
        return run_id in self.held

    def release(self, run_id: str) -> None:
        self.held.discard(run_id)
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _byte(run_id))

    def announce_up(self, backend: BackendName) -> None:
        """Tell other commands that this one takes every unlocked run of a back end."""
        fcntl.lockf(self._file, fcntl.LOCK_SH, 1, _UP_BYTES[backend])
        self._up_backend = backend

    def is_responsible_for(self, run_id: str) -> bool:
        """Whether this command holds the run's lock, or is `refloat up` and nobody holds it."""
        return run_id in self.held or bool(self._up_backend and self._is_free(_byte(run_id)))

    def is_up_running(self, backend: BackendName) -> bool:
        return backend == self._up_backend or not self._is_free(_UP_BYTES[backend])

    def default_backend(self) -> BackendName:
        """The back end of `refloat up`, or else `process`. Other commands' do not count."""
        return next(filter(self.is_up_running, _UP_BYTES), "process")

    def has_executor(self, run_id: str, backend: BackendName) -> bool:
        """Whether some command holds the run's lock, or a `refloat up` will take it."""
        is_locked = run_id in self.held or not self._is_free(_byte(run_id))
        return is_locked or self.is_up_running(backend)

    def _is_free(self, byte: int) -> bool:
        """Whether no other process locks a byte.

        Do not call it for a byte that this process has locked. POSIX locks belong to the process,
        so the test would succeed and then release that lock.
        """
        if free := self._try_lock(byte):
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)
        return free

    def _try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True


def _byte(run_id: str) -> int:
    return len(_UP_BYTES) + int.from_bytes(hashlib.sha256(run_id.encode()).digest()[:7])
