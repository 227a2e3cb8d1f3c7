"""An attempt as a back end sees it."""

import asyncio
import hmac
import os
import shutil
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Final
from weakref import WeakValueDictionary

import structlog
from pydantic_core import to_json

from refloat.bus.connection import Bus, retry_bus_call
from refloat.common import telemetry
from refloat.common.model import Json, utc_now
from refloat.config.operator_file import ConfigFile
from refloat.config.settings import Settings
from refloat.plan.model import Task
from refloat.plan.search import Measures
from refloat.protocol import bundles
from refloat.protocol.attempt_names import attempt_names, run_folder
from refloat.protocol.events import Dependency, Facts, Leftover, NodeEvent, NodeStarted, NodeWaiting
from refloat.protocol.internal import AttemptRequest, NodeUnblocked
from refloat.validation.tasks import Validator
from refloat_executor.attempts.outputs import OutputCollector
from refloat_executor.failures import Failed, facts
from refloat_executor.masking import Mask
from refloat_executor.metrics.meter import Meter
from refloat_executor.metrics.primary import reports_metrics
from refloat_executor.render import Launch, outputs_place, render
from refloat_executor.slots import Slots
from refloat_executor.storage.content import ContentStore, fetch_artifact
from refloat_executor.storage.external_artifacts import Importer
from refloat_executor.storage.store import Store

STOP_GRACE: Final = 5
"""Seconds between asking a task to end and killing it."""
_CACHED_BUNDLES: Final = 8

log = structlog.get_logger()


@dataclass
class ExecutorContext:
    """What the attempts of one executor share."""

    executor_id: str
    settings: Settings
    bus: Bus
    store: Store
    slots: Slots
    config: ConfigFile
    embedded: bool
    """Whether every executor of the installation is on this machine, with this home."""
    hash_key: bytes
    variables: dict[str, dict[str, str]] = field(default_factory=dict)
    """By occasion, those that `refloat submit` has left for a run."""
    import_locks: WeakValueDictionary[str, asyncio.Lock] = field(
        default_factory=WeakValueDictionary
    )
    """By URI. An attempt that has waited for another's copy need not make a second."""
    bucket_lookups: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(4))
    _bundles: OrderedDict[str, bundles.Files] = field(default_factory=OrderedDict)

    @cached_property
    def attempts(self) -> Path:
        return self.settings.home / "attempts"

    @cached_property
    def content(self) -> ContentStore:
        return ContentStore(self.store)

    @cached_property
    def importer(self) -> Importer:
        return Importer(self.content, self.settings.home)

    def keyed_hash(self, value: bytes) -> str:
        """A digest of a secret, from which even a weak one cannot be guessed without the key."""
        return hmac.digest(self.hash_key, value, "sha256").hex()[:32]

    def folder(self, event: NodeEvent) -> Path:
        return self.attempts / attempt_names(event).label

    async def bundle(self, run_id: str, digest: str) -> bundles.Files:
        files = self._bundles.pop(digest, None)
        if files is None:
            files = bundles.load(
                await retry_bus_call(lambda: self.bus.get_blob(f"{run_id}/{digest}"))
            )
        self._bundles[digest] = files
        if len(self._bundles) > _CACHED_BUNDLES:
            self._bundles.popitem(last=False)
        return files


