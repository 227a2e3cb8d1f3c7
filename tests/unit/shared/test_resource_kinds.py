"""Each built-in kind tells success, failure and the failure's message from an object's status.

A kind that is added to `WORKLOADS` needs an entry in `STATUSES`.
"""

import re

import pytest

from refloat.common.problems import Invalid
from refloat.config.operator_file import OperatorConfig
from refloat.plan.resource_kinds import WORKLOADS, holds
from refloat_executor.backends.kubernetes.resources.status import reported_failure
from tests.support.cli import REPOSITORY


def conditions(*pairs):
    return {
        "conditions": [
            {"type": kind, "status": value, "message": "the reason"} for kind, value in pairs
        ]
    }


def statuses_with_conditions(success):
    """The three statuses of a kind that succeeds with the condition of the type `success`."""
    running = conditions(
        ("Failed", "False"), ("FailureTarget", "True"), ("SuccessCriteriaMet", "True")
    )
    return (
        running,
        conditions(("Created", "True"), (success, "True")),
        conditions(("Failed", "True")),
    )


def spark(state):
    return {"applicationState": {"state": state, "errorMessage": "the reason"}}


# For each kind, by `name.group`, its status while it runs, after it has succeeded, and after it has
# failed. The message of the failure must be "the reason".
STATUSES = {
    "Pod": (
        {"phase": "Running"},
        {"phase": "Succeeded"},
        {"phase": "Failed", "message": "the reason"},
    ),
    "Workflow.argoproj.io": (
        {"phase": ""},
        {"phase": "Succeeded"},
        {"phase": "Error", "message": "the reason"},
    ),
    "RayJob.ray.io": (
        {"jobDeploymentStatus": "Retrying", "jobStatus": "FAILED"},
        {"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"},
        {"jobDeploymentStatus": "ValidationFailed", "message": "the reason"},
    ),
    **dict.fromkeys(
        ("Job.batch", "TrainJob.trainer.kubeflow.org"), statuses_with_conditions("Complete")
    ),
    **dict.fromkeys(
        (f"{name}Job.kubeflow.org" for name in ("PyTorch", "TF", "XGBoost", "MPI")),
        statuses_with_conditions("Succeeded"),
    ),
    "JobSet.jobset.x-k8s.io": statuses_with_conditions("Completed"),
    "SparkApplication.sparkoperator.k8s.io": (
        spark("SUBMISSION_FAILED"),
        spark("COMPLETED"),
        spark("FAILED"),
    ),
    "DaskJob.kubernetes.dask.org": (
        {"jobStatus": "ClusterCreated"},
        {"jobStatus": "Successful"},
        {"jobStatus": "Failed", "message": "the reason"},
    ),
    "PipelineRun.tekton.dev": tuple(
        conditions(("Succeeded", value)) for value in ("Unknown", "True", "False")
    ),
}


@pytest.mark.parametrize("kind", WORKLOADS, ids=lambda kind: kind.full_name)
def test_a_kind_is_read_from_its_status(kind):
    objects = [
        {},
        {"status": {"conditions": None}},
        *({"status": each} for each in STATUSES[kind.full_name]),
    ]
    assert [holds(kind.success, each) for each in objects] == [False, False, False, True, False]
    assert [holds(kind.failure, each) for each in objects] == [False, False, False, False, True]
    assert reported_failure(objects[-1], kind)[1] == "the reason"


def test_a_kind_of_another_group_is_another_kind():
    assert OperatorConfig().kind_of({"apiVersion": "example.com/v1", "kind": "Job"}).success is None


@pytest.mark.parametrize("kind", WORKLOADS, ids=lambda kind: kind.full_name)
def test_a_kind_is_granted_by_the_chart_and_named_in_the_docs(kind):
    rules = (REPOSITORY / "deploy/helm/refloat/templates/rbac.yaml").read_text()
    group = re.escape(kind.group or '""')
    assert re.search(
        rf"apiGroups: \[{group}\], resources: \[.*\b{kind.name.lower()}s\b.*\$manage", rules
    )
    for plural, _, owners_group in (name.partition(".") for name in kind.owns):
        assert re.search(rf"apiGroups: \[{owners_group}\], resources: \[.*\b{plural}\b", rules)
    assert re.search(rf"\b{kind.name}\b", (REPOSITORY / "docs/reference/kubernetes.md").read_text())


def test_a_costly_condition_is_an_error():
    with pytest.raises(Invalid, match="more than 500,000 operations"):
        holds("range(1000).all(a, range(1000).all(b, true))", {})
