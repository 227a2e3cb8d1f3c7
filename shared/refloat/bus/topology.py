"""The name of every subject, stream, bucket and queue.

All the names start with the installation's prefix, so several installations can share a server.
They are part of the stored format. streams.py creates what they name.
"""

import zlib
from dataclasses import dataclass
from typing import Final, get_args

from refloat.common.teams import DEFAULT_PROJECT
from refloat.plan.model import BackendName

PARTITIONS: Final = 16
"""Part of the stored format: reports are queued under their run's partition number."""


@dataclass(frozen=True)
class Queue:
    """A durable consumer whose messages go to one replica at a time."""

    stream: str
    name: str
    subject: str
    ack_wait: float
    """Seconds after which the server redelivers a message that got no ack and no keep-alive."""
    expires_after: float | None = None
    """Seconds without a pull after which the server deletes the consumer, but not its messages."""


def partition_of(run_id: str) -> int:
    return zlib.crc32(run_id.encode()) % PARTITIONS


class Topology:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.journal_stream = self._stream("JOURNAL")
        self.work_stream = self._stream("WORK")
        self.ended_stream = self._stream("ENDED")
        self.events_stream = self._stream("EVENTS")
        """Holds the events that users publish for triggers, and the feed of approvals."""
        self.audit_stream = self._stream("AUDIT")
        self.dead_stream = self._stream("DEAD")
        self.dead_letters = f"{prefix}.dead"

        self.claims_bucket = self._stream("CLAIMS")
        """Besides claims, it holds leases, pools, the markers of blobs and the format's number."""
        self.index_bucket = self._stream("RUNS")
        self.notes_bucket = self._stream("NOTES")
        """What the gateway keeps for KFP's API, such as experiments."""
        self.replies_bucket = self._stream("REPLIES")
        self.snapshots_bucket = self._stream("SNAPSHOTS")
        """What saves readers a replay. Its keys are `<run uid>.…`."""
        self.catalog_bucket = self._stream("CATALOG")
        """The stored pipelines, their versions, and how far each trigger has come."""
        self.access_bucket = self._stream("ACCESS")
        """API tokens, sessions, and what the provider has said of people."""
        self.blobs_bucket = self._stream("BLOBS")

        self.commands = Queue(self._stream("COMMANDS"), "scheduler", f"{prefix}.commands.>", 5)
        self.compile = Queue(self.work_stream, "compiler", f"{prefix}.work.compile", 10)
        self.verdicts = Queue(self.work_stream, "verdicts", f"{prefix}.work.verdicts", 5)
        self.refusals = Queue(self.work_stream, "refusals", f"{prefix}.work.refusals", 10)
        """Compilations of which a dry run refused something, for the retry service to judge."""
        self.proposals = Queue(self.work_stream, "tuner", f"{prefix}.work.proposals", 15)
        self.timers = Queue(self._stream("TIMERS"), "timers", f"{prefix}.timers.>", 5)
        self.notifications = Queue(
            self.work_stream, "notifications", f"{prefix}.work.notifications", 15
        )
        self.run_triggers = Queue(self.ended_stream, "refloat-triggers", self.ended("*"), 10)
        self.event_triggers = Queue(self.events_stream, "refloat-triggers", self.event(">"), 10)
        self.ending_news = Queue(self.ended_stream, "refloat-notifier", self.ended("*"), 10)
        self.approval_news = Queue(self.events_stream, "refloat-notifier", self.approvals("*"), 10)

        self.every_check_queue = [self.checks(backend) for backend in get_args(BackendName)]
        self.work_queues = [
            self.commands.stream,
            self.reports(0).stream,
            self.work_stream,
            self.timers.stream,
        ]
        """The streams from which a message is removed when it is acked."""
        buckets = (
            self.claims_bucket,
            self.index_bucket,
            self.notes_bucket,
            self.replies_bucket,
            self.snapshots_bucket,
            self.catalog_bucket,
            self.access_bucket,
        )
        self.streams = [
            self.journal_stream, self.ended_stream, self.events_stream, self.dead_stream,
            self.audit_stream, *self.work_queues, *(f"KV_{each}" for each in buckets),
            f"OBJ_{self.blobs_bucket}",
        ]  # fmt: skip
        """All of them, with those behind the buckets."""

        # No stream stores the messages on these subjects.
        self.heartbeats = f"{prefix}.heartbeats.scheduler"
        self.urgent_commands = f"{prefix}.urgent"
        """Takes a forced cancel or a delete to a scheduler when the storage is full."""
        self.storage_probes = f"{prefix}.check.storage"
        """Asks a scheduler whether the server has room for a write."""
        self.check_requests = f"{prefix}.check.compile"
        """Asks the compiler to compile a source without starting a run."""
        self.dry_run_requests = f"{prefix}.dry-run"
        """Asks an executor for a dry run of such a compilation."""
        self.refusal_requests = f"{prefix}.check.refusals"
        """Asks the retry service which of that dry run's refusals are certain."""
        self.lookups = f"{prefix}.lookups"
        """Asks an executor a question about its cluster."""

    def command(self, kind: str) -> str:
        return f"{self.prefix}.commands.{kind}"

    def reply(self, command_id: str) -> str:
        return f"{self.prefix}.replies.{command_id}"

    def status(self, run_id: str, kind: str) -> str:
        """The subject for live copies of committed events. No stream stores them."""
        return f"{self.prefix}.status.{run_id}.{kind}"

    def journal(self, run_id: str) -> str:
        return f"{self.prefix}.journal.{run_id}"

    def ended(self, run_id: str) -> str:
        """The subject of a run's endings, which outlive it."""
        return f"{self.prefix}.ended.{run_id}"

    def approvals(self, run_id: str) -> str:
        """The subject that has a run's GateReached for each approval that it asks for."""
        return f"{self.prefix}.approvals.{run_id}"

    def event(self, name: str) -> str:
        return f"{self.prefix}.events.{name}"

    def audit(self, project: str, entry_id: str) -> str:
        return f"{self.prefix}.audit.{project}.{entry_id}"

    def note(self, project: str, key: str) -> str:
        """A key in the bucket of notes. Format 1 had only the default project's."""
        return key if project == DEFAULT_PROJECT else f"projects.{project}.{key}"

    def firings(self, pipeline: str) -> str:
        """The subject for live copies of a stored pipeline's firings. No stream stores them."""
        return f"{self.prefix}.firings.{pipeline}"

    def pipelines(self, verb: str) -> str:
        """The subject for a request to the triggers service, such as `deploy` or `pause`."""
        return f"{self.prefix}.pipelines.{verb}"

    def store(self, backend: BackendName) -> str:
        """The subject on which any executor lists files and keeps content for stored pipelines."""
        return f"{self.prefix}.store.{backend}"

    def read(self, what: str) -> str:
        """The public subject on which any executor serves a `log` or an `output`."""
        return f"{self.prefix}.read.{what}"

    def report(self, run_id: str) -> str:
        """The subject for the scheduler's inputs about one run."""
        return f"{self.prefix}.reports.{partition_of(run_id)}.{run_id}"

    def timer(self, name: str) -> str:
        """The subject of one timer. A new message replaces the one that is there."""
        return f"{self.prefix}.timers.{name}"

    def reports(self, partition: int) -> Queue:
        """The queue of the scheduler's inputs about all the runs of one partition."""
        subject = f"{self.prefix}.reports.{partition}.*"
        return Queue(self._stream("REPORTS"), f"partition-{partition}", subject, 5)

    def attempts(self, backend: BackendName, run_id: str = "*") -> Queue:
        """The queue of one run's attempts. Each run has its own, so none waits behind another.

        With `*`, its subject covers all the runs of the back end. That queue has no consumer.
        """
        subject = f"{self.prefix}.work.attempts.{backend}.{run_id}"
        name = f"{backend}-{run_id}"
        return Queue(self.work_stream, name, subject, 6, expires_after=30)

    def checks(self, backend: BackendName) -> Queue:
        """The queue of compilations that need an executor's store or cluster to be checked."""
        subject = f"{self.prefix}.work.checks.{backend}"
        return Queue(self.work_stream, f"checks-{backend}", subject, 6)

    def executor(self, executor_id: str, verb: str) -> str:
        """The subject for a request to one executor, such as `ping` or `stop`."""
        return f"{self.prefix}.executors.{executor_id}.{verb}"

    def cleanups(self, backend: BackendName) -> Queue:
        """The queue of deleted runs whose files an executor must remove."""
        return Queue(
            self.work_stream, f"cleanup-{backend}", f"{self.prefix}.work.cleanup.{backend}", 60
        )

    def discovery(self, role: str) -> str:
        """Every replica of a service answers here. An executor's role includes its back end."""
        return f"{self.prefix}.services.{role}"

    def files(self, backend: BackendName) -> str:
        """The subject on which any executor of a back end serves logs and artifacts."""
        return f"{self.prefix}.files.{backend}"

    def _stream(self, name: str) -> str:
        return f"{self.prefix.upper()}_{name}"
