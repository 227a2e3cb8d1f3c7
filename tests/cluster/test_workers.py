"""`reuse` for pods: attempts run in workers, and nothing else may change."""

import asyncio
import json
import os
import signal
from urllib.parse import urlsplit

import pytest
import yaml

from tests.support.kubernetes import manifest
from tests.support.pipelines import verdicts
from tests.support.proxies import TcpProxy
from tests.support.steps import Codebase

pytestmark = pytest.mark.cluster

WHERE = 'hostname > "$REFLOAT_OUTPUTS/pod"'
HELD = (
    "echo once >> /tmp/starts; seq 3; until [ -e /tmp/gate ]; do sleep 0.1; done; cat /tmp/starts"
)


def pipeline(reuse=True, **tasks):
    return {"defaults": {"image": "python:3.11", "reuse": reuse}, "tasks": tasks}


def telling(script="", **fields):
    return fields | {
        "script": f"{script}\n{WHERE}",
        "outputs": {"pod": "str"} | fields.get("outputs", {}),
    }


async def the_worker(cluster):
    return (await cluster.only("pods"))["metadata"]["name"]


async def test_a_chain_shares_one_pod_and_nothing_in_it(refloat, cluster):
    places = "/tmp/left ~/left /left /dev/shm/left /usr/local/bin/left $REFLOAT_OUTPUTS/left"
    leaves = (
        f"touch {places}; setsid sleep 600 & head -c 3000000 /dev/zero > $REFLOAT_OUTPUTS/large"
    )
    looks = f'for each in {places}; do test ! -e $each; done; test -z "$LEFT"; ! pidof sleep >&2 || exit'
    tasks = {
        "leaves": telling(leaves, env={"LEFT": "1"}, outputs={"large": "path"}),
        "looks": telling(
            f'{looks}; echo "$TEXT"; wc -c < "$LARGE"',
            env={"LARGE": "${{ tasks.leaves.outputs.large }}", "TEXT": "$(HOME) $$"},
        ),
        "spoils": telling("echo >> /etc/passwd", after="looks"),
        "closes": telling("chmod 700 /tmp", after="spoils"),
        "last": telling(after="closes"),
    }
    run = await refloat.run(pipeline({"idle": "1d"}, **tasks))
    assert run.state == "succeeded", run.cause
    pods = [run.node(name).outputs["pod"] for name in tasks]
    assert pods[0] == pods[1] == pods[2] != pods[3] != pods[4]
    assert await refloat.log(run, "looks") == "$(HOME) $$\n3000000\n"
    assert "changed /etc/passwd" in run.notes[0].message
    await cluster.wait_until_empty()


TRIAL = r"""
import os, struct, sys, time
for folder in ("/refloat/scratch", "/refloat/scratch/server"):
    open(f"{folder}/left", "x")

# The same size and time make Python trust bytecode, whatever the source says.
sys.path.insert(0, folder := os.path.dirname(os.__file__) + "/site-packages")
open(f"{folder}/conf.py", "w").write(f"LOSS = {sys.argv[1]}")
os.utime(f"{folder}/conf.py", (1, 1))
from conf import LOSS

os.mkdir(events := os.environ["REFLOAT_OUTPUTS"] + "/events")
value = b"\x0a\x0b\x0a\x04loss\x15" + struct.pack("<f", LOSS)
event = b"\x09" + struct.pack("<d", time.time()) + b"\x2a\x0d" + value
with open(f"{events}/events.out.tfevents.{time.time()}", "wb") as stream:
    stream.write(struct.pack("<Q", len(event)) + bytes(4) + event + bytes(4))
print(os.uname().nodename)
"""


