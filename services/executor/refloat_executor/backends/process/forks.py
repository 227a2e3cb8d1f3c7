"""Keeps the fork servers with which processes do `reuse`. See refloat/steps/workers.

An attempt is still a process group of its own. Its first process is sandbox/entry.py, which asks a
server for a child, and that child joins the group. So it is stopped, killed and confined as any is.
"""

import asyncio
import json
import marshal
import os
import secrets
import shutil
import signal
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Final

from refloat.plan.identity import digest
from refloat.plan.model import Reuse
from refloat.steps import start
from refloat.steps.workers import programs
from refloat.steps.workers.fork_server import SOCKET
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.attempts.folders import locked_folder
from refloat_executor.backends.process import environments
from refloat_executor.backends.process.groups import Group, Groups

_LOADED: Final = ("module", "program", "Python environment")
"""The kinds of dependency of which a server may hold an older version."""


@dataclass(eq=False)
class ForkServer:
    folder: Path
    group: Group
    run_uid: str
    lock: ExitStack
    users: int = 0
    idle_timer: asyncio.TimerHandle | None = None


@dataclass
class Fork:
    """One attempt's use of a server. `request` is the argument that entry.py passes on to it."""

    key: str
    server: ForkServer
    request: str
    idle: float


class ForkServers:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._servers: dict[str, ForkServer] = {}
        """The least recently used comes first."""

    async def acquire(
        self,
        attempt: AttemptContext,
        argv: list[str],
        env: dict[str, str],
        environment: tuple[environments.Python, Path | None] | None,
    ) -> Fork | None:
        """None if the attempt is to start afresh. `environment` is what its own is made from."""
        reuse, own = attempt.request.reuse, str(attempt.folder)
        if reuse is None or not (program := programs.recognise(argv, env, f"{own}/work")):
            return None
        if sys.platform != "linux":
            attempt.note = "`reuse` has no effect on processes here, as only Linux can fork safely"
            return None
        variables = programs.server_variables(program, env)
        loaded = [each.digest for each in attempt.dependencies if each.kind in _LOADED]
        same = {name: value.replace(own, "") for name, value in variables.items()}
        key = digest([attempt.lookup_scope, program.python, program.preloads, same, loaded])
        if (server := self._servers.get(key)) and server.group.has_ended:
            self._close(key, server)
        if key not in self._servers and not self._make_room(attempt.request.run_uid, reuse):
            return None
        server = self._servers.pop(key, None) or self._start(
            attempt, program, variables, environment
        )
        self._servers[key] = server
        server.users += 1
        if server.idle_timer:
            server.idle_timer.cancel()
        request = asdict(program) | {"preloads": [], "folder": own, "joins": True}
        fork = Fork(key, server, marshal.dumps(request).hex(), reuse.idle)
        try:
            while not (server.group.has_ended or (server.folder / SOCKET).exists()):
                await asyncio.sleep(0.002)
            if not server.group.has_ended:  # Otherwise entry.py finds no socket, and starts afresh.
                os.link(server.folder / SOCKET, attempt.folder / SOCKET)
        except BaseException:
            self.release(fork)
            raise
        return fork

    def release(self, fork: Fork) -> None:
        fork.server.users -= 1
        if not fork.server.users:
            later = asyncio.get_running_loop().call_later
            fork.server.idle_timer = later(fork.idle, self._close, fork.key, fork.server)

    def close(self) -> None:
        for key, server in list(self._servers.items()):
            self._close(key, server)

    def _make_room(self, run_uid: str, reuse: Reuse) -> bool:
        ours = {key: each for key, each in self._servers.items() if each.run_uid == run_uid}
        if len(ours) < reuse.workers:
            return True
        if idle := next((key for key, each in ours.items() if not each.users), None):
            self._close(idle, ours[idle])
        return idle is not None

    def _start(
        self,
        attempt: AttemptContext,
        program: programs.Program,
        variables: dict[str, str],
        environment: tuple[environments.Python, Path | None] | None,
    ) -> ForkServer:
        """Its folder is laid out like the attempt's, and replaces that in its variables."""
        (folder := attempt.executor.attempts / f"fork-server-{secrets.token_hex(8)}").mkdir()
        (lock := ExitStack()).enter_context(locked_folder(folder))
        if environment:
            environments.create(folder / "python", *environment)
        env = {k: v.replace(str(attempt.folder), str(folder)) for k, v in variables.items()}
        python = shutil.which(program.python, path=env.get("PATH")) or program.python
        argv = [python, start.__file__, "fork", json.dumps(program.preloads)]
        group = self._groups.start(argv, env, folder, Path(os.devnull), folder / "group", None)
        return ForkServer(folder, group, attempt.request.run_uid, lock)

    def _close(self, key: str, server: ForkServer) -> None:
        if server.idle_timer:
            server.idle_timer.cancel()
        if self._servers.get(key) is server:
            del self._servers[key]
            server.group.signal(signal.SIGKILL)
            server.lock.close()
            self._groups.send("remove", str(server.folder))
