"""What a back end is given: the state of its executor, and the state of one attempt.

`AttemptContext` is also how a back end talks back. Its methods report progress to the scheduler,
and the runner reads its fields to build the attempt's outcome. backend.py says when to use which.
"""

import asyncio
import hmac
import os
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Final, TypeVar
from weakref import WeakValueDictionary

import structlog
from nats.js.errors import APIError
from pydantic_core import to_json

from refloat.bus.claims import Claim, Claims
from refloat.bus.connection import Bus, retry_bus_call
from refloat.bus.storage_limit import FULL_FIX, is_out_of_storage
from refloat.common import telemetry
from refloat.common.model import Json, utc_now
from refloat.common.teams import DEFAULT_PROJECT
from refloat.config.operator_file import OperatorFile
from refloat.config.settings import Settings
from refloat.plan.codebase import Codebase, FileIndex
from refloat.plan.model import Task
from refloat.plan.search import Measures
from refloat.protocol import bundles
from refloat.protocol.attempt_names import attempt_names, run_folder
from refloat.protocol.events import (
    AttemptEnded,
    Dependency,
    Facts,
    Leftover,
    Metrics,
    NodeEvent,
    NodeFailed,
    NodeStarted,
    NodeWaiting,
)
from refloat.protocol.internal import AttemptRequest, NodeUnblocked
from refloat.validation.tasks import Validator
from refloat_executor.attempts import step_files
from refloat_executor.attempts.outputs import OutputCollector
from refloat_executor.attempts.resumable_log import ResumableLog
from refloat_executor.failures import ClaimLost, Failed, facts
from refloat_executor.masking import Mask
from refloat_executor.metrics.meter import Meter, reports_metrics
from refloat_executor.render import Launch, manifest_inputs, outputs_path, render
from refloat_executor.slots import Need, Slots
from refloat_executor.storage import disk
from refloat_executor.storage.bounds import Bounds
from refloat_executor.storage.content import ContentStore, fetch_artifact
from refloat_executor.storage.external_artifacts import Importer
from refloat_executor.storage.store import Store

T = TypeVar("T")

STOP_GRACE: Final = 5
"""Seconds between asking a task to end (SIGTERM) and killing it."""
_CACHED_BUNDLES: Final = 8
"""How many bundles an executor keeps in memory. The least recently used one is dropped."""

log = structlog.get_logger()


@dataclass
class ExecutorContext:
    """What one executor's attempts of one project share. All projects share its lists and maps."""

    executor_id: str
    settings: Settings
    bus: Bus
    store: Store
    slots: Slots
    config: OperatorFile
    embedded: bool
    """Whether this is embedded mode, where all executors share one machine and one home folder."""
    hash_key: bytes
    """The key for `keyed_hash`. Every executor of the installation has the same one."""
    whole_store: Store
    """The installation's store, of which `store` is this project's part."""
    project: str = DEFAULT_PROJECT
    variables: dict[str, dict[str, str]] = field(default_factory=dict)
    """The shell variables that `refloat submit` saved for a run, by `lookup_scope`."""
    import_locks: WeakValueDictionary[str, asyncio.Lock] = field(
        default_factory=WeakValueDictionary
    )
    """A lock for each URI that is being copied into the store.

    Attempts that need the same URI wait for the first one's copy, and need not make another.
    """
    bucket_lookups: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(4))
    """Limits how many threads ask buckets for the versions of their objects at once."""
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the executor begins to shut down."""
    on_shortage: list[Callable[[], None]] = field(default_factory=list)
    """Called when an attempt waits for room in the cluster, which idle workers may be holding."""
    _bundles: OrderedDict[str, Any] = field(default_factory=OrderedDict)

    @cached_property
    def attempts(self) -> Path:
        """The local folder that holds the folder of each attempt."""
        return self.settings.home / "attempts"

    @cached_property
    def content(self) -> ContentStore:
        return ContentStore(self.store)

    @cached_property
    def importer(self) -> Importer:
        return Importer(self.content, self.settings.home)

    @property
    def pod_settings(self) -> Settings:
        return self.config.current.for_pods(self.settings)

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.project, self.store, self.whole_store, self.config.current)

    @property
    def lends_its_machine(self) -> bool:
        """Whether a run may have this executor read its local files, and reach any server.

        A process could do so by itself, and in embedded mode the executor is the user's own
        command.
        """
        is_users_own = self.embedded and not self.config.current.has_several_projects
        return self.settings.backend == "process" or is_users_own

    def keyed_hash(self, value: bytes) -> str:
        """Hash a secret with HMAC, so that even a weak one cannot be guessed without the key."""
        return hmac.digest(self.hash_key, value, "sha256").hex()[:32]

    def folder(self, event: NodeEvent) -> Path:
        """The local folder of the attempt that `event` names."""
        return self.attempts / attempt_names(event).label

    async def bundle(self, run_id: str, digest: str) -> bundles.Files:
        """A pipeline's `files`."""
        return await self._blob(run_id, digest, bundles.load)

    async def codebase(self, run_id: str, digest: str) -> tuple[Codebase, FileIndex]:
        def load(data: bytes) -> tuple[Codebase, FileIndex]:
            codebase = Codebase.model_validate_json(data)
            return codebase, FileIndex(codebase.files)

        return await self._blob(run_id, digest, load)

    async def _blob(self, run_id: str, digest: str, load: Callable[[bytes], T]) -> T:
        """What `load` makes of a blob, from memory or else from the bus's object store."""
        loaded: T | None = self._bundles.pop(digest, None)
        if loaded is None:
            data = await retry_bus_call(lambda: self.bus.fetch_blob(f"{run_id}/{digest}"))
            loaded = await asyncio.to_thread(load, data)
        self._bundles[digest] = loaded
        if len(self._bundles) > _CACHED_BUNDLES:
            self._bundles.popitem(last=False)
        return loaded