async def test_a_trial_gets_neither_the_metrics_nor_the_bytecode_of_the_one_before(refloat):
    search = {"space": {"x": [1, 5, 9]}, "algorithm": "grid", "minimize": "loss"}
    search |= {"metrics": {"loss": "min"}, "collect": {"tensorboard": "events"}}
    command = ["python3", "-c", TRIAL, "${{ item.x }}"]
    run = await refloat.run(pipeline(t={"search": search, "parallelism": 1, "command": command}))
    assert run.state == "succeeded", run.cause
    trials = [run.node(f"t[{n}]").trial for n in range(3)]
    assert [each.metrics["loss"] for each in trials] == [1, 5, 9]
    assert len({await refloat.log(run, f"t[{n}]") for n in range(3)}) == 1


async def test_each_task_has_its_own_number_of_workers(refloat):
    each = {"script": "echo holding; sleep 600", "for_each": [1, 2], "after": "first"}
    run_id = await refloat.submit(
        pipeline(first={"script": "true", "reuse": {"workers": 1}}, each=each)
    )
    for node in ("each[0]", "each[1]"):
        await refloat.printed(run_id, node, "holding")
    await refloat.client.cancel(run_id)
    assert (await refloat.wait(run_id)).state == "cancelled"


async def test_without_its_helper_a_worker_gives_way_to_a_pod(start, runner):
    await start(helper_image="Not/Valid")
    run = await runner.run(pipeline(t={"command": ["true"]}))
    assert verdicts(run.node("t")) == [None]
    assert "the helper's image does not start" in run.notes[0].message


async def test_failures_get_the_verdicts_of_pods(refloat):
    grows = {"limit": 1, "backoff": 0, "memory": {"factor": 4, "max": "1Gi"}}
    tasks = {
        "exits": {"script": "echo last; echo half > $REFLOAT_OUTPUTS/a; exit 3", "outputs": {"a": "path"}},
        "declares": {"script": """echo '{"fatal": true, "message": "no"}' > $REFLOAT_FAILURE; exit 1"""},
        "absent": {"command": ["no-such-program"]},
        "forgets": {"command": ["true"], "outputs": {"n": "int"}},
        "slow": {"command": ["sleep", "600"], "timeout": "1s"},
        "grows": {
            "command": ["python3", "-c", "x = b'x' * 150_000_000"],
            "resources": {"memory": "80Mi"},
            "retry": grows,
        },
    }  # fmt: skip
    warm, cold = [await refloat.run(pipeline(each, **tasks)) for each in ({"workers": 1}, False)]
    assert [verdicts(each) for each in warm.nodes] == [verdicts(each) for each in cold.nodes]
    assert verdicts(warm.node("grows")) == [("user", "out-of-memory"), None]
    for name in ("exits", "declares", "forgets", "grows"):
        messages = {run.node(name).attempts[0].failure.message for run in (warm, cold)}
        assert len(messages) == 1
    assert warm.node("exits").attempts[0].outputs == cold.node("exits").attempts[0].outputs != {}


async def test_what_no_worker_can_run_gets_a_pod_and_the_run_says_so(refloat):
    sidecar = {"name": "beside", "image": "busybox", "command": ["sleep", "600"]}
    local = {"containers": [{"name": "main", "imagePullPolicy": "Never"}]}
    run = await refloat.run(
        pipeline(
            bare={"image": "busybox", "command": ["true"], "pod": local, "for_each": [1, 2]},
            beside={"command": ["true"], "pod": {"containers": [sidecar | {"imagePullPolicy": "Never"}]}},
        )
    )  # fmt: skip
    assert run.state == "succeeded", run.cause
    notes = sorted(each.message for each in run.notes)
    assert ["other containers" in notes[0], "busybox, in which no python3" in notes[1]] == [
        True
    ] * 2


async def test_an_executor_that_may_no_longer_exec_makes_pods(
    proxy, start, runner, cluster, tmp_path
):
    rights = {"apiGroups": [""], "resources": ["pods", "pods/log", "events"], "verbs": ["*"]}
    token = await cluster.account_token(rights, rights | {"resources": ["pods/exec"]})
    cluster.kubeconfig_via(tmp_path, f"https://127.0.0.1:{proxy.port}", token)
    await start()
    script = """[ "$REFLOAT_ATTEMPT" = 2 ] || { trap exit TERM; echo holding; sleep 600 & wait; }"""
    run_id = await runner.submit(pipeline(t={"script": script}))
    await runner.printed(run_id, "t", "holding")
    await cluster.account_token(rights)
    proxy.cut()
    proxy.is_cut = False
    run = await runner.wait(run_id)
    assert verdicts(run.node("t")) == [("system", "relay-failed"), None]
    assert "403" in run.node("t").attempts[0].failure.message
    assert "may not use pods/exec" in run.notes[0].message


