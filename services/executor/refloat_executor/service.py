"""The executor as a service: takes attempts while it has slots, and serves their files.

Work reaches an executor in three ways:

- Attempts, and removals of leftovers, come from a queue for each run. A message stays unacked until
  its work is done, so the server redelivers it to another executor if this one dies.
- Compilations to check and runs to delete come from two queues of slow messages.
- Requests whose sender waits for the answer, such as for a file or a dry run, are plain NATS
  requests. Each has an `on_*` method here.
"""

import asyncio
import time
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Final

import structlog
from faststream import Response
from nats.aio.msg import Msg
from pydantic_core import to_json

from refloat.bus.claims import Claims
from refloat.bus.connection import BUS_ERRORS, Malformed, nak, retry_bus_call
from refloat.bus.dead_letters import dead_letter
from refloat.bus.discovery import Finding, Replica
from refloat.bus.journal import Journal
from refloat.bus.topology import Queue
from refloat.common import telemetry
from refloat.common.errors import Refused
from refloat.common.problems import Invalid, Problem
from refloat.config import shell_variables
from refloat.config.operator_file import OperatorFile
from refloat.config.settings import Settings
from refloat.protocol.attempt_names import attempt_names, run_folder
from refloat.protocol.catalog import Listing, StoreRequest
from refloat.protocol.internal import (
    ERROR_HEADER,
    AttemptRequest,
    Compilation,
    Deletion,
    FileRequest,
    LeftoverRemoved,
    Lookup,
    NodeStopRequested,
    RemovalRequested,
    Upload,
)
from refloat.service.base import Decoded, Service
from refloat.service.delivery import TRIES, RedeliverLater, bind_log_context, send_keep_alives
from refloat.service.slow_messages import MAX_CONCURRENT
from refloat_executor import log_queries
from refloat_executor.attempts import checks, folders, inputs
from refloat_executor.attempts.backend import Backend
from refloat_executor.attempts.claims import ClaimManager
from refloat_executor.attempts.context import AttemptContext, ExecutorContext
from refloat_executor.attempts.intake import Intake
from refloat_executor.attempts.runner import AttemptRunner
from refloat_executor.projects import Projects, create_backend
from refloat_executor.reading import ReadServer
from refloat_executor.slots import Need, Slots
from refloat_executor.storage import disk, file_server, health, owners, stored_pipelines, uploads
from refloat_executor.storage.migration import migrate_store
from refloat_executor.storage.store import open_store

_KEEP_ALIVE_INTERVAL: Final = 1.5
"""A quarter of the attempts queue's ack wait, so that one late keep-alive causes no redelivery."""
_CLAIM_CHECK_INTERVAL: Final = 30
_MAX_DELETION_RESULTS: Final = 100
_SHUTDOWN_TIMEOUT: Final = 60
"""How long a shutdown waits for attempts to be stopped and their objects removed."""
_THREADS: Final = 1024
"""The most threads for blocking I/O. One is started only when all the others are busy.

Python's default is the number of processors plus four, which a few large transfers would use up.
With this many, no attempt waits for another's thread, and it is the slots that limit the work.
"""

log = structlog.get_logger()


