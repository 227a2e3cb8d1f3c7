"""Namespaces as platform teams hand them out, with pipelines that know nothing of their rules."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest

from tests.support import crds, katib, webhook
from tests.support.argo import workflow
from tests.support.deploy import required_setting
from tests.support.kfp import run_kfp
from tests.support.kubernetes import job, manifest
from tests.support.lockdown import assigned_users, limit_range
from tests.support.pipelines import verdicts, write

pytestmark = pytest.mark.cluster

NATIVE = """
defaults: {image: "python:3.11"}
tasks:
  guaranteed:
    script: |
      umask 077; id -u > "$REFLOAT_OUTPUTS/model"
      echo holding; until [ -e /tmp/gate ]; do sleep 0.1; done
    resources: {cpu: 50m, memory: 24Mi}
    pod: {containers: [{name: main, resources: {limits: {cpu: 50m}}}]}
    outputs: {model: path}
  above_default_limit:
    command: [cat, "${{ tasks.guaranteed.outputs.model }}"]
    resources: {cpu: 410m}
"""
CACHED = 'tasks: {t: {image: "python:3.11", command: ["true"], cache: true}}'
ARGO = """
    templates:
    - name: main
      script:
        image: python:3.11
        command: [sh]
        source: umask 077; id -u > /tmp/user
      initContainers: [{name: first, image: "python:3.11", command: ["true"]}]
      outputs: {parameters: [{name: user, valueFrom: {path: /tmp/user}}]}
