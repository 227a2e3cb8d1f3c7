"""Experiments whose trials are pods, Workflows and other resources."""

import asyncio

import pytest
import yaml

from tests.support import crds, katib
from tests.support.argo import workflow
from tests.support.katib import choices, experiment, job, losses
from tests.support.kubernetes import manifest, owned_by
from tests.support.pipelines import verdicts
from tests.support.statuses import condition
from tests.support.waiting import TIMEOUT, eventually

pytestmark = pytest.mark.cluster

X = "${trialParameters.x}"
TWO_STEPS = """
    templates:
    - name: main
      steps:
      - - {name: train, template: train}
      - - name: benchmark
          template: benchmark
          arguments: {artifacts: [{name: model, from: "{{steps.train.outputs.artifacts.model}}"}]}
    - name: train
      container:
        image: python:3.11
        command:
        - sh
        - -c
        - until [ -e /tmp/gate ]; do sleep 0.1; done; echo "$0" > /tmp/model
        - ${trialParameters.x}
        resources: {limits: {nvidia.com/gpu: 1}}
      outputs: {artifacts: [{name: model, path: /tmp/model}]}
    - name: benchmark
      metadata: {labels: {role: benchmark}}
      inputs: {artifacts: [{name: model, path: /models/best}]}
      script:
        image: python:3.11
        command: [python3]
        source: |
          import os, time
          while not os.path.exists("/tmp/gate"):
              time.sleep(0.1)
          print(f"loss={(int(open('/models/best').read()) - 2) ** 2}")
"""
ARGO = {
    "primaryContainerName": "main",
    "primaryPodLabels": {"role": "benchmark"},
    "successCondition": 'status.[@this].#(phase=="Succeeded")#',
    "failureCondition": 'status.[@this].#(phase=="Failed")#',
}


def argo_experiment():
    x = {"name": "x", "parameterType": "int", "feasibleSpace": {"min": "1", "max": "3"}}
    return experiment(yaml.safe_load(workflow(TWO_STEPS)), x, template=ARGO)


async def test_a_trial_frees_the_one_gpu_for_the_next_while_it_benchmarks(start, runner, cluster):
    node = (await cluster.only("nodes"))["metadata"]["name"]
    await cluster.set_status("node", node, {"capacity": {"nvidia.com/gpu": "1"}})
    await start(argo="compiled")
    run_id = await runner.submit(argo_experiment())
    turn = asyncio.Lock()

    async def open_gate(node_id):
        pod = await cluster.pod_of(node_id)
        await cluster.do("exec", pod, "-c", "main", "--", "touch", "/tmp/gate")

    async def train(n):
        """No training ends until the one before it has its benchmark running."""
        await runner.until(run_id, "NodeStarted", node_id=f"trial[{n}]/train")
        async with turn:
            await open_gate(f"trial[{n}]/train")
            await runner.until(run_id, "NodeStarted", node_id=f"trial[{n}]/benchmark")

    await asyncio.gather(*map(train, range(3)))
    for n in range(3):
        await open_gate(f"trial[{n}]/benchmark")
    run = await runner.wait(run_id)
    assert (losses(run), run.outputs["best"]["params"]) == ({1: 1, 2: 0, 3: 1}, {"x": 2})
    trainings, benchmarks = (
        [run.node(f"trial[{n}]/{step}").attempts[-1] for n in range(3)]
        for step in ("train", "benchmark")
    )
    assert any(
        b.started_at < t.finished_at and t.started_at < b.finished_at
        for t in trainings
        for b in benchmarks
    )
    assert "compiled" in run.notes[0].message