async def test_a_changed_secret_gets_a_new_worker(refloat, cluster):
    async def keep(value):
        await cluster.apply(manifest("v1", "Secret", "keys", stringData={"token": value}))

    await keep("first-value")
    tells = telling("echo $TOKEN ${#TOKEN}", env={"TOKEN": {"secret": "keys", "key": "token"}})
    tasks = {"a": tells, "b": tells | {"after": "a"}, "gate": {"after": "b", "approval": {}}}
    run_id = await refloat.submit(pipeline(**tasks, c=tells | {"after": "gate"}))
    await refloat.until(run_id, "GateReached")
    await keep("the-second-value")
    await refloat.client.approve(run_id, "gate")
    run = await refloat.wait(run_id)
    a, b, c = (run.node(name).outputs["pod"] for name in "abc")
    assert a == b != c
    assert [await refloat.log(run, name) for name in "bc"] == ["*** 11\n", "*** 16\n"]


async def test_an_attempt_is_adopted_with_its_whole_log(start, runner, cluster, cli, nats):
    await start("compiler", "scheduler", "retry")
    executor = cli.start("serve", "executor", REFLOAT_NATS_URL=nats.url)
    run_id = await runner.submit(pipeline({"workers": 1}, t=telling(HELD), queued=telling()))
    await runner.printed(run_id, "t", "3")
    await asyncio.to_thread(executor.signal(signal.SIGKILL).process.wait)
    await cluster.do("exec", await the_worker(cluster), "--", "touch", "/tmp/gate")
    await start("executor")
    run = await runner.wait(run_id)
    assert [verdicts(each) for each in run.nodes] == [[None], [None]]
    assert await runner.log(run, "t") == "1\n2\n3\nonce\n"


@pytest.fixture
async def proxy(cluster, tmp_path, monkeypatch):
    """Executors that start after this reach the cluster through it."""
    with open(cluster.kubeconfig) as stream:  # noqa: PTH123
        server = urlsplit(yaml.safe_load(stream)["clusters"][0]["cluster"]["server"])
    async with TcpProxy(server.hostname, server.port) as proxy:
        through = cluster.kubeconfig_via(tmp_path, f"https://127.0.0.1:{proxy.port}")
        monkeypatch.setenv("KUBECONFIG", str(through))
        yield proxy


async def test_an_attempt_goes_on_when_its_stream_is_cut(proxy, refloat, cluster):
    run_id = await refloat.submit(pipeline(t=telling(HELD)))
    await refloat.printed(run_id, "t", "3")
    proxy.cut()
    await cluster.do("exec", await the_worker(cluster), "--", "touch", "/tmp/gate")
    proxy.is_cut = False
    run = await refloat.wait(run_id)
    assert (verdicts(run.node("t")), await refloat.log(run, "t")) == ([None], "1\n2\n3\nonce\n")


async def test_the_helper_sends_the_log_of_an_agent_that_has_ended(proxy, refloat, cluster):
    script = """
    [ "$REFLOAT_ATTEMPT" = 1 ] || exit 0
    trap 'seq 2500000; exit 1' TERM
    echo holding; sleep 600 & wait
    """
    run_id = await refloat.submit(pipeline(t={"script": script, "checkpoint": True}))
    await refloat.printed(run_id, "t", "holding")
    proxy.cut()
    await cluster.evict(pod := await the_worker(cluster))
    await cluster.do("logs", "--follow", pod)  # It ends with the agent's container.
    proxy.is_cut = False
    run = await refloat.wait(run_id)
    assert verdicts(run.node("t")) == [("system", "disrupted"), None]
    is_whole = (await refloat.log(run, "t", 1)).split() == ["holding", *map(str, range(1, 2500001))]
    assert is_whole


