"""Runs one attempt in a worker pod, or in a pod of its own if no worker can take it.

The worker's name goes into the attempt's claim before the agent is told to start. So an executor
that adopts the attempt knows where to look, and knows that nothing has started if there is no name.
"""

import asyncio
import io
import secrets
from contextlib import suppress
from datetime import timedelta
from typing import Final

from refloat.common import aio
from refloat.common.model import Json, utc_now
from refloat.plan.identity import digest
from refloat.protocol.attempt_names import slug
from refloat.steps.workers.frames import SMALL
from refloat_executor.attempts.checkpoints import add_latest_checkpoint
from refloat_executor.attempts.context import STOP_GRACE, AttemptContext
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.dependencies.digests import cluster_dependency
from refloat_executor.backends.kubernetes.dependencies.recorder import DependencyRecorder
from refloat_executor.backends.kubernetes.labels import with_worker_marks
from refloat_executor.backends.kubernetes.pods import removal
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN, FAILURE_FILE, MAIN, ROOT
from refloat_executor.backends.kubernetes.pods.predecessors import (
    mark_as_predecessor,
    wait_for_predecessors,
)
from refloat_executor.backends.kubernetes.pods.status import keep_pull_error, may_run
from refloat_executor.backends.kubernetes.tasks.execution import (
    CHECKPOINT_GRACE,
    TaskExecution,
    fit_task_to_namespace,
)
from refloat_executor.backends.kubernetes.tasks.files import TaskFiles
from refloat_executor.backends.kubernetes.workers.manifest import CannotShare, split
from refloat_executor.backends.kubernetes.workers.pool import Pool
from refloat_executor.backends.kubernetes.workers.results import AttemptLog, failure_of
from refloat_executor.backends.kubernetes.workers.worker import CONNECTIONS, UNREACHABLE, Worker
from refloat_executor.failures import Failed, facts
from refloat_executor.storage import disk
from refloat_executor.storage.archives import extract

_ANSWER_TIMEOUT: Final = 10
"""Seconds that the agent gets to kill an attempt, or to tidy up after one."""


class _NeverStarted(Exception):
    """The agent has not started the attempt and never will, so another worker may."""


