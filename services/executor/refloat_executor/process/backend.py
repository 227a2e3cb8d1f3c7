"""Runs an attempt in a fresh folder and a process group of its own."""

import os
import signal
from pathlib import Path

from refloat.model import Json, utc_now
from refloat.plan import Secret
from refloat.settings import Settings
from refloat_executor.attempt import Attempt
from refloat_executor.failures import Failed, facts
from refloat_executor.process import environments
from refloat_executor.process.groups import Group, kill_recorded


class ProcessBackend:
    default_slots = max(4, os.cpu_count() or 0)
    outlives_executor = False

    def __init__(self, settings: Settings) -> None:
        # Whoever can reach the bus can run code, so a task does not get the means.
        self._env = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().startswith(("REFLOAT_NATS_", "NATS_"))
            and not (settings.nats_url and settings.nats_url in value)
        }

    async def open(self) -> None:
        pass

    async def close(self) -> None:
        pass

    def execution(self, attempt: Attempt) -> "_Process":
        return _Process(attempt, self._env)


class _Process:
    def __init__(self, attempt: Attempt, env: dict[str, str]) -> None:
        self._attempt, self._env = attempt, env
        self._record = attempt.folder / "group"
        self._group: Group | None = None

    async def run(self) -> dict[str, Json]:
        attempt, root = self._attempt, str(self._attempt.folder)
        launch = attempt.render(root)
        work = attempt.folder / "work"
        home = attempt.workplace.settings.home
        secrets = {name: _read_secret(home, s) for name, s in attempt.task.secrets.items()}
        env = {**self._env, "PWD": str(work), **launch.env, **secrets}
        work.mkdir()
        (attempt.folder / "outputs").mkdir()
        if attempt.task.setup:
            env = await environments.activate(attempt.task.setup, attempt, env)
        await attempt.write_files(launch)
        for uri, place in launch.inputs.items():
            await attempt.fetch(uri, place)
        argv = launch.command + launch.args
        try:
            self._group = Group(argv, env, work, attempt.log)
        except OSError as error:
            message = f"cannot start {argv[0]!r}: {error.strerror}"
            raise Failed(facts("start", "StartError", message)) from None
        self._group.record(self._record)
        await attempt.started(utc_now())
        code = await self._group.wait()
        attempt.finished_at = utc_now()
        if code < 0:
            message = f"killed by signal {-code} ({signal.strsignal(-code)})"
            raise Failed(facts("run", "Error", message, exit_code=128 - code))
        if code > 0:
            raise Failed(facts("run", "Error", f"exited with code {code}", exit_code=code))
        return await attempt.collect(root)

    async def adopt(self) -> dict[str, Json]:
        # Only its parent could have learnt how the process ended.
        raise Failed(facts("run", "ExecutorLost", "the executor died while the attempt ran"))

    async def remove(self) -> None:
        await (self._group.stop() if self._group else kill_recorded(self._record))


def _read_secret(home: Path, secret: Secret) -> str:
    path = home / "secrets" / secret.name / secret.key
    try:
        value = os.fsdecode(path.read_bytes())
    except OSError as error:
        message = f"secret {secret.name}, key {secret.key}: {error.strerror}"
        fix = f"Put its value in {path}, then retry the run."
        raise Failed(facts("prepare", "SecretNotFound", message, fix=fix)) from None
    if "\0" in value:
        message = f"secret {secret.name}, key {secret.key} holds a NUL, which no variable can"
        raise Failed(facts("prepare", "InvalidSpec", message, fix="Encode it, as base64 say."))
    # Editors and `echo` end a file with a newline that is no part of the value.
    return value.removesuffix("\n").removesuffix("\r")
