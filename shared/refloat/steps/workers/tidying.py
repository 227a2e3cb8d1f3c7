"""Undoes what an attempt has written in a worker pod, so that the next one cannot see it.

A container can neither make a layer of its own nor list what has changed in it, and reading a whole
image would take longer than most attempts. So the places where programs write are looked at first,
and then the rest from the top down, until a budget is spent. A volume that outlives the pod is
never touched.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import site
import stat
import time
from collections import deque
from collections.abc import Collection

_ENTRIES = 1000
_SYSTEM = re.compile(r"/(usr/(local/)?)?(s?bin|lib\w*|share|include)")
_CLOCK_TICK = 20_000_000
"""Nanoseconds within which two changes may give a folder the same time."""


class Baseline:
    """The container's files as they are now. `own` are the mounts that belong to this pod alone."""

    def __init__(self, own: list[str], cwd: str) -> None:
        self._mounts, own = _mounts(), [*map(os.path.realpath, own), "/etc/hosts"]
        self._is_own = {each: each in own or each == "/" for each in self._mounts}
        self._listings: dict[str, set[str]] = {}
        self._stamps: dict[str, int] = {}
        self._rights: dict[str, tuple[int, ...]] = {}
        usual = [*own, "/tmp", "/var/tmp", os.path.expanduser("~"), cwd]
        self._add(deque(each for each in map(os.path.realpath, usual) if each != "/"))
        self._add(deque(["/"]))
        for folder in (*site.getsitepackages(), site.getusersitepackages()):
            self._note(os.path.realpath(folder))
        self._checked_at = time.time_ns()

    def restore(self) -> str | None:
        """Remove what is new. Returns a path that has changed in a way that cannot be undone."""
        # The files of a volume that an attempt has mounted itself would all look new.
        if mounted := _mounts() ^ self._mounts:
            return min(mounted)
        recent, self._checked_at = self._checked_at - _CLOCK_TICK, time.time_ns()
        for path, stamp in self._stamps.items():
            try:
                is_same = (found := os.lstat(path)).st_ctime_ns == stamp
                if not is_same and _rights(found) != self._rights[path]:
                    return path
                if (before := self._listings.get(path)) is None:
                    if not is_same:
                        return path
                elif not is_same or stamp > recent:
                    if missing := before - (now := set(os.listdir(path))):
                        return os.path.join(path, min(missing))
                    for name in now - before:
                        remove(os.path.join(path, name))
                    self._stamps[path] = os.lstat(path).st_ctime_ns
            except OSError:
                return path
        return None

    def _add(self, pending: deque[str]) -> None:
        limit = len(self._stamps) + _ENTRIES
        while pending and len(self._stamps) < limit:
            names = self._note(path := pending.popleft())
            if not _SYSTEM.fullmatch(path):
                pending += (os.path.join(path, name) for name in sorted(names))

    def _note(self, path: str) -> set[str]:
        """Returns the entries of a folder that is newly watched."""
        mount = path
        while mount not in self._is_own:
            mount = os.path.dirname(mount)
        if self._is_own[mount] and path not in self._stamps:
            with contextlib.suppress(OSError):
                if stat.S_ISDIR((found := os.lstat(path)).st_mode):
                    self._listings[path] = set(os.listdir(path))
                self._stamps[path], self._rights[path] = found.st_ctime_ns, _rights(found)
                # Bytecode of the image's own modules may be rewritten, which does no harm.
                return set() if path.endswith("/__pycache__") else self._listings.get(path, set())
        return set()


def _rights(found: os.stat_result) -> tuple[int, ...]:
    return found.st_mode, found.st_uid, found.st_gid


def _mounts() -> set[str]:
    with open("/proc/self/mounts", encoding="utf-8", errors="surrogateescape") as stream:
        written = (line.split()[1] for line in stream)
        return {re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), each) for each in written}


def remove(path: str) -> None:
    if os.path.islink(path) or not os.path.isdir(path):
        os.unlink(path)
    else:
        shutil.rmtree(path)


def empty(folder: str, kept: Collection[str] = ()) -> None:
    for name in set(os.listdir(folder)).difference(kept):
        remove(os.path.join(folder, name))