"""


def experiment():
    """One trial, which writes its user as its loss to a file that only that user can read."""
    script = "umask 077; echo loss=$(id -u) > /katib/m.log"
    source = {"fileSystemPath": {"path": "/katib/m.log", "kind": "File"}}
    return katib.experiment(
        katib.job("sh", "-c", script, "${trialParameters.x}"),
        katib.choices("x", "a"),
        metricsCollectorSpec={"collector": {"kind": "File"}, "source": source},
    )


async def succeeds(runner, source):
    run = await runner.run(source)
    assert run.state == "succeeded", (run.problems, run.cause)
    return run


async def open_gate(runner, cluster, run_id, node):
    """Lets a task go on that is holding, and returns its pod as it was until then."""
    await runner.printed(run_id, node, "holding")
    name = await cluster.pod_of(node)
    pod = json.loads(await cluster.do("get", "pod", name, "-o", "json"))
    await cluster.do("exec", name, "-c", "main", "--", "touch", "/tmp/gate")
    return pod


@pytest.mark.parametrize("user", [1000, webhook.USER], ids=["restricted", "assigned-user-and-mesh"])
async def test_every_format_runs_with_no_operators_file(refloat, cluster, tmp_path, user):
    async def native():
        run_id = await refloat.submit(NATIVE)
        pod = await open_gate(refloat, cluster, run_id, "guaranteed")
        run = await refloat.wait(run_id)
        assert [verdicts(node) for node in run.nodes] == [[None], [None]]
        assert await refloat.log(run, "above_default_limit") == f"{user}\n"
        assert pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
        if user == webhook.USER:
            assert pod["spec"]["containers"][0]["name"] == webhook.SIDECAR["name"]
        else:
            assert pod["status"]["qosClass"] == "Guaranteed"

    async def probed():
        first = await succeeds(refloat, CACHED)
        assert (await succeeds(refloat, CACHED)).node("t").cached_from == first.run_id

    async def kfp():
        run = await run_kfp(refloat, "pods:installs_packages")
        assert run.outputs == {"Output": f"{user} /.local"}

    async def argo():
        run = await succeeds(refloat, workflow(ARGO))
        assert run.node("main").outputs["user"] == str(user)

    async def search():
        assert katib.losses(await succeeds(refloat, experiment())) == {"a": user}

    async def pods_in_turn():
        resource = job("id -u", completions=2)
        resource["spec"]["template"]["metadata"] = {"labels": {"mesh": "new"}}
        run = await succeeds(refloat, {"tasks": {"job": {"resource": resource}}})
        assert (await refloat.log(run, "job")).count(f"] {user}\n") == 2

    await cluster.restrict()
    await limit_range(
        cluster,
        min={"cpu": "20m", "memory": "32Mi"},
        max={"cpu": "500m"},
        default={"cpu": "400m", "memory": "256Mi"},
        defaultRequest={"cpu": "20m", "memory": "128Mi"},
        maxLimitRequestRatio={"memory": "2"},
    )
    await cluster.quota(limits_cpu="20", limits_memory="20Gi", requests_cpu="20")
    async with AsyncExitStack() as stack:
        if user == webhook.USER:
            await stack.enter_async_context(assigned_users(cluster, tmp_path, mesh=True))
        await asyncio.gather(native(), probed(), kfp(), argo(), search(), pods_in_turn())
        await cluster.wait_until_empty()


async def test_private_files_of_an_images_own_user_are_saved(refloat):
    """The image's user is 10001. Neither task's drain helper is that user, or may read its files."""
    script = """
        umask 077; [ -e "$REFLOAT_CHECKPOINT/user" ] || { id -u > "$REFLOAT_CHECKPOINT/user"; exit 1; }
        mkdir "$REFLOAT_OUTPUTS/model"; cp "$REFLOAT_CHECKPOINT/user" "$REFLOAT_OUTPUTS/model"
        """
    task = {"script": script, "checkpoint": True, "retry": 1, "outputs": {"model": "path"}}
    dropping = {"name": "main", "securityContext": {"capabilities": {"drop": ["ALL"]}}}
    tasks = {
        "not_root": task | {"pod": {"securityContext": {"runAsNonRoot": True}}},
        "dropping": task | {"pod": {"containers": [dropping]}},
    }
    run = await succeeds(
        refloat, {"defaults": {"image": required_setting("IMAGE")}, "tasks": tasks}
    )
    for name in tasks:
        model = await refloat.client.download(run.run_id, name, "model", refloat.folder / name)
        assert (model / "user").read_text() == "10001\n"


async def test_only_a_volume_of_refloats_own_gets_a_new_group(refloat, cluster, volume):
    await cluster.restrict()
    await volume(cluster.namespace)
    spec = {
        "storageClassName": cluster.namespace,
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Mi"}},
    }
    claim = manifest("v1", "PersistentVolumeClaim", "data", spec=spec)
    pod = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
    task = {"image": "python:3.11", "command": ["id", "-G"], "pod": pod}
    own = await succeeds(
        refloat, {"tasks": {"claim": {"resource": claim}, "t": task | {"after": "claim"}}}
    )
    await cluster.do("label", "pvc", "data", "refloat/installation-")
    other = await succeeds(refloat, {"tasks": {"t": task}})
    assert [(await refloat.log(run, "t")).split() for run in (own, other)] == [["0", "1000"], ["0"]]


async def test_the_operators_defaults_meet_a_quota_and_size_the_helpers(refloat, cluster, tmp_path):
    await cluster.quota(limits_cpu="20", limits_memory="20Gi")
    say = 'echo "$TEAM $(id -u)"'
    hold = (
        f"{say}; echo holding; until [ -e /tmp/gate ]; do sleep 0.1; done; touch $REFLOAT_OUTPUTS/o"
    )
    task = {"script": hold, "outputs": {"o": "path"}}
    source = {"tasks": {"t": task, "job": {"resource": job(say)}}}
    [problem] = (await refloat.run({"tasks": {"job": {"resource": job(say)}}})).problems
    assert "set_cpu_limit" in problem.fix and "defaults.resources" in problem.fix

    config = """\
        defaults:
          image: python:3.11
          env: {TEAM: vision}
          resources: {cpu: 100m, memory: 64Mi}
          pod:
            securityContext: {runAsUser: 4242}
        helpers:
          resources: {cpu: 70m, memory: 48Mi}
        """
    path = write(tmp_path / "home", config.replace("runAsUser", "runAsUsr"), "config.yaml")
    problems = (await refloat.run(source)).problems
    assert {(p.file, p.line, p.message) for p in problems} == {
        (str(path), 6, "unknown field 'runAsUsr'")
    }

    write(tmp_path / "home", config, "config.yaml")
    run_id = await refloat.submit(source)
    pod = await open_gate(refloat, cluster, run_id, "t")
    run = await refloat.wait(run_id)
    assert run.state == "succeeded", run.cause
    assert await refloat.log(run, "t") == "vision 4242\nholding\n"
    assert await refloat.log(run, "job") == "vision 4242\n"
    assert [each["resources"]["limits"] for each in pod["spec"]["containers"]] == [
        {"cpu": "100m", "memory": "64Mi"},
        {"cpu": "70m", "memory": "48Mi"},
    ]


async def test_a_pipelines_env_from_wins_over_the_operators_variables(refloat, cluster):
    refloat.configure(defaults={"env": {"A": "operator", "MY_B": "operator", "C": "operator"}})
    await cluster.apply(manifest("v1", "ConfigMap", "own", data={"A": "own", "B": "own"}))
    sources = [
        {"configMapRef": {"name": "own"}},
        {"configMapRef": {"name": "own"}, "prefix": "MY_"},
    ]
    say, container = 'echo "$A $MY_B $C"', {"name": "main", "envFrom": sources}
    tasks = {
        "t": {"image": "python:3.11", "script": say, "pod": {"containers": [container]}},
        "job": {"resource": job(say, container=container)},
    }
    run = await succeeds(refloat, {"tasks": tasks})
    assert [await refloat.log(run, name) for name in tasks] == ["own own operator\n"] * 2


async def test_what_restricted_rules_out_is_explained(refloat, cluster):
    await cluster.restrict()
    run = await refloat.run({"tasks": {"t": {"image": "python:3.11", "script": "mkdir /outputs"}}})
    assert "the namespace forbids root, so it ran as the user 1000" in run.cause.message

    version = await crds.install(cluster, "PyTorchJob")
    master, worker = (job("true")["spec"]["template"] for _ in range(2))
    worker["spec"]["securityContext"] = {"runAsUser": 0}
    replicas = {"Master": {"template": master}, "Worker": {"template": worker}}
    resource = {
        "apiVersion": version,
        "kind": "PyTorchJob",
        "spec": {"pytorchReplicaSpecs": replicas},
    }
    [problem] = (await refloat.run({"tasks": {"t": {"resource": resource}}})).problems
    assert problem.path.endswith("Worker.template") and "runAsUser=0" in problem.message
