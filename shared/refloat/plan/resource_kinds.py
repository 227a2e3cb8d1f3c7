"""How to read each kind of resource. The operator's file can add to this table, or replace rows."""

from dataclasses import dataclass, field
from typing import Final, Literal, TypeAlias

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.expressions import cel

Lifetime: TypeAlias = Literal["attempt", "run", "data"]

VARIABLES: Final[tuple[str, ...]] = ("self", "metadata", "spec", "status")
"""What a condition or an output can read."""


@dataclass(frozen=True)
class Kind:
    """Fields are named by dotted paths, in which `*` is every item of a list or a map."""

    group: str
    name: str
    success: str | None = None
    failure: str = "false"
    message: str = "status.message"
    pods: list[dict[str, str]] = field(default_factory=list)
    """Sets of labels, any of which marks its pods. Each label's value is in the field named."""
    container: str | None = None
    """The one that does the work, where the operator adds others."""
    templates: tuple[str, ...] = ()
    containers: tuple[str, ...] = ()
    """Containers that stand outside any pod template."""
    lifetime: Lifetime = "run"
    """Until its attempt ends, until its run does, or as `data` until its run succeeds."""


def _has_condition(type_: str, status: str = "True") -> str:
    return f"status.conditions.exists(c, c.type == '{type_}' && c.status == '{status}')"


def _labels_holding_name(*labels: str) -> list[dict[str, str]]:
    return [{label: "metadata.name"} for label in labels]


def _training_job(name: str, replicas: str) -> Kind:
    return Kind(
        "kubeflow.org",
        name,
        success=_has_condition("Succeeded"),
        failure=_has_condition("Failed"),
        pods=_labels_holding_name("training.kubeflow.org/job-name"),
        templates=(f"spec.{replicas}ReplicaSpecs.*.template",),
        lifetime="attempt",
    )


_JOB_LABEL: Final = "batch.kubernetes.io/job-name"
_JOBSET_LABEL: Final = "jobset.sigs.k8s.io/jobset-name"
_CONTAINERS_IN_ARGO_TEMPLATE: Final = (
    "container", "script", "containerSet.containers.*", "initContainers.*", "sidecars.*",
)  # fmt: skip

WORKLOADS: Final = (
    Kind(
        "",
        "Pod",
        success="status.phase == 'Succeeded'",
        failure="status.phase == 'Failed'",
        templates=("",),
        lifetime="attempt",
    ),
    Kind(
        "batch",
        "Job",
        success=_has_condition("Complete"),
        failure=_has_condition("Failed"),
        pods=_labels_holding_name(_JOB_LABEL),
        templates=("spec.template",),
        lifetime="attempt",
    ),
    Kind(
        "argoproj.io",
        "Workflow",
        success="status.phase == 'Succeeded'",
        failure="status.phase in ['Failed', 'Error']",
        pods=_labels_holding_name("workflows.argoproj.io/workflow"),
        container="main",
        containers=tuple(f"spec.templates.*.{place}" for place in _CONTAINERS_IN_ARGO_TEMPLATE),
        lifetime="attempt",
    ),
    Kind(
        "ray.io",
        "RayJob",
        success="status.jobDeploymentStatus == 'Complete' && status.jobStatus == 'SUCCEEDED'",
        failure="status.jobDeploymentStatus in ['Failed', 'ValidationFailed']"
        " || status.jobDeploymentStatus == 'Complete' && status.jobStatus != 'SUCCEEDED'",
        pods=[{"ray.io/cluster": "status.rayClusterName"}, *_labels_holding_name(_JOB_LABEL)],
        templates=(
            "spec.rayClusterSpec.headGroupSpec.template",
            "spec.rayClusterSpec.workerGroupSpecs.*.template",
            "spec.submitterPodTemplate",
        ),
        lifetime="attempt",
    ),
    _training_job("PyTorchJob", "pytorch"),
    _training_job("TFJob", "tf"),
    _training_job("XGBoostJob", "xgb"),
    _training_job("MPIJob", "mpi"),
    Kind(
        "trainer.kubeflow.org",
        "TrainJob",
        success=_has_condition("Complete"),
        failure=_has_condition("Failed"),
        pods=_labels_holding_name(_JOBSET_LABEL),
        containers=("spec.trainer",),
        lifetime="attempt",
    ),
    Kind(
        "jobset.x-k8s.io",
        "JobSet",
        success=_has_condition("Completed"),
        failure=_has_condition("Failed"),
        pods=_labels_holding_name(_JOBSET_LABEL),
        templates=("spec.replicatedJobs.*.template.spec.template",),
        lifetime="attempt",
    ),
    Kind(
        "sparkoperator.k8s.io",
        "SparkApplication",
        success="status.applicationState.state == 'COMPLETED'",
        failure="status.applicationState.state == 'FAILED'",
        message="status.applicationState.errorMessage",
        pods=_labels_holding_name("sparkoperator.k8s.io/app-name"),
        templates=("spec.driver.template", "spec.executor.template"),
        lifetime="attempt",
    ),
    Kind(
        "tekton.dev",
        "PipelineRun",
        success=_has_condition("Succeeded"),
        failure=_has_condition("Succeeded", "False"),
        pods=_labels_holding_name("tekton.dev/pipelineRun"),
        containers=(
            "spec.pipelineSpec.tasks.*.taskSpec.steps.*",
            "spec.pipelineSpec.finally.*.taskSpec.steps.*",
        ),
        lifetime="attempt",
    ),
    # Add a new kind here. The top of this file lists the steps.
)

CLAIM: Final = Kind("", "PersistentVolumeClaim", success="true", lifetime="data")
"""It is not waited for: many storage classes bind a claim only when a pod uses it."""
KINDS: Final = (
    *WORKLOADS,
    CLAIM,
    *(
        Kind("", name, success="true")
        for name in ("ConfigMap", "Secret", "Service", "ServiceAccount")
    ),
)


def holds(condition: str, resource: Json) -> bool:
    """Whether a condition is true of a resource. A field that is not there yet makes it false."""
    try:
        value = read_from(condition, resource)
    except cel.Missing:
        return False
    if not isinstance(value, bool):
        message = f"the condition {quote(condition)} gives {quote(value)}, not true or false"
        raise Invalid(message, "Compare it with something, as in status.phase == 'Done'.")
    return value


def read_from(source: str, resource: Json) -> Json:
    wanted = cel.parse(source).variables()
    whole = _without_nulls({"status": {}, **resource})
    variables = {
        name: whole if name == "self" else whole.get(name, {})
        for name in VARIABLES
        if name in wanted
    }
    return cel.evaluate(source, variables)


def _without_nulls(value: Json) -> Json:
    """Operators write `conditions: null` for "none yet", which CEL could not step into."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
