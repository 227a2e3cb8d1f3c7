"""Any resource as a node. A Job runs for real; for the rest, the test is the operator."""

import asyncio

import pytest

from refloat_executor.backends.kubernetes.sweeper import Sweeper
from tests.support import crds
from tests.support.kubernetes import job, manifest, owned_by
from tests.support.pipelines import verdicts
from tests.support.waiting import eventually

pytestmark = pytest.mark.cluster


def template(name):
    return {"spec": {"containers": [{"name": name, "image": "python:3.11"}]}}


def condition(kind):
    fields = {
        "reason": "Why",
        "message": "the operator's words",
        "lastTransitionTime": "2030-01-01T00:00:00Z",
    }
    return {"conditions": [{"type": kind, "status": "True", **fields}]}


RAY = {
    "entrypoint": "python fit.py",
    "rayClusterSpec": {"headGroupSpec": {"template": template("head")}},
}
OPERATED = {
    "RayJob": (
        RAY,
        {
            "jobDeploymentStatus": "Complete",
            "jobStatus": "STOPPED",
            "message": "the operator's words",
        },
        {"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"},
    ),
    "PyTorchJob": (
        {"pytorchReplicaSpecs": {"Master": {"template": template("pytorch")}}},
        condition("Failed"),
        condition("Succeeded"),
    ),
    "JobSet": (
        {"replicatedJobs": [{"name": "w", "template": {"spec": {"template": template("w")}}}]},
        condition("Failed"),
        condition("Completed"),
    ),
    "Workflow": (
        {
            "entrypoint": "main",
            "templates": [{"name": "main", "container": {"image": "python:3.11"}}],
        },
        {"phase": "Error", "message": "the operator's words"},
        {"phase": "Succeeded"},
    ),
}
"""For each kind: a spec, a status that means failure, and one that means success."""


def restarting(made):
    made["spec"]["template"]["spec"]["restartPolicy"] = "OnFailure"
    return made


async def wait_for_name(cluster, kind, ending=""):
    """Wait for an object whose name has this ending, and return the name."""

    async def find():
        names = [each["metadata"]["name"] for each in await asyncio.to_thread(cluster.get, kind)]
        return [name for name in names if name.endswith(ending)]

    return (await eventually(find))[0]


async def nothing_left(cluster, kinds):
    async def empty():
        return not await asyncio.to_thread(cluster.get, kinds)

    return await eventually(empty)


def jobs_that_succeed():
    words = {"args": ["${{ params.text }}", "$(N)"], "env": [{"name": "N", "value": 5}]}
    bare_pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "spec": job("echo bare")["spec"]["template"]["spec"],
    }
    return {
        "one": {
            "resource": job('echo "$0|$1"', container=words),
            "outputs": {"done": "status.succeeded"},
        },
        "two": {"resource": job("echo part", completions=2, parallelism=2)},
        "pod": {"resource": bare_pod},
    }


async def check_jobs_that_succeed(refloat, run):
    assert [verdicts(run.node(name)) for name in ("one", "two", "pod")] == [[None]] * 3
    assert run.node("one").outputs == {"done": 1}
    assert await refloat.log(run, "one") == "$(N) $$|5\n"
    assert await refloat.log(run, "pod") == "bare\n"
    lines = (await refloat.log(run, "two")).splitlines()
    assert [line.partition("/")[2] for line in lines] == ["work] part"] * 2


def jobs_that_fail():
    exits = job("echo last words; exit 3") | {"metadata": {"name": "mine"}}
    refused = job("true")  # The dry run cannot know its class, so the Job's controller finds out.
    refused["spec"]["template"]["spec"]["priorityClassName"] = (
        "absent-${{ tasks.one.outputs.done }}"
    )
    return {
        "exits": {"resource": exits, "retry": {"limit": 1, "backoff": 0}},
        "unmet": {"resource": job("true"), "success": "status.succeded == 1"},
        "refused": {"resource": refused, "retry": 9},
        "slow": {"resource": job("trap exit TERM; sleep 600 & wait"), "timeout": 1},
    }


