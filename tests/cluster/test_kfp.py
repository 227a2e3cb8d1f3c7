"""KFP pipelines as pods: those with Kubernetes settings, and a sample of the rest."""

import asyncio

import pytest

from tests.formats.kfp import (
    test_artifacts,
    test_components,
    test_control_flow,
    test_failures,
    test_keeping,
)
from tests.support.kfp import (
    check_training,
    check_values,
    compile_to,
    compile_training,
    pipeline,
    run_kfp,
    shown,
)
from tests.support.kubernetes import manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.cluster

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


async def test_prepare_train_evaluate(refloat, cluster, tmp_path):
    await check_training(refloat, await refloat.run(compile_training(tmp_path), {"rows": 50}))
    await cluster.wait_until_empty()


async def test_values(refloat):
    check_values(await run_kfp(refloat, "flat:values", {"whole": 5}))


@pytest.mark.parametrize(
    "case",
    [
        test_artifacts.test_artifacts_arrive_wherever_they_were_written,
        test_components.test_a_containers_arguments_and_outputs,
        test_components.test_task_config_gets_the_settings_in_place_of_the_task,
        test_control_flow.test_artifacts_are_collected_flat_and_looped_over,
        test_failures.test_an_exit_pipeline_branches_on_the_status,
        test_keeping.test_files_beside_an_output_and_its_returned_uri_outlive_the_task,
    ],
)
async def test_pods_give_what_processes_give(refloat, case):
    await case(refloat)


async def test_secrets_and_volumes_reach_the_container(refloat, cluster):
    await cluster.apply(
        manifest("v1", "Secret", "login", stringData={"user": "ada"}),
        manifest("v1", "ConfigMap", "settings", data={"colour": "red"}),
    )
    run = await run_kfp(refloat, "pods:mounted")
    assert run.outputs["Output"] == "ada red unset blue adaredprepared\n1000:0 tmpfs\n"


async def test_placement_reaches_the_pod(refloat, cluster, tmp_path):
    linux = {"matchExpressions": [pipeline("pods:LINUX")]}
    affinity = {REQUIRED: {"nodeSelectorTerms": [linux]}}
    run_id = await refloat.submit(compile_to(tmp_path, "pods:placed"), {"affinity": affinity})
    waiting = await refloat.until(run_id, "NodeWaiting")
    assert '"gpus" not found' in waiting.facts.message
    pod = await cluster.only("pods")
    await refloat.client.cancel(run_id)
    await refloat.wait(run_id)

    spec, main = pod["spec"], pod["spec"]["containers"][0]
    assert pod["metadata"]["annotations"]["note"] == "true"
    check_scheduling(spec, affinity, linux)
    check_image(spec, main)
    check_devices(spec, main)
    check_volumes(spec, main)


def check_scheduling(spec, affinity, linux):
    assert spec["nodeSelector"] == {"disk": "ssd"}
    assert spec["tolerations"][:2] == [
        {"key": "a", "operator": "Equal", "value": "1", "effect": "NoExecute", "tolerationSeconds": 0},
        {"key": "b", "operator": "Exists"},
    ]  # fmt: skip
    preferred = [{"weight": 5, "preference": linux}]
    assert spec["affinity"] == {
        "nodeAffinity": affinity | {REQUIRED.replace("required", "preferred"): preferred},
        "podAntiAffinity": {
            REQUIRED: [{"topologyKey": "zone", "labelSelector": {"matchLabels": {"a": "b"}}}]
        },
    }


def check_image(spec, main):
    assert spec["imagePullSecrets"] == [{"name": "first"}, {"name": "second"}]
    assert (main["image"], main["imagePullPolicy"]) == (pipeline("common:IMAGE"), "Never")


def check_devices(spec, main):
    assert spec["resourceClaims"] == [{"name": "gpus", "resourceClaimTemplateName": "gpus"}]
    assert main["resources"]["limits"] == {"memory": "64Mi", "example.com/gpu": "2"}
    assert main["resources"]["claims"] == [{"name": "gpus"}]


def check_volumes(spec, main):
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in main["volumeMounts"]}
    assert mounts["/dev/shm"]["emptyDir"] == {"medium": "Memory", "sizeLimit": "16Mi"}
    template = mounts["/scratch"]["ephemeral"]["volumeClaimTemplate"]
    assert (template["metadata"]["labels"], template["spec"]["storageClassName"]) == (
        {"a": "b"},
        "fast",
    )


async def test_a_setting_that_the_server_refuses_rejects_the_run(refloat):
    run = await run_kfp(refloat, "pods:selected", {"selector": {"disk": "not valid"}}, "rejected")
    assert "nodeSelector" in run.problems[0].path


async def no_claim_stays(cluster):
    async def gone():
        claims = await asyncio.to_thread(cluster.get, "pvc")
        return all("deletionTimestamp" in claim["metadata"] for claim in claims)

    await eventually(gone)


async def test_a_claim_is_created_shared_and_deleted(refloat, cluster, volume):
    await volume(pipeline("pods:STORAGE_CLASS"))
    run = await run_kfp(refloat, "pods:claims")
    assert run.outputs == {"Output": "kept"}
    assert run.node("createpvc").outputs["name"].endswith("-data")
    await no_claim_stays(cluster)


async def test_deleting_a_claim_that_does_not_exist_fails(refloat):
    run = await run_kfp(refloat, "pods:deletes_nothing", state="failed")
    assert "no-such" in run.cause.message


async def test_the_workspace_lasts_as_long_as_its_run(refloat, cluster, volume):
    await volume(pipeline("pods:PATCH")["storageClassName"])
    run = await run_kfp(refloat, "pods:workspace")
    assert (run.outputs, shown(run)) == ({"Output": "shared"}, ["imported"])
    await no_claim_stays(cluster)
