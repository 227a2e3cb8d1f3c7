"""Moves a task's inputs, outputs, checkpoints and metrics through the helpers in its pod.

The routes in `transfer` do the copying. This module adds what depends on the pod's state: it waits
for a helper to start, repeats a copy that broke off, and stops once the helper has ended.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final, Protocol, TypeVar

from refloat.common.model import Json
from refloat.common.values import is_artifact
from refloat.protocol.events import Facts, Stage
from refloat_executor.attempts.checkpoints import Checkpoints
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.client.exec import CommandFailed, exec_script
from refloat_executor.backends.kubernetes.dependencies.recorder import DependencyRecorder
from refloat_executor.backends.kubernetes.pods.manifest import (
    DRAIN,
    SHARE,
    SHARE_FILES,
    is_direct,
)
from refloat_executor.backends.kubernetes.pods.status import PodView
from refloat_executor.backends.kubernetes.transfer.direct import DirectRoute
from refloat_executor.backends.kubernetes.transfer.relay import RelayRoute
from refloat_executor.failures import Failed, facts
from refloat_executor.metrics.meter import Meter
from refloat_executor.render import Launch

T = TypeVar("T")

_MAX_REFUSALS: Final = 6
"""How often an `exec` may be refused or fail before the attempt fails. An outage does not count."""


class Pod(Protocol):
    """What is known of the pod: a task's own, or one of its workload's."""

    path: str
    recorder: DependencyRecorder

    @property
    def view(self) -> PodView: ...
    @property
    def has_started(self) -> bool: ...
    async def wait_for_change(self, timeout: float) -> None: ...


class TaskFiles:
    """The files of one attempt. Call `choose_route` once the pod's path is known."""

    _launch: Launch
    _route: RelayRoute

    def __init__(self, cluster: Cluster, attempt: AttemptContext, pod: Pod) -> None:
        self._cluster, self._attempt, self._pod = cluster, attempt, pod
        self.checkpoints = Checkpoints(attempt, self._upload_unless_gone)
        self.released = False
        """Whether the drain helper has been allowed to exit. Nothing is saved after that."""

    def choose_route(self, launch: Launch) -> None:
        attempt = self._attempt
        self.is_direct = is_direct(attempt.task, launch, attempt.executor.pod_settings)
        route = DirectRoute if self.is_direct else RelayRoute
        self._launch = launch
        self._route = route(self._cluster.api, self._pod.path, attempt)

    async def fill(self) -> None:
        """Put the inputs in place, which lets the main container start."""
        await self._transfer(self._route.filler, "prepare", lambda: self._route.fill(self._launch))

    async def fill_worker(self, small: int) -> bytes:
        """Like `fill`. But inputs of up to `small` bytes are returned, for the agent to unpack."""
        if not self.is_direct and "checkpoint" not in self._launch.inputs:
            archive = await self._route.archive(self._launch)
            if archive.length <= small:
                data = b"".join(archive.pieces())[: archive.length]
                if not archive.damaged:
                    return data

        async def fill() -> bool:
            await self._route.fill(self._launch)
            return True

        if not await self._transfer(DRAIN, "prepare", fill):
            lost = facts(
                "prepare", "HelperFailed", f"{DRAIN} has ended, so the inputs cannot be sent"
            )
            raise Failed(self._pod.view.disruption or lost)
        return b""

    def explain(self, failure: Facts) -> Facts:
        """What to report of a failure to read the outputs."""
        found, withheld = self._pod.view.disruption or failure, self._pod.recorder.withheld
        if withheld and found.reason == "OutputInvalid":  # The message may quote the value.
            found.message = f"an output is not valid. Why is withheld: {withheld}"
        return found

    async def collect(self, *, releasing: bool = True) -> dict[str, Json]:
        """Store and return the outputs of a task that has succeeded."""
        await self.wait_for_drain_helper()
        await self._transfer(SHARE, "collect", self._share)
        releases = releasing and not self._pod.view.disruption
        outputs = await self._transfer(
            DRAIN, "collect", lambda: self._route.collect(releasing=releases)
        )
        if outputs is None:
            message = f"the container {DRAIN} is not running, so the outputs cannot be read"
            raise Failed(facts("collect", "HelperFailed", message))
        return outputs

    async def measure(self, meter: Meter, *, final: bool, has_ended: bool = False) -> None:
        """Give `meter` what is new in the task's metrics file."""
        if final and (has_ended or self._pod.view.ended):
            await self.wait_for_drain_helper()
            await self._transfer(SHARE, "collect", self._share)

            async def read_rest() -> bool:
                await self._route.measure(meter, final=True)
                return True

            if not await self._transfer(DRAIN, "collect", read_rest):
                meter.note_gap()
        else:
            await self._share()
            await self._route.measure(meter, final=False)

    async def wait_for_drain_helper(self) -> None:
        """Wait while the helper is starting. A short task can end before its helper has started."""
        while self._pod.view.drain_pending:
            await self._pod.wait_for_change(5)

    @property
    def can_save(self) -> bool:
        """Whether the task has started, and its files can still be reached."""
        view = self._pod.view
        lost = view.trouble and view.trouble.reason == "NodeLost"
        return self._pod.has_started and DRAIN in view.running and not self.released and not lost

    async def save_checkpoint(self) -> None:
        if self._attempt.task.checkpoint_every and self.can_save:
            await self.checkpoints.save()

    async def hand_on_checkpoint(self) -> dict[str, Json]:
        async def upload(key: str, last: str) -> str:
            await self.wait_for_drain_helper()
            saved = await self._transfer(
                DRAIN, "collect", lambda: self._upload_checkpoint(key, last)
            )
            if saved is None:
                message = f"the container {DRAIN} is not running, so the checkpoint cannot be read"
                raise Failed(facts("collect", "HelperFailed", message))
            return saved

        return await self.checkpoints.hand_on(upload)

    async def salvage(self, timeout: float | None = None) -> None:
        """Store what a failed or stopped task has written so far, as `attempt.extra_outputs`.

        If this call saves nothing, the result of an earlier call is kept.
        """
        attempt = self._attempt
        if not attempt.task.outputs or not self.can_save:
            return
        earlier = attempt.extra_outputs
        attempt.extra_outputs = {}
        try:
            async with asyncio.timeout(timeout):
                await self._share()
                await self._route.salvage()
        except (ApiError, OSError) as error:  # TimeoutError is an OSError.
            if not earlier:
                why = str(error) or "copying it took too long"
                attempt.failure_hints.append(f"what it wrote could not be saved: {why}")
        finally:
            saved = attempt.extra_outputs or earlier
            # A value goes into the journal, and may hold a secret that the mask does not know.
            attempt.extra_outputs = {
                name: each
                for name, each in saved.items()
                if is_artifact(each) or not self._pod.recorder.withheld
            }

    async def release(self) -> None:
        """Let the drain helper exit on SIGTERM. Until then it ignores the signal."""
        if DRAIN in self._pod.view.running and not self.released:
            # If this fails, the kubelet kills the helper at the end of the grace period.
            with suppress(ApiError, CommandFailed, TimeoutError):
                await asyncio.wait_for(self._route.release(), 5)
        self.released = True

    async def end_drain_helper(self) -> None:
        """Release a helper that is not about to be killed, however many tries that takes."""
        with suppress(CommandFailed):  # The helper's exit may cut off the command.
            await self._transfer(DRAIN, "collect", self._route.release)
        self.released = True

    async def _upload_unless_gone(self, key: str, last: str) -> str:
        """An operator may remove the pod before the watch says so. That is no fault of the save."""
        try:
            return await self._upload_checkpoint(key, last)
        except ApiError as error:
            if error.status != 404:
                raise
            return last

    async def _upload_checkpoint(self, key: str, last: str) -> str:
        await self._share()
        return await self._route.upload_checkpoint(key, last)

    async def _share(self) -> None:
        """Let the drain helper read files that only their owner could, if it is another user."""
        if SHARE in self._pod.view.running:
            with suppress(CommandFailed):  # The copy that follows names what it cannot read.
                await exec_script(self._cluster.api, self._pod.path, SHARE, SHARE_FILES)

    async def _transfer(
        self, helper: str, stage: Stage, move: Callable[[], Awaitable[T]]
    ) -> T | None:
        """Repeat `move` until it succeeds. Returns None if the helper ends before that."""
        refusals = 0
        while helper in self._pod.view.running:
            try:
                return await move()
            except ApiError as error:
                # An outage is waited out however long it lasts, as the files are safe in the pod.
                if not error.is_temporary or error.reason == "ExecFailed":
                    refusals += 1
                if refusals == _MAX_REFUSALS:
                    reason = facts(stage, "RelayFailed", error.message, http_status=error.status)
                    raise Failed(reason) from None
            await self._pod.wait_for_change(1 + refusals)
        return None
