"""The table of the Kubernetes kinds that Refloat can run as a task. Add a new kind here.

Refloat has no class or plugin for each kind. A `Kind` is one row of data, which says how to tell
that an object has succeeded or failed, and where its pods are.

To add a kind, add a row like this one to `WORKLOADS`, and follow the steps in CONTRIBUTING.md.
`Kind` explains each field.

    Kind(
        "example.com",
        "Simulation",
        success="status.phase == 'Done'",
        failure="status.phase == 'Failed'",
        pods=_labels_holding_name("example.com/simulation"),
        templates=("spec.workers.*.template",),
        lifetime="attempt",
    ),

A new row also lets `identity.py` ignore more of that kind's placement fields. A stored result of
that kind whose manifest sets such a field then gets another identity, and is computed again.

An installation can add a kind without changing the code. `kinds` in the operator's file holds
such rows in YAML, and they take precedence over the ones here.
"""

from dataclasses import dataclass, field
from typing import Final, Literal, TypeAlias

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.expressions import budget, cel

Lifetime: TypeAlias = Literal["attempt", "run", "data"]
"""When Refloat deletes an object.

- `attempt`: when its attempt ends. This is for workloads.
- `run`: when its run ends. This is for objects that later nodes use, such as a Service.
- `data`: when its run succeeds, so that a failed run can be resumed with the data.
"""

VARIABLES: Final[tuple[str, ...]] = ("self", "metadata", "spec", "status")
"""The variables that a condition or an output can read. `self` is the whole object."""


@dataclass(frozen=True)
class Kind:
    """How to run and observe the objects of one Kubernetes kind.

    A place in the object is given as a dotted path. In `templates` and `containers`, `*` matches
    every item of a list or a map.
    """

    group: str
    """The API group, which is `apiVersion` without the version. It is "" for the core group."""
    name: str
    """The manifest's `kind`."""
    success: str | None = None
    """A CEL condition that is true once the object has succeeded. None means that the kind is
    unknown, so the task must bring its own condition.
    """
    failure: str = "false"
    """A CEL condition that is true once the object has failed. It is checked before `success`."""
    message: str = "status.message"
    """The path of the text that explains a failure, if the failed condition has no message."""
    pods: list[dict[str, str]] = field(default_factory=list)
    """Label selectors for the object's pods. A pod needs to match only one of them. Each maps a
    label to the path in the object that holds the label's value. They only narrow the search: a pod
    is the object's if the object owns it.
    """
    owns: tuple[str, ...] = ()
    """The API resources through which the object owns its pods. The executor must read them."""
    replaceable: list[dict[str, str]] = field(default_factory=list)
    """The labels of the pods that the object can lose without failing. The value `*` matches any.

    A pod needs to match only one of the entries. All other pods are essential.
    """
    role: str = ""
    """The label of a pod whose value names the template that the pod was made from."""
    gives_up: str | None = None
    """A CEL condition that is true if the controller stops restarting a pod that keeps failing.

    If it is false, Refloat ends the attempt, so that the task's `retry` is the limit. None means
    that this is not known.
    """
    invalid: str = "false"
    """A CEL condition that is true if the object has failed because it is itself wrong."""
    embedded: tuple[str, ...] = ()
    """The paths of patches and manifests that the object holds as text. Refloat checks them."""
    container: str | None = None
    """The container that does the work, if the kind's controller adds others to its pods."""
    templates: tuple[str, ...] = ()
    """The paths of the pod templates. Refloat checks them, and sets their placement."""
    containers: tuple[str, ...] = ()
    """The paths of containers that are outside any pod template."""
    lifetime: Lifetime = "run"

    @property
    def full_name(self) -> str:
        """Such as `Job.batch`. Compare this and not `name`, since Volcano has a `Job` too."""
        return f"{self.name}.{self.group}".rstrip(".")

    @property
    def builtin(self) -> str:
        """The name if this is a built-in workload, and "" for its namesake in another API group."""
        return self.name if self.full_name in _WORKLOAD_NAMES else ""

    @property
    def is_pod(self) -> bool:
        return self.full_name == "Pod"

    @property
    def is_job(self) -> bool:
        return self.full_name == "Job.batch"


