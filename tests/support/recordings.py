"""Replays the changes of a resource and its pods through the executor's reading of them.

Each kind has a watch of its own, so changes of different kinds can arrive in either order. A replay
delays one side by a second. It ends as an attempt does: with a list of the pods, and then the facts.
"""

import asyncio
import gzip
import json
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from refloat.config.operator_file import OperatorConfig
from refloat.plan.model import RetryPolicy
from refloat_executor.backends.kubernetes.client.watch import Follower
from refloat_executor.backends.kubernetes.pods.queue import HELD, with_queue_reason
from refloat_executor.backends.kubernetes.resources import blame, outcome, progress
from refloat_executor.backends.kubernetes.resources.execution import PATIENCE
from refloat_executor.backends.kubernetes.resources.finder import PodFinder
from refloat_executor.backends.kubernetes.resources.history import Observation, PodHistory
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


class RecordedCluster:
    """What the executor's own PodFinder needs of a cluster. A collection's path is its kind."""

    def __init__(self, changes):
        self.changes, self.now, self.api, self._watchers = changes, 0, self, []

    def latest(self, kind):
        """The latest change of each object, as a request would find it now."""
        past = (c for c in self.changes if c["at"] <= self.now and c["object"]["kind"] == kind)
        return list({c["object"]["metadata"]["uid"]: c for c in past}.values())

    def deliver(self, change):
        for kind, params, follower in self._watchers:
            if change["object"]["kind"] == kind and is_selected(change["object"], params):
                follower.observe(change["object"], gone=change["type"] == "DELETED")

    def watch(self, kind, params=()):
        def following(follower):
            return nullcontext(self._watchers.append((kind, params, follower)))

        return SimpleNamespace(following=following)

    def core_collection(self, plural, _):
        return plural.capitalize().removesuffix("s")

    async def collection(self, manifest):
        return manifest["kind"]

    async def get(self, path):
        kind, name = path.split("/")
        present = (c["object"] for c in self.latest(kind) if c["type"] != "DELETED")
        return next((each for each in present if each["metadata"]["name"] == name), None)

    async def call(self, _, kind, params):
        """Lists. The executor would wait for the watch to tell the end of a pod that is missing."""
        items = []
        for change in self.latest(kind):
            uid = change["object"]["metadata"]["uid"]
            if change["type"] != "DELETED":
                items += [change["object"]] * is_selected(change["object"], params)
            elif any(uid in follower.objects for *_, follower in self._watchers):
                self.deliver(change)
        return {"items": items, "metadata": {"resourceVersion": "0"}}


def is_selected(found, params):
    labels = found["metadata"].get("labels") or {}
    terms = [term.partition("=") for term in dict(params).get("labelSelector", "").split(",")]
    return all(key in labels and value in ("", labels[key]) for key, _, value in terms if key)


class Replay(RecordedCluster):
    def __init__(self, changes, config):
        super().__init__(changes)
        self.first, self.pods = resource_in(changes), {}
        self.kind, self.uid = config.kind_of(self.first), self.first["metadata"]["uid"]
        changed = asyncio.Event()
        self.own = Follower(changed, lambda found: found["metadata"]["uid"] == self.uid)
        self.workloads = Follower(changed)
        self.watch(self.first["kind"]).following(self.own)
        self.watch("Workload").following(self.workloads)
        self.finder = PodFinder(self, self.first, self.kind, self.own, changed)
        self.finder.start(ExitStack())
        self.own.observe(self.first)

    async def observe(self, relist=False, adopted=False):
        await self.finder.update(self.own.objects[self.uid], relist=relist)
        for pod, gone, before_deletion in self.finder.pods():
            if (uid := pod["metadata"]["uid"]) not in self.pods:
                self.pods[uid] = PodHistory.of(pod, self.first, self.kind, adopted=adopted)
            self.pods[uid].observe(
                pod, gone=gone, events=self.finder.events, before_deletion=before_deletion
            )
        began = datetime.fromisoformat(self.first["metadata"]["creationTimestamp"]).astimezone(UTC)
        return Observation(
            self.own.objects[self.uid],
            self.first,
            self.kind,
            list(self.pods.values()),
            self.finder.refusals,
            began + timedelta(seconds=self.now),
            gone=self.uid in self.own.gone,
        )

    def trouble(self, seen):
        found = progress.trouble(seen)
        for workload in self.workloads.objects.values() if found and found.reason in HELD else ():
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
    if adopt_at is None:
        await player.observe()
    else:
        player.now = adopt_at
        for change in player.latest(player.first["kind"]):
            player.deliver(change)
        await player.observe(adopted=True)
        arrivals = [(adopt_at, None), *((at, c) for at, c in arrivals if c["at"] > adopt_at)]
    arrivals.sort(key=lambda pair: pair[0])
    give_up_at = None
    while arrivals or give_up_at is not None:
        is_overdue = give_up_at is not None and (not arrivals or arrivals[0][0] > give_up_at)
        player.now, change = (give_up_at, None) if is_overdue else arrivals.pop(0)
        if change:
            player.deliver(change)
        seen = await player.observe(relist=is_overdue)
        ended, failure = outcome.ending(seen, player.kind), blame.unending_failure(seen)
        if ended:
            failure = outcome.failure_at(ended, await player.observe(relist=True))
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
