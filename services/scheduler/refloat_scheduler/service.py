"""The scheduler as a service. It reads commands, and runs the partitions that belong to it."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Final

import structlog
from pydantic_core import to_json

from refloat.bus.connection import BUS_ERRORS
from refloat.bus.topology import Queue, partition_of
from refloat.common import aio
from refloat.config.operator_file import OperatorFile
from refloat.config.settings import Settings
from refloat.plan.model import BackendName
from refloat.service.base import Service
from refloat_scheduler.command_reader import CommandReader
from refloat_scheduler.deletion import enforce_retention
from refloat_scheduler.membership import HEARTBEAT_INTERVAL, Heartbeat, Membership
from refloat_scheduler.outbox import Outbox
from refloat_scheduler.partition import Partition
from refloat_scheduler.patrol import Patrol
from refloat_scheduler.snapshot_writer import SnapshotWriter

if TYPE_CHECKING:
    from refloat_scheduler.tracing import Tracer

_LEAVING_TIMEOUT: Final = 15
"""Seconds to wait for the partitions to be given up, which never happens if that keeps failing."""

log = structlog.get_logger()


class Scheduler(Service):
    name = "scheduler"
    must_provision = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._config = OperatorFile(settings)
        self._membership = Membership(self.id)
        self._partitions: dict[int, Partition] = {}
        self._changed = asyncio.Event()
        self._leaving = False
        self.default_backend: Callable[[], BackendName] = lambda: settings.backend
        """Gives the back end for a submission that names none. Embedded mode replaces it."""
        self.broker.subscriber(self.topology.heartbeats, no_reply=True)(self.on_heartbeat)

    @property
    def queues(self) -> list[Queue]:
        return [self.topology.commands, *map(self.topology.reports, self._partitions)]

    async def on_heartbeat(self, beat: Heartbeat) -> None:
        if self._membership.record(beat, time.monotonic()):
            self._changed.set()

    async def started(self) -> None:
        self._outbox = Outbox(self.bus, _open_tracer(), lambda: self._config.current)
        self._command_reader = CommandReader(
            self.bus, self._outbox, self.settings, lambda: self.default_backend()
        )
        await self._command_reader.start()
        self._snapshots = SnapshotWriter(self.bus)
        self._outbox.on_commit = self._snapshots.on_commit
        self._balancing = self.supervise("the division of partitions", self._balance)
        self.supervise("the patrol", Patrol(self.bus, self._outbox, lambda: self._partitions).run)
        if retention := self.settings.retention:
            self.supervise(
                "the deletion of old runs",
                lambda: enforce_retention(
                    self.bus,
                    retention,
                    lambda run: partition_of(run) in self._partitions,
                    self._outbox.previous_runs,
                ),
            )

    async def stopping(self) -> None:
        await self._command_reader.stop()
        self._leaving = True
        self._changed.set()
        await asyncio.wait([self._balancing], timeout=_LEAVING_TIMEOUT)
        await self._snapshots.stop()
        if tracer := self._outbox.tracer:
            await asyncio.to_thread(tracer.close)

    async def _balance(self) -> None:
        """Send heartbeats, and start or stop partitions as other replicas come and go."""
        while True:
            self._changed.clear()
            leaving = self._leaving
            mine = set() if leaving else self._membership.partitions(time.monotonic())
            with suppress(*BUS_ERRORS):
                beat = Heartbeat(replica=self._membership.replica, leaving=leaving)
                await self.bus.nc.publish(self.topology.heartbeats, to_json(beat))
                for number in mine - self._partitions.keys():
                    partition = Partition(self.bus, self._outbox, number)
                    await partition.start()
                    self._partitions[number] = partition
            lost = [self._partitions.pop(number) for number in self._partitions.keys() - mine]
            await asyncio.gather(*(partition.stop() for partition in lost))
            if leaving:
                await self._outbox.status.flush()
                return
            await aio.wait_for_event(self._changed, HEARTBEAT_INTERVAL)


def _open_tracer() -> "Tracer | None":
    """A tracer if the standard variables name a collector. A run never depends on having one."""

    def setting(name: str) -> str | None:
        return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(
            f"OTEL_EXPORTER_OTLP_{name}"
        )

    is_disabled = os.getenv("OTEL_SDK_DISABLED", "").lower() == "true"
    if not setting("ENDPOINT") or is_disabled or os.getenv("OTEL_TRACES_EXPORTER") == "none":
        return None
    if setting("PROTOCOL") not in (None, "http/protobuf"):
        log.warning("no spans are exported: set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf")
        return None
    try:
        from refloat_scheduler.tracing import Tracer
    except ImportError:
        log.warning("no spans are exported: install Refloat with the extra `tracing`")
        return None
    return Tracer()