class AttemptContext:
    """One delivery of an attempt: its request, its local folder, and what is known of it so far."""

    def __init__(self, executor: ExecutorContext, request: AttemptRequest, need: Need) -> None:
        if not reports_metrics(request):
            request.collector = None
        self.executor, self.request = executor, request
        self.names = attempt_names(request)
        self.folder = executor.folder(request)
        self.log = self.folder / "log"
        self.about: dict[str, Any] = {
            name: getattr(request, name) for name in ("run_id", "run_uid", "node_id", "attempt")
        }
        """The fields that identify this attempt in an event."""
        self.launched = False
        """Whether something of the attempt, such as a pod, may exist on the back end."""
        self.claim = Claim(state="held")
        self.is_in_worker = False
        """Whether it runs in a worker pod, and not in one of its own."""
        self.refusal = ""
        """Why the operator's file no longer lets its project start anything here, if that is so."""
        self.note = ""
        """What to tell the user once for the whole run, such as why a setting had no effect."""
        self.started_at: datetime | None = None
        self.finished_at: datetime | None = None
        """Set when the task's process has ended. A stop that comes later does not cancel it."""
        self.waiting_for: Facts | None = None
        """The reason for waiting that the scheduler was last told, until it is unblocked."""
        self.failure_hints: list[str] = []
        """Side problems, such as a checkpoint that was not saved, to add to a failure's message."""
        self.permission_hint = ""
        """What to add to a failure's message if the log ends with a denied permission."""
        collector = request.collector
        if collector and isinstance(request.body, Task) and request.body.step:
            collector = collector.for_step()
        self.meter = Meter(collector) if collector else None
        self.resumable_log = ResumableLog(
            self.log, executor.store, f"{self.names.folder}/log-so-far", self.meter
        )
        """Writes `log`, for a back end whose work outlives its executor."""
        self.measures: Measures | None = None
        self.metrics: Metrics = {}
        self.cached_from: str | None = None
        """For a result from the cache, the id of the run that made it."""
        self.origin = self.origin_node = ""
        """For a result from the cache, the key of the attempt that made it, and its node's id."""
        self.lookup_scope = f"{request.run_uid}.{request.epoch}"
        """Names this epoch of the run. Its attempts may share costly lookups of dependencies."""
        self.host_path: Callable[[str], Path] = Path
        """Maps a path that the task saw to the executor's path. The two differ in a sandbox."""
        self.leftover: Leftover | None = None
        """An object that the attempt leaves for later nodes, to be removed when the run ends."""
        self.manifest: Json = None
        """The object that was sent to the cluster. It is stored beside the log."""
        self.scheduled_at: datetime | None = None
        """When the attempt's message was queued, for the metric of how long a start takes."""
        self.variables: dict[str, str] = {}
        """The variables of the shell that submitted the run. They override the executor's own."""
        self.mask = Mask()
        """The secrets to hide. The back end adds each one before the attempt logs anything."""
        self.weak_credentials: set[str] = set()
        """The sources in `mask` whose values may well be in an output by chance.

        An output that holds such a value does not fail the attempt.
        """
        self.dependencies: list[Dependency] = []
        """What the attempt really ran with. The back end adds these before it returns outputs."""
        self.cacheable = True
        """False if the task could read something whose content is unknown, such as a volume."""
        self.digests: dict[Path, str] = {}
        """The digests of output files that were hashed while they were copied from a pod."""
        self.extra_outputs: dict[str, Json] = {}
        """What the task wrote that is kept although it is no result.

        After a failure that is everything. After a success it is the files that no output declares.
        """
        self.need = need
        """What stands for this attempt in `executor.slots`."""

    @property
    def task(self) -> Task:
        assert isinstance(self.request.body, Task)
        return self.request.body

    @property
    def masked_manifest(self) -> bytes:
        """The manifest as JSON, with its secrets masked."""
        return to_json(self.mask.json(self.manifest))

    def validate(self, validator: Validator, *, on_cluster: bool) -> None:
        """Validate the attempt with its actual inputs, which the compiler could not know.

        Raises Failed if it is invalid, or with `on_cluster` if the operator's file forbids it.
        """
        found = validator.validate(self.request.body, manifest_inputs(self.request))
        forbidden = found.forbidden if on_cluster else []
        for reason, problems in (("InvalidSpec", found.invalid), ("NotAllowed", forbidden)):
            if problems:
                message = "; ".join(f"{problem.path}: {problem.message}" for problem in problems)
                raise Failed(facts("prepare", reason, message, fix=problems[0].fix))

    def render(self, root: str) -> Launch:
        """The task's command and variables, given that it sees the attempt's folder at `root`."""
        return render(self.request, root, self.executor.store.key_of)

    async def write_files(self, launch: Launch) -> None:
        """Put the pipeline's files, and the task's script or codebase, in the attempt's folder."""
        executor, work = self.executor, self.folder / "work"
        if step := self.task.step:
            codebase, index = await executor.codebase(self.request.run_id, step.codebase)
            in_pod = executor.settings.backend != "process"
            files_of = step_files.StepFiles(step, codebase, index, launch.arguments, self.folder)
            work = await asyncio.to_thread(
                files_of.write,
                executor.content,
                place="worker" if self.is_in_worker else "pod" if in_pod else "process",
            )
        if self.task.files:
            files = await executor.bundle(self.request.run_id, self.task.files)
            await asyncio.to_thread(bundles.unpack, files, work)
        if self.task.script is not None:
            bundles.unpack({launch.script: launch.script_text}, self.folder)
            (self.folder / launch.script).chmod(0o755)

    async def fetch(self, uri: str, place: str) -> Path:
        """Copy an artifact to the path `place` in the attempt's folder."""
        # An earlier input may have put a link there, which leads to any of the executor's folders.
        if any((self.folder / parent).is_symlink() for parent in Path(place).parents[:-1]):
            raise Failed(facts("prepare", "ArtifactMissing", f"{uri} is not there"))
        # An interrupted copy may have left files.
        await asyncio.to_thread(disk.discard, self.folder / place)
        await asyncio.to_thread(fetch_artifact, self.executor.content, uri, self.folder / place)
        return self.folder / place

    async def collect(self, root: str) -> dict[str, Json]:
        """Read and store the outputs of a task that exited with 0. Raises Failed for a bad one.

        `root` is where the task saw the attempt's folder, as in `render`.
        """
        if not self._may_have_written:
            return {}
        collector = self._collector(root)
        outputs = await asyncio.to_thread(collector.collect)
        self.extra_outputs = collector.undeclared
        return outputs

    async def store_partial_outputs(self, root: str) -> None:
        """Store whatever a failed or stopped attempt left in its outputs folder."""
        if self._may_have_written and not self.extra_outputs:
            try:
                self.extra_outputs = await asyncio.to_thread(self._collector(root).collect_partial)
            except Exception as error:  # Each fsspec driver raises its own error types.
                self.failure_hints.append(f"what it wrote could not be stored: {error}")

    @property
    def _may_have_written(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.task.outputs or os.listdir(self.folder / "outputs"))  # noqa: PTH208
        return False

    def _collector(self, root: str) -> OutputCollector:
        return OutputCollector(
            self.task,
            self.folder,
            root,
            f"{root}/{outputs_path(self.request)}",
            self.executor.content,
            run_folder(self.request),
            in_pod=root != str(self.folder),
            mask=self.mask,
            host_path=self.host_path,
            digests=self.digests,
        )

    async def record_pod(self, name: str) -> None:
        """Write into the claim which pod is about to run it. Raises ClaimLost."""

        def with_pod(claim: Claim | None) -> Claim | None:
            is_ours = claim and claim.token == self.claim.token
            return claim.model_copy(update={"pod": name}) if claim and is_ours else None

        change = partial(Claims(self.executor.bus).change, self.names.key, with_pod)
        if not (claim := await retry_bus_call(change)) or claim.token != self.claim.token:
            raise ClaimLost
        self.claim = claim

    async def report_started(self, at: datetime) -> None:
        """Record that the task began to run at the time `at`, and tell the scheduler."""
        await self.record_start(at)
        await self.publish_start()

    async def record_start(self, at: datetime) -> None:
        """Record the start without telling the scheduler.

        Unless `publish_start` follows, the scheduler learns of the start from the outcome. That
        saves a message for a task that has already ended.
        """
        await self.report_unblocked()
        self.started_at = at
        self.executor.slots.take(self.need)
        if self.scheduled_at:
            waited = max((at - self.scheduled_at).total_seconds(), 0)
            if metrics := telemetry.metrics:
                metrics.dispatch.labels(self.executor.settings.backend).observe(waited)

    async def publish_start(self) -> None:
        """Tell the scheduler of the start that `record_start` recorded."""
        assert self.started_at is not None
        log.info("attempt started", attempt=self.request.attempt)
        executor_id = self.executor.executor_id
        event = NodeStarted(**self.about, started_at=self.started_at, executor=executor_id)
        await self.report(event, "started")

    async def report_waiting(self, reason: Facts) -> None:
        """Tell the scheduler what holds the attempt up, and give its slot to another attempt."""
        if reason.reason == "Unschedulable" or "exceeded quota" in reason.message:
            for make_room in self.executor.on_shortage:
                make_room()
        self.executor.slots.release(self.need)
        if reason != self.waiting_for:
            self.waiting_for = reason
            await self.report(NodeWaiting(**self.about, observed_at=utc_now(), facts=reason))

    async def report_unblocked(self) -> None:
        """Tell the scheduler that the attempt no longer waits. Does nothing if it did not wait."""
        if self.waiting_for is not None:
            self.waiting_for = None
            if self.started_at:
                self.executor.slots.take(self.need)
            await self.report(NodeUnblocked(**self.about, observed_at=utc_now()))

    async def regain_slot(self) -> None:
        """Queue for a slot, unless the attempt has one. `report_waiting` gives it up."""
        granted = asyncio.Event()
        self.executor.slots.ask(self.need, granted.set)
        await granted.wait()

    async def report(self, event: NodeEvent, deduplicate_as: str | None = None) -> None:
        """Send an event to the scheduler, retrying until the bus has it.

        `deduplicate_as` becomes part of the message id, so JetStream drops a second report of that
        name for this attempt, even if another executor sends it.
        """
        message_id = deduplicate_as and f"{self.names.key}.{deduplicate_as}"

        async def send() -> None:
            nonlocal event
            try:
                await self.executor.bus.report(event, message_id)
            except APIError as error:
                if is_out_of_storage(error) and isinstance(event, AttemptEnded):
                    event = await self._wait_for_room(event)
                raise

        await retry_bus_call(send)

    async def _wait_for_room(self, outcome: AttemptEnded) -> AttemptEnded:
        """Deal with an outcome that the server has no room for. Return the one to try next.

        Smaller messages may still fit, so other runs get the slot, and this one is told why.
        """
        bus = self.executor.bus
        self.executor.slots.release(self.need)
        if (claim := await Claims(bus).get(self.names.key)) and claim.stop:
            stopped, times = facts("collect", "Stopped"), {"started_at", "finished_at"}
            return NodeFailed(**self.about, **outcome.model_dump(include=times), facts=stopped)
        reason = facts("collect", "AwaitingRoom", "the NATS server has no room for its result")
        reason.fix = FULL_FIX
        if reason != self.waiting_for:
            await bus.report(NodeWaiting(**self.about, observed_at=utc_now(), facts=reason))
            self.waiting_for = reason
        return outcome