def check_jobs_that_fail(run):
    assert verdicts(run.node("exits")) == [("user", "exit-code")] * 2
    assert run.node("exits").attempts[1].facts.log_tail == "last words"
    assert verdicts(run.node("unmet")) == [("user", "resource-failed")]
    assert verdicts(run.node("refused")) == [("fatal", "api-refused")]
    assert verdicts(run.node("slow")) == [("user", "timeout")]


def jobs_with_a_sidecar_that_never_exits():
    sidecar = {"name": "proxy", "image": "python:3.11", "command": ["sleep", "600"]}
    beside = {"container": {"name": "main"}, "sidecars": [sidecar]}
    return {
        "sidecar": {"resource": job("true", **beside)},
        "sidecars": {"resource": job("exit 3", **beside, backoffLimit=1)},
    }


def check_jobs_with_a_sidecar(run):
    assert verdicts(run.node("sidecar")) == [None]
    assert verdicts(run.node("sidecars")) == [("user", "exit-code")]


def jobs_that_restart_their_containers():
    no_program = job("", container={"command": ["absent"]}, backoffLimit=9)
    return {
        "restarted": {"resource": restarting(job("exit 3"))},
        "no-program": {"resource": restarting(no_program)},
    }


def check_jobs_that_restart(run):
    assert verdicts(run.node("restarted")) == [("user", "exit-code")]
    assert verdicts(run.node("no-program")) == [("fatal", "program-missing")]


async def job_whose_name_is_taken(cluster):
    pod = {"spec": {**template("c")["spec"], "restartPolicy": "Never"}}
    await cluster.apply(
        manifest("batch/v1", "Job", "theirs", spec={"suspend": True, "template": pod})
    )
    return {"taken": {"resource": job("true") | {"metadata": {"name": "theirs"}}, "retry": 50}}


async def test_jobs_and_pods_run_for_real(refloat, cluster):
    """The cases share one run, so that their pods start side by side."""
    tasks = {
        **jobs_that_succeed(),
        **jobs_that_fail(),
        **jobs_with_a_sidecar_that_never_exits(),
        **jobs_that_restart_their_containers(),
        **await job_whose_name_is_taken(cluster),
    }
    run = await refloat.run({"params": {"text": "$(N) $$"}, "tasks": tasks})
    assert {node.id for node in run.nodes} == tasks.keys()
    await cluster.wait_until_empty()
    await check_jobs_that_succeed(refloat, run)
    check_jobs_that_fail(run)
    check_jobs_with_a_sidecar(run)
    check_jobs_that_restart(run)
    assert verdicts(run.node("taken")) == [("fatal", "name-taken")]
    assert [each["metadata"]["name"] for each in await cluster.wait_for_count(1, "jobs")] == [
        "theirs"
    ]


async def test_an_evicted_or_deleted_job_costs_the_user_nothing(refloat, cluster):
    holds = job("trap 'exit 0' TERM; echo holding; sleep 600 & wait")
    run_id = await refloat.submit({"tasks": {"t": {"resource": holds}}})
    await refloat.printed(run_id, "t", "holding")
    await cluster.evict(await wait_for_name(cluster, "pods"))
    await refloat.until(run_id, "NodeStarted", attempt=2)
    await cluster.do("delete", "job", await wait_for_name(cluster, "jobs", "-2"))
    await refloat.until(run_id, "NodeStarted", attempt=3)
    await cluster.wait_for_count(2, "jobs,pods")
    await refloat.client.cancel(run_id)
    run = await refloat.wait(run_id)
    assert verdicts(run.node("t")) == [("system", "disrupted"), ("system", "deleted"), None]
    assert cluster.get("jobs,pods") == []