class Executor(Service):
    """Serves files as soon as it starts, and runs the attempts of the runs that it has taken.

    As a service of its own, it takes every run of its back end. An `embedded` executor belongs to
    one command, which calls `take` for the runs that it owns. No other executor is expected after
    an embedded one, so at shutdown it stops even the pods that could be adopted.
    """

    name = "executor"

    def __init__(self, settings: Settings, *, embedded: bool = False) -> None:
        super().__init__(settings)
        self._embedded = embedded
        self.owns: Callable[[str], bool] = lambda _: not embedded
        """Whether it may check a run's compilation. A command sets it to cover its own runs."""
        self._config = OperatorFile(settings)
        self._store = open_store(settings.store, settings.home)
        self._backend = create_backend(settings)
        self._slots = Slots(settings.slots or self._backend.default_slots)
        self._follow_limits()
        self._is_backend_open = False
        self._opening = asyncio.Lock()
        self._in_progress: dict[asyncio.Task[None], Msg] = {}
        """The messages from the runs' queues, by the task that handles each."""
        self._runners: dict[str, AttemptRunner] = {}
        """The attempts that this executor has, by their keys."""
        self._failures: Counter[int] = Counter()
        """How often the handling of a message has raised an error, by the message's position."""
        self.deletion_results: OrderedDict[str, str] = OrderedDict()
        """For each run that was deleted lately, why its files are still there, if they are."""
        self.interrupted: set[str] = set()
        """The runs that had attempts here when the executor stopped."""
        self.app.on_startup(self._open_context)
        self.consume_slow(self.topology.checks(settings.backend), Compilation, self.on_compilation)
        self.consume_slow(self.topology.cleanups(settings.backend), Deletion, self.on_deletion)
        subscribe = self.broker.subscriber
        # A plain subscriber answers one request at a time.
        subscribe_slow = partial(subscribe, max_workers=MAX_CONCURRENT)
        own_subject = partial(self.topology.executor, self.id)
        subscribe(own_subject("ping"))(self.on_ping)
        subscribe(own_subject("stop"), no_reply=True)(self.on_stop)
        subscribe(own_subject("files"))(self.on_file_request)
        subscribe(own_subject("checkup"))(self.on_doctor)
        subscribe_slow(own_subject("upload"))(self.on_upload)
        # With a queue group, NATS gives each request to only one of the executors.
        subscribe(self.topology.files(settings.backend), queue="executors")(self.on_file_request)
        subscribe_slow(self.topology.store(settings.backend), queue="executors")(self.on_store)
        if settings.backend == "kubernetes":
            subscribe(self.topology.lookups, queue="executors")(self.on_lookup)
            subscribe_slow(self.topology.dry_run_requests, queue="executors", decoder=self.decode)(
                self.on_dry_run
            )

    @property
    def role(self) -> str:
        return f"executor.{self.settings.backend}"

    @property
    def queues(self) -> list[Queue]:
        taken = self._intake.runs.values() if self._embedded else ()  # Else `Intake` counts them.
        return [*super().queues, *(run.queue for run in taken)]

    def describe(self) -> Replica:
        full = health.low_space_message(self.settings.home, self._store, self.settings.min_free)
        faults = {"full": full, "unwritable": health.unwritable_message(self._store)}
        return super().describe().model_copy(update=faults)

    async def on_doctor(self) -> bytes:
        """Check the store and the back end for `refloat doctor`."""
        findings = [await asyncio.to_thread(health.check_store, self._store)]
        try:
            await self.open_backend()
            findings += await self._projects.diagnose()
        except Refused as error:
            findings.append(Finding(part="cluster", ok=False, message=error.message))
        return to_json(findings)

    async def on_deletion(self, deletion: Deletion) -> None:
        """Remove a deleted run's files from the store and from this machine."""
        folder = run_folder(deletion)
        home, store = self.settings.home, self._projects.context(deletion.project).store
        try:
            await migrate_store(self.bus, self._store)
            await asyncio.to_thread(owners.remove_run, store, folder)
            await asyncio.to_thread(uploads.remove_expired, store, home)
        except Exception as error:  # The message is redelivered until the store allows it.
            self.deletion_results[deletion.run_id] = str(error)
            raise
        await asyncio.to_thread(disk.discard, home / "shared" / folder)
        # If a journal exists, the id may be a new run's, which needs its saved variables.
        if self._embedded and not await Journal(self.bus, deletion.run_id).end():
            shell_variables.remove(home, deletion.run_id)
        self.deletion_results[deletion.run_id] = ""
        if len(self.deletion_results) > _MAX_DELETION_RESULTS:
            self.deletion_results.popitem(last=False)

    async def on_upload(self, upload: Upload) -> Response:
        """Store a part of a client's upload. The reply to the last part is the content's URI."""
        content, home = self._projects.context(upload.project).content, self.settings.home
        try:
            uri = await asyncio.to_thread(uploads.receive, upload, content, home)
            return Response(uri.encode())
        except Exception as error:  # Each fsspec store has errors of its own.
            code = "invalid" if isinstance(error, Invalid) else "store"
            return Response(str(error).encode(), headers={ERROR_HEADER: code})

    async def on_store(self, request: StoreRequest) -> bytes:
        """Answer the triggers service. A listing is compressed, so that it fits in one message."""
        context = self._projects.context(request.project)
        handle = partial(stored_pipelines.handle, may_read_folders=context.lends_its_machine)
        try:
            if request.action == "list":
                self._projects.check(request.project)
            listing = await asyncio.to_thread(handle, request, context.content, context.bounds)
        except Refused as error:
            listing = Listing(error=error.message)
        except Exception as error:  # Each fsspec driver has errors of its own.
            listing = Listing(error=". ".join(inputs.explain_error(error)))
        data = await asyncio.to_thread(lambda: zlib.compress(to_json(listing)))
        if len(data) > self.bus.nc.max_payload:
            data = zlib.compress(
                to_json(Listing(error="too many files match. Narrow the pattern."))
            )
        return data

    async def on_ping(self) -> bytes:
        """Show another executor that this one is alive, so that it adopts none of its attempts."""
        return b""

    async def on_stop(self, stop: NodeStopRequested) -> None:
        if runner := self._runners.get(attempt_names(stop).key):
            runner.abort("stop")

    async def on_file_request(self, request: FileRequest) -> Response:
        """Serve a piece of a file. A running attempt's manifest is not in the store yet."""
        runner = self._runners.get(attempt_names(request).key)
        if request.record == "manifest" and runner and runner.attempt.manifest:
            return Response(runner.attempt.masked_manifest[request.offset :][: file_server.PIECE])
        context = self._projects.context(request.project)
        folder = context.folder(request)
        if request.wanted == "bytes":
            answer = partial(file_server.read, request, context.content, folder)
        else:
            answer = partial(log_queries.answer, request, context.store, folder)
        return await file_server.serve(request, answer)

    async def on_compilation(self, compilation: Compilation) -> None:
        """Make the checks that need the cluster or the store, and pass the compilation on."""
        if not self._is_backend_open or not self.owns(compilation.run_id):
            raise RedeliverLater(0.1)  # In embedded mode, another command's executor may own it.
        retry = compilation.revising and compilation.revising.retry
        try:
            backend = await self._backend_for_new_work(project := compilation.project)
            if not retry or retry.revises:
                await backend.dry_run(compilation)
            if not compilation.problems:
                await checks.check_compilation(
                    compilation, self._projects.context(project), backend
                )
        except Refused as error:
            compilation.problems.append(Problem(path="", message=error.message))
        except Exception as error:  # Its submitter is waiting for an answer.
            log.exception("a check failed")
            fix = "Check the executor's store and cluster, and try again."
            problem = Problem(path="", message=f"the run cannot be checked: {error!r}", fix=fix)
            compilation.problems.append(problem)
        if compilation.refusals:  # The retry service decides which of them reject the run.
            subject = self.topology.refusals.subject
        else:
            subject = self.topology.report(compilation.run_id)
        await retry_bus_call(lambda: self.bus.send(subject, compilation))

    async def on_lookup(self, lookup: Lookup) -> bytes:
        """Answer a question about the cluster for a service that has no credentials for it."""
        try:
            await self.open_backend()
            backend = await self._projects.backend(lookup.project)
            # A refusal here would keep the compiler waiting. The run's check refuses it instead.
            is_usable = not self._projects.has_default_namespace(lookup.project)
            return to_json(
                {"answer": await backend.look_up(lookup.question) if is_usable else None}
            )
        except Exception as error:
            return to_json({"error": str(error)})

    async def on_dry_run(self, compilation: Decoded[Compilation]) -> bytes:
        """Make a dry run for a caller that submits nothing. The caller has the plan already."""
        try:
            await (await self._backend_for_new_work(compilation.project)).dry_run(compilation)
        except Refused as error:
            compilation.problems.append(Problem(path="", message=error.message))
        return await self.bus.encode(compilation.model_copy(update={"plan": None}))

    async def _backend_for_new_work(self, project: str) -> Backend:
        """Raises Refused if this executor may start nothing for the project."""
        await self.open_backend()
        self._projects.check(project)
        return await self._projects.backend(project)

    def _follow_limits(self) -> None:
        projects = self._config.current.projects
        self._slots.set_limits({name: each.slots for name, each in projects.items()})

    async def _open_context(self) -> None:
        """Runs before the handlers listen, because a request may arrive as soon as one does."""
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        self._context = ExecutorContext(
            self.id,
            self.settings,
            self.bus,
            self._store,
            self._slots,
            self._config,
            self._embedded,
            await Claims(self.bus).hash_key(),
            whole_store=self._store,
        )
        self._projects = Projects(self._context, self._backend)
        self._intake = Intake(
            self.bus, self.settings.backend, self._slots, self._receive, embedded=self._embedded
        )

    async def started(self) -> None:
        self._claim_manager = ClaimManager(self.bus, self.id)
        reads = ReadServer(self.bus, self.settings)

        async def on_read(request: Msg) -> None:
            if request.reply:
                self.spawn(reads.answer(request))

        await self.bus.nc.subscribe(self.topology.read("*"), "executors", on_read)
        self.supervise("the keep-alive of attempts", self._keep_alive)
        if not self._embedded:
            await self.open_backend()
            self.supervise("the search for queued attempts", self._intake.take_every_run)

    async def open_backend(self) -> None:
        """Open the back end, unless it is open. Raises Refused if it is not configured."""
        async with self._opening:  # A request may come while a command is opening it.
            if not self._is_backend_open:
                await self._backend.open(self._context)
                self._is_backend_open = True
                await self._projects.open_all()
                sweep = partial(folders.sweep_forever, self._context, self._backend)
                self.supervise("the removal of forgotten folders", sweep)

    async def take(self, backlogs: Mapping[str, int]) -> None:
        """Start running these runs' attempts. Each has the number that are known to be queued."""
        await self.open_backend()
        self._intake.take(backlogs)

    async def release(self, run_id: str) -> None:
        """Stop taking one run's attempts. Those that are queued stay queued."""
        await self._intake.release(run_id)

    async def stopping(self) -> None:
        """Take no more work, and then hand over or end the attempts that are here.

        Pods are left running for the next executor to adopt. Processes cannot be adopted, so they
        get `settings.drain` seconds to finish, and are then interrupted. An embedded executor
        interrupts everything at once.
        """
        self._context.stopping.set()
        leaves_running = self._backend.outlives_executor and not self._embedded
        await asyncio.gather(self._intake.stop(), self.stop_slow_handlers())
        can_report = not self.closed.is_set()
        if self._in_progress and can_report and not leaves_running and not self._embedded:
            log.info("draining", attempts=len(self._runners), seconds=self.settings.drain)
            with suppress(asyncio.CancelledError):  # A second signal cuts the wait short.
                await asyncio.wait(self._in_progress, timeout=self.settings.drain)
        for runner in self._runners.values():
            runner.abort("leave" if leaves_running else "interrupt")
            self.interrupted.add(runner.attempt.request.run_id)
        if self._in_progress:
            await asyncio.wait(self._in_progress, timeout=_SHUTDOWN_TIMEOUT)
        await asyncio.gather(*map(self.release, list(self._intake.runs)))
        if self._is_backend_open:
            await asyncio.gather(self._backend.close(), self._projects.close())

    def _receive(self, message: Msg, need: Need) -> None:
        task = self.spawn(self._handle(message, need))
        self._in_progress[task] = message
        task.add_done_callback(self._in_progress.pop)

    async def _handle(self, message: Msg, need: Need) -> None:
        try:
            request = await retry_bus_call(lambda: self.bus.decode(message.data))
            if isinstance(request, RemovalRequested):
                self._slots.release(need)
                await self._remove_leftover(message, request)
                return
            if not isinstance(request, AttemptRequest):
                raise Malformed("not an attempt")
            if self._context.stopping.is_set():
                await nak(message)
            else:
                backend = await self._projects.backend(request.project)
                context = self._projects.context(request.project)
                await self._run_attempt(message, AttemptContext(context, request, need), backend)
        except Malformed as error:
            await dead_letter(self.bus, message, str(error))
        except BUS_ERRORS:
            raise
        except Exception as error:
            # Deliveries cannot be counted, because waiting for a slot causes them too.
            self._failures[position := message.metadata.sequence.stream] += 1
            if self._failures[position] >= TRIES:
                del self._failures[position]
                await dead_letter(self.bus, message, repr(error))
            raise
        finally:
            self._slots.release(need)

    async def _remove_leftover(self, message: Msg, request: RemovalRequested) -> None:
        await self._backend.remove_leftover(request.leftover)
        about = request.model_dump(include={"run_id", "run_uid", "node_id", "attempt"})
        await retry_bus_call(lambda: self.bus.report(LeftoverRemoved(**about)))
        with suppress(*BUS_ERRORS):
            await message.ack()

    async def _run_attempt(self, message: Msg, attempt: AttemptContext, backend: Backend) -> None:
        key = attempt.names.key
        if running := self._runners.get(key):
            # The attempt is here already. A duplicate, at another position in the stream, can be
            # acked. A redelivery of the runner's own message must stay unacked, so that another
            # executor gets the attempt if this one dies.
            if running.message.metadata.sequence.stream != message.metadata.sequence.stream:
                await message.ack()
            else:
                running.message = message
            return
        bind_log_context(attempt.request.run_id, attempt.request.node_id)
        # The first epoch gets the variables of the shell that submitted the run. After a resume,
        # attempts get those of the shell that resumed it, which are this process's own.
        if self._embedded and attempt.request.epoch == 1:
            attempt.variables = shell_variables.load(self.settings.home, attempt.request.run_id)
            if attempt.variables:
                self._context.variables[attempt.lookup_scope] = attempt.variables
        try:
            self._projects.check(attempt.request.project)
        except Refused as error:
            attempt.refusal = error.message
        runner = self._runners[key] = AttemptRunner(message, attempt, backend, self._claim_manager)
        self._update_attempts_gauge()
        try:
            await runner.run()
        finally:
            del self._runners[key]
            self._update_attempts_gauge()

    def _update_attempts_gauge(self) -> None:
        if metrics := telemetry.metrics:
            metrics.attempts.labels(self.settings.backend).set(len(self._runners))

    async def _keep_alive(self) -> None:
        """Keep the messages in progress from being redelivered, and reread the attempts' claims.

        While this executor was disconnected or paused, it may have missed a stop, or another
        executor may have adopted an attempt. The claim shows both. A stop is a plain message that
        can be lost at any time, so the claims are also read at a longer interval.
        """
        reconnects = self.bus.reconnects
        checked_at = time.monotonic()
        while True:
            before = time.monotonic()
            await asyncio.sleep(_KEEP_ALIVE_INTERVAL)
            now = time.monotonic()
            self._follow_limits()
            with suppress(*BUS_ERRORS):
                await send_keep_alives(self._in_progress.values())
                has_reconnected = self.bus.reconnects != reconnects
                was_paused = now - before > 2 * _KEEP_ALIVE_INTERVAL
                if has_reconnected or was_paused or now - checked_at > _CLAIM_CHECK_INTERVAL:
                    reconnects = self.bus.reconnects
                    checked_at = now
                    for runner in self._runners.values():
                        self.spawn(retry_bus_call(runner.check_claim))
