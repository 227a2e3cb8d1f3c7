"""Works out who is to be told of what, and queues a notification for each receiver.

It reads feeds that the scheduler writes in any case, so no run waits for it. `delivering.py` sends
what it queues.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Final
from urllib.parse import quote

from nats.aio.msg import Msg

from refloat.bus.catalog import Catalog
from refloat.bus.connection import Bus
from refloat.bus.run_index import RunIndex
from refloat.client.reading import Reader
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import utc_now
from refloat.common.teams import DEFAULT_PROJECT
from refloat.plan.identity import digest
from refloat.plan.triggers import NotifyRule
from refloat.protocol.catalog import NotificationRequest
from refloat.protocol.endings import RunEnded
from refloat.protocol.events import GateReached
from refloat.protocol.pipelines import Firing, Notification
from refloat.service.delivery import RedeliverLater

NEWS_FOR: Final = timedelta(days=1)
"""Nobody is told of anything older, such as the whole feed when this service first runs."""
_APPROVALS_OF_A_RUN: Final = 10
"""Of a run with more approvals than this waiting, only one notification is sent in two minutes."""
_EXCEPTION_CHARS: Final = 4000
_HEADLINES: Final = {
    "waiting": "is waiting for approval",
    "stuck": "is stuck",
    "rejected": "was rejected",
    "cancelled": "was cancelled",
}


class OwnedRule(NotifyRule):
    project: str
    """Whose secret its address is, if it is one. The operator's are the default project's."""


def receiver_of(rule: OwnedRule) -> str:
    owner = set() if isinstance(rule.address, str) else {"project"}
    return digest(rule.model_dump(include={"by", "address", *owner}))


class Notifier:
    def __init__(
        self, bus: Bus, reader: Reader, own_rules: Callable[[], list[NotifyRule]], dashboard: str
    ) -> None:
        self._bus, self._reader, self._own_rules = bus, reader, own_rules
        self._dashboard = dashboard.rstrip("/")

    async def rules_for(self, project: str, pipeline: str | None, state: str) -> list[OwnedRule]:
        """The installation's rules for this state, and those of the pipeline's latest version."""
        rules = [OwnedRule(**dict(rule), project=DEFAULT_PROJECT) for rule in self._own_rules()]
        if pipeline and (
            entry := (await Catalog(self._bus, project).find(pipeline.partition("@")[0]))[0]
        ):
            rules += [OwnedRule(**dict(rule), project=project) for rule in entry.latest.notify]
        return [rule for rule in rules if state in rule.states]

    async def on_ending(self, message: Msg) -> None:
        ending = RunEnded.model_validate_json(message.data)
        if utc_now() - ending.finished_at > NEWS_FOR:
            return
        if not (rules := await self.rules_for(ending.project, ending.stored_as, ending.state)):
            return
        about = ending.model_dump(include={"state", "run_id", "project"})
        about |= {"name": ending.name or ending.stored_as, "pipeline": ending.stored_version}
        cause = ending.cause.model_dump() if ending.cause else {}
        notification = Notification(id=f"{ending.run_uid}.{ending.epoch}", **about, **cause)
        if ending.problems:
            notification.verdict, notification.advice = "fatal", ending.problems[0].fix
            lines = (": ".join(filter(None, (each.path, each.message))) for each in ending.problems)
            notification.message = "\n".join(lines)
        if notification.node_id:
            notification.exception = await self._exception(ending, notification.node_id)
        await self.queue(notification, rules)

    async def on_approval(self, message: Msg) -> None:
        gate = await self._bus.decode(message.data)
        assert isinstance(gate, GateReached)
        listed = await RunIndex(self._bus).get(gate.run_id)
        if not (
            listed and (rules := await self.rules_for(listed.project, listed.stored_as, "waiting"))
        ):
            return
        try:
            run = await self._reader.summary(gate.run_id)
            node = await self._reader.node(gate.run_id, gate.node_id)
        except Refused:  # The run has been deleted, or resumed without that node.
            return
        except Unreachable:
            raise RedeliverLater(2) from None
        if node.waits_for == "approval" and (run.run_uid, run.epoch) == (gate.run_uid, gate.epoch):
            many = run.approvals > _APPROVALS_OF_A_RUN
            notification = Notification(
                id=f"{gate.run_uid}.approvals.{gate.time.timestamp() // 120:.0f}"
                if many
                else f"{gate.run_uid}.approval.{gate.seq}",
                state="waiting",
                **run.model_dump(include={"run_id", "project", "name"}),
                pipeline=run.stored_version,
                node_id=gate.node_id,
                message=gate.message
                + (f"\n{run.approvals} approvals of the run are waiting." if many else ""),
                advice="Answer in the dashboard, or with `refloat approve` or `refloat reject`.",
            )
            await self.queue(notification, rules)

    async def on_failed_firing(self, key: str, firing: Firing) -> None:
        """A firing that has failed counts as rejected, and one that is tried again as stuck."""
        name, has_failed = firing.pipeline.partition("@")[0], firing.state == "failed"
        waited = (utc_now() - firing.decided_at).total_seconds()
        notification = Notification(
            id=f"firing.{key}.{firing.state}.{firing.time.timestamp():.0f}",
            state="rejected" if has_failed else "stuck",
            run_id=None,
            project=firing.project,
            name=name,
            pipeline=firing.pipeline,
            verdict="fatal" if has_failed else "wait",
            message=firing.reason,
            advice=f"`refloat pipelines {name}` lists its firings.",
        )
        rules = await self.rules_for(firing.project, firing.pipeline, notification.state)
        await self.queue(notification, [r for r in rules if has_failed or waited >= r.stuck_after])

    async def queue(self, notification: Notification, rules: list[OwnedRule]) -> None:
        """A receiver is told once, even if several rules name it or this is called again."""
        n = notification
        page = f"runs/{n.run_id}" if n.run_id else f"pipelines/{n.name}"
        query = "" if n.project == DEFAULT_PROJECT else f"?project={n.project}"
        n.link = f"{self._dashboard}/{query}#/{page}" + (
            f"?node={quote(n.node_id, safe='')}" if n.node_id else ""
        )
        n.text = _text(n)
        for receiver in dict.fromkeys(map(receiver_of, await self.not_yet_told(n.id, rules))):
            request = NotificationRequest(
                run_id=n.run_id or "firing", notification=n, receiver=receiver, created_at=utc_now()
            )
            await self._bus.send(
                self._bus.topology.notifications.subject, request, f"{n.id}.{receiver}"
            )
            await self._bus.put(self._bus.topology.replies_bucket, _mark(n.id, receiver), b"1")

    async def not_yet_told(self, notification_id: str, rules: list[OwnedRule]) -> list[OwnedRule]:
        """The marks of those who were told expire after a day, as replies do."""
        bucket = self._bus.topology.replies_bucket
        marks = ((rule, _mark(notification_id, receiver_of(rule))) for rule in rules)
        return [rule for rule, mark in marks if not await self._bus.get_from_leader(bucket, mark)]

    async def _exception(self, ending: RunEnded, node_id: str) -> str:
        with suppress(Refused, Unreachable):  # The rest is worth sending without it.
            node = await self._reader.node(ending.run_id, node_id)
            failed = (
                a
                for a in reversed(node.attempts)
                if a.finished_at and a.finished_at >= ending.started_at
            )
            if facts := next((each.facts for each in failed if each.facts), None):
                return (facts.traceback or facts.log_tail)[-_EXCEPTION_CHARS:]
        return ""


def _text(n: Notification) -> str:
    headline = (
        f"Run {n.run_id} {_HEADLINES.get(n.state, n.state)}"
        if n.run_id
        else f"A trigger of {n.name} could not start a run"
    )
    verdict = f"Verdict: {n.verdict}" + (f" (rule {n.rule})" if n.rule else "") if n.verdict else ""
    message = ": ".join(filter(None, (n.node_id, n.message)))
    return "\n".join(
        filter(None, (headline, message, verdict, n.exception.rstrip(), n.advice, n.link))
    )


def _mark(notification_id: str, receiver: str) -> str:
    return f"_told.{digest([notification_id, receiver])}"