def _has_condition(type_: str, status: str = "True") -> str:
    """Return the CEL for "the object has a status condition of this type and status"."""
    return f"status.conditions.exists(c, c.type == '{type_}' && c.status == '{status}')"


def _labels_holding_name(*labels: str) -> list[dict[str, str]]:
    """Return a selector for each of these labels, whose value is the object's name."""
    return [{label: "metadata.name"} for label in labels]


def _training_job(name: str, replicas: str, owns: str = "") -> Kind:
    """Return the row for a job of Kubeflow's training operator, which are all much alike."""
    return Kind(
        "kubeflow.org",
        name,
        success=_has_condition("Succeeded"),
        failure=_has_condition("Failed"),
        pods=_labels_holding_name("training.kubeflow.org/job-name"),
        owns=(owns,) if owns else (),
        role=REPLICA_TYPE,
        # The launcher of an MPIJob of v2beta1 is a Job, which has a limit by default.
        gives_up="self.apiVersion.endsWith('/v2beta1') || spec.runPolicy.backoffLimit >= 0",
        templates=(f"spec.{replicas}ReplicaSpecs.*.template",),
        lifetime="attempt",
    )


REPLICA_TYPE: Final = "training.kubeflow.org/replica-type"
JOB_ROLE: Final = "training.kubeflow.org/job-role"
_JOB_LABEL: Final = "batch.kubernetes.io/job-name"
_JOBSET_LABEL: Final = "jobset.sigs.k8s.io/jobset-name"
_CONTAINERS_IN_ARGO_TEMPLATE: Final = (
    "container", "script", "containerSet.containers.*", "initContainers.*", "sidecars.*",
)  # fmt: skip
_TEKTON_INVALID: Final = (
    "(Invalid|Validation|Parameter|CouldntGet|CreateRunFailed|RequiredWorkspace|CELEvaluation)"
)
"""Matches the reasons for which Tekton refuses a PipelineRun, such as `PipelineInvalidGraph`."""

