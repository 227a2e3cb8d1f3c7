"""Runs one attempt as a process, in a fresh folder and a process group of its own.

This implements the `Execution` protocol in attempts/backend.py. Besides what render.py lays out,
the attempt's folder holds its log, its checkpoint and the files that are named below.
"""

import asyncio
import json
import os
import re
import signal
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Final

from refloat.common.credentials import credentials_in
from refloat.common.model import Json
from refloat.config.step_python import step_python
from refloat.protocol.events import Facts
from refloat.steps.workers.fork_server import note_of
from refloat.validation.tasks import Validator
from refloat_executor.attempts.checkpoints import Checkpoints, latest_checkpoint
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.process import environments, spawner
from refloat_executor.backends.process.context import ProcessContext
from refloat_executor.backends.process.disk_guard import DiskGuard
from refloat_executor.backends.process.forks import Fork
from refloat_executor.backends.process.groups import Group, kill_recorded
from refloat_executor.backends.process.isolation import Isolation
from refloat_executor.backends.process.logs import MaskedLog
from refloat_executor.backends.process.sandbox.launcher import Sandbox
from refloat_executor.backends.process.sandbox.supervision import Supervision
from refloat_executor.backends.process.secrets import read_secret
from refloat_executor.failures import Failed, facts, with_declared_failure
from refloat_executor.metrics.meter import METRICS_FOLDER, mount_point, path_in_outputs
from refloat_executor.render import Launch, expand
from refloat_executor.storage.disk import read_piece
from refloat_executor.storage.stable_copy import restore_links, save_stable_copy

_FAILURE_FILE: Final = "failure"
"""The file that $REFLOAT_FAILURE names, in which a task may describe its failure."""
_PIPE: Final = "log-pipe"
"""The named pipe that the task prints to."""
_GROUP_RECORD: Final = "group"
"""The spawner's record of the task's process group. With it, another executor can kill that."""
_SETUP_GROUP_RECORD: Final = "setup-group"
"""The same record for the process that installs the task's packages."""
# The value of PYTHONBREAKPOINT. It is no importable hook, so `breakpoint()` prints a warning with
# this text and the line, and the task goes on.
_NO_DEBUGGER: Final = "a task has no terminal, so it goes on past this breakpoint"


