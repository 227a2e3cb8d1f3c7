"""The first process of a worker pod. It runs attempts one after another, for an executor.

The executor reaches its socket through an `exec` that lasts. `frames.py` has what they say. An
attempt needs no connection, and is kept until an executor says that its outcome is reported.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import threading
import time
import traceback
from typing import Any

from refloat.steps.workers import frames, tidying
from refloat.steps.workers.attempt import Attempt
from refloat.steps.workers.running import Processes

_START_REPORT_DELAY = 0.1
"""An attempt that ends sooner has its start reported with its end, which saves a commit."""
_KEPT_FOR = 86400
"""Seconds for which an attempt's end waits for an executor that has gone."""
_OWN_SCRATCH = ("agent", "drained", "library", "log", "server")


def main(settings: str) -> int:
    # With a shared process namespace, the agent could not tell an attempt's processes from others.
    if os.getpid() != 1:
        return 1
    signals = {signal.SIGCHLD, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    # An agent that has lost a thread would hang its attempt. One that exits fails it.
    threading.excepthook = _exit_for
    agent = Agent(**json.loads(settings))
    _in_thread(agent.listen)
    while not agent.has_nothing_to_do:
        if received := signal.sigtimedwait(signals, 1):
            handle = (
                agent.processes.reap if received.si_signo == signal.SIGCHLD else agent.terminate
            )
            handle()
    open(agent.drained, "wb").close()
    return 0


def _exit_for(failure: threading.ExceptHookArgs) -> None:
    traceback.print_exception(*failure[:3])
    os._exit(1)


def _in_thread(work: Any, *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Agent:
    def __init__(
        self, root: str, folders: list[str], own: list[str], drained: str, idle: float
    ) -> None:
        """`folders` are an attempt's under `root`, and `own` the pod's other private mounts."""
        self._root, self._folders, self._own, self._idle = root, folders, own, idle
        self.drained, self._cwd = drained, os.getcwd()
        self.processes = Processes(f"{root}/scratch/server")
        self._changed = threading.Condition()
        self._attempt: Attempt | None = None
        self._has_run: dict[str, bool] = {}
        """For each attempt that it has heard of, whether it started. Neither ever changes."""
        self._baseline: tidying.Baseline | None = None
        self._heard_at = time.monotonic()
        """For as long as an executor is heard, it is that one which ends an idle worker."""
        self._is_retired = self._is_terminating = False
        os.mkdir(f"{root}/scratch/log")

    @property
    def has_nothing_to_do(self) -> bool:
        with self._changed:
            alone = time.monotonic() - self._heard_at
            if self._attempt:
                return bool(self._attempt.ending) and alone > _KEPT_FOR
            self._is_retired |= (is_over := self._is_terminating or alone > self._idle)
            return is_over

    def terminate(self) -> None:
        """The pod is being deleted. It ends as the attempt does, so that its status says why."""
        with self._changed:
            self._is_terminating = self._is_retired = True
            if attempt := self._attempt:
                attempt.signal(signal.SIGTERM)
                _in_thread(self._exit_after, attempt)

    def _exit_after(self, attempt: Attempt) -> None:
        with self._changed:
            self._changed.wait_for(lambda: attempt.ending)
        time.sleep(0.5)  # For the last frames. The helper can still send the log if that is late.
        os._exit(attempt.ending["code"] if attempt.ending else 1)

    def listen(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"{self._root}/scratch/agent")
        listener.listen()
        while True:
            _in_thread(self._serve, listener.accept()[0])

    def _serve(self, connection: socket.socket) -> None:
        buffer, sending = bytearray(), threading.Lock()

        def send(kind: str, data: bytes = b"", **fields: Any) -> None:
            with sending:
                connection.sendall(frames.pack(kind, data, **fields))

        _in_thread(self._beat, send)
        with contextlib.suppress(ConnectionError):
            while data := connection.recv(1 << 18):
                buffer += data
                self._heard_at = time.monotonic()
                for frame in frames.unpack(buffer):
                    getattr(self, f"_on_{frame['kind']}")(frame, send)

    def _beat(self, send: Any) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                send("beat")
                time.sleep(frames.BEAT_INTERVAL)

    def _on_beat(self, frame: dict[str, Any], send: Any) -> None:
        """Like any frame, it has shown that an executor is there."""

    def _on_run(self, frame: dict[str, Any], send: Any) -> None:
        with self._changed:
            if not (self._is_retired or self._attempt or frame["id"] in self._has_run):
                self._has_run[frame["id"]] = True
                self._attempt = Attempt(frame, self._root, self._changed)
                after_setup = None if self._baseline else self._take_baseline
                _in_thread(self._attempt.run, self.processes, self._cwd, after_setup)
        self._on_follow({**frame, "offset": 0}, send)

    def _on_follow(self, frame: dict[str, Any], send: Any) -> None:
        with self._changed:
            attempt, has_run = self._attempt, self._has_run.setdefault(frame["id"], False)
        if attempt and attempt.id == frame["id"]:
            _in_thread(self._report, attempt, frame["offset"], send)
        else:
            send("absent", has_run=has_run)

    def _on_stop(self, frame: dict[str, Any], send: Any) -> None:
        if (attempt := self._attempt) and attempt.id == frame["id"]:
            attempt.signal(signal.SIGTERM)
            killing = threading.Timer(frame["grace"], attempt.signal, [signal.SIGKILL])
            killing.daemon = True
            killing.start()

    def _on_done(self, frame: dict[str, Any], send: Any) -> None:
        os.chdir("/")
        # Without a baseline its packages are not installed, so it is of no use.
        changed = self._baseline.restore() if self._baseline else ""
        try:
            if changed is None:
                self._empty_folders()
            open(frame["failure_file"], "wb").close()
        except OSError as error:
            changed = error.filename
        with self._changed:
            self._attempt = None
            self._is_retired |= changed is not None
        send("ready", changed=changed)

    def _empty_folders(self) -> None:
        for name in (*self._folders, "scratch/log"):
            tidying.empty(f"{self._root}/{name}")
        tidying.empty(f"{self._root}/scratch", _OWN_SCRATCH)
        self.processes.tidy()

    def _take_baseline(self) -> None:
        self._baseline = tidying.Baseline(self._own, self._cwd)

    def _report(self, attempt: Attempt, offset: int, send: Any) -> None:
        with contextlib.suppress(OSError):
            with self._changed:
                self._changed.wait_for(lambda: attempt.ending, _START_REPORT_DELAY)
            if not attempt.ending:
                send("started", seconds=time.monotonic() - attempt.began)
            while True:
                with self._changed:
                    while not (attempt.ending or attempt.log.size > offset):
                        self._changed.wait()
                    if attempt.log.size <= offset:
                        break
                    offset, data = attempt.log.read(offset)
                send("log", data, offset=offset)
                offset += len(data)
            send(
                "ended",
                attempt.outputs,
                is_terminating=self._is_terminating,
                **attempt.ending or {},
            )
