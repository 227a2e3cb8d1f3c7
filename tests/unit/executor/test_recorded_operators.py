"""What real operators did, replayed in every order in which the watches can deliver it."""

import copy

import pytest

from refloat.config.operator_file import OperatorConfig
from refloat.plan.manifests import at
from refloat.plan.model import Growth
from refloat_executor.backends.kubernetes.resources import sizes
from tests.support.recordings import FOLDER, ORDERS, load, replay, resource_in
from tests.unit.retry.test_judge import verdict

SUCCEED = [
    "ray-succeeds",
    "ray-worker-evicted",
    "ray-submitter-evicted",
    "ray-submitter-never-exits",
    "ray-adopted",
    "ray-shared-cluster",
    "pytorch-succeeds",
    "pytorch-worker-lingers",
    "argo-retries-by-itself",
    "argo-katib-trials",
    "dask-succeeds",
    "kueue-preempts-a-job",
    "kueue-preempts-a-job-that-exits-0",
]
FAIL = {
    "ray-user-error": ("user", "exit-code", "the entrypoint exited with code 1"),
    "ray-out-of-memory": ("user", "out-of-memory", "-head-tz8xg: Ray ran out of memory at 2Gi"),
    "ray-head-deleted": ("system", "deleted", "-head-z4b6q: the pod was deleted"),
    "ray-head-deleted-after-a-failed-submitter": ("system", "deleted", "-head-xpfkb: the pod was"),
    "ray-pods-refused": ("fatal", "api-refused", "no PriorityClass with name"),
    "ray-sidecar-fails-early": ("user", "exit-code", "ray-job-submitter: exited with code 1"),
    "pytorch-user-error": ("user", "exit-code", "-worker-0: container pytorch: exited with code 1"),
    "pytorch-worker-evicted": ("system", "disrupted", "-worker-0: Eviction API: evicting"),
    "pytorch-out-of-memory": ("user", "out-of-memory", "-worker-0: container pytorch: ran out"),
    "pytorch-crash-loop": ("user", "exit-code", "-master-0: container pytorch: exited with code 1"),
    "pytorch-pods-refused": ("fatal", "api-refused", "no PriorityClass with name absent"),
    "argo-user-error": ("user", "exit-code", "exited with code 3"),
    "argo-pod-evicted": ("system", "disrupted", "Eviction API: evicting"),
    "argo-out-of-memory": ("user", "out-of-memory", "ran out of memory at 40Mi"),
    "argo-tolerated-out-of-memory": ("user", "exit-code", "-leave-4253691149: exited with code 3"),
    "argo-invalid-spec": ("fatal", "resource-invalid", "template name 'nowhere' undefined"),
    "argo-4gb-in-a-patch": ("fatal", "resource-invalid", "Error applying PodSpecPatch"),
    "kueue-preempts-a-pod": ("system", "preempted-by-queue", "Preempted to accommodate"),
}
GO_ON = {
    "ray-cancelled": None,
    "argo-cancelled": None,
    "kueue-gated-pod-cancelled": ("unschedulable", "blocked due to non-empty scheduling gates"),
    "kueue-above-quota": ("queue-too-small", "request (1) > maximum capacity (100m)"),
    "kueue-no-such-queue": ("queue-missing", "Kueue says: LocalQueue mistyped doesn't exist"),
}
every_order = pytest.mark.parametrize("order", ORDERS)


def test_every_recording_is_replayed():
    names = {path.name.removesuffix(".jsonl.gz") for path in FOLDER.glob("*.gz")}
    assert names == {*SUCCEED, *FAIL, *GO_ON}


@every_order
@pytest.mark.parametrize("name", SUCCEED)
async def test_what_the_operator_brings_to_success_succeeds(name, order):
    result = await replay(load(name), order)
    assert (result.state, result.facts) == ("succeeded", None)
    assert set(result.waits) <= {"suspended"}


@every_order
@pytest.mark.parametrize("name", FAIL)
async def test_the_verdict(name, order):
    result = await replay(load(name), order)
    assert (result.state, result.verdict) == ("failed", FAIL[name][:2])
    assert FAIL[name][2] in result.facts.message


@every_order
@pytest.mark.parametrize("name", GO_ON)
async def test_what_has_not_ended_says_what_it_waits_for(name, order):
    result = await replay(load(name), order)
    assert result.state == "running"
    if GO_ON[name] is None:
        assert result.facts is None
    else:
        assert result.verdict[1] == GO_ON[name][0]
        assert GO_ON[name][1] in result.facts.message


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("ray-pods-refused", 1),
        ("pytorch-pods-refused", 1),
        ("pytorch-crash-loop", 8),
        ("ray-sidecar-fails-early", 31),
    ],
)
async def test_refloat_ends_what_the_operator_would_not(name, seconds):
    """The times are those of the recording, in which each went on for minutes."""
    assert (await replay(load(name))).at < seconds


@pytest.mark.parametrize("name", [*SUCCEED, *(name for name in FAIL if "refused" not in name)])
async def test_an_executor_that_adopts_it_halfway_or_at_the_end_gives_the_same_verdict(name):
    changes = load(name)
    whole = await replay(changes)
    is_pod = resource_in(changes)["kind"] == "Pod"  # A pod that is gone cannot be adopted.
    for moment in [whole.at / 2] + [whole.at] * (not is_pod):
        adopted = await replay(changes, adopt_at=moment)
        assert adopted.state == whole.state
        assert (adopted.verdict or ())[:1] == (whole.verdict or ())[:1]


@pytest.mark.parametrize("name", ["ray-shared-cluster", "ray-cancelled"])
async def test_a_shared_clusters_pods_are_not_the_jobs(name):
    changes = load(name)
    job = resource_in(changes)["metadata"]["name"]
    recorded = {c["object"]["metadata"]["name"] for c in changes if c["object"]["kind"] == "Pod"}
    submitters = {name for name in recorded if name.startswith(job)}
    assert set((await replay(changes)).pods) == submitters != recorded


async def test_pods_are_owned_through_any_number_of_objects():
    names = (await replay(load("dask-succeeds"))).pods
    assert [name.split("-")[1] for name in names] == ["runner", "scheduler", "default"]


async def test_what_the_users_code_said_in_ray_is_the_logs_tail():
    result = await replay(load("ray-user-error"))
    assert result.facts.log_tail.endswith("KeyError: 'no column'")


@pytest.mark.parametrize(
    ("name", "field", "grown"),
    [
        (
            "pytorch-out-of-memory",
            "spec.pytorchReplicaSpecs.Worker.template.spec.containers[0]",
            "80Mi",
        ),
        ("argo-out-of-memory", "spec.templates[1].container", "80Mi"),
        (
            "ray-out-of-memory",
            "spec.rayClusterSpec.headGroupSpec.template.spec.containers[0]",
            "4Gi",
        ),
    ],
)
async def test_memory_grows_on_the_replica_that_ran_out_and_on_no_other(name, field, grown):
    changes = load(name)
    facts = (await replay(changes)).facts
    judged = verdict(facts, limit=1, growth={"memory": Growth(factor=2, max="8Gi")})
    assert f"the next attempt gets {grown}" in judged.message
    before = resource_in(changes)
    after, kind = copy.deepcopy(before), OperatorConfig().kind_of(before)
    sizes.apply(after, kind, judged.resize)
    old = dict(sizes.containers(before, kind))
    changed = {f: c for f, c in sizes.containers(after, kind) if c != old[f]}
    assert {f: at(c, "resources.limits.memory") for f, c in changed.items()} == {field: grown}
