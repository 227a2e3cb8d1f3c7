"""The chart, installed on the test cluster."""

import base64
import json
import secrets
from functools import partial

import pytest

from refloat_cli.embedded.server_program import find_server
from tests.cluster import test_large_files
from tests.support import webhook
from tests.support.deploy import helm, required_setting
from tests.support.kfp import check_training, compile_training
from tests.support.kubernetes import NODE_IP, manifest
from tests.support.lockdown import assigned_users, limit_range, node_certificate
from tests.support.nats import free_port
from tests.support.pipelines import verdicts

pytestmark = [pytest.mark.docker, pytest.mark.cluster]
bucket = test_large_files.bucket

# Other tests share the node, and must find room on it.
SMALL = {"resources": {"requests": {"cpu": "1m"}}}


@pytest.fixture
def install(cluster, tmp_path):
    """Installs or upgrades the release `refloat`. Gives its notes."""
    # The chart's own pods must meet the strictest standard.
    level = "pod-security.kubernetes.io/enforce=restricted"

    def install(nats=None, **values):
        cluster.kubectl("label", "namespace", cluster.namespace, level)
        bundled = {
            "image": required_setting("NATS_IMAGE"),
            "volume": values.get("store", {}).get("volume", {}),
        }
        values |= {"nats": nats or {"bundled": bundled | SMALL}, "serviceDefaults": SMALL}
        options = ("--install", "--wait", "--timeout=4m", f"--namespace={cluster.namespace}")
        return helm(
            tmp_path, "upgrade", *options, "refloat", image=required_setting("IMAGE"), **values
        )

    yield install
    print(cluster.kubectl("get", "pods"))
    cluster.kubectl(
        "delete", "namespace", f"{cluster.namespace}-tasks", "--wait=false", "--ignore-not-found"
    )