async def test_the_same_experiment_as_a_resource_where_argo_is_installed(refloat, cluster):
    await crds.install(cluster, "Workflow")
    run_id, seen = await refloat.submit(argo_experiment()), set()

    async def control():
        """Play Argo. The last trial ends in Error, which the user's failure condition omits."""
        for found in await asyncio.to_thread(cluster.get, "workflows"):
            name = found["metadata"]["name"]
            x = int(found["spec"]["templates"][1]["container"]["command"][3])
            if name in seen:
                continue
            seen.add(name)
            for role, loss in (("train", -1), ("benchmark", (x - 2) ** 2)) if x < 3 else ():
                main = {"name": "main", "image": "python:3.11", "command": ["echo", f"loss={loss}"]}
                pod = manifest(
                    "v1",
                    "Pod",
                    f"{name}-{role}",
                    spec={"restartPolicy": "Never", "containers": [main]},
                )
                pod["metadata"]["labels"] = {"workflows.argoproj.io/workflow": name, "role": role}
                await cluster.apply(owned_by(found, pod))
            if x < 3:
                await cluster.do(
                    "wait",
                    "--for=jsonpath={.status.phase}=Succeeded",
                    f"--timeout={TIMEOUT}s",
                    "pod",
                    "-l",
                    f"workflows.argoproj.io/workflow={name}",
                )
            await cluster.set_status(
                "workflow", name, {"phase": "Succeeded" if x < 3 else "Error"}, subresource=False
            )
        return len(seen) == 3

    await eventually(control)
    run = await refloat.wait(run_id)
    assert (losses(run), run.outputs["best"]["params"]) == ({1: 1, 2: 0, 3: None}, {"x": 2})
    assert verdicts(run.node("trial[2]")) == [("user", "resource-failed")]
    assert "as a resource" in run.notes[0].message
    await cluster.wait_until_empty("workflows")


async def test_job_trials_from_a_config_map_report_through_a_file(refloat, cluster):
    trial = job("sh", "-c", 'echo loss=-1; echo "loss=${#0}" > /katib/m.log', X)
    await cluster.apply(manifest("v1", "ConfigMap", "trials", data={"job": yaml.safe_dump(trial)}))
    source = experiment(
        None,
        choices("x", "a$(KATIB_TRIAL_NAME)", """'"'"""),
        template={
            "configMap": {
                "configMapName": "trials",
                "configMapNamespace": cluster.namespace,
                "templatePath": "job",
            }
        },
        metricsCollectorSpec={
            "collector": {"kind": "File"},
            "source": {"fileSystemPath": {"path": "/katib/m.log", "kind": "File"}},
        },
    )
    run = await refloat.run(source)
    assert run.state == "succeeded", (run.problems, run.cause)
    assert list(losses(run).values()) == [20, 3]
    await cluster.wait_until_empty()


