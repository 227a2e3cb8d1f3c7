"""Replays the changes of a resource and its pods through the executor's reading of them.

Each kind has a watch of its own, so changes of different kinds can arrive in either order. A replay
delays one side by a second. It ends as an attempt does: with a list of the pods, and then the facts.
"""

import gzip
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from refloat.config.operator_file import OperatorConfig
from refloat.plan.manifests import version_of
from refloat.plan.model import RetryPolicy
from refloat_executor.backends.kubernetes.client.watch import Follower
from refloat_executor.backends.kubernetes.pods.queue import HELD, with_queue_reason
from refloat_executor.backends.kubernetes.resources import blame, outcome, progress
from refloat_executor.backends.kubernetes.resources.execution import PATIENCE
from refloat_executor.backends.kubernetes.resources.history import Observation, PodHistory
from refloat_executor.backends.kubernetes.resources.ownership import Ownership
from refloat_executor.backends.kubernetes.resources.refusals import refusal_in
from refloat_retry.judge import find_rule
from tests.support.cli import REPOSITORY

FOLDER = REPOSITORY / "tests/fixtures/operators"
ORDERS = {"as recorded": (0, 0), "pods late": (0, 1), "resource late": (1, 0)}
"""By how many seconds the changes of the resource, and those of all else, are delayed."""


def load(name):
    with gzip.open(FOLDER / f"{name}.jsonl.gz") as file:
        return [json.loads(line) for line in file]


def resource_in(changes):
    """The first version of the object that Refloat created."""
    marked = (c["object"] for c in changes if "labels" in c["object"]["metadata"])
    return next(each for each in marked if "refloat/run-uid" in each["metadata"]["labels"])


def rule_for(facts):
    return find_rule(facts, RetryPolicy(), OperatorConfig())


@dataclass
class Result:
    state: str = "running"
    """`succeeded`, `failed`, or `running` if the changes end first."""
    at: float = 0
    facts: object = None
    """The failure, or else what the attempt is waiting for at the end."""
    waits: list = field(default_factory=list)
    """The rule of each wait on the way."""
    pods: list = field(default_factory=list)
    """The names of the pods that count as the resource's."""

    @property
    def verdict(self):
        return self.facts and (rule_for(self.facts).verdict, rule_for(self.facts).name)


class Replay:
    def __init__(self, changes, config):
        self.changes, self.first = changes, resource_in(changes)
        self.kind, self.uid = config.kind_of(self.first), self.first["metadata"]["uid"]
        self.seen = Follower(SimpleNamespace(set=lambda: None))
        self.ownership = Ownership(self.first, self.fetch)
        self.pods, self.now = {}, 0

    def on_server(self):
        """The latest change of each object, as a request would find it now."""
        return {c["object"]["metadata"]["uid"]: c for c in self.changes if c["at"] <= self.now}

    async def fetch(self, reference):
        change = self.on_server().get(reference["uid"])
        return change["object"] if change and change["type"] != "DELETED" else None

    def list_pods(self):
        """For a pod that the list lacks, the executor waits until the watch has told its end."""
        for uid, change in self.on_server().items():
            is_gone = change["type"] == "DELETED"
            if change["object"]["kind"] == "Pod" and (uid in self.seen.objects or not is_gone):
                self.seen.observe(change["object"], gone=is_gone)

    def of_kind(self, kind):
        return sorted((o for o in self.seen.objects.values() if o["kind"] == kind), key=version_of)

    async def observe(self, adopted=False):
        for pod in self.of_kind("Pod"):
            uid = pod["metadata"]["uid"]
            if uid not in self.pods and await self.ownership.owns(pod):
                self.pods[uid] = PodHistory.of(pod, self.first, self.kind, adopted=adopted)
            if uid in self.pods:
                self.pods[uid].observe(
                    pod,
                    gone=uid in self.seen.gone,
                    events=self.of_kind("Event"),
                    before_deletion=self.seen.before_deletion.get(uid),
                )
        refusals = [
            event
            for event in self.of_kind("Event")
            if refusal_in(event) and await self.ownership.owns_subject_of(event)
        ]
        began = datetime.fromisoformat(self.first["metadata"]["creationTimestamp"]).astimezone(UTC)
        return Observation(
            self.seen.objects[self.uid],
            self.first,
            self.kind,
            list(self.pods.values()),
            refusals,
            began + timedelta(seconds=self.now),
            gone=self.uid in self.seen.gone,
        )

    def trouble(self, seen):
        found = progress.trouble(seen)
        for workload in self.of_kind("Workload") if found and found.reason in HELD else ():
            if workload["metadata"]["labels"]["kueue.x-k8s.io/job-uid"] == self.uid:
                found = with_queue_reason(found, workload)
        return found


async def replay(changes, order="as recorded", adopt_at=None, config=None):
    """Plays the changes until the attempt ends. With `adopt_at`, those before that time are missed."""
    player, result = Replay(changes, config or OperatorConfig()), Result()
    own_delay, other_delay = ORDERS[order]
    arrivals = [
        (c["at"] + (own_delay if c["object"]["metadata"]["uid"] == player.uid else other_delay), c)
        for c in changes
    ]
    player.seen.observe(player.first)
    if adopt_at is not None:
        player.now = adopt_at
        player.seen.observe(player.on_server()[player.uid]["object"])
        player.list_pods()
        await player.observe(adopted=True)
        arrivals = [(adopt_at, None), *((at, c) for at, c in arrivals if c["at"] > adopt_at)]
    arrivals.sort(key=lambda pair: pair[0])
    give_up_at = None
    while arrivals or give_up_at is not None:
        is_overdue = give_up_at is not None and (not arrivals or arrivals[0][0] > give_up_at)
        player.now, change = (give_up_at, None) if is_overdue else arrivals.pop(0)
        if change:
            player.seen.observe(change["object"], gone=change["type"] == "DELETED")
        elif is_overdue:
            player.list_pods()
        seen = await player.observe()
        ended, failure = outcome.ending(seen, player.kind), blame.unending_failure(seen)
        if ended:
            player.list_pods()
            failure = outcome.failure_at(ended, await player.observe())
        result.at, result.pods = player.now, [pod.name for pod in player.pods.values()]
        if ended or (failure and is_overdue):
            result.state, result.facts = "failed" if failure else "succeeded", failure
            break
        give_up_at = failure and (give_up_at or player.now + PATIENCE)
        if found := player.trouble(seen):
            if rule_for(found).grace == 0:
                result.state, result.facts = "failed", found
                break
            result.waits += [rule_for(found).name]
        result.facts = found
    result.waits = list(dict.fromkeys(result.waits))
    return result