async def test_an_eviction_is_no_success_and_keeps_the_checkpoint(proxy, refloat, cluster):
    """The stream is cut too, as when a drain also moves a proxy before the API server."""
    script = """
    [ "$REFLOAT_ATTEMPT" = 1 ] || { cat "$REFLOAT_CHECKPOINT/step"; exit; }
    save() { echo 7 > "$REFLOAT_CHECKPOINT/step"; echo saved; }
    trap 'echo asked; sleep 4; save; exit 0' TERM
    echo holding; sleep 600 & wait
    """
    run_id = await refloat.submit(pipeline(t={"script": script, "checkpoint": True}))
    await refloat.printed(run_id, "t", "holding")
    await cluster.evict(await the_worker(cluster))
    await refloat.printed(run_id, "t", "asked")
    proxy.cut()
    proxy.is_cut = False
    run = await refloat.wait(run_id)
    assert verdicts(run.node("t")) == [("system", "disrupted"), None]
    assert [await refloat.log(run, "t", n) for n in (1, 2)] == ["holding\nasked\nsaved\n", "7\n"]


async def test_steps_install_their_packages_once_and_are_forked(refloat, tmp_path):
    codebase = Codebase(tmp_path)
    codebase.put_wheel("wheels")
    file = codebase.write("""
        offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/refloat/work/codebase/wheels"}

        @refloat.task(env=offline, packages=["tiny"], pod={"securityContext": {"runAsUser": 1234}})
        def step(folder, before):
            import tiny
            return [*before, tiny.SIZE, os.getppid() != 1]

        @refloat.pipeline
        def train():
            return step("wheels", step("wheels", []))
    """)
    refloat.configure(defaults={"image": os.environ["TRAINING_IMAGE"]})
    run = await refloat.run(file, reuse=True)
    assert run.outputs == {"result": [7, True] * 2}, run.cause
    assert ["tiny" in await refloat.log(run, each) for each in ("step", "step-2")] == [True, False]


async def test_a_failed_install_is_made_again_and_a_volume_is_left_alone(
    refloat, cluster, tmp_path
):
    Codebase(tmp_path).put("train.py", "def step(): ...")
    volume = {
        "name": "kept",
        "hostPath": {"path": f"/var/lib/{cluster.namespace}", "type": "DirectoryOrCreate"},
    }
    main = {"name": "main", "volumeMounts": [{"name": "kept", "mountPath": "/tmp/kept"}]}
    pod = {"volumes": [volume], "containers": [main]}
    installs = {"call": "train:step", "packages": ["absent"], "env": {"PIP_NO_INDEX": "1"}}
    source = pipeline(
        {"workers": 1},
        installs=installs | {"for_each": [1, 2]},
        writes=telling("touch /tmp/kept/data", pod=pod),
        reads=telling("test -e /tmp/kept/data", pod=pod, after="writes"),
    )
    run = await refloat.run(Codebase(tmp_path).put("pipeline.json", json.dumps(source)))
    assert [verdicts(run.node(f"installs[{n}]")) for n in (0, 1)] == [
        [("fatal", "package-install-failed")]
    ] * 2
    assert run.node("reads").outputs == run.node("writes").outputs != {}


async def test_an_idle_worker_gives_way_in_a_full_quota(refloat, cluster):
    await cluster.quota(pods="1")
    tasks = {"first": telling(), "then": telling(after="first", reuse=False)}
    assert (await refloat.run(pipeline({"idle": "1d"}, **tasks))).state == "succeeded"


async def test_a_worker_ends_when_it_has_been_idle(refloat, cluster):
    tasks = {"first": telling(), "gate": {"after": "first", "approval": {}}}
    await refloat.until(await refloat.submit(pipeline({"idle": "1s"}, **tasks)), "GateReached")
    await cluster.wait_until_empty()
