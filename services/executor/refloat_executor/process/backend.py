"""Runs an attempt in a fresh folder and a process group of its own."""

import asyncio
import os
import re
import signal
from pathlib import Path
from typing import Final

from refloat.bus.presence import Finding
from refloat.events import Dependency, Facts, Leftover
from refloat.inspection import Inspector
from refloat.messages import Compilation
from refloat.model import Json
from refloat.settings import Settings
from refloat_executor.attempt import Attempt, Workplace
from refloat_executor.checkpoints import Checkpoints
from refloat_executor.failures import Failed, facts, with_declaration
from refloat_executor.metrics.meter import MOUNTED, inner_place, mount_point
from refloat_executor.process import environments
from refloat_executor.process.dependencies import Dependencies
from refloat_executor.process.groups import Group, Groups, kill_recorded
from refloat_executor.process.secrets import read_secret
from refloat_executor.render import Launch, expand
from refloat_executor.snapshots import restore_links, save_snapshot
from refloat_executor.store import read_piece

_DECLARATION: Final = "failure"
_RECORD: Final = "group"


class ProcessBackend:
    default_slots = max(4, os.cpu_count() or 0)
    outlives_executor = False
    place = ""

    def __init__(self, settings: Settings) -> None:
        # Whoever can reach the bus can run code, so a task does not get the means.
        self._env = {
            name: value
            for name, value in os.environ.items()
            if name
            and not name.upper().startswith(
                ("REFLOAT_NATS_", "REFLOAT_HTTP_", "REFLOAT_HEALTH_", "NATS_")
            )
            and not (settings.nats_url and settings.nats_url in value)
        }
        self._groups = Groups(self._env)

    async def open(self, workplace: Workplace) -> None:
        self._dependencies = Dependencies(workplace, self._env)
        self._groups.open()

    async def close(self) -> None:
        await self._groups.close()

    async def discard(self, folder: Path) -> None:
        self._groups.ask("remove", str(folder))

    def execution(self, attempt: Attempt) -> "_Process":
        return _Process(attempt, self._env, self._groups, self._dependencies)

    async def dry_run(self, compilation: Compilation) -> None:
        """The compiler has found all that this back end would refuse."""

    async def digest_of(self, dependency: Dependency, occasion: str) -> str | None:
        return await self._dependencies.digest_of(dependency, occasion)

    async def look_up(self, question: list[str]) -> Json:
        """Only a cluster is asked anything."""

    async def check_up(self) -> list[Finding]:
        return []

    async def remove(self, leftover: Leftover) -> None:
        """A process leaves nothing for later steps."""