class AttemptContext:
    def __init__(self, executor: ExecutorContext, request: AttemptRequest, slot: object) -> None:
        if not reports_metrics(request):
            request.collector = None
        self.executor, self.request = executor, request
        self.names = attempt_names(request)
        self.folder = executor.folder(request)
        self.log = self.folder / "log"
        self.about: dict[str, Any] = {
            name: getattr(request, name) for name in ("run_id", "run_uid", "node_id", "attempt")
        }
        self.launched = False
        """Whether something of the attempt may exist on the back end."""
        self.started_at: datetime | None = None
        self.finished_at: datetime | None = None
        """Set when the task's process has ended. From then on a stop has nothing to stop."""
        self.waiting_for: Facts | None = None
        self.remarks: list[str] = []
        """What might explain a failure, should there be one."""
        self.meter = Meter(request.collector) if request.collector else None
        self.measures: Measures | None = None
        self.cached_from: str | None = None
        self.origin = ""
        """For a result from the cache, the key of the attempt that made it."""
        self.occasion = f"{request.run_uid}.{request.epoch}"
        self.host_path: Callable[[str], Path] = Path
        """Where a path that a process names is for the executor, if the two see different files."""
        self.leftover: Leftover | None = None
        self.manifest: Json = None
        """What was sent to the cluster."""
        self.scheduled_at: datetime | None = None
        self.variables: dict[str, str] = {}
        """Those of the shell that submitted the run, which a process gets over the executor's."""
        self.mask = Mask()
        """The back end adds each secret that the attempt is given, before anything is logged."""
        self.weak_credentials: set[str] = set()
        """Sources in the mask whose values an output may hold, since they are there by chance."""
        self.dependencies: list[Dependency] = []
        """The back end adds what the attempt really had, before it gives the outputs."""
        self.cacheable = True
        """False if it could read something whose content cannot be known, such as a volume."""
        self.digests: dict[Path, str] = {}
        """Of the files among its outputs that were hashed while they were copied here."""
        self.salvaged: dict[str, Json] = {}
        """What it wrote that is no result: all of it after a failure, or what no output names."""
        self._slot = slot

    @property
    def task(self) -> Task:
        assert isinstance(self.request.body, Task)
        return self.request.body

    @property
    def shown_manifest(self) -> bytes:
        return to_json(self.mask.json(self.manifest))

    def inspect(self, validator: Validator, *, on_cluster: bool) -> None:
        """Raises Failed if a value that has only now arrived rules the attempt out."""
        found = validator.inspect(self.request.body, self.request.inputs)
        forbidden = found.forbidden if on_cluster else []
        for reason, problems in (("InvalidSpec", found.invalid), ("NotAllowed", forbidden)):
            if problems:
                message = "; ".join(f"{problem.path}: {problem.message}" for problem in problems)
                raise Failed(facts("prepare", reason, message, fix=problems[0].fix))

    def render(self, root: str) -> Launch:
        return render(self.request, root, self.executor.store.key_of)

    async def write_files(self, launch: Launch) -> None:
        """Put the pipeline's files and the task's script in the attempt's folder."""
        if self.task.files:
            files = await self.executor.bundle(self.request.run_id, self.task.files)
            await asyncio.to_thread(bundles.unpack, files, self.folder / "work")
        if self.task.script is not None:
            bundles.unpack({launch.script: launch.script_text}, self.folder)
            (self.folder / launch.script).chmod(0o755)

    async def fetch(self, uri: str, place: str) -> Path:
        """Copy an artifact into the attempt's folder."""
        shutil.rmtree(self.folder / place, ignore_errors=True)  # From a try that broke off.
        await asyncio.to_thread(fetch_artifact, self.executor.content, uri, self.folder / place)
        return self.folder / place

    async def collect(self, root: str) -> dict[str, Json]:
        if not self._may_have_written:
            return {}
        collector = self._collector(root)
        outputs = await asyncio.to_thread(collector.collect)
        self.salvaged = collector.undeclared
        return outputs

    async def salvage(self, root: str) -> None:
        """Store whatever a failed or stopped attempt left in its outputs folder."""
        if self._may_have_written and not self.salvaged:
            try:
                self.salvaged = await asyncio.to_thread(self._collector(root).collect_partial)
            except Exception as error:  # Each fsspec store has errors of its own.
                self.remarks.append(f"what it wrote could not be stored: {error}")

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
            f"{root}/{outputs_place(self.request)}",
            self.executor.content,
            run_folder(self.request),
            in_pod=root != str(self.folder),
            mask=self.mask,
            host_path=self.host_path,
            digests=self.digests,
        )

    async def started(self, at: datetime) -> None:
        await self.record_start(at)
        await self.publish_start()

    async def record_start(self, at: datetime) -> None:
        """Without `report_start`, the scheduler learns of it from the outcome."""
        await self.unblocked()
        self.started_at = at
        self.executor.slots.take(self._slot)
        if self.scheduled_at:
            waited = max((at - self.scheduled_at).total_seconds(), 0)
            if metrics := telemetry.metrics:
                metrics.dispatch.labels(self.executor.settings.backend).observe(waited)

    async def publish_start(self) -> None:
        assert self.started_at is not None
        log.info("attempt started", attempt=self.request.attempt)
        executor_id = self.executor.executor_id
        event = NodeStarted(**self.about, started_at=self.started_at, executor=executor_id)
        await self.report(event, "started")

    async def wait(self, reason: Facts) -> None:
        """Say what holds the attempt up. Meanwhile it holds no slot."""
        self.executor.slots.release(self._slot)
        if reason != self.waiting_for:
            self.waiting_for = reason
            await self.report(NodeWaiting(**self.about, observed_at=utc_now(), facts=reason))

    async def unblocked(self) -> None:
        if self.waiting_for is not None:
            self.waiting_for = None
            if self.started_at:
                self.executor.slots.take(self._slot)
            await self.report(NodeUnblocked(**self.about, observed_at=utc_now()))

    async def regain_slot(self) -> None:
        await self.executor.slots.ask(self._slot).wait()

    async def report(self, event: NodeEvent, deduplicate_as: str | None = None) -> None:
        message_id = deduplicate_as and f"{self.names.key}.{deduplicate_as}"
        await retry_bus_call(lambda: self.executor.bus.report(event, message_id))
