"""What a pod's result depends on, and the secrets that it must not give away."""

import asyncio
import base64
import json
import sys

import pytest

from refloat.protocol.events import Dependency
from refloat_executor.backends.kubernetes.sweeper import Sweeper
from tests.support import registry
from tests.support.kubernetes import job, manifest
from tests.support.nats import free_port
from tests.support.pipelines import verdicts

pytestmark = pytest.mark.cluster

PYTHON, BUSYBOX = "docker.io/library/python:3.11", "docker.io/library/busybox:latest"
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
POD_RIGHTS = {
    "apiGroups": [""],
    "resources": ["pods", "pods/log", "events"],
    "verbs": ["create", "get", "list", "watch", "delete"],
}


def secret(name, **data):
    return manifest("v1", "Secret", name, stringData=data)


def from_secret(variable, name, key, **more):
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": name, "key": key, **more}}}


def mounted(source):
    main = {"name": "main", "volumeMounts": [{"name": "v", "mountPath": "/v"}]}
    return {"volumes": [{"name": "v", **source}], "containers": [main]}


async def dependencies_of(runner, run):
    history = await runner.events(run.run_id)
    return {e.node_id: e.dependencies for e in history if e.type == "NodeSucceeded"}


@pytest.fixture
async def backend(start):
    await start("compiler", "scheduler", "retry")
    return (await start("executor"))._backend


async def test_a_result_records_what_it_had_and_each_change_is_seen(backend, runner, cluster):
    image = cluster.tag(PYTHON)
    await cluster.apply(
        secret("db", dsn="first-dsn", unused="first"),
        secret("all", a="first-a"),
        manifest("v1", "ConfigMap", "settings", data={"rate": "1", "unused": "1"}),
    )
    rate = {"configMap": {"name": "settings", "items": [{"key": "rate", "path": "rate"}]}}
    pod = mounted({"projected": {"sources": [rate]}})
    pod["initContainers"] = [{"name": "first", "image": "python:3.11", "command": ["true"]}]
    in_job = {
        "image": image,
        "envFrom": [{"secretRef": {"name": "all"}}],
        "env": [from_secret("LATER", "later", "k", optional=True)],
    }
    task = {
        "image": image,
        "script": 'echo 1 > "$REFLOAT_OUTPUTS/n"',
        "env": {"DSN": {"secret": "db", "key": "dsn"}},
        "outputs": {"n": "int"},
        "pod": pod,
    }
    run = await runner.run(
        {"tasks": {"task": task, "job": {"resource": job("true", container=in_job)}}}
    )
    recorded = await dependencies_of(runner, run)
    shared = {("cluster", cluster.namespace), ("image", image)}
    assert {node: {(d.kind, d.name) for d in found} for node, found in recorded.items()} == {
        "task": shared | {("image", "python:3.11"), ("secret", "db/dsn"), ("config map", "settings/rate")},
        "job": shared | {("secret", "all"), ("secret", "later/k")},
    }  # fmt: skip
    everything = [*recorded["task"], *recorded["job"]]

    async def changed(lookup_scope):
        now = await asyncio.gather(*(backend.digest_of(each, lookup_scope) for each in everything))
        assert None not in now
        return {
            each.name for each, digest in zip(everything, now, strict=True) if digest != each.digest
        }

    await cluster.apply(
        secret("db", dsn="first-dsn", unused="second"),
        manifest("v1", "ConfigMap", "settings", data={"rate": "1", "unused": "2"}),
    )
    assert await changed("one") == set()
    cluster.tag(BUSYBOX)
    await cluster.apply(
        secret("db", dsn="second-dsn"),
        secret("all", a="first-a", b="new"),
        secret("later", k="here"),
        manifest("v1", "ConfigMap", "settings", data={"rate": "2"}),
    )
    sources = {"db/dsn", "all", "later/k", "settings/rate"}
    assert await changed("one") == sources
    assert await changed("two") == sources | {image}
    await cluster.wait_until_empty()
    events = await asyncio.to_thread(cluster.get, "events")
    probes = {e["involvedObject"]["name"] for e in events if "probe" in e["involvedObject"]["name"]}
    assert len(probes) == 4, "one for each of the two images in each of the two lookup scopes"


