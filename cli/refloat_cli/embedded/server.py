"""The nats-server of a home. The first command to need it starts it, and the last one stops it.

Each command that uses the server holds a shared lock on `users.lock`, which the kernel releases
however the command ends. So a server that a killed command left behind is simply used, and stopped,
by the next one. A server that an older release left behind does not sync its writes, so the next
command replaces it.
"""

import fcntl
import os
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Final

from refloat.common.errors import Refused, Unreachable
from refloat.common.pids import start_time
from refloat.config.embedded_endpoint import Endpoint, endpoint_file, read_endpoint, write_private
from refloat.config.home import make_private
from refloat.config.settings import Settings
from refloat_cli.embedded.server_program import find_server

_SYNC_EACH_WRITE: Final = "jetstream { sync_interval: always }"
_START_TIMEOUT: Final = 60


class Server:
    """A context manager that keeps the home's server running while it is entered."""

    endpoint: Endpoint

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = endpoint_file(settings.home).parent
        self._config = self._folder / "server.conf"
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Server":
        make_private(self._settings.home)
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._users_lock = (self._folder / "users.lock").open("w")
        except OSError as error:
            message = f"cannot use REFLOAT_HOME {self._settings.home}: {error.strerror}"
            raise Refused("invalid", message) from None
        with self._exclusively(), ExitStack() as on_failure:
            on_failure.enter_context(self._users_lock)
            found = read_endpoint(self._settings.home)
            if found and found.alive and not self._syncs_each_write() and not self._is_only_user():
                raise Unreachable(
                    f"an older Refloat is running in {self._settings.home}, with a server that "
                    "does not sync its writes. Stop that command, and try again."
                )
            fcntl.flock(self._users_lock, fcntl.LOCK_SH)
            self.endpoint = self._join_or_start(None)
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._exclusively(), self._users_lock:
            if not self._is_only_user():
                return
            if endpoint := read_endpoint(self._settings.home):
                self._stop(endpoint)
                endpoint_file(self._settings.home).unlink()

    def restart_if_dead(self) -> None:
        """If the server has died, start it on its old port, where its clients reconnect."""
        if not self.endpoint.alive:
            with self._exclusively():
                self.endpoint = self._join_or_start(self.endpoint)

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        """Let only one command at a time start, join or stop the server."""
        with (self._folder / "change.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _is_only_user(self) -> bool:
        """Whether no other command uses the server. If so, this one's lock becomes exclusive."""
        try:
            fcntl.flock(self._users_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _syncs_each_write(self) -> bool:
        """Whether the running server was started with a sync after each write.

        Its configuration file tells, because every release writes that file just before it starts a
        server, and at no other time.
        """
        return self._config.exists() and _SYNC_EACH_WRITE in self._config.read_text()

    def _join_or_start(self, previous: Endpoint | None) -> Endpoint:
        found = read_endpoint(self._settings.home)
        if found and found.alive and self._syncs_each_write():
            return found
        program = find_server(self._settings.nats_server)
        if found:
            self._stop(found)
        # Other commands may be waiting for the server that died to come back at its old address.
        return self._start(program, previous or found)

    def _start(self, program: str, previous: Endpoint | None) -> Endpoint:
        log = self._folder / "server.log"
        token = previous.token if previous else secrets.token_hex(24)
        # The token is not among the arguments, where `ps` would show it.
        write_private(self._config, f'authorization {{ token: "{token}" }}\n{_SYNC_EACH_WRITE}\n')
        # Another process may take a port before the server binds it, so there are three tries.
        for wanted in (previous.port if previous else 0, 0, 0):
            if (port := _free_port(wanted)) is None:
                continue
            argv = [program, "-c", str(self._config), "-a", "127.0.0.1", "-p", str(port)]
            with log.open("wb") as output:
                self._child = subprocess.Popen(
                    [*argv, "-js", "-sd", str(self._folder)],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=self._folder,
                    # This keeps Ctrl-C from the server, which must stop after the services.
                    start_new_session=True,
                )
            pid = self._child.pid
            endpoint = Endpoint(port=port, token=token, pid=pid, born=start_time(pid))
            write_private(endpoint_file(self._settings.home), endpoint.model_dump_json())
            if _await_listening(endpoint):
                return endpoint
            self._stop(endpoint)
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise Unreachable(f"nats-server did not start: {last_line} (see {log})")

    def _stop(self, endpoint: Endpoint) -> None:
        for number in (signal.SIGINT, signal.SIGKILL):
            deadline = time.monotonic() + 10
            if endpoint.alive:
                with suppress(ProcessLookupError):
                    os.kill(endpoint.pid, number)
            while endpoint.alive and time.monotonic() < deadline:
                time.sleep(0.005)
        if self._child and self._child.pid == endpoint.pid:
            self._child.wait()


def _free_port(wanted: int) -> int | None:
    """`wanted` if it is free, any free port for 0, and otherwise None."""
    with socket.socket() as probe, suppress(OSError):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", wanted))
        return int(probe.getsockname()[1])
    return None


def _await_listening(endpoint: Endpoint) -> bool:
    """Wait for the INFO line with which NATS greets a client. False if it never comes."""
    deadline = time.monotonic() + _START_TIMEOUT
    while endpoint.alive and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", endpoint.port), 1) as probe:
            if probe.recv(4) == b"INFO":
                return True
        time.sleep(0.005)
    return False
