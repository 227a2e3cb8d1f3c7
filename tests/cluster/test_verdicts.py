"""Failures of pods, provoked on a real cluster."""

import json
import sys

import pytest

from tests.support.kubernetes import job
from tests.support.nats import free_port
from tests.support.pipelines import verdicts
from tests.support.waiting import eventually

pytestmark = pytest.mark.cluster

TRUE = {"command": ["true"]}
FIRST_ATTEMPT_WAITS = (
    'if [ "$REFLOAT_ATTEMPT" = 1 ]; then trap "exit $CODE" TERM; echo holding; sleep 600 & wait; fi'
)


def pipeline(**tasks):
    return {"defaults": {"image": "python:3.11"}, "tasks": tasks}


def secret_volume(name):
    mount = {"name": "main", "volumeMounts": [{"name": "v", "mountPath": "/v"}]}
    return {"volumes": [{"name": "v", "secret": {"secretName": name}}], "containers": [mount]}


@pytest.mark.own_pod
async def test_what_can_never_start(refloat, cluster, tmp_path):
    short = [
        "image-not-found",
        "registry-unavailable",
        "config-missing",
        "volume-source-missing",
        "claim-missing",
    ]
    refloat.configure(grace=dict.fromkeys(short, 2))
    port = free_port()
    (tmp_path / "empty").mkdir()
    cluster.on_node(
        sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", tmp_path / "empty", port
    )
    run = await refloat.run(
        pipeline(
            first=TRUE,  # Gives the registry time to start.
            # Only a name that looks like an operator's placeholder gets past the compiler.
            misnamed={"resource": job("true", container={"image": "{{Image}}"}), "retry": 50},
            unpushed={**TRUE, "image": f"localhost:{port}/absent:1", "retry": 50, "after": "first"},
            down={**TRUE, "image": "localhost:1/absent:1", "retry": {"system_limit": 1}},
            unloaded={
                **TRUE,
                "image": "absent:1",
                "pod": {"containers": [{"name": "main", "imagePullPolicy": "Never"}]},
            },
            by_env={**TRUE, "env": {"A": {"secret": "absent", "key": "k"}}, "retry": 50},
            by_volume={**TRUE, "pod": secret_volume("absent"), "retry": 50},
            claim={
                **TRUE,
                "pod": {
                    "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "absent"}}]
                },
            },
            root={**TRUE, "pod": {"securityContext": {"runAsNonRoot": True}}},
        )
    )
    assert {node.id: verdicts(node) for node in run.nodes} == {
        "first": [None],
        "misnamed": [("fatal", "image-name-invalid")],
        "unpushed": [("fatal", "image-not-found")],
        "down": [("system", "registry-unavailable")] * 2,
        "unloaded": [("fatal", "image-never-pulled")],
        "by_env": [("fatal", "config-missing")],
        "by_volume": [("fatal", "volume-source-missing")],
        "claim": [("fatal", "claim-missing")],
        "root": [("fatal", "must-not-be-root")],
    }
    assert 'secret "absent" not found' in run.node("by_volume").reason
    # Only the pod that ended by itself may outlast the run's end.
    left = [pod["metadata"].get("annotations", {}) for pod in await cluster.pods()]
    assert {notes.get("refloat/node-id") for notes in left} <= {"first"}
    await cluster.wait_until_empty()


async def test_what_is_missing_for_a_while_costs_nothing(refloat, cluster):
    run_id = await refloat.submit(
        pipeline(
            by_env={"script": 'test "$A" = v', "env": {"A": {"secret": "late", "key": "k"}}},
            by_volume={"command": ["cat", "/v/k"], "pod": secret_volume("late")},
            gpu={**TRUE, "resources": {f"{cluster.namespace}.example.com/gpu": 1}},
        )
    )
    for rule in ("config-missing", "volume-source-missing", "unschedulable"):
        await refloat.until(run_id, "FailureJudged", verdict="wait", rule=rule)
    waiting = (await refloat.client.get(run_id)).node("gpu")
    assert (waiting.state, waiting.wait.rule) == ("waiting", "unschedulable")
    assert "gpu" in waiting.reason
    await cluster.do("create", "secret", "generic", "late", "--from-literal=k=v")
    node = (await cluster.only("nodes"))["metadata"]["name"]
    await cluster.set_status(
        "node", node, {"capacity": {f"{cluster.namespace}.example.com/gpu": "1"}}
    )
    run = await refloat.wait(run_id)
    assert [verdicts(node) for node in run.nodes] == [[None]] * 3


async def test_what_goes_wrong_while_it_runs(refloat, cluster):
    eat = ["python3", "-c", "b'x' * (100 << 20)"]
    growing = {"command": eat, "resources": {"memory": "40Mi"}}
    sidecar = {"name": "proxy", "image": "python:3.11", "command": ["sleep", "600"]}
    run = await refloat.run(
        pipeline(
            grows={
                **growing,
                "retry": {"limit": 5, "backoff": 0, "memory": {"factor": 2, "max": "1Gi"}},
            },
            capped={**growing, "retry": {"limit": 5, "backoff": 0, "memory": {"max": "50Mi"}}},
            job={
                "resource": job(
                    "", container={"command": eat, "resources": {"limits": {"memory": "40Mi"}}}
                ),
                "retry": {"limit": 1, "backoff": 0, "memory": {"factor": 8, "max": "1Gi"}},
            },
            declares={
                "script": """echo '{"fatal": true, "message": "no rows"}' > "$REFLOAT_FAILURE"; exit 1""",
                "retry": 9,
            },
            sidecar={
                "script": 'echo 1 > "$REFLOAT_OUTPUTS/n"',
                "outputs": {"n": "int"},
                "pod": {"containers": [sidecar]},
            },
            deadline={
                "script": "trap 'exit 1' TERM; sleep 600 & wait",
                "pod": {"activeDeadlineSeconds": 2},
            },
        )
    )
    out_of_memory = ("user", "out-of-memory")
    assert {node.id: verdicts(node) for node in run.nodes} == {
        "grows": [out_of_memory, out_of_memory, None],
        "capped": [out_of_memory, ("fatal", "memory-at-cap")],
        "job": [out_of_memory, None],
        "declares": [("fatal", "declared-fatal")],
        "sidecar": [None],
        "deadline": [("user", "pod-deadline")],
    }
    second = run.node("grows").attempts[1]
    assert second.facts.resources.requests == second.facts.resources.limits == {"memory": "80Mi"}
    assert second.failure.message == "ran out of memory at 80Mi; the next attempt gets 160Mi"
    assert run.node("declares").reason == "exited with code 1: no rows"
    await cluster.wait_until_empty()