async def test_a_probe_is_admitted_where_its_task_was_and_always_removed(backend, runner, cluster):
    await cluster.restrict()
    least = {"type": "Container", "min": {"memory": "100Mi"}, "default": {"memory": "100Mi"}}
    await cluster.apply(manifest("v1", "LimitRange", "r", spec={"limits": [least]}))
    await cluster.quota(limits_memory="1Gi")
    pod = {"containers": [{"name": "main", "securityContext": RESTRICTED}]}
    task = {"image": "python:3.11", "command": ["true"], "pod": pod}
    run = await runner.run({"tasks": {"t": task}})
    [image] = [d for d in (await dependencies_of(runner, run))["t"] if d.kind == "image"]
    assert await backend.digest_of(image, "now") == image.digest
    await check_an_absent_image_has_no_digest(backend, image)
    await check_a_pinned_image_needs_no_probe(backend)
    await cluster.wait_until_empty()
    await check_a_waiting_probe_is_removed_only_at_shutdown(backend, runner, cluster, image)


async def check_a_pinned_image_needs_no_probe(backend):
    pinned = Dependency(kind="image", name=f"absent@sha256:{'0' * 64}")
    assert await backend.digest_of(pinned, "now") == f"sha256:{'0' * 64}"


async def check_an_absent_image_has_no_digest(backend, image):
    never = image.where.replace("IfNotPresent", "Never")
    assert (
        await backend.digest_of(Dependency(kind="image", name="absent:1", where=never), "") is None
    )


async def check_a_waiting_probe_is_removed_only_at_shutdown(backend, runner, cluster, image):
    """No cluster node matches this probe, so it waits. The sweeper must leave it alone."""
    nowhere = json.loads(image.where.replace("IfNotPresent", "Never"))
    nowhere["spec"]["nodeSelector"] = {"pool": "none"}
    waiting = image.model_copy(update={"where": json.dumps(nowhere)})
    asking = asyncio.create_task(backend.digest_of(waiting, "now"))
    await cluster.only("pods")
    await Sweeper(backend._cluster, runner.client._bus).sweep()
    assert len(await cluster.pods()) == 1
    await backend._resolver.close()
    await asyncio.wait([asking])
    assert await cluster.pods() == []


async def test_the_registry_is_asked_when_the_tasks_nodes_are_gone(backend, cluster, tmp_path):
    port = free_port()
    # Without -P, the modules beside the script would hide the standard library's, such as `http`.
    cluster.on_node(sys.executable, "-P", registry.__file__, tmp_path, port)
    place = {
        "spec": {"nodeSelector": {"pool": "scaled-to-zero"}},
        "container": {"imagePullPolicy": "IfNotPresent"},
    }
    image = Dependency(kind="image", name=f"localhost:{port}/fit:1", where=json.dumps(place))
    for version in ("first", "second"):
        pushed = registry.push(tmp_path, "fit", "1", f"{cluster.namespace} {version}")
        assert await backend.digest_of(image, version) == pushed
    assert await cluster.pods() == []


