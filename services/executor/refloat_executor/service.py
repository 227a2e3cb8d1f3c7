"""The executor as a service: takes attempts while it has slots, and serves their files."""

import asyncio
import shutil
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import structlog
from faststream import Response
from nats.aio.msg import Msg
from pydantic_core import to_json

from refloat import telemetry
from refloat.bus.claims import Claims
from refloat.bus.connection import BUS_ERRORS, Malformed, give_back, persist
from refloat.bus.presence import Finding, Replica
from refloat.bus.puller import Puller
from refloat.bus.service import NotYet, Service, log_about
from refloat.bus.topology import Queue
from refloat.config import ConfigFile
from refloat.errors import Refused
from refloat.messages import (
    AttemptRequest,
    Compilation,
    Deletion,
    FileRequest,
    LeftoverRemoved,
    NodeStopRequested,
    RemovalRequested,
)
from refloat.names import attempt_names, run_folder
from refloat.settings import Settings
from refloat_executor import checkup, cleanup, files
from refloat_executor.attempt import Attempt, Backend, Workplace
from refloat_executor.custody import Custody
from refloat_executor.job import Job
from refloat_executor.slots import Slots
from refloat_executor.store import open_store

_TICK: Final = 1.5
_RECHECK_EVERY: Final = 30
_LAST_WORK: Final = 60
"""How long a shutdown waits for attempts to be stopped and their objects removed."""

log = structlog.get_logger()


