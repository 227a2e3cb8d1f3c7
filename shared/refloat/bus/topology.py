"""Every subject, stream and consumer, in one place."""

import zlib
from dataclasses import dataclass
from typing import Final

from refloat.plan.model import Backend

PARTITIONS: Final = 16
"""Part of the stored format: changing it would strand the reports that are queued."""


@dataclass(frozen=True)
class Queue:
    """A durable consumer whose messages go to one replica at a time."""

    stream: str
    name: str
    subject: str
    ack_wait: float
    part_of: str | None = None
    """A wider queue that covers this one's subject. The server allows only one of the two."""


def partition_of(run_id: str) -> int:
    return zlib.crc32(run_id.encode()) % PARTITIONS


class Topology:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.journal_stream = self._stream("JOURNAL")
        self.work_stream = self._stream("WORK")
        self.claims_bucket = self._stream("CLAIMS")
        self.index_bucket = self._stream("RUNS")
        self.notes_bucket = self._stream("NOTES")
        self.answers_bucket = self._stream("ANSWERS")
        self.blobs_bucket = self._stream("BLOBS")
        self.dead_stream = self._stream("DEAD")
        self.dead_letters = f"{prefix}.dead"
        self.heartbeats = f"{prefix}.heartbeats.scheduler"
        self.commands = Queue(self._stream("COMMANDS"), "scheduler", f"{prefix}.commands.>", 5)
        self.compile = Queue(self.work_stream, "compiler", f"{prefix}.work.compile", 10)
        self.verdicts = Queue(self.work_stream, "verdicts", f"{prefix}.work.verdicts", 5)
        self.refusals = Queue(self.work_stream, "refusals", f"{prefix}.work.refusals", 10)
        self.dry_run_requests = f"{prefix}.dry-run"
        self.proposals = Queue(self.work_stream, "tuner", f"{prefix}.work.proposals", 15)
        self.check_requests = f"{prefix}.check.compile"
        self.refusal_requests = f"{prefix}.check.refusals"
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
        subject = f"{self.prefix}.work.attempts.{backend}.{run_id}"
        if run_id == "*":
            return Queue(self.work_stream, backend, subject, 6)
        return Queue(self.work_stream, f"{backend}-{run_id}", subject, 6, part_of=backend)

    def checks(self, backend: Backend) -> Queue:
        """Compilations that wait for what only an executor can find out."""
        subject = f"{self.prefix}.work.checks.{backend}"
        return Queue(self.work_stream, f"checks-{backend}", subject, 6)

    def executor(self, executor_id: str, verb: str) -> str:
        return f"{self.prefix}.executors.{executor_id}.{verb}"

    def cleanups(self, backend: Backend) -> Queue:
        return Queue(
            self.work_stream, f"cleanup-{backend}", f"{self.prefix}.work.cleanup.{backend}", 60
        )

    def discovery(self, role: str) -> str:
        """Every replica of a service answers here. An executor's role includes its back end."""
        return f"{self.prefix}.services.{role}"

    def files(self, backend: Backend) -> str:
        return f"{self.prefix}.files.{backend}"

    def _stream(self, name: str) -> str:
        return f"{self.prefix.upper()}_{name}"