class WarmExecution:
    """The `Execution` of a task that has `reuse`. `alone` would give it a pod of its own."""

    _files: TaskFiles
    _log: AttemptLog

    def __init__(
        self, cluster: Cluster, attempt: AttemptContext, pool: Pool, alone: TaskExecution
    ) -> None:
        self._cluster, self._attempt, self._pool, self._alone = cluster, attempt, pool, alone
        self._is_alone = False
        self._key: str | None = None
        """Set while it has a place in the pool. An adopted worker belongs to none."""
        self._worker: Worker | None = None
        self._is_sent = False
        """Whether the agent may have been told to start it."""
        self._ending: Json = None
        self._is_expected = False
        self._grace = 0
        """Set once it is to be stopped."""

    async def run(self) -> dict[str, Json]:
        attempt = self._attempt
        if not attempt.launched:  # Otherwise it was parked while it made a pod of its own.
            attempt.validate(self._cluster.validator, on_cluster=True)
            try:
                await self._prepare()
                await wait_for_predecessors(self._cluster, attempt, self._split.worker)
                return await self._run_in_a_worker()
            except CannotShare as obstacle:
                attempt.note = f"`reuse` has no effect on {obstacle}. Each attempt gets a pod"
                await asyncio.to_thread(disk.discard, attempt.folder / "work")
                await attempt.record_pod(attempt.names.label)
        self._is_alone, attempt.is_in_worker = True, False
        return await self._alone.run()

    async def adopt(self) -> dict[str, Json]:
        attempt = self._attempt
        with suppress(_NeverStarted):
            if await self._find():
                return await self._run_to_end()
        if self._is_alone:
            return await self._alone.adopt()
        if attempt.claim.pod and self._worker is None:
            message = "the executor died, and the attempt's worker is not there"
            raise Failed(facts("run", "ExecutorLost", message))
        self._let_go()
        attempt.launched = False
        return await self.run()

    async def remove(self) -> None:
        with suppress(Failed, CannotShare):  # A task that cannot be rendered is in no worker.
            if self._attempt.launched and not (self._worker or self._is_alone):
                await self._find()
        if self._is_alone:
            await self._alone.remove()
            return
        if self._is_sent and not self._ending:
            await self._stop()
        if (worker := self._worker) and self._is_sent:
            await self._tidy(worker) if self._ending else await self._delete(worker)
        self._let_go()

    async def measure(self, *, final: bool) -> None:
        if self._is_alone:
            await self._alone.measure(final=final)
        elif (meter := self._attempt.meter) and self._worker and self._is_sent:
            try:
                if meter.collector.path:
                    await self._files.measure(meter, final=final, has_ended=bool(self._ending))
            finally:
                if final:
                    self._worker.recorder.withhold_last_lines()

    async def close(self) -> None:
        if self._worker and self._is_sent:  # It is left running, for another executor to adopt.
            await self._files.checkpoints.stop()
            await self._worker.close()
            self._worker = None
        self._let_go()
        await self._alone.close()

    async def _prepare(self) -> None:
        attempt, config = self._attempt, self._cluster.config.current
        self._launch = attempt.render(ROOT)
        await add_latest_checkpoint(attempt, self._launch)
        self._split = split(
            attempt.request, self._launch, attempt.executor.pod_settings, config.spot
        )
        kind = config.kind_of(self._split.worker)
        self._recorder = DependencyRecorder(self._cluster, attempt, self._split.worker, kind)

    async def _run_in_a_worker(self) -> dict[str, Json]:
        attempt = self._attempt
        await self._recorder.read_before_create()
        assert attempt.request.reuse
        shared = [*self._split.shared, self._recorder.readings, attempt.request.reuse.workers]
        key = digest([attempt.lookup_scope, *shared])
        while True:
            worker = await self._acquire(key)
            await attempt.record_pod(worker.name)
            attempt.manifest, attempt.launched = worker.manifest, True
            self._use(worker)
            # Inputs that no `run` follows would stay in the pod.
            was_spent, worker.is_spent = worker.is_spent, True
            files = await self._files.fill_worker(SMALL)
            assert worker.stream is not None
            self._is_sent, worker.is_spent = True, was_spent
            worker.stream.send("run", files, id=attempt.names.key, **self._split.request)
            with suppress(_NeverStarted):
                return await self._run_to_end()
            self._let_go()
            attempt.launched = False

    async def _acquire(self, key: str) -> Worker:
        attempt = self._attempt
        assert attempt.request.reuse
        while True:
            self._worker, self._key = await self._pool.acquire(key, attempt.request.reuse), key
            try:
                if self._worker:
                    self._worker.serve(attempt, self._recorder)
                    await self._worker.update()
                elif obstacle := self._pool.obstacles.get(key):
                    raise CannotShare(obstacle)
                else:
                    attempt.note = self._pool.notes.get(key, "")
                    await self._start_worker(key)
            except CannotShare as error:
                self._pool.obstacles.add(key, str(error))
                self._let_go()
                raise
            if self._worker and self._worker.is_usable:
                await attempt.report_unblocked()
                # If a secret changed as the pod started, nobody knows which version it has.
                self._worker.is_spent = self._recorder.has_seen_a_change
                return self._worker
            self._let_go()

    async def _start_worker(self, key: str) -> None:
        """Returns when its agent has answered, or when another worker is free and it cannot."""
        attempt, cluster = self._attempt, self._cluster
        name = f"{slug(attempt.request.run_id, 40)}-worker-{secrets.token_hex(4)}"
        manifest = with_worker_marks(
            self._split.worker, name, attempt.request, cluster.installation
        )
        await fit_task_to_namespace(cluster, attempt, manifest)
        worker = self._worker = Worker(cluster, attempt, manifest)
        worker.serve(attempt, self._recorder)
        try:
            await worker.create(manifest)
        finally:
            attempt.launched = False  # The pod is the pool's, and runs nothing yet.
        tries = 0
        while not (worker.stream and worker.stream.is_answered):
            worker.changed.clear()
            view = await worker.update()
            if view.ended and view.disruption:
                raise Failed(view.disruption)
            if view.ended:
                image = self._launch.requirements.image
                raise CannotShare(f"the image {image}, in which no python3 starts")
            if MAIN in view.running and not (DRAIN in view.running or view.drain_pending):
                raise CannotShare("a cluster on which the helper's image does not start")
            if tries > CONNECTIONS:
                raise Failed(facts("prepare", "RelayFailed", UNREACHABLE))
            if view.trouble and self._pool.has_idle(key):
                return
            if view.trouble:
                await attempt.report_waiting(keep_pull_error(attempt.waiting_for, view.trouble))
            elif {MAIN, DRAIN} <= set(view.running) and (not worker.stream or worker.stream.is_cut):
                tries += 1
                await worker.start_agent()
            await aio.wait_for_event(worker.changed, 1)

    def _use(self, worker: Worker) -> None:
        self._log = AttemptLog(self._attempt, worker)
        self._files = TaskFiles(self._cluster, self._attempt, worker)
        self._attempt.is_in_worker = True
        self._files.choose_route(self._launch)

    async def _find(self) -> bool:
        """Look for the worker that the claim names, and return whether it exists."""
        attempt = self._attempt
        self._is_alone = attempt.claim.pod == attempt.names.label
        if self._is_alone or not attempt.claim.pod:
            return False
        await self._prepare()
        installation = self._cluster.installation
        manifest = with_worker_marks(
            self._split.worker, attempt.claim.pod, attempt.request, installation
        )
        worker = self._worker = Worker(self._cluster, attempt, manifest)
        worker.serve(attempt, self._recorder)
        if not await worker.find():
            await worker.close()
            self._worker = None
            return False
        self._use(worker)
        attempt.manifest, self._is_sent = manifest, True
        return True

    async def _run_to_end(self) -> dict[str, Json]:
        attempt, worker, files = self._attempt, self._worker, self._files
        assert worker is not None
        await self._follow(worker)
        ending, attempt.finished_at = self._ending, utc_now()
        if self._key and ending and worker.is_usable:
            self._pool.expect(self._key)
            self._is_expected = True
        await files.checkpoints.stop()
        await worker.recorder.refresh(older_than=0)
        known = worker.cluster_dependency or await cluster_dependency(
            self._cluster, worker.manifest
        )
        worker.cluster_dependency = known
        await worker.recorder.record(worker.latest, known)
        try:
            if not ending or ending["is_terminating"]:
                raise await self._loss(worker)
            if failure := failure_of(ending, worker):
                raise Failed(failure)
            handed_on = await files.hand_on_checkpoint()
            return (await self._collect(ending["data"]) if attempt.task.outputs else {}) | handed_on
        except Failed as failure:
            await files.save_checkpoint()
            if failure.facts.reason != "RelayFailed":
                await files.salvage()
            if not ending and may_run(worker.latest):
                attempt.finished_at = None  # The runner then removes it before the report.
            raise

    async def _follow(self, worker: Worker) -> None:
        """Wait until the agent tells of the attempt's end, or can no longer do so."""
        attempt = self._attempt
        while True:
            worker.changed.clear()
            view, stream = await worker.update(), worker.stream
            while stream and stream.received:
                await self._take(stream.received.popleft(), worker)
                if self._ending:
                    return
            if stream is None or stream.is_cut:
                worker.is_spent = True
                if view.ended or (view.disruption and stream and stream.found_no_agent):
                    await self._log.recover(self._cluster.api, worker)
                    return
                if stream := worker.connect():
                    stream.send("follow", id=attempt.names.key, offset=self._log.offset)
                    self._send_stop(worker)
            elif worker.is_gone or worker.is_overdue:
                self._log.mark_gap()
                return
            if view.trouble:
                await attempt.report_waiting(view.trouble)
            else:
                await attempt.report_unblocked()
            await aio.wait_for_event(
                worker.changed, 1 if worker.is_spent or view.disruption else 60
            )

    async def _take(self, frame: Json, worker: Worker) -> None:
        attempt = self._attempt
        if frame["kind"] == "absent":
            self._is_sent, worker.is_spent = False, True
            if frame["has_run"]:
                raise Failed(facts("run", "ExecutorLost", "its end has been reported already"))
            raise _NeverStarted
        if frame["kind"] == "log":
            await worker.recorder.refresh()
            self._log.add(frame["offset"], frame["data"])
            return
        if attempt.started_at is None and not frame.get("refusal"):
            await attempt.record_start(utc_now() - timedelta(seconds=frame["seconds"]))
            if frame["kind"] == "started":
                await attempt.publish_start()
        if frame["kind"] == "ended":
            self._ending, attempt.note = frame, attempt.note or frame["note"]
            if frame["out_of_memory"]:
                attempt.note = (
                    "With `reuse`, Refloat's own processes take a part of a task's memory"
                )
            self._log.end()
            # Kubernetes would go on reporting the kill, whatever ended the container later.
            worker.is_spent |= frame["out_of_memory"] or frame["is_terminating"]
        elif attempt.task.checkpoint_every:
            self._files.checkpoints.start()

    async def _loss(self, worker: Worker) -> Failed:
        """The failure of an attempt whose worker has ended, or is being ended from outside."""
        if not worker.view.ended:
            # The kubelet reports nothing of a terminating pod until its helper has exited too.
            await self._files.save_checkpoint()
            await self._files.salvage()
            await self._files.release()
            await worker.read_again()
        while not ((view := worker.view).ended or view.disruption):
            await worker.wait_for_change(5)
        lost = facts("run", "ExecutorLost", "the worker ended before it told of the attempt's end")
        return Failed(view.failure or view.disruption or lost)

    async def _collect(self, archive: bytes) -> dict[str, Json]:
        attempt, worker = self._attempt, self._worker
        assert worker is not None
        try:
            if not archive or self._files.is_direct:
                return await self._files.collect(releasing=False)
            attempt.digests = extract(io.BytesIO(archive), attempt.folder, "outputs")
            return await attempt.collect(ROOT)
        except Failed as error:
            raise Failed(self._files.explain(error.facts)) from None

    async def _stop(self) -> None:
        """Stop the attempt, and save what it has written."""
        attempt, worker, files = self._attempt, self._worker, self._files
        assert worker is not None
        grace = self._grace = CHECKPOINT_GRACE if attempt.task.checkpoint_every else STOP_GRACE
        self._send_stop(worker)
        with suppress(TimeoutError, Failed, _NeverStarted):
            async with asyncio.timeout(grace + _ANSWER_TIMEOUT):
                await self._follow(worker)
        await files.checkpoints.stop()
        if self._is_sent:
            await worker.recorder.record(worker.latest, worker.cluster_dependency)
            await files.save_checkpoint()
            await files.salvage()

    def _send_stop(self, worker: Worker) -> None:
        if worker.stream and self._grace:
            worker.stream.send("stop", id=self._attempt.names.key, grace=self._grace)

    async def _tidy(self, worker: Worker) -> None:
        self._is_sent, stream = False, worker.stream
        if not (stream and self._key and worker.is_usable):
            return
        worker.is_spent = True
        stream.send("done", failure_file=FAILURE_FILE)
        with suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_TIMEOUT):
                while not (stream.received or stream.is_cut):
                    await worker.wait_for_change(_ANSWER_TIMEOUT)
        if stream.received:
            worker.is_spent = (changed := stream.received.popleft()["changed"]) is not None
            if changed:
                note = f"A worker was replaced, as a task had changed {changed} in its image"
                self._pool.notes.add(self._key, note)

    async def _delete(self, worker: Worker) -> None:
        """Nobody has seen the attempt end, so it is over only when the pod is."""
        self._is_sent, worker.is_spent = False, True
        if worker.uid and may_run(worker.latest):
            await mark_as_predecessor(self._cluster, self._attempt, worker.path, worker.uid)
            await self._files.release()
            if not worker.is_overdue:
                await removal.remove(self._cluster, worker.path, worker.uid)

    def _let_go(self) -> None:
        """Give back its place in the pool. Nothing of the attempt is in a worker any more."""
        if self._key:
            self._pool.release(self._key, self._worker, was_expected=self._is_expected)
        elif self._worker:  # If it has not had this attempt, it may be busy with another.
            self._pool.discard(self._worker, deletes=bool(self._ending or self._worker.view.ended))
        self._key = self._worker = None
        self._is_expected = False
