"""Each built-in kind tells success, failure and the failure's message from an object's status.

A kind that is added to `WORKLOADS` needs an entry in `STATUSES`.
"""

import pytest

from refloat.config.operator_file import OperatorConfig
from refloat.plan.resource_kinds import WORKLOADS, holds
from refloat_executor.backends.kubernetes.resources.status import reported_failure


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


# For each kind, its status while it runs, after it has succeeded, and after it has failed.
STATUSES = {
    "Pod": (
        {"phase": "Running"},
        {"phase": "Succeeded"},
        {"phase": "Failed", "message": "the reason"},
    ),
    "Workflow": (
        {"phase": ""},
        {"phase": "Succeeded"},
        {"phase": "Error", "message": "the reason"},
    ),
    "RayJob": (
        {"jobDeploymentStatus": "Retrying", "jobStatus": "FAILED"},
        {"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"},
        {"jobDeploymentStatus": "ValidationFailed", "message": "the reason"},
    ),
    **dict.fromkeys(("Job", "TrainJob"), statuses_with_conditions("Complete")),
    **dict.fromkeys(
        ("PyTorchJob", "TFJob", "XGBoostJob", "MPIJob"), statuses_with_conditions("Succeeded")
    ),
    "JobSet": statuses_with_conditions("Completed"),
    "SparkApplication": (spark("SUBMISSION_FAILED"), spark("COMPLETED"), spark("FAILED")),
    "PipelineRun": tuple(
        conditions(("Succeeded", value)) for value in ("Unknown", "True", "False")
    ),
}


@pytest.mark.parametrize("kind", WORKLOADS, ids=lambda kind: kind.name)
def test_a_kind_is_read_from_its_status(kind):
    objects = [
        {},
        {"status": {"conditions": None}},
        *({"status": each} for each in STATUSES[kind.name]),
    ]
    assert [holds(kind.success, each) for each in objects] == [False, False, False, True, False]
    assert [holds(kind.failure, each) for each in objects] == [False, False, False, False, True]
    assert reported_failure(objects[-1], kind)[1] == "the reason"


def test_a_kind_of_another_group_is_another_kind():
    assert (
        OperatorConfig().kind_of({"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job"}).success
        is None
    )