WORKLOADS: Final = (
    Kind(
        "",
        "Pod",
        success="status.phase == 'Succeeded'",
        failure="status.phase == 'Failed'",
        gives_up="false",
        templates=("",),
        lifetime="attempt",
    ),
    Kind(
        "batch",
        "Job",
        success=_has_condition("Complete"),
        failure=_has_condition("Failed"),
        pods=_labels_holding_name(_JOB_LABEL),
        gives_up="true",
        templates=("spec.template",),
        lifetime="attempt",
    ),
    Kind(
        "argoproj.io",
        "Workflow",
        success="status.phase == 'Succeeded'",
        failure="status.phase in ['Failed', 'Error']",
        pods=_labels_holding_name("workflows.argoproj.io/workflow"),
        gives_up="true",
        invalid="status.message.matches('^invalid spec:|Error applying PodSpecPatch')",
        embedded=(
            "spec.podSpecPatch",
            "spec.templateDefaults.podSpecPatch",
            "spec.templates.*.podSpecPatch",
            "spec.templates.*.resource.manifest",
        ),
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
        owns=("rayclusters.ray.io", "jobs.batch"),
        replaceable=[{"ray.io/node-type": "worker"}, {_JOB_LABEL: "*"}],
        role="ray.io/group",
        # KubeRay does not look for a failure while it waits for the cluster's pods.
        gives_up="spec.backoffLimit > 0 && status.jobDeploymentStatus != 'Initializing'",
        invalid="status.jobDeploymentStatus == 'ValidationFailed'",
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
    _training_job("MPIJob", "mpi", owns="jobs.batch"),
    Kind(
        "trainer.kubeflow.org",
        "TrainJob",
        success=_has_condition("Complete"),
        failure=_has_condition("Failed"),
        pods=_labels_holding_name(_JOBSET_LABEL),
        owns=("jobsets.jobset.x-k8s.io", "jobs.batch"),
        gives_up="true",
        invalid="status.conditions.exists(c, c.reason == 'TrainingRuntimeNotSupported')",
        container="node",
        containers=("spec.trainer",),
        lifetime="attempt",
    ),
    Kind(
        "jobset.x-k8s.io",
        "JobSet",
        success=_has_condition("Completed"),
        failure=_has_condition("Failed"),
        pods=_labels_holding_name(_JOBSET_LABEL),
        owns=("jobs.batch",),
        role="jobset.sigs.k8s.io/replicatedjob-name",
        gives_up="true",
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
        replaceable=[{"spark-role": "executor"}],
        gives_up="true",
        templates=("spec.driver.template", "spec.executor.template"),
        lifetime="attempt",
    ),
    Kind(
        "tekton.dev",
        "PipelineRun",
        success=_has_condition("Succeeded"),
        failure=_has_condition("Succeeded", "False"),
        pods=_labels_holding_name("tekton.dev/pipelineRun"),
        owns=("taskruns.tekton.dev",),
        role="tekton.dev/pipelineTask",
        gives_up="true",
        invalid=f"status.conditions.exists(c, c.reason.matches('{_TEKTON_INVALID}'))",
        containers=(
            "spec.pipelineSpec.tasks.*.taskSpec.steps.*",
            "spec.pipelineSpec.finally.*.taskSpec.steps.*",
        ),
        lifetime="attempt",
    ),
    Kind(
        "kubernetes.dask.org",
        "DaskJob",
        success="status.jobStatus == 'Successful'",
        failure="status.jobStatus == 'Failed'",
        pods=_labels_holding_name("dask.org/cluster-name"),
        owns=(
            "daskclusters.kubernetes.dask.org",
            "daskworkergroups.kubernetes.dask.org",
            "deployments.apps",
            "replicasets.apps",
        ),
        replaceable=[{"dask.org/component": "worker"}],
        role="dask.org/component",
        gives_up="false",
        templates=("spec.job", "spec.cluster.spec.scheduler", "spec.cluster.spec.worker"),
        lifetime="attempt",
    ),
    # Add a new kind here. The top of this file lists the steps.
)
"""The kinds that do work and then end. Runs may create them unless the operator forbids it."""
_WORKLOAD_NAMES: Final = frozenset(kind.full_name for kind in WORKLOADS)

CLAIM: Final = Kind("", "PersistentVolumeClaim", success="true", lifetime="data")
"""A volume claim succeeds as soon as it exists. Waiting until it is bound could take for ever,
because many storage classes bind a claim only when a pod uses it.
"""
KINDS: Final = (
    *WORKLOADS,
    CLAIM,
    *(
        Kind("", name, success="true")
        for name in ("ConfigMap", "Secret", "Service", "ServiceAccount")
    ),
)
"""Every built-in kind. A kind whose `success` is "true" has succeeded once it exists."""


def holds(condition: str, resource: Json) -> bool:
    """Whether a CEL condition is true of an object.

    A condition that reads a missing field is false, because a controller fills in `status`
    gradually.
    """
    try:
        value = evaluate_on(condition, resource)
    except cel.Missing:
        return False
    if not isinstance(value, bool):
        message = f"the condition {quote(condition)} gives {quote(value)}, not true or false"
        raise Invalid(message, "Compare it with something, as in status.phase == 'Done'.")
    return value


def evaluate_on(source: str, resource: Json) -> Json:
    """Evaluate a CEL expression on an object. Raises `cel.Missing` if it reads a missing field."""
    wanted = cel.parse(source).variables
    whole = _without_nulls({"status": {}, **resource})
    variables = {
        name: whole if name == "self" else whole.get(name, {})
        for name in VARIABLES
        if name in wanted
    }
    try:
        with budget.Budget(limits.RESOURCE_OPERATIONS):
            return cel.evaluate(source, variables)
    except budget.OverBudget:
        message = f"{quote(source)} takes more than {limits.RESOURCE_OPERATIONS:,} operations"
        raise Invalid(message, "Read one field of the status, and compute in a task.") from None


def _without_nulls(value: Json) -> Json:
    """Remove null fields, so that they count as missing.

    Controllers write `conditions: null` for "none yet", and CEL would fail on iterating over null.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
