"""Every subject, stream and consumer, in one place."""

import zlib
from dataclasses import dataclass
from typing import Final

from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from refloat.plan import Backend

PARTITIONS: Final = 16
"""Part of the stored format: changing it would strand the reports that are queued."""


@dataclass(frozen=True)
class Queue:
    """A durable consumer whose messages go to one replica at a time."""

    stream: str
    name: str
    subject: str
    ack_wait: float


def partition_of(run_id: str) -> int:
    return zlib.crc32(run_id.encode()) % PARTITIONS


class Topology:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.journal_stream = self._stream("JOURNAL")
        self.work_stream = self._stream("WORK")
        self.claims_bucket = self._stream("CLAIMS")
        self.index_bucket = self._stream("RUNS")
        self.blobs_bucket = self._stream("BLOBS")
        self.dead_letters = f"{prefix}.dead"
        self.heartbeats = f"{prefix}.heartbeats.scheduler"
        self.commands = Queue(self._stream("COMMANDS"), "scheduler", f"{prefix}.commands.>", 5)
        self.compile = Queue(self.work_stream, "compiler", f"{prefix}.work.compile", 10)
        self.verdicts = Queue(self.work_stream, "verdicts", f"{prefix}.work.verdicts", 5)
        self.dry_runs = Queue(self.work_stream, "dry-runs", f"{prefix}.work.dry-runs", 60)
        self.refusals = Queue(self.work_stream, "refusals", f"{prefix}.work.refusals", 10)
        self.dry_run_requests = f"{prefix}.dry-run"
        self.proposals = Queue(self.work_stream, "tuner", f"{prefix}.work.proposals", 15)
        self.lookups = f"{prefix}.lookups"
        self.timers = Queue(self._stream("TIMERS"), "timers", f"{prefix}.timers", 5)

    def command(self, kind: str) -> str:
        return f"{self.prefix}.commands.{kind}"

    def reply(self, command_id: str) -> str:
        return f"{self.prefix}.replies.{command_id}"

    def status(self, run_id: str, kind: str) -> str:
        return f"{self.prefix}.status.{run_id}.{kind}"

    def journal(self, run_id: str) -> str:
        return f"{self.prefix}.journal.{run_id}"

    def report(self, run_id: str) -> str:
        return f"{self.prefix}.reports.{partition_of(run_id)}.{run_id}"

    def reports(self, partition: int) -> Queue:
        subject = f"{self.prefix}.reports.{partition}.*"
        return Queue(self._stream("REPORTS"), f"partition-{partition}", subject, 5)

    def attempts(self, backend: Backend, run_id: str = "*") -> Queue:
        """The attempts of every run on a back end, or of one. The two cannot be used together."""
        name = backend if run_id == "*" else f"{backend}-{run_id}"
        return Queue(self.work_stream, name, f"{self.prefix}.work.attempts.{backend}.{run_id}", 6)

    def executor(self, executor_id: str, verb: str) -> str:
        return f"{self.prefix}.executors.{executor_id}.{verb}"

    def files(self, backend: Backend) -> str:
        return f"{self.prefix}.files.{backend}"

    async def provision(self, js: JetStreamContext) -> None:
        """Create what is missing. What exists is left as the operator has set it."""
        queued = api.RetentionPolicy.WORK_QUEUE
        streams = [
            api.StreamConfig(name=queue.stream, subjects=[subject], retention=queued)
            for queue, subject in (
                (self.commands, self.commands.subject),
                (self.reports(0), f"{self.prefix}.reports.*.*"),
                (self.compile, f"{self.prefix}.work.>"),
                (self.timers, self.timers.subject),
            )
        ] + [
            api.StreamConfig(
                name=self._stream("DEAD"), subjects=[self.dead_letters], max_msgs=1000
            ),
            api.StreamConfig(name=self.journal_stream, subjects=[self.journal("*")]),
        ]
        existing = {info.config.name for info in await js.streams_info()}
        for bucket in (self.claims_bucket, self.index_bucket):
            if f"KV_{bucket}" not in existing:
                await js.create_key_value(bucket=bucket)
        if f"OBJ_{self.blobs_bucket}" not in existing:
            await js.create_object_store(self.blobs_bucket)
        for config in streams:
            if config.name not in existing:
                await js.add_stream(config)

    def _stream(self, name: str) -> str:
        return f"{self.prefix.upper()}_{name}"


async def ensure_queue(js: JetStreamContext, queue: Queue) -> None:
    try:
        await js.consumer_info(queue.stream, queue.name)
    except NotFoundError:
        # No limit on deliveries or on messages held: a timer is held, and redelivered, until due.
        await js.add_consumer(
            queue.stream,
            durable_name=queue.name,
            filter_subject=queue.subject,
            ack_policy=api.AckPolicy.EXPLICIT,
            ack_wait=queue.ack_wait,
            max_deliver=-1,
            max_ack_pending=-1,
        )
