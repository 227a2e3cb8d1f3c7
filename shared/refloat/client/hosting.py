"""Keeps embedded mode running for a program that has called `refloat.run`, until that program ends.

The services run in a process of their own, the *host*, which is refloat_cli/embedded/host.py.
Inside a notebook's kernel they would share its signals, its logging and its limit on open files.
Requests and answers are lines of JSON, and the host stops when its standard input closes.
"""

import asyncio
import atexit
import json
import os
import subprocess
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Final

from refloat.common.errors import Refused, Unreachable
from refloat.common.model import Json
from refloat.config.settings import Settings
from refloat.plan.model import BackendName

_STOP_SECONDS: Final = 30
_hosts: Final[dict[Path, "Host"]] = {}
_starting: Final = threading.Lock()


class Host:
    def __init__(self, backend: BackendName, variables: dict[str, str]) -> None:
        self.backend, self.variables = backend, variables
        self._lock, self._parent = threading.Lock(), os.getpid()
        # It has a session of its own, so that Ctrl-C reaches only the program, which then cancels.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "refloat_cli.embedded.host"],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._requests = 0
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self._close_in_child)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, verb: str, **fields: Json) -> None:
        """Raises Refused if the host does, and Unreachable if it has stopped."""
        assert self._process.stdin and self._process.stdout
        with self._lock:
            self._requests += 1
            request = {"verb": verb, "number": self._requests, **fields}
            with suppress(BrokenPipeError):
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()
            # Ctrl-C may have left the answer to an earlier request unread.
            for answer in map(json.loads, self._process.stdout):
                if answer["number"] in (self._requests, None) and "code" in answer:
                    raise Refused(answer["code"], answer["message"])
                if answer["number"] == self._requests:
                    return
        raise Unreachable(
            "the process that runs Refloat for this program has stopped. Call refloat.run again."
        )

    def stop(self) -> None:
        if os.getpid() == self._parent:  # A forked child inherits the exit handlers.
            with suppress(subprocess.TimeoutExpired, BrokenPipeError, ValueError):
                self._process.communicate(timeout=_STOP_SECONDS)

    def _close_in_child(self) -> None:
        """A forked worker's copy of the pipe would keep the host from seeing this program end."""
        assert self._process.stdin
        if not self._process.stdin.closed:
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._process.stdin.fileno(), inheritable=False)


def ensure_host(settings: Settings, backend: BackendName) -> Host:
    """A host whose tasks get this process's Python, and its variables as they are now."""
    variables = {"REFLOAT_PYTHON": sys.executable, **os.environ, "REFLOAT_BACKEND": backend}
    with _starting:
        host = earlier = _hosts.get(settings.home)
        if host is None or not host.is_alive or host.variables != variables:
            host = Host(backend, variables)
            host.ask("start")
            _hosts[settings.home] = host
            if earlier:
                with suppress(Unreachable):
                    earlier.ask("retire")
        return host


def host_for(settings: Settings) -> Host | None:
    host = _hosts.get(settings.home) if settings.is_embedded else None
    return host if host and host.is_alive else None


@asynccontextmanager
async def hosted(
    settings: Settings, run_id: str, backend: BackendName | None
) -> AsyncIterator[None]:
    """Send a run's command inside this block, and this program's host, if it has one, runs it."""
    if (host := host_for(settings)) is None:
        yield
        return
    await asyncio.to_thread(host.ask, "prepare", run_id=run_id, backend=backend or host.backend)
    try:
        yield
    finally:
        await asyncio.to_thread(host.ask, "run", run_id=run_id, backend=backend or host.backend)