class ProcessExecution:
    def __init__(self, attempt: AttemptContext, shared: ProcessContext) -> None:
        self._attempt, self._shared = attempt, shared
        self._work = attempt.folder / "work"
        self._checkpoints = (
            Checkpoints(attempt, self._upload_checkpoint) if attempt.task.checkpoint_every else None
        )
        self._group: Group | None = None
        self._claimed_at = spawner.clock()
        self._masked_log: MaskedLog | None = None
        self._guard = DiskGuard(attempt, shared.running)
        self._isolation: Isolation | None = None
        self._sandbox: Sandbox | None = None
        self._fork: Fork | None = None
        self._turn = AsyncExitStack()
        """Holds the lock that makes isolated tasks run one at a time if there is no sandbox."""
        self._measure_lock = asyncio.Lock()

    @property
    def _checkpoint(self) -> Path:
        return self._attempt.folder / "checkpoint"

    async def run(self) -> dict[str, Json]:
        attempt, root = self._attempt, str(self._attempt.folder)
        attempt.validate(Validator(attempt.executor.config.current), on_cluster=False)
        launch = attempt.render(root)
        secrets = self._read_secrets(launch)
        self._guard.open()
        await self._shared.dependencies.record(attempt, launch)
        # A short password such as "postgres" is also an ordinary word. Unless the task names its
        # variable, that word in an output is taken for chance.
        named = {each.name for each in attempt.dependencies if each.kind == "variable"}
        weak = {name for name, value in self._shared.credentials.items() if len(value) < 16}
        attempt.weak_credentials = {f"the variable {name}" for name in weak - named}
        argv, env = await self._prepare(launch, secrets)
        self._group = group = await self._start(argv, env, self._work, _GROUP_RECORD, self._sandbox)
        self._guard.watch(group)
        await attempt.record_start(await group.wait_started())
        if group.finished_at is None:
            await attempt.publish_start()
        if self._checkpoints:
            self._checkpoints.start()
        code = await group.wait()
        attempt.finished_at = group.finished_at
        if self._fork:
            attempt.note = note_of(str(self._fork.server.folder))
        await self._guard.stop_watching()
        failure = await self._guard.explain(self._exit_facts(code)) if code != 0 else None
        await self._finish_files()
        # Read the metrics now, since their file may be an output and be moved to the store.
        await self.measure(final=True)
        try:
            if failure:
                raise Failed(failure)
            handed_on = await self._checkpoints.hand_on() if self._checkpoints else {}
            return await attempt.collect(root) | handed_on
        except Failed:
            await self._save_partial_work()
            raise
        finally:
            await self._turn.aclose()

    async def adopt(self) -> dict[str, Json]:
        # `remove` stores what the task wrote, so the mask needs its secrets.
        with suppress(Failed):
            self._read_secrets(self._attempt.render(str(self._attempt.folder)))
        # Only a process's parent can learn its exit code, so a process cannot be adopted.
        raise Failed(facts("run", "ExecutorLost", "the executor died while the attempt ran"))

    async def remove(self) -> None:
        await self._guard.stop_watching()
        if self._group:
            await self._group.stop()
            self._attempt.started_at = self._group.started_at
        else:
            for name in (_GROUP_RECORD, _SETUP_GROUP_RECORD):
                await kill_recorded(self._attempt.folder / name)
        if self._attempt.finished_at is None:
            await self._finish_files()
            await self._save_partial_work()

    async def close(self) -> None:
        if self._fork:
            self._shared.fork_servers.release(self._fork)
        await self._guard.close()
        await self._stop_following()
        await self._turn.aclose()

    async def measure(self, *, final: bool) -> None:
        attempt = self._attempt
        if (meter := attempt.meter) is None:
            return
        if self._sandbox and mount_point(meter.collector):
            path = self._sandbox.locate(meter.collector.path or "")
        elif meter.collector.path:
            path = attempt.folder / "outputs" / path_in_outputs(meter.collector)
        else:
            # The meter is given the text as it passes the pipe, before a mask could hide digits of
            # a number, and before the log is cut.
            if self._masked_log and final:
                await asyncio.to_thread(self._masked_log.drain, last_for_listener=True)
            return
        async with self._measure_lock:
            if path.exists():
                await asyncio.to_thread(meter.read_local, path)

    def _read_secrets(self, launch: Launch) -> dict[str, str]:
        """Return the task's secrets by variable, and mask them and all inherited credentials."""
        attempt, secrets = self._attempt, {}
        for found in (self._shared.credentials, credentials_in(attempt.variables)):
            for name, credential in found.items():
                attempt.mask.add(f"the variable {name}", os.fsencode(credential))
        for name, secret in launch.secrets.items():
            home, wanted = attempt.executor.settings.home, attempt.task.secrets[name]
            if (value := read_secret(home, secret, wanted)) is not None:
                attempt.mask.add(f"the secret {secret}/{wanted.key}", os.fsencode(value))
                secrets[name] = value
        return secrets

    async def _start(
        self, argv: list[str], env: dict[str, str], cwd: Path, record: str, sandbox: Sandbox | None
    ) -> Group:
        """Start the task or its setup, once the lease allows it."""
        attempt, meter = self._attempt, self._attempt.meter
        if self._shared.lease:
            await self._shared.lease.confirm(attempt, self._claimed_at)
        pipe = attempt.folder / _PIPE
        if not self._masked_log:
            listener = partial(meter.feed, "log") if meter and not meter.collector.path else None
            self._masked_log = MaskedLog(pipe, attempt.log, attempt.mask, listener)
        supervision = sandbox.supervision(cwd) if sandbox else None
        if self._fork:
            supervision = supervision or Supervision(attempt.folder / "task-ending", [])
            supervision.fork_request = self._fork.request
        return self._shared.groups.start(argv, env, cwd, pipe, attempt.folder / record, supervision)

    def _redirect_metrics(self, launch: Launch) -> None:
        """Replace the metrics' absolute folder in the command by a folder of the attempt's own.

        Without a sandbox, trials that run at the same time would all write to the same path.
        """
        if (mount := mount_point(self._attempt.request.collector)) is None:
            return
        own = str(self._attempt.folder / "outputs" / METRICS_FOLDER)
        pattern = re.compile(rf"(?<![\w/]){re.escape(mount)}(?![\w.-])")
        if not any(
            pattern.search(word) for word in (*launch.command, *launch.args, *launch.env.values())
        ):
            message = f"the metrics are in {mount}, which a process cannot have to itself"
            fix = "Pass that path as an argument, or use --backend kubernetes."
            raise Failed(facts("prepare", "InvalidSpec", message, fix=fix))
        Path(own).mkdir()
        launch.command = [pattern.sub(lambda _: own, word) for word in launch.command]
        launch.args = [pattern.sub(lambda _: own, word) for word in launch.args]
        launch.env = {name: pattern.sub(lambda _: own, value) for name, value in launch.env.items()}

    async def _prepare(
        self, launch: Launch, secrets: dict[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        """Create all that the task needs in order to start. Returns its command and variables."""
        attempt, task = self._attempt, self._attempt.task
        if task.isolated:
            self._isolation = Isolation(await self._shared.bubblewrap(), attempt, launch)
        self._make_folders(launch)
        if not (self._isolation and self._isolation.has_sandbox):
            self._redirect_metrics(launch)
        env = self._variables(launch, secrets)
        layers = None
        if task.isolated or task.setup:
            python, packages = layers = await environments.prepare(
                task.setup, attempt, env, self._install
            )
            own = attempt.folder / "python"
            environments.create(own, python, packages)
            for folder in filter(None, (packages, own)):
                env = environments.activated(env, folder)
        await self._fetch(launch)
        argv = [
            expand(word, lambda name: env.get(name, "")) for word in launch.command + launch.args
        ]
        if task.step and not task.setup:
            argv[0] = step_python(env)
        self._fork = await self._shared.fork_servers.acquire(attempt, argv, env, layers)
        if self._isolation and self._isolation.has_sandbox:
            self._sandbox = await asyncio.to_thread(
                self._isolation.sandbox_for_task, argv, env, python, packages
            )
            attempt.host_path = self._sandbox.host_path_after_exit
        elif self._isolation:
            await self._isolation.wait_for_turn(self._turn)
        return argv, env

    def _make_folders(self, launch: Launch) -> None:
        attempt = self._attempt
        self._work.mkdir()
        (attempt.folder / "outputs").mkdir()
        if launch.outputs != "outputs":
            seen = attempt.folder / launch.outputs
            seen.parent.mkdir(parents=True)
            seen.symlink_to(attempt.folder / "outputs")
        if attempt.task.shared_folder:
            Path(attempt.task.shared_folder).mkdir(parents=True, exist_ok=True)

    def _variables(self, launch: Launch, secrets: dict[str, str]) -> dict[str, str]:
        attempt = self._attempt
        env = {"PYTHONBREAKPOINT": _NO_DEBUGGER, **self._shared.env, **attempt.variables}
        if self._isolation:
            env = self._isolation.create_home(env)
        env |= {"PWD": str(self._work), "REFLOAT_FAILURE": f"{attempt.folder}/{_FAILURE_FILE}"}
        env |= secrets
        for name, word in launch.env.items():
            env[name] = expand(word, lambda other: env.get(other, ""))
        return env

    async def _install(
        self, argv: list[str], env: dict[str, str], python: environments.Python, folder: Path
    ) -> int:
        """Run the command that installs packages into `folder`, and return its exit code."""
        attempt, sandbox = self._attempt, None
        if self._isolation:
            # The attempt's home is new, so without a shared cache pip would download everything
            # again for each environment.
            cache = folder.with_name("pip-cache")
            cache.mkdir(exist_ok=True)
            env = env | {"PIP_CACHE_DIR": str(cache)}
            sandbox = await self._isolation.sandbox_for_setup(argv, env, python, folder, cache)
        group = await self._start(argv, env, attempt.folder, _SETUP_GROUP_RECORD, sandbox)
        try:
            return await group.wait()
        finally:
            await group.stop()
            # A failure quotes the log's last lines, so they must be on the disk.
            if self._masked_log:
                await asyncio.to_thread(self._masked_log.drain)

    async def _fetch(self, launch: Launch) -> None:
        """Put the pipeline's files, the inputs and the last checkpoint in the attempt's folder."""
        attempt = self._attempt
        await attempt.write_files(launch)
        for place, uri in launch.inputs.items():
            await attempt.fetch(uri, place)
        if self._checkpoints:
            if saved := await latest_checkpoint(self._attempt):
                # It is fetched under another name, so that an incomplete copy is never saved as the
                # next checkpoint.
                restored = await attempt.fetch(saved, "restoring")
                restore_links(restored)
                restored.rename(self._checkpoint)
            self._checkpoint.mkdir(exist_ok=True)

    def _exit_facts(self, code: int) -> Facts:
        """The facts of a failed exit. A negative `code` is minus the signal that killed it."""
        found = facts("run", "Error", f"exited with code {code}", exit_code=code)
        if code < 0:
            message = f"killed by signal {-code} ({signal.strsignal(-code)})"
            found = facts("run", "Error", message, exit_code=128 - code)
        if (declaration := self._attempt.folder / _FAILURE_FILE).is_file():
            text = read_piece(declaration, 0, 1 << 20).decode(errors="replace")
            # Mask the text first, because a long message is truncated later, and the mask would not
            # find a secret that was cut in two.
            try:
                text = json.dumps(self._attempt.mask.json(json.loads(text)), ensure_ascii=False)
            except (ValueError, RecursionError):
                text = self._attempt.mask.text(text)
            return with_declared_failure(found, text)
        return found

    async def _stop_following(self) -> None:
        if self._checkpoints:
            await self._checkpoints.stop()
        if masked_log := self._masked_log:
            await masked_log.close()
            self._masked_log = None

    async def _finish_files(self) -> None:
        """Complete the log, and make the links in the outputs work outside the sandbox."""
        await self._stop_following()
        if self._sandbox:
            await asyncio.to_thread(
                self._sandbox.host_path_after_exit, self._attempt.folder / "outputs"
            )

    async def _save_partial_work(self) -> None:
        """Store the checkpoint and the partial outputs of a process that did not succeed."""
        if self._group and self._group.expired:
            # The lease has ended, so another executor may have taken the attempt and started the
            # next one.
            return
        if self._guard.filled:  # In the store, its files would keep the disk full.
            await self._guard.make_room()
            return
        if self._checkpoints and self._checkpoint.is_dir():
            await self._checkpoints.save()
        # The record exists only if the task was started.
        if (self._attempt.folder / _GROUP_RECORD).is_symlink():
            await self._attempt.store_partial_outputs(str(self._attempt.folder))

    async def _upload_checkpoint(self, key: str, last: str) -> str:
        scratch, store = self._attempt.folder / "snapshot", self._attempt.executor.store
        return await asyncio.to_thread(
            save_stable_copy, self._checkpoint, scratch, store, key, last
        )