async def test_the_kinds_of_the_table_need_no_conditions(refloat, cluster):
    tasks = {}
    for kind, (spec, _, _) in OPERATED.items():
        resource = {"apiVersion": await crds.install(cluster, kind), "kind": kind, "spec": spec}
        tasks[kind] = {"resource": resource, "retry": {"limit": 1, "backoff": 0}}
    run_id = await refloat.submit({"tasks": tasks})
    for kind, (_, *statuses) in OPERATED.items():
        for attempt, status in enumerate(statuses, 1):
            await cluster.set_status(
                kind, await wait_for_name(cluster, kind, f"-{attempt}"), status, kind != "Workflow"
            )
    run = await refloat.wait(run_id)
    assert [verdicts(node) for node in run.nodes] == [[("user", "resource-failed"), None]] * 4
    assert all(
        node.attempts[0].failure.message.endswith(": the operator's words") for node in run.nodes
    )
    await nothing_left(cluster, ",".join(OPERATED))


@pytest.mark.skipif(
    not crds.REAL.exists(), reason="needs the projects' own CRDs in REFLOAT_TEST_CRDS"
)
async def test_a_manifest_is_held_to_its_crd(refloat, cluster):
    version = await crds.install(cluster, "RayJob")
    tasks = {
        name: {"resource": {"apiVersion": version, "kind": "RayJob", "spec": RAY | spec}}
        for name, spec in {
            "typo": {"entrypiont": "x"},
            "mistyped": {"backoffLimit": "many"},
        }.items()
    }
    assert [problem.path for problem in (await refloat.run({"tasks": tasks})).problems] == [
        "tasks.typo.resource.spec.entrypiont",
        "tasks.mistyped.resource.spec.backoffLimit",
    ]


async def test_a_ray_worker_with_a_bad_image_says_so(refloat, cluster):
    refloat.configure(finalizer_grace=1)
    ray = {"apiVersion": await crds.install(cluster, "RayJob"), "kind": "RayJob", "spec": RAY}
    ray["metadata"] = {"finalizers": ["ray.io/rayjob-finalizer"]}
    run_id = await refloat.submit({"tasks": {"t": {"resource": ray, "retry": 50}}})
    await cluster.set_status(
        "rayjob",
        await wait_for_name(cluster, "rayjobs"),
        {"jobDeploymentStatus": "Initializing", "rayClusterName": "c"},
    )

    async def make(name, **container):
        pod = manifest("v1", "Pod", name, spec={"containers": [{"name": "ray", **container}]})
        pod["metadata"]["labels"] = {"ray.io/cluster": "c"}
        await cluster.apply(owned_by(await cluster.only("rayjobs"), pod))

    await make(
        "head",
        image="python:3.11",
        command=["sh", "-c", "trap exit TERM; echo head is up; sleep 600 & wait"],
    )
    await refloat.printed(run_id, "t", "[head/ray] head is up")
    await make("worker", image="absent:1", imagePullPolicy="Never")
    run = await refloat.wait(run_id)
    assert verdicts(run.node("t")) == [("fatal", "image-never-pulled")]
    assert run.cause.message.startswith('pod worker: Container image "absent:1"')
    [held] = cluster.get("rayjobs,pods")
    assert "ray.io/rayjob-finalizer" in held["metadata"]["finalizers"]
    await cluster.remove_finalizers("rayjob", held["metadata"]["name"])