@pytest.fixture
async def volumes(cluster):
    """Makes two volumes that belong to root, as a provisioner's would. Yields the chart's values."""
    name, folder = cluster.namespace, f"/var/lib/{cluster.namespace}"
    container = {
        "name": "mkdir",
        "image": "python:3.11",
        "command": ["mkdir", "/disk/0", "/disk/1"],
        "volumeMounts": [{"name": "disk", "mountPath": "/disk"}],
    }
    disk = {"name": "disk", "hostPath": {"path": folder, "type": "DirectoryOrCreate"}}
    spec = {"restartPolicy": "Never", "containers": [container], "volumes": [disk]}
    await cluster.apply(manifest("v1", "Pod", "mkdir", spec=spec))
    await cluster.do(
        "wait", "pod/mkdir", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=2m"
    )
    node = (await cluster.only("pods"))["spec"]["nodeName"]
    await cluster.do("delete", "pod/mkdir")
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
    for number in range(2):
        spec = {
            "storageClassName": name,
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            # Unlike a hostPath, it is given to the pod's fsGroup.
            "local": {"path": f"{folder}/{number}"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        }
        await cluster.apply(manifest("v1", "PersistentVolume", f"{name}-{number}", spec=spec))
    yield {"storageClass": name, "size": "1Gi"}
    await cluster.do("delete", "pv", f"{name}-0", f"{name}-1", "--wait=false")


def token_of(cluster):
    secret = json.loads(cluster.kubectl("get", "secret/refloat-nats", "-o", "json"))
    return base64.b64decode(secret["data"]["token"]).decode()


def in_executor(cluster, *args):
    return cluster.kubectl("exec", "deploy/refloat-executor", "--", *args)


async def check_a_task_gets_no_access_to_the_bus(cluster, runner):
    """Returns the service account that the task ran as."""
    run = await runner.run("""
        defaults: {image: "python:3.11"}
        tasks:
          looks:
            script: env; cp /var/run/secrets/kubernetes.io/serviceaccount/token "$REFLOAT_OUTPUTS"
            outputs: {token: str}
          asks:
            script: echo "$token"
            pod:
              containers:
                - {name: main, envFrom: [{secretRef: {name: refloat-nats, optional: true}}]}
        """)
    assert run.state == "succeeded", run
    printed = await runner.log(run, "looks")
    assert "REFLOAT_OUTPUTS=" in printed
    assert "NATS" not in printed and token_of(cluster) not in printed
    assert await runner.log(run, "asks") == "\n"
    claims = run.node("looks").outputs["token"].split(".")[1]
    account = json.loads(base64.urlsafe_b64decode(claims + "=="))["sub"]
    assert account == f"system:serviceaccount:{cluster.namespace}-tasks:default"
    return account


async def check_a_task_cannot_take_the_executors_account(runner):
    run = await runner.run("""
        tasks:
          t: {image: "python:3.11", script: "true", pod: {spec: {serviceAccountName: refloat-executor}}}
        """)
    assert run.state == "rejected"
    assert "may not use the service account" in run.problems[0].message


async def check_pod_security_is_enforced(runner):
    run = await runner.run("""
        tasks:
          t: {image: "python:3.11", script: "true", pod: {spec: {hostPID: true}}}
        """)
    assert run.state == "rejected"
    assert "PodSecurity" in run.problems[0].message


def check_the_executor_has_no_rights_in_its_own_namespace(cluster, account):
    rights = partial(cluster.kubectl, "auth", "can-i", "--list", "--as")
    executor = f"system:serviceaccount:{cluster.namespace}:refloat-executor"
    assert rights(executor) == rights(account), "it has no rights beside the bus's Secret"


def check_the_bus_syncs_each_write(cluster):
    settings = ("wget", "-qO-", "http://127.0.0.1:8222/jsz")
    jetstream = json.loads(cluster.kubectl("exec", "refloat-nats-0", "--", *settings))
    assert jetstream["config"]["sync_always"]


def check_the_service_reaches_the_dashboard(cluster):
    ip = cluster.kubectl("get", "service/refloat-gateway", "-o", "jsonpath={.spec.clusterIP}")
    page = f"import http.client as h; c = h.HTTPConnection('{ip}', 8642); c.request('GET', '/', headers={{'Host': 'refloat-gateway'}}); print(c.getresponse().read())"
    assert "<title>Refloat" in in_executor(cluster, "python3", "-c", page)


async def test_a_kfp_pipeline_runs_and_outlives_an_upgrade(cluster, install, volumes, tmp_path):
    notes = install(store={"volume": volumes})
    token = token_of(cluster)
    assert "gateway" in in_executor(cluster, "refloat", "doctor")
    check_the_bus_syncs_each_write(cluster)
    check_the_service_reaches_the_dashboard(cluster)
    async with cluster.connected(notes, tmp_path) as runner:
        training = await runner.submit(compile_training(tmp_path), {"rows": 50})
        account = await check_a_task_gets_no_access_to_the_bus(cluster, runner)
        await check_a_task_cannot_take_the_executors_account(runner)
        await check_pod_security_is_enforced(runner)
        check_the_executor_has_no_rights_in_its_own_namespace(cluster, account)
        run = await runner.client.wait(training)
        await check_training(runner, run)

    cluster.kubectl("delete", "pod/refloat-nats-0")
    rule = {"log": "uncorrectable", "verdict": "fatal", "name": "bad-gpu"}
    notes = install(store={"volume": volumes}, config={"rules": [rule]}, retention="30d")
    assert token_of(cluster) == token
    async with cluster.connected(notes, tmp_path) as runner:
        assert await runner.client.get(training) == run
        assert "dropped the connection" in await runner.log(run, "train", 1)
        failed = await runner.run(
            "tasks: {t: {image: 'python:3.11', script: 'echo uncorrectable; exit 1'}}"
        )
        assert verdicts(failed.node("t")) == [("fatal", "bad-gpu")]


async def test_the_chart_installs_in_a_locked_down_namespace(cluster, install, volumes, tmp_path):
    await limit_range(cluster, min={"memory": "64Mi"}, max={"cpu": "2", "memory": "2Gi"})
    await cluster.quota(limits_cpu="16", limits_memory="10Gi", requests_memory="2Gi")
    async with assigned_users(cluster, tmp_path, mesh=False):
        notes = install(userId=None, store={"volume": volumes}, tasks={"podSecurity": "restricted"})
        assert in_executor(cluster, "id", "-u") == f"{webhook.USER}\n"
        async with cluster.connected(notes, tmp_path) as runner:
            run = await runner.run("""
                tasks:
                  t: {image: "python:3.11", script: 'id -u > "$REFLOAT_OUTPUTS/o"', outputs: {o: path}}
                """)
            assert run.state == "succeeded", (run.problems, run.cause)
            output = await runner.client.download(run.run_id, "t", "o", tmp_path / "o")
            assert output.read_text() == "1000\n"


@pytest.fixture
def own_nats(cluster, tmp_path):
    """A server on the node that wants a token and a client certificate. Gives the chart's values."""
    certificate, key = node_certificate(tmp_path)
    token, port = secrets.token_hex(16), free_port()
    cluster.on_node(
        *(find_server(), "--jetstream"),
        *("--store_dir", tmp_path / "nats", "--addr", NODE_IP, "--port", port, "--auth", token),
        *("--tlsverify", "--tlscert", certificate, "--tlskey", key, "--tlscacert", certificate),
    )
    cluster.kubectl("create", "secret", "generic", "bus-token", f"--from-literal=token={token}")
    cluster.kubectl("create", "secret", "tls", "bus-tls", f"--cert={certificate}", f"--key={key}")
    return {
        "url": f"tls://{NODE_IP}:{port}",
        "token": {"secret": "bus-token"},
        "ca": {"secret": "bus-tls", "key": "tls.crt"},
        "clientCertificate": {"secret": "bus-tls"},
    }


def test_your_own_nats_and_a_bucket_with_two_executors(cluster, install, own_nats, bucket):
    install(
        nats=own_nats,
        store={"url": "s3://runs/chart", "secret": "store"},
        services={"executor": {"replicas": 2}},
    )
    assert cluster.get("statefulsets,persistentvolumeclaims") == []
    source = """
        defaults: {image: "python:3.11"}
        tasks:
          make: {script: echo 42 > "$REFLOAT_OUTPUTS/data", outputs: {data: path}}
          use: {command: [grep, "42", "${{ tasks.make.outputs.data }}"]}
        """
    script = 'printf %s "$0" > /tmp/pipeline.yaml && refloat run /tmp/pipeline.yaml --json'
    run = json.loads(in_executor(cluster, "sh", "-c", script, source))
    assert bucket.cat(run["nodes"][0]["outputs"]["data"]["uri"]) == b"42\n"