class _Process:
    def __init__(
        self, attempt: Attempt, env: dict[str, str], groups: Groups, dependencies: Dependencies
    ) -> None:
        self._attempt, self._groups, self._dependencies = attempt, groups, dependencies
        self._env = env | attempt.variables
        self._work = attempt.folder / "work"
        self._checkpoints = (
            Checkpoints(attempt, self._upload_checkpoint) if attempt.task.checkpoint_every else None
        )
        self._group: Group | None = None
        self._measuring = asyncio.Lock()

    @property
    def _checkpoint(self) -> Path:
        return self._attempt.folder / "checkpoint"

    async def run(self) -> dict[str, Json]:
        attempt, root = self._attempt, str(self._attempt.folder)
        attempt.inspect(Inspector(attempt.workplace.config.current), on_cluster=False)
        launch = attempt.render(root)
        await self._dependencies.record(attempt, launch)
        self._redirect_metrics(launch)
        env = await self._prepare(launch)
        argv = [
            expand(word, lambda name: env.get(name, "")) for word in launch.command + launch.args
        ]
        group = self._groups.start(argv, env, self._work, attempt.log, f"{root}/{_RECORD}")
        self._group = group
        await attempt.note_start(await group.start())
        if group.finished_at is None:
            await attempt.report_start()
        if self._checkpoints:
            self._checkpoints.start()
        code = await group.wait()
        attempt.finished_at = group.finished_at
        await self.close()
        await self.measure(final=True)  # Its file may be an output too, and about to be moved.
        try:
            if code != 0:
                raise Failed(self._exit_facts(code))
            return await attempt.collect(root)
        except Failed:
            await self._save_checkpoint()
            raise

    async def adopt(self) -> dict[str, Json]:
        # Only its parent could have learnt how the process ended.
        raise Failed(facts("run", "ExecutorLost", "the executor died while the attempt ran"))

    async def remove(self) -> None:
        if self._group:
            await self._group.stop()
            self._attempt.started_at = self._group.started_at
        else:
            for name in (_RECORD, environments.RECORD):
                await kill_recorded(self._attempt.folder / name)
        if self._attempt.finished_at is None:
            await self._save_checkpoint()

    async def close(self) -> None:
        if self._checkpoints:
            await self._checkpoints.stop()

    async def measure(self, *, final: bool) -> None:
        attempt = self._attempt
        if meter := attempt.meter:
            path = (
                attempt.folder / "outputs" / inner_place(meter.collector)
                if meter.collector.path
                else attempt.log
            )
            async with self._measuring:
                if path.exists():
                    await asyncio.to_thread(meter.read_local, path)

    def _redirect_metrics(self, launch: Launch) -> None:
        """Trials side by side cannot share an absolute path, so each is told of a folder of its
        own.
        """
        if (mount := mount_point(self._attempt.request.collector)) is None:
            return
        own = str(self._attempt.folder / "outputs" / MOUNTED)
        pattern = re.compile(rf"(?<![\w/]){re.escape(mount)}(?![\w.-])")
        if not any(
            pattern.search(word) for word in (*launch.command, *launch.args, *launch.env.values())
        ):
            message = f"the metrics are in {mount}, which a process cannot have to itself"
            raise Failed(
                facts(
                    "prepare",
                    "InvalidSpec",
                    message,
                    fix="Pass that path as an argument, or use --backend kubernetes.",
                )
            )
        launch.command, launch.args = (
            [pattern.sub(lambda _: own, w) for w in words]
            for words in (launch.command, launch.args)
        )
        launch.env = {name: pattern.sub(lambda _: own, value) for name, value in launch.env.items()}

    async def _prepare(self, launch: Launch) -> dict[str, str]:
        """Lay out the attempt's folder. Gives its environment."""
        attempt, work = self._attempt, self._work
        env = {**self._env, "PWD": str(work), "REFLOAT_FAILURE": f"{attempt.folder}/{_DECLARATION}"}
        for name, secret in launch.secrets.items():
            home, wanted = attempt.workplace.settings.home, attempt.task.secrets[name]
            if (value := read_secret(home, secret, wanted)) is not None:
                env[name] = value
        for name, word in launch.env.items():
            env[name] = expand(word, lambda other: env.get(other, ""))
        work.mkdir()
        (attempt.folder / "outputs").mkdir()
        if launch.outputs != "outputs":
            seen = attempt.folder / launch.outputs
            seen.parent.mkdir(parents=True)
            seen.symlink_to(attempt.folder / "outputs")
        if mount_point(attempt.request.collector):
            (attempt.folder / "outputs" / MOUNTED).mkdir()
        if attempt.task.shared_folder:
            Path(attempt.task.shared_folder).mkdir(parents=True, exist_ok=True)
        if attempt.task.setup:
            env = await environments.activate(attempt.task.setup, attempt, env, self._groups)
        await attempt.write_files(launch)
        for place, uri in launch.inputs.items():
            await attempt.fetch(uri, place)
        if self._checkpoints:
            if saved := await self._checkpoints.latest():
                # Renamed when whole, so that half of it can never be saved in its turn.
                restore_links(restored := await attempt.fetch(saved, "restoring"))
                restored.rename(self._checkpoint)
            self._checkpoint.mkdir(exist_ok=True)
        return env

    def _exit_facts(self, code: int) -> Facts:
        found = facts("run", "Error", f"exited with code {code}", exit_code=code)
        if code < 0:
            message = f"killed by signal {-code} ({signal.strsignal(-code)})"
            found = facts("run", "Error", message, exit_code=128 - code)
        if (declaration := self._attempt.folder / _DECLARATION).is_file():
            text = read_piece(declaration, 0, 1 << 20).decode(errors="replace")
            return with_declaration(found, text)
        return found

    async def _save_checkpoint(self) -> None:
        await self.close()
        if self._checkpoints and self._checkpoint.is_dir():
            await self._checkpoints.save()

    async def _upload_checkpoint(self, key: str, last: str) -> str:
        scratch, store = self._attempt.folder / "snapshot", self._attempt.workplace.store
        return await asyncio.to_thread(save_snapshot, self._checkpoint, scratch, store, key, last)
