"""The executor as a service: takes attempts while it has slots, and serves their files."""

import asyncio
import shutil
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

import structlog
from faststream import Response
from nats.aio.msg import Msg
from pydantic_core import to_json

from refloat.bus.claims import Claims
from refloat.bus.connection import BUS_ERRORS, Malformed, nak, retry_bus_call
from refloat.bus.consumer import Consumer
from refloat.bus.discovery import Finding, Replica
from refloat.bus.journal import Journal
from refloat.bus.streams import ensure_queue
from refloat.bus.topology import Queue
from refloat.common import telemetry
from refloat.common.errors import Refused
from refloat.common.problems import Invalid, Problem
from refloat.config import shell_variables
from refloat.config.operator_file import ConfigFile
from refloat.config.settings import Settings
from refloat.protocol.attempt_names import attempt_names, run_folder
from refloat.protocol.internal import (
    ERROR_HEADER,
    AttemptRequest,
    Compilation,
    Deletion,
    FileRequest,
    LeftoverRemoved,
    NodeStopRequested,
    RemovalRequested,
    Upload,
)
from refloat.service.base import RedeliverLater, Service, bind_log_context
from refloat.service.slow_messages import Chores
from refloat_executor.attempts import checks
from refloat_executor.attempts.backend import Backend
from refloat_executor.attempts.claims import ClaimManager
from refloat_executor.attempts.context import AttemptContext, ExecutorContext
from refloat_executor.attempts.runner import AttemptRunner
from refloat_executor.slots import Slots
from refloat_executor.storage import cleanup, file_server, health, uploads
from refloat_executor.storage.migration import migrate_store
from refloat_executor.storage.store import open_store

_TICK: Final = 1.5
_RECHECK_EVERY: Final = 30
_CLEANED_KEPT: Final = 100
_LAST_WORK: Final = 60
"""How long a shutdown waits for attempts to be stopped and their objects removed."""

log = structlog.get_logger()