@pytest.mark.own_pod
async def test_a_pod_that_is_taken_away_costs_the_user_nothing(refloat, cluster):
    spot = {"tolerations": [{"key": "spot", "operator": "Exists"}]}
    refloat.configure(spot=spot)
    saves = """
        cd "$REFLOAT_OUTPUTS"; [ "$REFLOAT_ATTEMPT" = 1 ] || exec echo whole > model
        trap 'sleep 3; echo half > model; exit 0' TERM; echo holding; sleep 600 & wait
        """
    run_id = await refloat.submit(
        pipeline(
            evicted={"script": FIRST_ATTEMPT_WAITS, "env": {"CODE": 143}},
            deleted={"script": FIRST_ATTEMPT_WAITS, "env": {"CODE": 1}},
            polite={"script": FIRST_ATTEMPT_WAITS, "env": {"CODE": 0}},
            saves={"script": saves, "outputs": {"model": "str"}},
            spot={"script": "echo holding; trap 'exit 1' TERM; until [ -e /tmp/gate ]; do sleep 0.1; done",
                  "interruptible": True, "retry": {"system_limit": 1}},
        )
    )  # fmt: skip
    for node in ("evicted", "deleted", "polite", "saves", "spot"):
        await refloat.printed(run_id, node, "holding")
        pod = await cluster.pod_of(node)
        first = await cluster.do("get", "pod", pod, "-o", "json")
        if node == "deleted":
            await cluster.do("delete", "pod", pod, "--wait=false")
        else:
            await cluster.evict(pod)
    # `pod` and `first` are those of "spot", whose last system retry must avoid spot hosts.
    await refloat.until(run_id, "NodeStarted", node_id="spot", attempt=2)
    last = json.loads(await cluster.do("get", "pod", pod[:-1] + "2", "-o", "json"))["spec"]
    assert spot["tolerations"][0] in json.loads(first)["spec"]["tolerations"]
    assert spot["tolerations"][0] not in last["tolerations"]
    assert list(last["affinity"]["nodeAffinity"]) == [
        "preferredDuringSchedulingIgnoredDuringExecution"
    ]
    await cluster.do("exec", pod[:-1] + "2", "--", "touch", "/tmp/gate")
    run = await refloat.wait(run_id)
    assert {node.id: verdicts(node) for node in run.nodes} == {
        "evicted": [("system", "disrupted"), None],
        "deleted": [("system", "deleted"), None],
        "polite": [("system", "disrupted"), None],
        "saves": [("system", "disrupted"), None],
        "spot": [("system", "disrupted"), None],
    }
    assert run.node("saves").outputs == {"model": "whole"}


async def test_a_checkpoint_outlives_an_eviction_a_failure_and_a_cancel(refloat, cluster):
    script = """
        cd "$REFLOAT_CHECKPOINT"; cat log || true
        [ $REFLOAT_ATTEMPT = 1 ] && ln -s gone latest && touch -d 2001-02-03 old
        [ "$(readlink latest) $(date -r old +%Y)" = "gone 2001" ] || exit 127
        trap 'echo "stopped $REFLOAT_ATTEMPT" >> log; exit 0' TERM
        echo "began $REFLOAT_ATTEMPT" >> log
        case $REFLOAT_ATTEMPT in 2) exit 1;; 4) exit 0;; esac
        echo "holding $REFLOAT_ATTEMPT"; sleep 600 & wait
        """
    task = {"script": script, "checkpoint": {"every": "1h"}, "retry": {"limit": 1, "backoff": 0}}
    run_id = await refloat.submit(pipeline(t=task))
    await refloat.printed(run_id, "t", "holding 1")
    await cluster.evict(await cluster.pod_of("t"))
    await refloat.printed(run_id, "t", "holding 3")
    await refloat.client.cancel(run_id)
    await refloat.wait(run_id)
    await refloat.client.retry(run_id)
    run = await refloat.wait(run_id)
    assert verdicts(run.node("t")) == [("system", "disrupted"), ("user", "exit-code"), None, None]
    assert await refloat.log(run, "t") == "began 1\nstopped 1\nbegan 2\nbegan 3\nstopped 3\n"


async def test_a_pod_that_is_killed_outright_goes_on_from_its_last_interval(
    refloat, cluster, tmp_path
):
    script = 'cd "$REFLOAT_CHECKPOINT"; cat step && exit; echo 41 > step; sleep 600'
    run_id = await refloat.submit(pipeline(t={"script": script, "checkpoint": {"every": 0.5}}))
    await eventually(lambda: list((tmp_path / "home/store").glob("**/checkpoints/*/*/step")))
    await cluster.do("delete", "pod", await cluster.pod_of("t"), "--force", "--grace-period=0")
    run = await refloat.wait(run_id)
    assert verdicts(run.node("t")) == [("system", "deleted"), None]
    assert await refloat.log(run, "t") == "41\n"
