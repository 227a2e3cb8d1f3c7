"""The least NATS permissions that each role needs.

`scripts/generate` writes docs/permissions.conf from `needs`. The tests check each subject that a
service or a client uses against it, so a new use that is not listed here fails them.
"""

from functools import cache
from typing import Final, NamedTuple

from refloat.bus.topology import Queue, Topology

OWN_INFO: Final = "$SYS.REQ.USER.INFO"
ROLES: Final = (
    "submitter", "observer", "user", "scheduler", "compiler", "executor", "retry", "tuner",
    "triggers", "gateway",
)  # fmt: skip
_API: Final = "$JS.API"
INBOX: Final = "_INBOX.>"


class Permission(NamedTuple):
    verb: str
    """`publish` or `subscribe`."""
    subject: str

    def __str__(self) -> str:
        return f"{self.verb} to {self.subject}"


@cache
def needs(prefix: str, role: str) -> list[Permission]:
    publish, subscribe = _Needs(Topology(prefix)).of(role)
    found = [Permission("publish", each) for each in [OWN_INFO, *publish]]
    found += (Permission("subscribe", each) for each in [INBOX, *subscribe])
    wide = [each for each in found if each.subject.endswith(">") or "*" in each.subject]
    return sorted({a for a in found if not any(a != b and includes(b, a) for b in wide)})


def covers(pattern: str, subject: str) -> bool:
    """Whether `pattern` matches every subject that `subject` does, which may have wildcards too."""
    wide, narrow = pattern.split("."), subject.split(".")
    for word, other in zip(wide, narrow, strict=False):
        if word == ">":
            return True
        if other == ">" or word not in ("*", other):
            return False
    return len(wide) == len(narrow)


def overlap(one: str, other: str) -> bool:
    """Whether some subject matches both patterns."""
    these, those = one.split("."), other.split(".")
    for pair in zip(these, those, strict=False):
        if ">" in pair:
            return True
        if "*" not in pair and pair[0] != pair[1]:
            return False
    return len(these) == len(those)


def includes(wide: Permission, narrow: Permission) -> bool:
    return wide.verb == narrow.verb and covers(wide.subject, narrow.subject)


