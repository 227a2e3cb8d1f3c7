"""Creates an attempt's pod, follows it on the shared watch, and removes it."""

import asyncio
from typing import Final

import structlog

from refloat import aio
from refloat.model import Json, utc_now
from refloat.settings import Settings
from refloat_executor.attempt import STOP_GRACE, Attempt
from refloat_executor.failures import Blocked, Failed, facts
from refloat_executor.kubernetes.api import Api, ApiError, patiently
from refloat_executor.kubernetes.logs import copy_log
from refloat_executor.kubernetes.manifest import FILL, MAIN, ROOT, pod_manifest
from refloat_executor.kubernetes.status import PodView, read_pod
from refloat_executor.kubernetes.transfer import Transfer
from refloat_executor.kubernetes.watch import Follower, PodWatch
from refloat_executor.render import Launch

_LOG_PATIENCE: Final = 20

log = structlog.get_logger()


class KubernetesBackend:
    default_slots = 256
    outlives_executor = True

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._api = Api()
        self._watch = PodWatch(self._api)

    async def open(self) -> None:
        await self._api.open(self._settings.namespace)
        self._watching = asyncio.create_task(self._watch.run())

    async def close(self) -> None:
        await aio.end(self._watching)
        await self._api.close()

    def execution(self, attempt: Attempt) -> "_Pod":
        return _Pod(self._api, self._watch, attempt)


class _Pod:
    def __init__(self, api: Api, watch: PodWatch, attempt: Attempt) -> None:
        self._api, self._watch, self._attempt = api, watch, attempt
        self._name = attempt.names.label
        self._ended = False
        self._logging: asyncio.Task[None] | None = None

    async def run(self) -> dict[str, Json]:
        attempt = self._attempt
        launch = attempt.render(ROOT)
        manifest = pod_manifest(attempt.request, launch, attempt.workplace.settings)
        with self._watch.following(self._name) as follower:
            follower.offer(await self._create(manifest))
            return await self._follow(follower, launch)

    async def adopt(self) -> dict[str, Json]:
        with self._watch.following(self._name) as follower:
            if (pod := await patiently(self._get)) is None:
                message = "the executor died, and the attempt's pod is not there"
                raise Failed(facts("run", "ExecutorLost", message))
            follower.offer(pod)
            if started_at := read_pod(pod).started_at:
                await self._attempt.started(started_at)
            return await self._follow(follower, self._attempt.render(ROOT))

    async def remove(self) -> None:
        if not self._attempt.launched:
            return
        try:
            with self._watch.following(self._name) as follower:
                follower.offer(await self._delete(STOP_GRACE))
                if not self._ended:
                    await self._await_end(follower)
        except ApiError as error:
            if error.status != 404:
                log.warning("cannot delete a pod", pod=self._name, error=error.message)
        await self._finish_log(2)

    async def _create(self, manifest: Json) -> Json:
        existed, self._attempt.launched = self._attempt.launched, True
        try:
            try:
                strict = [("fieldValidation", "Strict")]
                return await self._api.call("POST", self._api.pods(), strict, manifest)
            except ApiError as error:
                # An earlier create may have worked unheard. A quota then refuses this one before
                # the server notices that the name is taken.
                doubt = error.reason == "AlreadyExists" or (existed and not error.may_pass)
                if not doubt or (pod := await self._get()) is None:
                    raise
                return pod
        except ApiError as error:
            reason = facts("create", error.reason, error.message, http_status=error.status)
            self._attempt.launched = existed or error.in_doubt
            raise Blocked(reason, retry_after=error.retry_after) from None

    async def _follow(self, follower: Follower, launch: Launch) -> dict[str, Json]:
        attempt, filled = self._attempt, False
        transfer = Transfer(self._api, attempt, follower)
        while True:
            follower.changed.clear()
            view = read_pod(follower.pod, gone=follower.gone)
            await self._note_progress(view)
            if view.ended:
                break
            if FILL in view.running and not filled:
                await transfer.send_inputs(launch)
                filled = True
            else:
                await follower.changed.wait()
        attempt.finished_at, self._ended = utc_now(), True
        await self._finish_log(_LOG_PATIENCE)
        if view.failure:
            raise Failed(view.failure)
        if attempt.task.outputs:
            await transfer.receive_outputs()
        try:
            return await attempt.collect(ROOT)
        except Failed:
            if view.taken:  # It was told to end, and did so tidily but early.
                raise Failed(view.taken) from None
            raise

    async def _note_progress(self, view: PodView) -> None:
        attempt = self._attempt
        if view.started_at:
            if self._logging is None:
                copying = copy_log(self._api, self._name, MAIN, attempt.log, lambda: self._ended)
                self._logging = asyncio.create_task(copying)
            if attempt.started_at is None:
                # By this machine's clock: the node's may differ, and it tells only whole seconds.
                ran = (view.finished_at or view.started_at) - view.started_at
                await attempt.started(utc_now() - ran)
        elif view.trouble is None:
            await attempt.unblocked()
        elif not (view.trouble.reason == "ImagePullBackOff" and self._pull_failed):
            await attempt.wait(view.trouble)

    @property
    def _pull_failed(self) -> bool:
        """Backing off says less than the error before it, so that error is kept."""
        waiting = self._attempt.waiting_for
        return waiting is not None and waiting.reason == "ErrImagePull"

    async def _await_end(self, follower: Follower) -> None:
        try:
            async with asyncio.timeout(STOP_GRACE + 30):
                while not follower.gone:
                    follower.changed.clear()
                    await follower.changed.wait()
        except TimeoutError:  # Its node is not answering. Whatever it still does is not heard.
            await self._delete(0)

    async def _finish_log(self, patience: float) -> None:
        self._ended = True
        if self._logging:
            await asyncio.wait([self._logging], timeout=patience)
            await aio.end(self._logging)

    async def _get(self) -> Json:
        try:
            return await self._api.call("GET", self._api.pods(self._name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def _delete(self, grace: int) -> Json:
        params = [("gracePeriodSeconds", str(grace))]
        return await patiently(lambda: self._api.call("DELETE", self._api.pods(self._name), params))
