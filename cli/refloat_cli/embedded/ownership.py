"""Which command runs the attempts of which run.

A run's attempts are taken by one command at a time, so they get that command's environment, end
with its Ctrl-C, and are started by no command that was not asked for them. Each run is one byte of
a lock file, so nothing is left to clean up, and a command that dies lets go at once.
"""

import fcntl
import hashlib
from pathlib import Path
from typing import Final

from refloat.plan.model import Backend

_STANDING_BY: Final[dict[Backend, int]] = {"process": 0, "kubernetes": 1}
"""The byte that each `refloat up` holds for its back end."""


class Ownership:
    def __init__(self, home: Path) -> None:
        self._file = (home / "server" / "runs.lock").open("a+")
        self.mine: set[str] = set()
        self._standing_by: Backend | None = None

    def close(self) -> None:
        self._file.close()

    def acquire(self, run_id: str) -> bool:
        if self._try(_byte(run_id)):
            self.mine.add(run_id)
        return run_id in self.mine

    def release(self, run_id: str) -> None:
        self.mine.discard(run_id)
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _byte(run_id))

    def own_all(self, backend: Backend) -> None:
        """Let others know that this command takes every run of a back end that has no owner."""
        fcntl.lockf(self._file, fcntl.LOCK_SH, 1, _STANDING_BY[backend])
        self._standing_by = backend

    def owns(self, run_id: str) -> bool:
        return run_id in self.mine or bool(self._standing_by and self._is_free(_byte(run_id)))

    def has_standby(self, backend: Backend) -> bool:
        return backend == self._standing_by or not self._is_free(_STANDING_BY[backend])

    def default_backend(self) -> Backend:
        """That of `refloat up`. What another passing command was started with does not count."""
        return next(filter(self.has_standby, _STANDING_BY), "process")

    def is_unattended(self, run_id: str, backend: Backend) -> bool:
        is_owned = run_id in self.mine or not self._is_free(_byte(run_id))
        return not is_owned and not self.has_standby(backend)

    def _is_free(self, byte: int) -> bool:
        if free := self._try(byte):
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)
        return free

    def _try(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True


def _byte(run_id: str) -> int:
    return len(_STANDING_BY) + int.from_bytes(hashlib.sha256(run_id.encode()).digest()[:7])
