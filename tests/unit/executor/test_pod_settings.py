"""What Refloat itself puts in a pod: its helpers' sizes, and annotations for autoscalers."""

import json

import pytest

from refloat.config.operator_file import OperatorConfig
from refloat.config.settings import Settings
from refloat.plan.manifests import at
from refloat_executor.backends.kubernetes.pods.helpers import fit_helpers
from refloat_executor.backends.kubernetes.pods.manifest import pod_manifest
from refloat_executor.backends.kubernetes.resources.manifest import resource_manifest
from tests.support.compiling import compile_text, launch_of, request_for
from tests.support.kubernetes import job, manifest

KARPENTER = "karpenter.sh/do-not-disrupt"
AUTOSCALER = "cluster-autoscaler.kubernetes.io/safe-to-evict"
TASK = {"image": "i", "command": ["a"], "outputs": {"n": "int"}}
GUARANTEED = {"limits": {"cpu": "4", "memory": "8Gi"}}


def made(task, spot=False):
    compiled = compile_text(json.dumps({"tasks": {"t": task}}), backend="kubernetes")
    request = request_for(compiled)
    request.placement.spot = spot
    if "resource" in task:
        return resource_manifest(request, OperatorConfig())[0]
    return pod_manifest(request, launch_of(compiled), Settings())


def job_with(template):
    resource = job("a")
    resource["spec"]["template"]["spec"] |= template.pop("spec", {})
    resource["spec"]["template"] |= template
    return {"resource": resource}


@pytest.mark.parametrize(
    ("task", "path", "expected"),
    [
        (TASK, "metadata", ("true", None)),
        (
            TASK | {"pod": {"metadata": {"annotations": {KARPENTER: None}}}},
            "metadata",
            (None, None),
        ),
        (job_with({}), "spec.template.metadata", ("true", "false")),
        (
            job_with({"metadata": {"annotations": {AUTOSCALER: "true"}}}),
            "spec.template.metadata",
            ("true", "true"),
        ),
        (
            job_with({"spec": {"nodeSelector": {"cloud.google.com/gke-spot": "true"}}}),
            "spec.template.metadata",
            ("true", None),
        ),
        (
            {
                "resource": manifest(
                    "sparkoperator.k8s.io/v1beta2", "SparkApplication", "s", spec={"driver": {}}
                )
            },
            "spec.driver",
            ("true", "false"),
        ),
    ],
)
def test_work_is_kept_from_autoscalers_unless_it_may_be_interrupted(task, path, expected):
    annotations = at(made(task), f"{path}.annotations")
    assert (annotations.get(KARPENTER), annotations.get(AUTOSCALER)) == expected
    when_interruptible = at(made(task, spot=True), f"{path}.annotations") or {}
    assert when_interruptible.get(KARPENTER) is None


@pytest.mark.parametrize(
    ("own", "stated", "requests", "limits"),
    [
        ({}, {}, {}, {}),
        ({"requests": {"cpu": "4"}}, {}, {"cpu": "10m"}, {}),
        ({"limits": {"memory": "8Gi"}}, {}, {"memory": "16Mi"}, {"memory": "128Mi"}),
        ({}, {"requests": {"cpu": "2"}}, {"cpu": "2"}, {}),
        ({"limits": {"cpu": "4"}}, {"requests": {"cpu": "2"}}, {"cpu": "2"}, {"cpu": "2"}),
        (GUARANTEED, {}, *[{"cpu": "250m", "memory": "128Mi"}] * 2),
        (GUARANTEED, {"requests": {"cpu": "50m"}}, *[{"cpu": "50m", "memory": "128Mi"}] * 2),
    ],
)
def test_a_helper_is_sized_like_its_task(own, stated, requests, limits):
    spec = made(TASK | {"pod": {"containers": [{"name": "main", "resources": own}]}})["spec"]
    fit_helpers(spec, spec, stated, steady=False, is_task=True)
    assert spec["containers"][-1]["resources"] == {"requests": requests, "limits": limits}
