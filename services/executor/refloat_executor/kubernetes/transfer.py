"""Gets an attempt's files through its pod's helpers, in spite of connections that break."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final

from refloat import aio
from refloat.events import Stage
from refloat.problems import Invalid
from refloat_executor.archives import Archive
from refloat_executor.attempt import Attempt
from refloat_executor.failures import Failed, facts
from refloat_executor.kubernetes import relay
from refloat_executor.kubernetes.api import Api, ApiError
from refloat_executor.kubernetes.manifest import DRAIN, FILL
from refloat_executor.kubernetes.status import PodView, read_pod
from refloat_executor.kubernetes.watch import Follower
from refloat_executor.render import Launch

_REFUSALS: Final = 6


class Transfer:
    def __init__(self, api: Api, attempt: Attempt, follower: Follower) -> None:
        self._api, self._attempt, self._follower = api, attempt, follower
        self._pod = attempt.names.label

    async def send_inputs(self, launch: Launch) -> None:
        """If the helper ends first, the pod's status tells whether that was good or bad."""
        attempt = self._attempt
        sources = {
            place: await attempt.fetch(uri, place, in_place=True)
            for uri, place in launch.inputs.items()
        }
        if attempt.task.files:
            await attempt.write_files(launch)
            sources["work"] = attempt.folder / "work"
        archive = await asyncio.to_thread(Archive, sources)
        try:
            await self._through(FILL, "prepare", lambda: relay.fill(self._api, self._pod, archive))
        except relay.CommandFailed as error:
            raise Failed(facts("prepare", "RelayFailed", str(error))) from None

    async def receive_outputs(self) -> None:
        while self._view.drain_pending:  # A short task can end before its helper has started.
            await self._change(5)
        try:
            folder = self._attempt.folder
            if await self._through(
                DRAIN, "collect", lambda: relay.drain(self._api, self._pod, folder)
            ):
                return
        except (Invalid, relay.CommandFailed) as error:
            fix = "An output holds only files and folders, or links to them within the outputs."
            raise Failed(facts("collect", "OutputInvalid", str(error), fix=fix)) from None
        message = f"the container {DRAIN} is not running, so the outputs cannot be read"
        raise Failed(self._view.taken or facts("collect", "HelperFailed", message))

    async def _through(
        self, helper: str, stage: Stage, move: Callable[[], Awaitable[None]]
    ) -> bool:
        """False if the helper ended before the files were moved."""
        refusals = 0
        while helper in self._view.running:
            try:
                await move()
                return True
            except ApiError as error:
                # An outage is ridden out however long it lasts; the files are safe in the pod.
                refusals += not error.may_pass or error.reason == "ExecFailed"
                if refusals == _REFUSALS:
                    reason = facts(stage, "RelayFailed", error.message, http_status=error.status)
                    raise Failed(reason) from None
            await self._change(1 + refusals)
        return False

    @property
    def _view(self) -> PodView:
        return read_pod(self._follower.pod, gone=self._follower.gone)

    async def _change(self, patience: float) -> None:
        self._follower.changed.clear()
        await aio.wait_briefly(self._follower.changed, patience)
