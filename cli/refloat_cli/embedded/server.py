"""The nats-server of a home. The first command to need it starts it, and the last one stops it.

Each command that uses the server holds a shared lock on `users.lock`, which the kernel releases
however the command ends. So a server that a killed command left behind is simply used, and stopped,
by the next one. A server that an older release left behind does not sync its writes, so the next
command replaces it.

The server itself holds a lock on `server.lock`, which it inherits. So there is never a second one
on the folder, even if the first is not recorded in the endpoint's file.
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
from typing import IO, Final

import psutil

from refloat.common import limits
from refloat.common.errors import Refused, Unreachable
from refloat.common.pids import is_running, start_time
from refloat.config.embedded_endpoint import Endpoint, endpoint_file, read_endpoint, write_private
from refloat.config.home import disk_full, is_about_full_disk, make_private
from refloat.config.settings import Settings
from refloat_cli.embedded.reserve import adjust_reserve, allocate, has_room
from refloat_cli.embedded.server_program import find_server

_SYNC_EACH_WRITE: Final = "sync_interval: always"
_NO_STORAGE_LIMIT: Final = f"max_file_store: {1 << 50}"
"""By default a server's limit is a share of the space that was free when it started.

One that starts on a full disk would then refuse every write, even after space is freed.
"""
_START_TIMEOUT: Final = 60
_LOG_BYTES: Final = 64 * limits.KIB
"""The space that is set aside for the server's log, so that it can tell of a full disk."""


class Server:
    """A context manager that keeps the home's server running while it is entered."""

    endpoint: Endpoint

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = endpoint_file(settings.home).parent
        self._config = self._folder / "server.conf"
        self._log = self._folder / "server.log"
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Server":
        make_private(self._settings.home)
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._users_lock = (self._folder / "users.lock").open("w")
        except OSError as error:
            if is_about_full_disk(error):
                raise disk_full(self._settings.home) from None
            message = f"cannot use REFLOAT_HOME {self._settings.home}: {error.strerror}"
            raise Refused("invalid", message) from None
        adjust_reserve(self._folder, for_new_command=True)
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
                self._stop(endpoint.pid, endpoint.born)
                endpoint_file(self._settings.home).unlink()
            adjust_reserve(self._folder)

    def keep_working(self) -> None:
        """Make room for the server, and restart it if need be. Raises RefloatError if it is down.

        It starts on its old port, where its clients reconnect.
        """
        adjust_reserve(self._folder)
        if not has_room(self._folder):
            raise disk_full(self._settings.home)
        if not self.endpoint.alive or self._needs_restart():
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

    def _needs_restart(self) -> bool:
        """Whether a write of the server's has met a full disk, which now has room again.

        After such a write a server may turn JetStream off, or refuse a stream's writes, for good.
        """
        with suppress(FileNotFoundError), self._log.open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
            text = log.read().rstrip(b"\0").decode(errors="replace")
            return is_about_full_disk(text) and has_room(self._folder)
        return False

    def _join_or_start(self, previous: Endpoint | None) -> Endpoint:
        found = read_endpoint(self._settings.home)
        if found and found.alive and self._syncs_each_write() and not self._needs_restart():
            return found
        program = find_server(self._settings.nats_server)
        if found:
            self._stop(found.pid, found.born)
        # Other commands may be waiting for the server that died to come back at its old address.
        try:
            with self._lock_for_server() as lock:
                return self._start(program, previous or found, lock)
        except OSError as error:
            if is_about_full_disk(error):
                raise disk_full(self._settings.home) from None
            raise Unreachable(f"nats-server did not start: {error}") from None

    @contextmanager
    def _lock_for_server(self) -> Iterator[IO[str]]:
        """Take the lock that the next server inherits, from any server that still holds it.

        That is one whose command was killed before it could write the endpoint's file.
        """
        with (self._folder / "server.lock").open("w") as lock:
            for _ in range(20):
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    self._stop_unrecorded()
                    time.sleep(0.1)
            else:
                raise Unreachable(
                    f"a nats-server that this command cannot reach is using {self._folder}, maybe "
                    "in a container or on another machine. Stop it, or set another REFLOAT_HOME."
                )
            yield lock

    def _stop_unrecorded(self) -> None:
        for process in psutil.process_iter():
            with suppress(psutil.Error, PermissionError):
                if process.cmdline()[-3:] == self._store_options:
                    self._stop(process.pid, start_time(process.pid))

    @property
    def _store_options(self) -> list[str]:
        return ["-js", "-sd", str(self._folder)]

    def _start(self, program: str, previous: Endpoint | None, lock: IO[str]) -> Endpoint:
        token = previous.token if previous else secrets.token_hex(24)
        # The token is not among the arguments, where `ps` would show it.
        jetstream = f"jetstream {{ {_SYNC_EACH_WRITE}, {_NO_STORAGE_LIMIT} }}"
        write_private(self._config, f'authorization {{ token: "{token}" }}\n{jetstream}\n')
        # Another process may take a port before the server binds it, so there are three tries.
        for wanted in (previous.port if previous else 0, 0, 0):
            if (port := _free_port(wanted)) is None:
                continue
            argv = [program, "-c", str(self._config), "-a", "127.0.0.1", "-p", str(port)]
            with self._log.open("wb") as output:
                with suppress(OSError):
                    allocate(output, 0, _LOG_BYTES)
                self._child = subprocess.Popen(
                    [*argv, *self._store_options],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=self._folder,
                    pass_fds=[lock.fileno()],
                    # This keeps Ctrl-C from the server, which must stop after the services.
                    start_new_session=True,
                )
            pid = self._child.pid
            endpoint = Endpoint(port=port, token=token, pid=pid, born=start_time(pid))
            with ExitStack() as on_failure:
                on_failure.callback(self._stop, pid, endpoint.born)
                write_private(endpoint_file(self._settings.home), endpoint.model_dump_json())
                if _await_listening(endpoint):
                    on_failure.pop_all()
                    return endpoint
        last_line = self._log.read_text(errors="replace").strip("\0\n").rpartition("\n")[2]
        if is_about_full_disk(last_line):
            raise disk_full(self._settings.home)
        raise Unreachable(f"nats-server did not start: {last_line} (see {self._log})")

    def _stop(self, pid: int, born: float) -> None:
        for number in (signal.SIGINT, signal.SIGKILL):
            deadline = time.monotonic() + 10
            if is_running(pid, born):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
            while is_running(pid, born) and time.monotonic() < deadline:
                time.sleep(0.005)
        if self._child and self._child.pid == pid:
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