class Executor(Service):
    """It serves files from the start, and runs attempts only of the runs that it is told to take.

    With `embedded`, nobody is expected to come after it, so it stops even what could be adopted;
    and it makes checks only for the runs that it `looks_after`.
    """

    name = "executor"

    def __init__(self, settings: Settings, *, embedded: bool = False) -> None:
        super().__init__(settings)
        self._embedded = embedded
        self.owns: Callable[[str], bool] = lambda _: not embedded
        self._config = ConfigFile(settings)
        self._store = open_store(settings.store, settings.home)
        self._backend = _backend(settings)
        self._slots = Slots(settings.slots or self._backend.default_slots, self._wake)
        self._opened = self._closing = False
        self._opening = asyncio.Lock()
        self._consumers: dict[str, Consumer] = {}
        self._held: dict[asyncio.Task[None], Msg] = {}
        self._runners: dict[str, AttemptRunner] = {}
        self.cleaned: OrderedDict[str, str] = OrderedDict()
        """The runs that were lately deleted. For one whose files are still there, the reason."""
        self.interrupted: set[str] = set()
        """The runs that had attempts here when the executor stopped."""
        self.app.on_startup(self._open_context)
        subscribe, mine = self.broker.subscriber, self.topology.executor
        subscribe(mine(self.id, "ping"))(self.on_ping)
        subscribe(mine(self.id, "stop"), no_reply=True)(self.on_stop)
        subscribe(mine(self.id, "files"))(self.on_file_request)
        subscribe(self.topology.files(settings.backend), queue="executors")(self.on_file_request)
        subscribe(mine(self.id, "checkup"))(self.on_checkup)
        subscribe(mine(self.id, "upload"))(self.on_upload)
        if settings.backend == "kubernetes":
            subscribe(self.topology.lookups, queue="executors")(self.on_lookup)
            subscribe(self.topology.dry_run_requests, queue="executors", decoder=self.decode)(
                self.on_check
            )

    @property
    def role(self) -> str:
        return f"executor.{self.settings.backend}"

    @property
    def queues(self) -> list[Queue]:
        consumers = (*(each.consumer for each in self._chores), *self._consumers.values())
        return [*super().queues, *(consumer.queue for consumer in consumers)]

    def describe(self) -> Replica:
        full = health.shortage(self.settings.home, self._store, self.settings.min_free)
        faults = {"full": full, "unwritable": health.unwritable(self._store)}
        return super().describe().model_copy(update=faults)

    async def on_checkup(self) -> bytes:
        findings = [await asyncio.to_thread(health.check_store, self._store)]
        try:
            await self.open_backend()
            findings += await self._backend.check_up()
        except Refused as error:
            findings.append(Finding(part="cluster", ok=False, message=error.message))
        return to_json(findings)

    async def on_deletion(self, deletion: Deletion) -> None:
        folder = run_folder(deletion)
        home = self.settings.home
        try:
            await migrate_store(self.bus, self._store)
            await asyncio.to_thread(cleanup.remove_run, self._store, folder)
            await asyncio.to_thread(uploads.remove_expired, self._store, home)
        except Exception as error:  # It is delivered again, until the store lets it be done.
            self.cleaned[deletion.run_id] = str(error)
            raise
        await asyncio.to_thread(shutil.rmtree, home / "shared" / folder, True)
        if self._embedded and not await Journal(self.bus, deletion.run_id).end():
            shell_variables.remove(home, deletion.run_id)
        self.cleaned[deletion.run_id] = ""
        if len(self.cleaned) > _CLEANED_KEPT:
            self.cleaned.popitem(last=False)

    async def on_upload(self, upload: Upload) -> Response:
        content, home = self._context.content, self.settings.home
        try:
            return Response(
                (await asyncio.to_thread(uploads.receive, upload, content, home)).encode()
            )
        except Exception as error:  # Each fsspec store has errors of its own.
            code = "invalid" if isinstance(error, Invalid) else "store"
            return Response(str(error).encode(), headers={ERROR_HEADER: code})

    async def on_ping(self) -> bytes:
        return b""

    async def on_stop(self, stop: NodeStopRequested) -> None:
        if runner := self._runners.get(attempt_names(stop).key):
            runner.order("stop")

    async def on_file_request(self, request: FileRequest) -> Response:
        runner = self._runners.get(attempt_names(request).key)
        if request.record == "manifest" and runner and runner.attempt.manifest:
            return Response(runner.attempt.shown_manifest[request.offset :][: file_server.PIECE])
        return await file_server.serve(
            request, self._context.content, self._context.folder(request)
        )

    async def on_compilation(self, compilation: Compilation) -> None:
        if not self._opened or not self.owns(compilation.run_id):
            raise RedeliverLater(0.1)
        retry = compilation.revising and compilation.revising.retry
        try:
            if not retry or retry.revises:
                await self._backend.dry_run(compilation)
            if not compilation.problems:
                await checks.check(compilation, self._context, self._backend)
        except Exception as error:  # Its submitter is waiting for an answer.
            log.exception("a check failed")
            fix = "Check the executor's store and cluster, and try again."
            problem = Problem(path="", message=f"the run cannot be checked: {error!r}", fix=fix)
            compilation.problems.append(problem)
        subject = self.topology.report(compilation.run_id)
        subject = self.topology.refusals.subject if compilation.refusals else subject
        await retry_bus_call(lambda: self.bus.send(subject, compilation))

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

    async def _open_context(self) -> None:
        """Before the handlers listen, since a request may come as soon as one does."""
        self._context = ExecutorContext(
            self.id,
            self.settings,
            self.bus,
            self._store,
            self._slots,
            self._config,
            self._embedded,
            await Claims(self.bus).hash_key(),
        )
        backend = self.settings.backend
        self._chores: list[Chores[Any]] = [
            Chores(self.bus, self.topology.checks(backend), Compilation, self.on_compilation),
            Chores(self.bus, self.topology.cleanups(backend), Deletion, self.on_deletion),
        ]

    async def started(self) -> None:
        self._claim_manager = ClaimManager(self.bus, self.id)
        for chores in self._chores:
            await ensure_queue(self.bus.js, chores.consumer.queue)
            await chores.consumer.start()
        self.spawn_critical(self._keep_alive())
        if not self._embedded:
            await self.take("*")

    async def open_backend(self) -> None:
        """Raises Refused if the back end is not configured."""
        async with self._opening:  # A request may come while a command is opening it.
            if not self._opened:
                await self._backend.open(self._context)
                self._opened = True

    async def take(self, run_id: str) -> None:
        """Start running the attempts of one run, or with `*` of all."""
        await self.open_backend()
        queue = self.topology.attempts(self.settings.backend, run_id)
        if run_id != "*":
            # What a killed predecessor held comes back at once, and not after the ack wait.
            await self._delete_queue(queue.stream, queue.name)
        self._consumers[run_id] = Consumer(self.bus, queue, self._receive, self._slots.room)
        await self._consumers[run_id].start()

    async def release(self, run_id: str) -> None:
        """Stop taking one run's attempts. Those that are queued stay queued."""
        consumer = self._consumers.pop(run_id)
        await consumer.stop()
        if run_id != "*":
            await self._delete_queue(consumer.queue.stream, consumer.queue.name)

    async def stopping(self) -> None:
        self._closing = True
        leave = self._backend.outlives_executor and not self._embedded
        await asyncio.gather(
            *(consumer.stop() for consumer in self._consumers.values()),
            *(chores.stop(timeout=5) for chores in self._chores),
        )
        can_report = not self.closed.is_set()
        if self._held and can_report and not leave and not self._embedded:
            log.info("draining", attempts=len(self._runners), seconds=self.settings.drain)
            with suppress(asyncio.CancelledError):  # A second signal will not wait.
                await asyncio.wait(self._held, timeout=self.settings.drain)
        for runner in self._runners.values():
            runner.order("leave" if leave else "interrupt")
            self.interrupted.add(runner.attempt.request.run_id)
        if self._held:
            await asyncio.wait(self._held, timeout=_LAST_WORK)
        for run_id in list(self._consumers):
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
            request = await retry_bus_call(lambda: self.bus.decode(message.data))
            if isinstance(request, RemovalRequested):
                self._slots.release(slot)
                await self._remove(message, request)
                return
            if not isinstance(request, AttemptRequest):
                raise Malformed("not an attempt")
            await granted.wait()
            if self._closing:
                await nak(message)
            else:
                await self._run(message, AttemptContext(self._context, request, slot))
        except Malformed as error:
            await self.bus.dead_letter(message, str(error))
        finally:
            self._slots.release(slot)

    async def _remove(self, message: Msg, request: RemovalRequested) -> None:
        await self._backend.remove(request.leftover)
        about = request.model_dump(include={"run_id", "run_uid", "node_id", "attempt"})
        await retry_bus_call(lambda: self.bus.report(LeftoverRemoved(**about)))
        with suppress(*BUS_ERRORS):
            await message.ack()

    async def _run(self, message: Msg, attempt: AttemptContext) -> None:
        key = attempt.names.key
        if running := self._runners.get(key):
            # A copy can go. The message that the job itself came in must stay, in case we die.
            if running.message.metadata.sequence.stream != message.metadata.sequence.stream:
                await message.ack()
            else:
                running.message = message
            return
        bind_log_context(attempt.request.run_id, attempt.request.node_id)
        if self._embedded and attempt.request.epoch == 1:  # A retry has its own shell's.
            attempt.variables = shell_variables.load(self.settings.home, attempt.request.run_id)
            if attempt.variables:
                self._context.variables[attempt.occasion] = attempt.variables
        runner = self._runners[key] = AttemptRunner(
            message, attempt, self._backend, self._claim_manager
        )
        if metrics := telemetry.metrics:
            metrics.attempts.labels(self.settings.backend).set(len(self._runners))
        try:
            await runner.run()
        finally:
            del self._runners[key]
            if metrics := telemetry.metrics:
                metrics.attempts.labels(self.settings.backend).set(len(self._runners))

    async def _keep_alive(self) -> None:
        reconnects, checked = self.bus.reconnects, time.monotonic()
        while True:
            before = time.monotonic()
            await asyncio.sleep(_TICK)
            now = time.monotonic()
            with suppress(*BUS_ERRORS):
                chores = [message for each in self._chores for message in each.held.values()]
                for message in [*self._held.values(), *chores]:
                    if not message.is_acked:
                        await message.in_progress()
                out_of_touch = self.bus.reconnects != reconnects or now - before > 2 * _TICK
                if out_of_touch or now - checked > _RECHECK_EVERY:
                    reconnects, checked = self.bus.reconnects, now
                    for runner in self._runners.values():
                        self.spawn(retry_bus_call(runner.check_claim))

    async def _delete_queue(self, stream: str, name: str) -> None:
        if self.bus.nc.is_connected:
            with suppress(*BUS_ERRORS):
                await self.bus.js.delete_consumer(stream, name)

    def _wake(self) -> None:
        for consumer in self._consumers.values():
            consumer.wake()


def _backend(settings: Settings) -> Backend:
    if settings.backend == "kubernetes":
        from refloat_executor.backends.kubernetes.backend import KubernetesBackend

        return KubernetesBackend(settings)
    from refloat_executor.backends.process.backend import ProcessBackend

    return ProcessBackend(settings)
