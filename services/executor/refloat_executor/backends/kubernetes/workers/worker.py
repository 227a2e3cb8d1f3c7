"""One worker pod, as the executor that made it, or that has adopted its attempt, knows it."""

import asyncio
import time
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Final

import refloat
from refloat.common.model import Json
from refloat.protocol.events import Dependency
from refloat.protocol.file_trees import Tree
from refloat.protocol.internal import Member
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.client.exec import CommandFailed, exec_script
from refloat_executor.backends.kubernetes.dependencies.recorder import DependencyRecorder
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN
from refloat_executor.backends.kubernetes.pods.status import PodView
from refloat_executor.backends.kubernetes.tasks.pod import TaskPod
from refloat_executor.backends.kubernetes.transfer.relay import unpack_command
from refloat_executor.backends.kubernetes.workers.manifest import LIBRARY, CannotShare
from refloat_executor.backends.kubernetes.workers.stream import Stream
from refloat_executor.failures import Failed, facts
from refloat_executor.storage.archives import Archive

CONNECTIONS: Final = 6
"""How often an agent is tried before the attempt fails. An outage does not count once it runs."""
UNREACHABLE: Final = "the worker's agent cannot be reached"
_PAUSE: Final = 1
"""The least number of seconds between two connections."""


class Worker(TaskPod):
    """It serves one attempt at a time, whose recorder it then has."""

    def __init__(self, cluster: Cluster, attempt: AttemptContext, manifest: Json) -> None:
        super().__init__(cluster, attempt)
        self.manifest, self.name = manifest, manifest["metadata"]["name"]
        self.stream: Stream | None = None
        self.is_spent = False
        """Whether it must run no further attempt."""
        self.cluster_dependency: Dependency | None = None
        self._connected_at, self._refusals = 0.0, 0
        self.follow(manifest)

    def serve(self, attempt: AttemptContext, recorder: DependencyRecorder) -> None:
        self._attempt, self.recorder = attempt, recorder

    @property
    def has_started(self) -> bool:
        return self._attempt.launched

    @property
    def is_usable(self) -> bool:
        view, is_connected = self.view, self.stream and not self.stream.is_cut
        is_well = DRAIN in view.running and not (view.ended or view.disruption or view.trouble)
        return bool(is_connected and is_well and not self.is_spent)

    async def start_agent(self) -> None:
        """Send the agent's code, and connect to it. After a passing failure there is no stream."""
        archive = await asyncio.to_thread(_library)
        script = f"set -e; mkdir -p {LIBRARY}; {unpack_command(archive, LIBRARY)}"
        try:
            await exec_script(self._cluster.api, self.path, DRAIN, script, archive.pieces())
        except (ApiError, CommandFailed) as error:
            if isinstance(error, ApiError) and error.status == HTTPStatus.FORBIDDEN:
                raise CannotShare("a namespace where the executor may not use pods/exec") from None
        else:
            self.connect()

    def connect(self) -> Stream | None:
        """None if it is too soon after the last time. Raises Failed if it is refused for good."""
        if time.monotonic() - self._connected_at < _PAUSE:
            return None
        error = self.stream.error if self.stream else None
        is_refused = self.stream and self.stream.found_no_agent
        self._refusals = (
            self._refusals + 1 if is_refused and not (error and error.is_temporary) else 0
        )
        if self._refusals >= CONNECTIONS:
            message = f"{UNREACHABLE}: {error.message}" if error else UNREACHABLE
            raise Failed(facts("run", "RelayFailed", message))
        self._connected_at = time.monotonic()
        self.stream = Stream(self._cluster.api, self.path, self.changed)
        return self.stream

    async def read_again(self) -> None:
        try:
            if pod := await self._cluster.get(self.path):
                self._pods.observe(pod)
        except ApiError:  # The watch goes on trying.
            return

    async def close(self) -> None:
        if self.stream:
            await self.stream.close()
        await super().close()

    def _follow_log(self, view: PodView) -> None:
        """An attempt's log comes from the agent, and the container's own has none of it."""


@cache
def _library() -> Archive:
    """The package `refloat.steps`. Its last entry tells the pod that it is whole."""
    top = Path(refloat.__file__).parent
    files = {f"refloat/{p.relative_to(top)}": p for p in (top / "steps").rglob("*.py")}
    files |= dict.fromkeys(("refloat/__init__.py", "whole"), top / "__init__.py")
    folders = sorted({str(parent) for name in files for parent in Path(name).parents} - {"."})
    tree: Tree = [(Member(name=name, size=None), top) for name in folders]
    return Archive(tree + [(Member(name=n, size=p.stat().st_size), p) for n, p in files.items()])