async def test_a_replacement_of_the_same_name_has_its_metrics_file_read_from_the_start(
    refloat, cluster
):
    version = await crds.install(cluster, "PyTorchJob")
    main = {"name": "training", "image": "python:3.11", "command": ["echo", X]}
    template = {"spec": {"containers": [main], "restartPolicy": "Never"}}
    spec = {"pytorchReplicaSpecs": {"Master": {"template": template}}}
    source = experiment(
        {"apiVersion": version, "kind": "PyTorchJob", "spec": spec},
        choices("x", 7),
        metricsCollectorSpec={
            "collector": {"kind": "File"},
            "source": {"fileSystemPath": {"path": "/katib/m.log", "kind": "File"}},
        },
    )
    source["spec"]["objective"]["metricStrategies"] = [{"name": "loss", "value": "latest"}]
    run_id = await refloat.submit(source)
    found = await cluster.only("pytorchjobs")
    made = found["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]
    name = found["metadata"]["name"]
    for text in ("a long first line, and then loss=9", "loss=2"):
        made["containers"][0]["command"] = ["sh", "-c", f"printf '{text}' > /katib/m.log"]
        pod = manifest("v1", "Pod", "master", spec=made)
        pod["metadata"]["labels"] = {
            "training.kubeflow.org/job-name": name,
            "training.kubeflow.org/job-role": "master",
        }
        await cluster.do("delete", "pod", "master", "--ignore-not-found")
        await cluster.apply(owned_by(found, pod))
        succeeded = "--for=jsonpath={.status.phase}=Succeeded"
        await cluster.do("wait", succeeded, f"--timeout={TIMEOUT}s", "pod/master")
    await cluster.set_status("pytorchjob", name, {"conditions": [condition("Succeeded", "True")]})
    assert losses(await refloat.wait(run_id)) == {"7": 2}


async def test_a_bad_trial_is_stopped_early_and_an_evicted_one_is_retried(refloat, cluster):
    script = 'trap "exit 143" TERM; echo loss=$0; echo loss=$0; if [ $0 = 9 ] || { [ $0 = 1 ] && [ ! -e /flags/go ]; }; then sleep 600 & wait; fi'
    trial = job("sh", "-c", script, X, volumeMounts=[{"name": "flags", "mountPath": "/flags"}])
    trial["spec"]["template"]["spec"]["volumes"] = [
        {"name": "flags", "configMap": {"name": "flags", "optional": True}}
    ]
    settings = [{"name": "min_trials_required", "value": "1"}, {"name": "start_step", "value": "2"}]
    stopping = {"algorithmName": "medianstop", "algorithmSettings": settings}
    run_id = await refloat.submit(
        experiment(
            trial,
            choices("x", 5, 9, 1),
            earlyStopping=stopping,
            parallelTrialCount=1,
            maxFailedTrialCount=0,
        )
    )
    await refloat.until(run_id, "NodeStarted", node_id="trial[2]")
    (pod,) = await cluster.wait_for_count(1, "pods")
    await cluster.apply(manifest("v1", "ConfigMap", "flags", data={"go": ""}))
    await cluster.evict(pod["metadata"]["name"])
    run = await refloat.wait(run_id)
    assert [trial["state"] for trial in run.outputs["trials"]] == [
        "succeeded",
        "stopped",
        "succeeded",
    ]
    assert verdicts(run.node("trial[2]")) == [("system", "disrupted"), None]


async def test_a_trial_of_an_invented_kind(refloat, cluster):
    version = await crds.install(cluster, "Anneal", "tuning.example.com")
    refloat.configure(allow={"kinds": ["Anneal.tuning.example.com"]})
    await check_a_native_search_reads_the_metric_from_the_status(refloat, cluster, version)
    await check_katib_reads_the_metric_from_an_owned_pods_log(refloat, cluster, version)


async def check_a_native_search_reads_the_metric_from_the_status(refloat, cluster, version):
    task = {
        "search": {"space": {"heat": [3, 1]}, "minimize": "energy", "algorithm": "grid"},
        "resource": {"apiVersion": version, "kind": "Anneal", "spec": {"heat": "${{ item.heat }}"}},
        "success": "status.phase == 'Cold'",
        "outputs": {"energy": "status.energy"},
    }
    native = await refloat.submit({"tasks": {"t": task}})
    for number in range(2):
        found = await cluster.only("anneals")
        await cluster.set_status(
            "anneal",
            found["metadata"]["name"],
            {"phase": "Cold", "energy": found["spec"]["heat"] / 2},
        )
        await refloat.until(native, "NodeFinished", node_id=f"t[{number}]")
        await eventually(lambda: found["metadata"]["name"] not in str(cluster.get("anneals")))  # noqa: B023
    assert (await refloat.wait(native)).node("t").outputs["best"]["metrics"] == {"energy": 0.5}


async def check_katib_reads_the_metric_from_an_owned_pods_log(refloat, cluster, version):
    conditions = {
        "successCondition": 'status.[@this].#(phase=="Cold")#',
        "failureCondition": 'status.[@this].#(phase=="Cracked")#',
    }
    trial = {"apiVersion": version, "kind": "Anneal", "spec": {"heat": X}}
    katib = await refloat.submit(experiment(trial, choices("x", 7), template=conditions))
    found = await cluster.only("anneals")
    main = {
        "name": "training",
        "image": "python:3.11",
        "command": ["echo", f"loss={found['spec']['heat']}"],
    }
    pod = manifest("v1", "Pod", "worker", spec={"restartPolicy": "Never", "containers": [main]})
    await cluster.apply(owned_by(found, pod))
    await cluster.do(
        "wait", "--for=jsonpath={.status.phase}=Succeeded", f"--timeout={TIMEOUT}s", "pod/worker"
    )
    await cluster.set_status("anneal", found["metadata"]["name"], {"phase": "Cold"})
    assert losses(await refloat.wait(katib)) == {"7": 7}


async def test_an_image_that_no_trial_could_have_stops_the_search(refloat):
    trial = job("fit", X, image="absent:1", imagePullPolicy="Never")
    run = await refloat.run(experiment(trial, choices("x", *range(30)), parallelTrialCount=2))
    assert (run.cause.rule, run.node("trial").items) == ("image-never-pulled", 2)


async def test_katibs_pbt_hands_checkpoints_from_pod_to_pod(refloat):
    await katib.check_pbt(refloat)