async def test_secrets_are_hidden_in_logs_but_not_from_the_metrics(refloat, cluster):
    refloat.configure(allow={"kinds": ["default", "Secret"]})
    await cluster.apply(secret("db", pin="1234", pem="first line\nsecond line"))
    in_pieces = 'printf "pin 12"; sleep 0.5; echo 34; echo loss=0.12345'
    env = [from_secret("PEM", "db", "pem")]
    made = manifest("v1", "Secret", "made", data={"k": base64.b64encode(b"own-value").decode()})
    search = {"space": {"x": [1]}, "minimize": "loss", "trials": 1}
    tasks = {
        "file": {"command": ["cat", "/v/pem"], "pod": mounted({"secret": {"secretName": "db"}})},
        "trial": {"script": in_pieces, "env": {"P": {"secret": "db", "key": "pin"}}, "search": search},
        "job": {"resource": job('echo "a $PEM b"', container={"env": env}, completions=2)},
        "made": {"resource": made},
    }  # fmt: skip
    run = await refloat.run({"defaults": {"image": "python:3.11"}, "tasks": tasks})
    assert run.state == "succeeded", run.cause
    assert await refloat.log(run, "file") == "***"
    assert await refloat.log(run, "trial[0]") == "pin ***\nloss=0.***5\n"
    assert run.node("trial").outputs["best"]["metrics"] == {"loss": 0.12345}
    lines = (await refloat.log(run, "job")).splitlines()
    assert [line.partition("/")[2] for line in lines] == ["work] a *** b"] * 2
    stored = [
        json.loads(path.read_text()) for path in refloat.folder.glob("home/store/**/manifest")
    ]
    assert [each["data"] for each in stored if each["kind"] == "Secret"] == [{"k": "***"}]


async def test_without_the_right_to_read_a_secret_nothing_that_could_hold_it_is_kept(
    start, runner, cluster, tmp_path, monkeypatch
):
    await cluster.apply(secret("db", dsn="hunter2"))
    token = await cluster.account_token(POD_RIGHTS)
    monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig_via(tmp_path, token=token))
    await start()
    task = {"image": "python:3.11", "env": {"DSN": {"secret": "db", "key": "dsn"}}}
    leaks = """echo '{"fatal": true, "message": "'$DSN'"}' | tee $REFLOAT_FAILURE; exit 1"""
    good = {**task, "script": "echo $DSN"}
    search = good | {"search": {"space": {"x": [1]}, "minimize": "loss", "trials": 1}}
    run = await runner.run({"tasks": {"good": good, "bad": {**task, "script": leaks}, "s": search}})
    assert verdicts(run.node("s[0]")) == [("user", "metric-missing")]
    assert verdicts(run.node("bad")) == [("fatal", "declared-fatal")]
    logs = [await runner.log(run, node) for node in ("good", "bad")]
    for text in (*logs, run.node("bad").reason):
        assert "`get` on secrets" in text
        assert "hunter2" not in text
    assert "hunter2" not in repr(await runner.events(run.run_id))
    known = {d.kind: bool(d.digest) for d in (await dependencies_of(runner, run))["good"]}
    assert known == {"cluster": True, "image": True, "secret": False}


async def test_an_adopted_pods_log_is_masked_or_withheld(start, runner, cluster):
    await cluster.apply(secret("same", k="hunter2"), secret("rotated", k="hunter3"))
    await start("compiler", "scheduler", "retry")
    first = await start("executor")
    script = "echo $K holding; sleep 2; echo later; until [ -e /tmp/gate ]; do sleep 0.1; done"
    script += "; echo $K again"
    tasks = {n: {"script": script, "env": {"K": {"secret": n, "key": "k"}}} for n in ("same", "rotated")}  # fmt: skip
    run_id = await runner.submit({"defaults": {"image": "python:3.11"}, "tasks": tasks})
    # Kubernetes gives times in whole seconds, so the rotation must come a little after the start.
    for name in tasks:
        await runner.printed(run_id, name, "later")
    await first.__aexit__(None, None, None)
    await cluster.apply(secret("rotated", k="another"))
    for name in tasks:
        await cluster.do("exec", await cluster.pod_of(name), "--", "touch", "/tmp/gate")
    await start("executor")
    run = await runner.wait(run_id)
    assert await runner.log(run, "same") == "*** holding\nlater\n*** again\n"
    rotated = await runner.log(run, "rotated")
    assert "refloat: this log is withheld: the secret" in rotated and "hunter3" not in rotated
    recorded = await dependencies_of(runner, run)
    assert [d.name for found in recorded.values() for d in found if not d.digest] == ["rotated/k"]
