"""One attempt in a worker pod: its files, its process and its log, until it has an ending."""

from __future__ import annotations

import contextlib
import io
import os
import select
import tarfile
import threading
import time
from typing import Any

from refloat.steps.workers import frames
from refloat.steps.workers.running import Processes, expand, oom_kills
from refloat.steps.workers.spool import Spool

_CANNOT_START = 128


class Attempt:
    """`changed` guards it, and is notified of each change."""

    def __init__(self, request: dict[str, Any], root: str, changed: threading.Condition) -> None:
        self.id, self._request, self._root, self._changed = request["id"], request, root, changed
        self.log = Spool(f"{root}/scratch/log")
        self.began = time.monotonic()
        self.ending: dict[str, Any] | None = None
        self.outputs = b""
        self._group: int | None = None
        self._stopped_by: int | None = None

    def signal(self, number: int) -> None:
        with self._changed, contextlib.suppress(ProcessLookupError):
            self._stopped_by = number
            if self._group and self.ending is None:
                os.killpg(self._group, number)

    def run(self, processes: Processes, cwd: str, after_setup: Any) -> None:
        """`after_setup` is called before the task's own command, if this is the pod's first."""
        request, kills, refusal = self._request, oom_kills(), ""
        env = dict(os.environ)
        for name, value in request["env"]:
            env[name] = expand(value, env)
        reading, writing = os.pipe()
        stopped, stop = os.pipe()
        copying = threading.Thread(target=self._copy_log, args=(reading, stopped))
        copying.start()
        try:
            self._lay_out()
            code, place = 0, (env, request["cwd"] or cwd, writing, self._on_start)
            if after_setup and request["setup"]:
                code = processes.run_afresh([expand(e, env) for e in request["setup"]], *place)
            if after_setup and not code:
                after_setup()
            argv = [expand(each, env) for each in request["argv"]]
            code = code or processes.run(argv, *place)
        except (OSError, ValueError) as error:
            code, refusal = _CANNOT_START, f"cannot start {request['argv'][0]!r}: {error}"
        seconds = time.monotonic() - self.began
        processes.kill_the_rest()
        os.close(stop)
        copying.join()
        for descriptor in (reading, writing, stopped):
            os.close(descriptor)
        declared = ""
        with contextlib.suppress(OSError), open(env["REFLOAT_FAILURE"], "rb") as stream:
            declared = stream.read()[-4096:].decode(errors="replace")
        ending = {"code": 128 - code if code < 0 else code, "refusal": refusal, "seconds": seconds}
        ending.update(declared=declared, note=processes.note, out_of_memory=oom_kills() > kills)
        outputs = _small_archive(self._root) if request["has_outputs"] and not code else b""
        with self._changed:
            self.ending, self.outputs = ending, outputs
            self._changed.notify_all()

    def _lay_out(self) -> None:
        if data := self._request.pop("data"):
            with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
                for entry in archive:
                    path = os.path.join(self._root, entry.name)
                    os.makedirs(path if entry.isdir() else os.path.dirname(path), exist_ok=True)
                    if entry.issym():
                        os.symlink(entry.linkname, path)
                    elif not entry.isdir():
                        with open(path, "wb") as stream:
                            stream.write(data[entry.offset_data : entry.offset_data + entry.size])
                        os.chmod(path, entry.mode)
                        os.utime(path, (entry.mtime, entry.mtime))
        for link, target in self._request["links"].items():
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(target, link)

    def _on_start(self, pid: int) -> None:
        with self._changed:
            self._group = pid
            if self._stopped_by:
                self.signal(self._stopped_by)

    def _copy_log(self, reading: int, stopped: int) -> None:
        while reading in select.select([reading, stopped], [], [])[0]:
            data = os.read(reading, 1 << 16)
            with self._changed, contextlib.suppress(OSError):  # A full disk must not block it.
                self.log.write(data)
                self._changed.notify_all()


def _small_archive(root: str) -> bytes:
    """Nothing if the outputs are large or unusual. The helper then sends them, or says why not."""
    data, room = io.BytesIO(), [frames.SMALL]

    def counted(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        room[0] -= entry.size + 4096
        if room[0] < 0 or not (entry.isfile() or entry.isdir()):
            raise OSError("too large")
        return entry

    try:
        with tarfile.open(fileobj=data, mode="w", dereference=True) as archive:
            archive.add(f"{root}/outputs", "outputs", filter=counted)
    except (OSError, RecursionError):
        return b""
    return data.getvalue()