class Executor(Service):
    """It serves files from the start, and runs attempts only of the runs that it is told to take.

    With `embedded`, nobody is expected to come after it, so it stops even what could be adopted;
    and it makes dry runs only for the runs that it `looks_after`.
    """

    name = "executor"

    def __init__(self, settings: Settings, *, embedded: bool = False) -> None:
        super().__init__(settings)
        self._embedded = embedded
        self.looks_after: Callable[[str], bool] = lambda _: not embedded
        self._config = ConfigFile(settings)
        self._store = open_store(settings.store, settings.home)
        self._backend = _backend(settings)
        self._slots = Slots(settings.slots or self._backend.default_slots, self._wake)
        self._opened = self._closing = False
        self._pullers: dict[str, Puller] = {}
        self._held: dict[asyncio.Task[None], Msg] = {}
        self._jobs: dict[str, Job] = {}
        self.cleaned: deque[str] = deque(maxlen=100)
        """The deleted runs whose files it has lately removed."""
        self.interrupted: set[str] = set()
        """The runs that had attempts here when the executor stopped."""
        self.app.on_startup(self._open_workplace)
        subscribe, mine = self.broker.subscriber, self.topology.executor
        subscribe(mine(self.id, "ping"))(self.on_ping)
        subscribe(mine(self.id, "stop"), no_reply=True)(self.on_stop)
        subscribe(mine(self.id, "files"))(self.on_file_request)
        subscribe(self.topology.files(settings.backend), queue="executors")(self.on_file_request)
        subscribe(mine(self.id, "checkup"))(self.on_checkup)
        self.consume(self.topology.cleanups(settings.backend), self.on_deletion)
        if settings.backend == "kubernetes":
            subscribe(self.topology.lookups, queue="executors")(self.on_lookup)
            self.consume(self.topology.dry_runs, self.on_compilation)
            subscribe(self.topology.dry_run_requests, queue="executors", decoder=self.decode)(
                self.on_check
            )

    @property
    def role(self) -> str:
        return f"executor.{self.settings.backend}"

    @property
    def queues(self) -> list[Queue]:
        return [*super().queues, *(puller.queue for puller in self._pullers.values())]

    def describe(self) -> Replica:
        full = checkup.shortage(self.settings.home, self._store, self.settings.min_free)
        return super().describe().model_copy(update={"full": full})

    async def on_checkup(self) -> bytes:
        findings = [await asyncio.to_thread(checkup.check_store, self._store)]
        try:
            await self.open_backend()
            findings += await self._backend.check_up()
        except Refused as error:
            findings.append(Finding(part="cluster", ok=False, message=error.message))
        return to_json(findings)

    async def on_deletion(self, deletion: Deletion) -> None:
        folder = run_folder(deletion)
        await asyncio.to_thread(cleanup.remove_run, self._store, folder)
        await asyncio.to_thread(shutil.rmtree, self.settings.home / "shared" / folder, True)
        self.cleaned.append(deletion.run_id)

    async def on_ping(self) -> bytes:
        return b""

    async def on_stop(self, stop: NodeStopRequested) -> None:
        if job := self._jobs.get(attempt_names(stop).key):
            job.order("stop")

    async def on_file_request(self, request: FileRequest) -> Response:
        job = self._jobs.get(attempt_names(request).key)
        if request.record == "manifest" and job and job.attempt.manifest:
            return Response(to_json(job.attempt.manifest)[request.offset :][: files.PIECE])
        return await files.serve(request, self._store, self._workplace.folder(request))

    async def on_compilation(self, compilation: Compilation) -> None:
        if not self._opened or not self.looks_after(compilation.run_id):
            raise NotYet(0.1)
        await self._backend.dry_run(compilation)
        if compilation.refusals:
            await self.bus.send(self.topology.refusals.subject, compilation)
        else:
            await self.bus.report(compilation)

    async def on_lookup(self, question: list[str]) -> bytes:
        try:
            await self.open_backend()
            return to_json({"answer": await self._backend.look_up(question)})
        except Exception as error:
            return to_json({"error": str(error)})

    async def on_check(self, compilation: Compilation) -> bytes:
        await self.open_backend()
        await self._backend.dry_run(compilation)
        return await self.bus.encode(compilation.model_copy(update={"plan": None}))

    async def _open_workplace(self) -> None:
        """Before the handlers listen, since a request may come as soon as one does."""
        self._workplace = Workplace(
            self.id,
            self.settings,
            self.bus,
            self._store,
            self._slots,
            self._config,
            self._embedded,
            await Claims(self.bus).hash_key(),
        )

    async def started(self) -> None:
        self._custody = Custody(self.bus, self.id)
        self.keep(self._keep_alive())
        if not self._embedded:
            await self.take("*")

    async def open_backend(self) -> None:
        """Raises Refused if the back end is not configured."""
        if not self._opened:
            await self._backend.open(self._workplace)
            self._opened = True

    async def take(self, run_id: str) -> None:
        """Start running the attempts of one run, or with `*` of all."""
        await self.open_backend()
        queue = self.topology.attempts(self.settings.backend, run_id)
        if run_id != "*":
            # What a killed predecessor held comes back at once, and not after the ack wait.
            await self._delete_queue(queue.stream, queue.name)
        self._pullers[run_id] = Puller(self.bus, queue, self._receive, self._slots.room)
        await self._pullers[run_id].start()

    async def release(self, run_id: str) -> None:
        """Stop taking one run's attempts. Those that are queued stay queued."""
        puller = self._pullers.pop(run_id)
        await puller.stop()
        if run_id != "*":
            await self._delete_queue(puller.queue.stream, puller.queue.name)

    async def stopping(self) -> None:
        self._closing = True
        leave = self._backend.outlives_executor and not self._embedded
        await asyncio.gather(*(puller.stop() for puller in self._pullers.values()))
        can_report = not self.closed.is_set()
        if self._held and can_report and not leave and not self._embedded:
            log.info("draining", attempts=len(self._jobs), seconds=self.settings.drain)
            with suppress(asyncio.CancelledError):  # A second signal will not wait.
                await asyncio.wait(self._held, timeout=self.settings.drain)
        for job in self._jobs.values():
            job.order("leave" if leave else "interrupt")
            self.interrupted.add(job.attempt.request.run_id)
        if self._held:
            await asyncio.wait(self._held, timeout=_LAST_WORK)
        for run_id in list(self._pullers):
            await self.release(run_id)
        if self._opened:
            await self._backend.close()

    def _receive(self, message: Msg) -> None:
        slot = object()
        task = self.spawn(self._handle(message, slot, self._slots.ask(slot)))
        self._held[task] = message
        task.add_done_callback(self._held.pop)

    async def _handle(self, message: Msg, slot: object, granted: asyncio.Event) -> None:
        try:
            request = await persist(lambda: self.bus.decode(message.data))
            if isinstance(request, RemovalRequested):
                self._slots.release(slot)
                await self._remove(message, request)
                return
            if not isinstance(request, AttemptRequest):
                raise Malformed("not an attempt")
            await granted.wait()
            if self._closing:
                await give_back(message)
            else:
                await self._run(message, Attempt(self._workplace, request, slot))
        except Malformed as error:
            await self.bus.dead_letter(message, str(error))
        finally:
            self._slots.release(slot)

    async def _remove(self, message: Msg, request: RemovalRequested) -> None:
        await self._backend.remove(request.leftover)
        about = request.model_dump(include={"run_id", "run_uid", "node_id", "attempt"})
        await persist(lambda: self.bus.report(LeftoverRemoved(**about)))
        with suppress(*BUS_ERRORS):
            await message.ack()

    async def _run(self, message: Msg, attempt: Attempt) -> None:
        key = attempt.names.key
        if running := self._jobs.get(key):
            # A copy can go. The message that the job itself came in must stay, in case we die.
            if running.message.metadata.sequence.stream != message.metadata.sequence.stream:
                await message.ack()
            else:
                running.message = message
            return
        log_about(attempt.request.run_id, attempt.request.node_id)
        job = self._jobs[key] = Job(message, attempt, self._backend, self._custody)
        telemetry.note("attempts", len(self._jobs), backend=self.settings.backend)
        try:
            await job.run()
        finally:
            del self._jobs[key]
            telemetry.note("attempts", len(self._jobs), backend=self.settings.backend)

    async def _keep_alive(self) -> None:
        reconnects, checked = self.bus.reconnects, time.monotonic()
        while True:
            before = time.monotonic()
            await asyncio.sleep(_TICK)
            now = time.monotonic()
            with suppress(*BUS_ERRORS):
                for message in list(self._held.values()):
                    if not message.is_acked:
                        await message.in_progress()
                out_of_touch = self.bus.reconnects != reconnects or now - before > 2 * _TICK
                if out_of_touch or now - checked > _RECHECK_EVERY:
                    reconnects, checked = self.bus.reconnects, now
                    for job in self._jobs.values():
                        self.spawn(persist(job.check_claim))

    async def _delete_queue(self, stream: str, name: str) -> None:
        if self.bus.nc.is_connected:
            with suppress(*BUS_ERRORS):
                await self.bus.js.delete_consumer(stream, name)

    def _wake(self) -> None:
        for puller in self._pullers.values():
            puller.wake()


def _backend(settings: Settings) -> Backend:
    if settings.backend == "kubernetes":
        from refloat_executor.kubernetes.backend import KubernetesBackend

        return KubernetesBackend(settings)
    from refloat_executor.process.backend import ProcessBackend

    return ProcessBackend(settings)