class _Needs:
    """Each method gives subjects to publish to, and for a role also subjects to subscribe to."""

    def __init__(self, topology: Topology) -> None:
        self.t = t = topology
        self.claims, self.index = f"KV_{t.claims_bucket}", f"KV_{t.index_bucket}"
        self.replies, self.notes = f"KV_{t.replies_bucket}", f"KV_{t.notes_bucket}"
        self.snapshots = f"KV_{t.snapshots_bucket}"
        self.catalog, self.access = f"KV_{t.catalog_bucket}", f"KV_{t.access_bucket}"
        self.blobs = f"OBJ_{t.blobs_bucket}"

    def of(self, role: str) -> tuple[list[str], list[str]]:
        publish, subscribe = getattr(self, role)() if role in ROLES else ([], [])
        if role in ("submitter", "observer", "user"):
            return publish, subscribe
        t, name = self.t, f"{role}.*" if role == "executor" else role
        every_service = [
            INBOX, t.dead_letters, f"{t.prefix}.reports.*.*", *self._write_blobs(),
            *_calls("STREAM.INFO", *t.streams), *_calls("STREAM.PURGE", self.blobs),
        ]  # fmt: skip
        return [*publish, *every_service], [*subscribe, t.discovery(name)]

    def submitter(self) -> tuple[list[str], list[str]]:
        t = self.t
        publish = [
            t.command("*"), t.urgent_commands, t.storage_probes, t.check_requests, t.lookups,
            t.dry_run_requests, t.discovery("executor.*"), t.executor("*", "upload"),
            t.event(">"), t.pipelines("*"), *_read(self.catalog),
            *self._write_blobs(), *_read(self.replies, t.journal_stream, self.snapshots),
            *_scan(t.journal_stream), *_scan(self.snapshots),
            *(f"{_API}.CONSUMER.INFO.{q.stream}.{q.name}" for q in t.every_check_queue),
        ]  # fmt: skip
        return publish, [t.reply("*")]

    def observer(self) -> tuple[list[str], list[str]]:
        t = self.t
        queues = t.work_stream, t.timers.stream, t.reports(0).stream, t.dead_stream
        publish = [
            *self._read_runs(), t.read("*"), t.discovery(">"), t.storage_probes,
            t.executor("*", "ping"), t.executor("*", "checkup"), f"{_API}.INFO",
            *_calls("STREAM.INFO", *t.streams), *_read(self.claims, self.catalog, *queues),
            *_consume_any(t.ended_stream), *_consume_any(t.journal_stream),
            *_consume_any(t.events_stream), *_scan(t.audit_stream),
        ]  # fmt: skip
        feeds = [t.ended("*"), t.approvals("*"), t.firings("*")]
        return publish, [f"{t.prefix}.status.>", *feeds, f"$KV.{t.index_bucket}.*"]

    def user(self) -> tuple[list[str], list[str]]:
        (sends, hears), (reads, watches) = self.submitter(), self.observer()
        tokens = [
            f"$KV.{self.t.access_bucket}.secrets.*.*", self.t.audit("*", "*"), *_read(self.access),
            *_calls("STREAM.PURGE", self.access),
        ]  # fmt: skip
        return [*sends, *reads, *tokens], [*hears, *watches]

    def scheduler(self) -> tuple[list[str], list[str]]:
        t, queues = self.t, self.t.work_queues
        owned = (self.claims, self.index, self.replies, self.snapshots)
        publish = [
            t.journal("*"), t.ended("*"), t.status("*", "*"), t.reply(">"), t.heartbeats,
            t.approvals("*"), t.audit("*", "*"), *_read(self.catalog, t.events_stream),
            f"{t.prefix}.work.>", t.timers.subject, t.discovery(">"), t.executor("*", "stop"),
            t.executor("*", "ping"), f"{_API}.INFO", f"{_API}.STREAM.LIST",
            *(f"$KV.{each.removeprefix('KV_')}.>" for each in owned),
            *(s for call in ("CREATE", "UPDATE") for s in _calls(f"STREAM.{call}", *t.streams)),
            *_read(*owned, *queues, t.journal_stream, t.ended_stream),
            *_calls("STREAM.PURGE", *owned[:2], self.snapshots, self.notes, t.journal_stream),
            *_calls("STREAM.PURGE", t.work_stream, t.timers.stream),
            *_calls("STREAM.MSG.DELETE", t.journal_stream, t.work_stream),
            *_scan(t.journal_stream), *_scan(self.index), *_scan(self.snapshots),
            *_calls("CONSUMER.LIST", *queues), *(s for each in queues for s in _consume_any(each)),
        ]  # fmt: skip
        return publish, [t.heartbeats, t.urgent_commands, t.storage_probes]

    def compiler(self) -> tuple[list[str], list[str]]:
        t = self.t
        checks = [each.subject for each in t.every_check_queue]
        publish = [*_consume(t.compile), *checks, t.lookups, *_read(self.catalog)]
        return [*publish, *self._read_journals()], [t.check_requests]

    def executor(self) -> tuple[list[str], list[str]]:
        t = self.t
        publish = [
            *_consume_any(t.work_stream), *_read(t.work_stream), t.refusals.subject,
            f"$KV.{t.claims_bucket}.>", *_calls("STREAM.PURGE", self.claims), *self._read_runs(),
            t.executor("*", "ping"),
        ]  # fmt: skip
        subscribe = [
            t.executor("*", "*"), f"{t.prefix}.files.*", t.read("*"), t.lookups, t.dry_run_requests,
            f"{t.prefix}.work.attempts.*.*", f"{t.prefix}.store.*",
        ]  # fmt: skip
        return publish, subscribe

    def retry(self) -> tuple[list[str], list[str]]:
        t = self.t
        queues = (t.verdicts, t.refusals, t.timers)
        return [subject for each in queues for subject in _consume(each)], [t.refusal_requests]

    def tuner(self) -> tuple[list[str], list[str]]:
        return _consume(self.t.proposals), []

    def triggers(self) -> tuple[list[str], list[str]]:
        t = self.t
        queues = (t.run_triggers, t.event_triggers, t.ending_news, t.approval_news, t.notifications)
        peeked = t.work_stream, t.timers.stream, t.reports(0).stream
        publish = [
            t.command("RunSubmitted"), t.command("RunCancelRequested"), t.check_requests,
            t.storage_probes, t.firings("*"), t.notifications.subject, f"{t.prefix}.store.*",
            t.discovery(">"), t.executor("*", "ping"), f"$KV.{t.catalog_bucket}.>",
            f"$KV.{t.replies_bucket}._told.>", t.audit("*", "*"), *_read(self.access),
            *self._read_runs(), *_read(self.catalog, self.replies, *peeked),
            *_calls("STREAM.PURGE", self.catalog, self.claims),
            *(subject for each in queues for subject in _consume(each)),
        ]  # fmt: skip
        return publish, [t.pipelines("*"), t.reply("*")]

    def gateway(self) -> tuple[list[str], list[str]]:
        t, (publish, subscribe) = self.t, self.user()
        own = [
            t.refusal_requests, f"$KV.{t.replies_bucket}.>", f"$KV.{t.notes_bucket}.>",
            f"$KV.{t.access_bucket}.>", f"$KV.{t.claims_bucket}.hash-key",
            *_read(self.notes), *_scan(self.notes), f"{_API}.CONSUMER.INFO.{self.notes}.*",
            *_calls("STREAM.PURGE", self.notes, self.claims),
        ]  # fmt: skip
        unused = {*_consume_any(t.ended_stream), *_consume_any(t.events_stream), t.read("*")}
        feeds = t.ended("*"), t.approvals("*"), t.firings("*")
        publish = [each for each in publish if each not in unused]
        return [*publish, *own], [each for each in subscribe if each not in feeds]

    def _write_blobs(self) -> list[str]:
        t = self.t
        markers = f"$KV.{t.claims_bucket}.blobs.>"
        return [f"$O.{t.blobs_bucket}.>", markers, *_read(self.blobs, self.claims)]

    def _read_runs(self) -> list[str]:
        return [*self._read_journals(), f"{self.t.prefix}.files.*", self.t.executor("*", "files")]

    def _read_journals(self) -> list[str]:
        t = self.t
        return [
            *_read(t.journal_stream, self.index, self.snapshots, self.blobs),
            *_scan(t.journal_stream), *_scan(self.index), *_scan(self.snapshots),
        ]  # fmt: skip


def _calls(call: str, *streams: str) -> list[str]:
    return [f"{_API}.{call}.{stream}" for stream in streams]


def _read(*streams: str) -> list[str]:
    return [*_calls("STREAM.INFO", *streams), *_calls("STREAM.MSG.GET", *streams)]


def _scan(stream: str) -> list[str]:
    named = (f"{_API}.CONSUMER.{call}.{stream}.*" for call in ("MSG.NEXT", "DELETE"))
    return [f"{_API}.CONSUMER.CREATE.{stream}", *named]


def _consume(queue: Queue) -> list[str]:
    calls = ("INFO", "DURABLE.CREATE", "MSG.NEXT")
    named = (f"{_API}.CONSUMER.{call}.{queue.stream}.{queue.name}" for call in calls)
    return [*named, f"$JS.ACK.{queue.stream}.{queue.name}.>"]


def _consume_any(stream: str) -> list[str]:
    """Clients differ in the subject on which they create a consumer."""
    creating, deleting = f"{_API}.CONSUMER.CREATE.{stream}.>", f"{_API}.CONSUMER.DELETE.{stream}.*"
    return [*_consume(Queue(stream, "*", "", 0)), creating, deleting]
