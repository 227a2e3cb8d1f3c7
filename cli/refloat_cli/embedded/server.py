"""The nats-server of a REFLOAT_HOME. The first command to need it starts it; the last stops it.

Each user holds a shared lock, which the kernel drops however its holder ends. So a server that a
killed command left behind is simply used, and stopped, by the next one.
"""

import fcntl
import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Final

from refloat.endpoint import Endpoint, endpoint_file, read_endpoint, write_private
from refloat.errors import Refused, Unreachable
from refloat.processes import born
from refloat.settings import Settings

_SYSTEM_FOLDERS: Final = "/usr/sbin:/usr/local/sbin:/usr/local/bin:/opt/homebrew/bin"
_PATIENCE: Final = 60


class Server:
    endpoint: Endpoint

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = endpoint_file(settings.home).parent
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Server":
        try:
            self._settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._users = (self._folder / "users.lock").open("w")
        except OSError as error:
            message = f"cannot use REFLOAT_HOME {self._settings.home}: {error.strerror}"
            raise Refused("invalid", message) from None
        with self._alone():
            fcntl.flock(self._users, fcntl.LOCK_SH)
            found = read_endpoint(self._settings.home)
            self.endpoint = found if found and found.alive else self._start(None)
        return self

    def __exit__(self, *_: object) -> None:
        with self._alone(), self._users:
            try:
                fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            if endpoint := read_endpoint(self._settings.home):
                self._stop(endpoint)
                endpoint_file(self._settings.home).unlink()

    def revive(self) -> None:
        """If the server has died, start it again where its clients are looking for it."""
        if not self.endpoint.alive:
            with self._alone():
                found = read_endpoint(self._settings.home)
                self.endpoint = found if found and found.alive else self._start(self.endpoint)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with (self._folder / "change.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _start(self, previous: Endpoint | None) -> Endpoint:
        # Other commands may be waiting for the server that died to come back at its old address.
        previous = previous or read_endpoint(self._settings.home)
        program, log = self._program(), self._folder / "server.log"
        token = previous.token if previous else secrets.token_hex(24)
        config = self._folder / "server.conf"
        write_private(config, f'authorization {{ token: "{token}" }}\n')  # Not in argv, for `ps`.
        for wanted in (previous.port if previous else 0, 0, 0):
            if (port := _free_port(wanted)) is None:
                continue
            argv = [program, "-c", str(config), "-a", "127.0.0.1", "-p", str(port)]
            with log.open("wb") as output:
                self._child = subprocess.Popen(
                    [*argv, "-js", "-sd", str(self._folder)],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=self._folder,
                    start_new_session=True,  # Ctrl-C must reach it last, through us.
                )
            pid = self._child.pid
            endpoint = Endpoint(port=port, token=token, pid=pid, born=born(pid))
            write_private(endpoint_file(self._settings.home), endpoint.model_dump_json())
            if _await_listening(endpoint):
                return endpoint
            self._stop(endpoint)
        last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise Unreachable(f"nats-server did not start: {last_words} (see {log})")

    def _stop(self, endpoint: Endpoint) -> None:
        for number in (signal.SIGINT, signal.SIGKILL):
            deadline = time.monotonic() + 10
            if endpoint.alive:
                with suppress(ProcessLookupError):
                    os.kill(endpoint.pid, number)
            while endpoint.alive and time.monotonic() < deadline:
                time.sleep(0.005)
        if self._child:
            self._child.wait()

    def _program(self) -> str:
        path = os.environ.get("PATH", "") + os.pathsep + _SYSTEM_FOLDERS
        name = str(self._settings.nats_server or "nats-server")
        if found := shutil.which(name, path=path):
            return os.path.abspath(found)  # noqa: PTH100  A link keeps its name.
        raise Unreachable(
            f"cannot find {name}, which holds Refloat's state. Install it with `sudo apt install "
            "nats-server` (Debian, Ubuntu), `brew install nats-server` (macOS) or from "
            "https://nats.io/download; or set REFLOAT_NATS_URL to a server that is running."
        )


def _free_port(wanted: int) -> int | None:
    with socket.socket() as probe, suppress(OSError):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", wanted))
        return int(probe.getsockname()[1])
    return None


def _await_listening(endpoint: Endpoint) -> bool:
    deadline = time.monotonic() + _PATIENCE
    while endpoint.alive and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", endpoint.port), 1) as probe:
            if probe.recv(4) == b"INFO":
                return True
        time.sleep(0.005)
    return False
