"""Keeps a task that was written for a container apart from the user's files and other tasks.

Such a task gets its own home, temporary folder and Python environment. If the machine allows it,
the task runs in a sandbox. Otherwise such tasks run one at a time, because they share /tmp.
"""

import asyncio
import shutil
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Final

from refloat.bus.discovery import Finding
from refloat.common.problems import Invalid
from refloat.plan.terms import evaluate
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.process.environments import Python
from refloat_executor.backends.process.locks import locked
from refloat_executor.backends.process.sandbox.bubblewrap import Bubblewrap
from refloat_executor.backends.process.sandbox.launcher import Sandbox
from refloat_executor.failures import Failed, facts
from refloat_executor.metrics.meter import mount_point
from refloat_executor.render import Launch

_WORKSPACE: Final = "/kfp-workspace"
"""Where KFP components expect the folder that all the tasks of a run share."""
_FOLDERS: Final = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_CACHE_HOME": ".cache",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
    "XDG_RUNTIME_DIR": ".run",
    "PYTHONUSERBASE": ".local",
    "PIP_CACHE_DIR": ".cache/pip",
}
"""The variables that name folders of the user's, and the place of each in a new home."""


class Isolation:
    """The isolation of one attempt, with a sandbox or without."""

    def __init__(self, bubblewrap: Bubblewrap, attempt: AttemptContext, launch: Launch) -> None:
        """Raises Failed if the task needs a sandbox, and the machine allows none."""
        self._bubblewrap, self._attempt, self._launch = bubblewrap, attempt, launch
        self._home = attempt.folder / "home"
        self._own_paths = _own_paths(attempt)
        self.has_sandbox = bool(bubblewrap.command)
        fixed = filter(None, [*attempt.task.mounts.values(), attempt.task.checkpoint_path])
        if not self.has_sandbox and (paths := [*fixed, *self._own_paths]):
            message = f"{paths[0]} needs a sandbox, but {bubblewrap.obstacle}"
            fix = f"{bubblewrap.fix}, or use a relative path or --backend kubernetes."
            raise Failed(facts("prepare", "InvalidSpec", message, fix=fix))

    def create_home(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Create the attempt's home and temporary folder, and return variables that name them."""
        temporary = Path("/tmp")
        if not self.has_sandbox:
            temporary = self._attempt.folder / "tmp"
            temporary.mkdir()
        return _create_home(self._home, temporary, inherited)

    async def sandbox_for_setup(
        self, argv: list[str], env: dict[str, str], python: Python, *folders: Path
    ) -> Sandbox | None:
        """A sandbox for installing packages, or None if the machine allows none.

        Installing a package may run its code, so of the machine's folders it adds only `folders` as
        writable.
        """
        if not self.has_sandbox:
            return None
        sandbox = await asyncio.to_thread(self._sandbox, "setup", argv, env, python)
        for folder in folders:
            sandbox.share(folder)
        return sandbox

    def sandbox_for_task(
        self, argv: list[str], env: dict[str, str], python: Python, packages: Path | None
    ) -> Sandbox:
        """A sandbox with the task's inputs, packages and declared paths. It does blocking I/O."""
        attempt, launch = self._attempt, self._launch
        declared = [env[name] for name in launch.env if name in env]
        sandbox = self._sandbox("task", [*argv, launch.script_text, *declared], env, python)
        for path in self._own_paths:
            sandbox.reserve(path)
        if (collector := attempt.request.collector) and mount_point(collector):
            sandbox.reserve(collector.path or "")
        for path, place in sorted(launch.mounts.items()):
            sandbox.share(attempt.folder / place, path)
        if attempt.task.checkpoint_path:
            sandbox.share(attempt.folder / "checkpoint", attempt.task.checkpoint_path)
        if packages:
            sandbox.share(packages, writable=False)
        if folder := attempt.task.shared_folder:
            sandbox.share(Path(folder).resolve())
            sandbox.share(Path(folder), _WORKSPACE)
        return sandbox

    async def wait_for_turn(self, stack: AsyncExitStack) -> None:
        """Wait until no other isolated task runs, and keep them out until `stack` is closed."""
        attempt = self._attempt
        message = (
            "tasks that were written for a container run one at a time here, because "
            f"{self._bubblewrap.obstacle}"
        )
        reason = facts("prepare", "AwaitingTurn", message, fix=f"{self._bubblewrap.fix}.")
        # A waiting attempt gives up its slot. Otherwise the waiters could hold all the slots, and
        # the attempt that has the lock could never get one.
        turn = locked(attempt.executor.attempts / ".turn", lambda: attempt.report_waiting(reason))
        await stack.enter_async_context(turn)
        await attempt.report_unblocked()
        await attempt.regain_slot()

    def _sandbox(
        self, name: str, command: list[str], env: dict[str, str], python: Python
    ) -> Sandbox:
        sandbox = Sandbox(self._bubblewrap, self._attempt, name)
        inherited = [value for key, value in env.items() if key not in self._launch.env]
        settings = _pip_settings(self._home, python.prefix, env)
        sandbox.show_named_paths(
            [*inherited, *settings, python.program, *python.places, *python.sites], command
        )
        return sandbox


def sandbox_finding(bubblewrap: Bubblewrap) -> Finding:
    """What `refloat doctor` says about the sandbox. Having none is not a fault."""
    if bubblewrap.command:
        message = "tasks that were written for a container each run in a sandbox"
        return Finding(part="sandbox", ok=True, message=message)
    message = (
        f"there is none, because {bubblewrap.obstacle}. Tasks that were written for a container "
        f"run one at a time, and share the machine's folders. {bubblewrap.fix} to change that"
    )
    return Finding(part="sandbox", ok=True, message=message)


def _own_paths(attempt: AttemptContext) -> list[str]:
    """The absolute paths that the task expects to have to itself."""
    scope = {
        "inputs": attempt.request.inputs,
        "attempt": {"index": attempt.request.attempt - 1, "name": attempt.names.label},
    }
    try:
        paths = [evaluate(term, scope) for term in attempt.task.own_paths]
    except Invalid as error:
        raise Failed(facts("prepare", "InvalidSpec", error.message, fix=error.fix)) from None
    return [path for path in paths if isinstance(path, str) and path.startswith("/")]


def _create_home(home: Path, temporary: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    """Create `home` with the user's settings for installing packages. Returns the variables."""
    user_home = Path(inherited.get("HOME") or "/root")
    configuration = Path(inherited.get("XDG_CONFIG_HOME") or user_home / ".config")
    (home / ".run").mkdir(0o700, parents=True)
    for source, place in (
        (configuration / "pip/pip.conf", ".config/pip/pip.conf"),
        (configuration / "uv/uv.toml", ".config/uv/uv.toml"),
        (user_home / ".pip/pip.conf", ".pip/pip.conf"),
        (user_home / ".netrc", ".netrc"),  # It may hold the password of a private index.
    ):
        with suppress(PermissionError):
            if source.is_file():
                (home / place).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, home / place)
    # A variable that the user has not set stays unset, and so follows a HOME that the task sets.
    moved = {name: str(home / place) for name, place in _FOLDERS.items() if name in inherited}
    moved |= {name: str(temporary) for name in ("TMP", "TEMP") if name in inherited}
    return {**inherited, **moved, "HOME": str(home), "TMPDIR": str(temporary)}


def _pip_settings(home: Path, prefix: str, env: Mapping[str, str]) -> list[str]:
    """The text of pip's settings, which may name folders of wheels, constraints or certificates."""
    files = [home / ".config/pip/pip.conf", home / ".pip/pip.conf", Path(prefix, "pip.conf")]
    files += [Path("/etc/pip.conf"), Path(env.get("PIP_CONFIG_FILE", ""))]
    texts = []
    for file in files:
        with suppress(OSError):
            texts.append(file.read_text(errors="replace"))
    return texts