async def test_a_kind_of_ones_own(refloat, cluster):
    version = await crds.install(cluster, "Widget", "example.com")
    row = {"group": "example.com", "kind": "Widget", "success": "status.phase == 'Done'"}
    refloat.configure(kinds=[row], grace={"operator-absent": 1})
    widget = {"apiVersion": version, "kind": "Widget"}
    run_id = await refloat.submit(
        {
            "tasks": {
                "row": {
                    "resource": widget | {"metadata": {"name": "row"}, "spec": {"suspend": True}},
                    "outputs": {"loss": "${{ status.metrics.loss }}"},
                },
                "own": {
                    "resource": widget | {"metadata": {"name": "own"}, "spec": {"suspend": True}},
                    "success": "status.ready",
                    "failure": "status.errors > 2",
                },
                "ignored": {"resource": widget, "retry": 50},
            }
        }
    )
    for node in ("row", "own"):
        await refloat.until(run_id, "FailureJudged", node_id=node, rule="suspended")
    pod = manifest(
        "v1",
        "Pod",
        "made",
        spec={**job("echo broken; exit 4")["spec"]["template"]["spec"], "restartPolicy": "Never"},
    )
    [own] = [each for each in cluster.get("widgets") if each["metadata"]["name"] == "own"]
    await cluster.apply(owned_by(own, pod), pod | {"metadata": {"name": "stranger"}})
    await cluster.do("wait", "--for=jsonpath={.status.phase}=Failed", "pod/made", "pod/stranger")
    await cluster.set_status("widget", "own", {"errors": 3})
    await cluster.set_status("widget", "row", {"phase": "Done", "metrics": {"loss": 0.25}})
    run = await refloat.wait(run_id)
    assert [verdicts(node) for node in run.nodes] == [
        [None],
        [("user", "exit-code")],
        [("fatal", "operator-absent")],
    ]
    assert run.node("row").outputs == {"loss": 0.25}
    assert await refloat.log(run, "own") == "[made/work] broken\n"


async def test_what_later_nodes_use_lasts_as_long_as_they_need_it(refloat, cluster):
    refloat.configure(allow={"kinds": ["default", "Secret"]})
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
    claim["spec"] = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
    }
    use = {
        "image": "python:3.11",
        "script": 'test "$K$REFLOAT_ATTEMPT" = 52',
        "env": {"K": {"secret": "made", "key": "k"}},
    }
    tasks = {
        "scratch": {"resource": claim, "outputs": {"name": "metadata.name"}},
        "named": {"resource": claim | {"metadata": {"name": "results"}}},
        "secret": {"resource": manifest("v1", "Secret", "made", stringData={"k": 5})},
        "use": {**use, "after": ["scratch", "secret"]},
    }

    def left():
        found = cluster.get("secrets,persistentvolumeclaims")
        return {
            each["metadata"]["name"]
            for each in found
            if "deletionTimestamp" not in each["metadata"]
        }

    run = await refloat.run({"tasks": tasks})
    assert (run.state, left()) == ("failed", {"results", run.node("scratch").outputs["name"]})
    await refloat.client.retry(run.run_id)
    run = await refloat.wait(run.run_id)
    assert (run.state, left()) == ("succeeded", {"results"})
    assert [len(node.attempts) for node in run.nodes] == [1, 1, 2, 2]


async def test_the_sweeper_removes_orphans_and_nothing_else(start, runner, cluster):
    await start("compiler", "scheduler", "retry")
    executor = await start("executor")
    run_id = await runner.submit({"tasks": {"t": {"resource": job("true", suspend=True)}}})
    live = await cluster.only("jobs")
    for name, installation in (
        ("orphan", live["metadata"]["labels"]["refloat/installation"]),
        ("foreign", "other"),
    ):
        metadata = {
            "name": name,
            "labels": {"refloat/installation": installation},
            "annotations": {"refloat/attempt": "gone.0.1"},
        }
        stray = job("true", suspend=True) | {"metadata": metadata}
        stray["spec"]["template"]["spec"]["restartPolicy"] = "Never"
        await cluster.apply(stray)
    await Sweeper(executor._backend._cluster, executor.bus).sweep()
    assert {each["metadata"]["name"] for each in cluster.get("jobs")} == {
        "foreign",
        live["metadata"]["name"],
    }
    await runner.client.cancel(run_id)
    await runner.wait(run_id)
    assert [each["metadata"]["name"] for each in cluster.get("jobs")] == ["foreign"]
