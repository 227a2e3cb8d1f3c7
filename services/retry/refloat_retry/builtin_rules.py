"""The failures that Refloat recognises. The first rule that matches gives the verdict.

The order goes from the most certain evidence to the least: Refloat's own stops and checks, what the
task says, the API server's replies, the pod's own limits, signs of disruption, and last of all the
exit code. A new rule must therefore stand before any more general one that also matches.

CONTRIBUTING.md shows how to add a rule, and docs/reference/rules.md is generated from this table.
"""

import re
from typing import Final

from refloat.common.quantities import parse_quantity
from refloat.protocol.events import Facts
from refloat.protocol.internal import DEAD_LETTER_ADVICE
from refloat_retry.rule import Rule

MINUTE: Final = 60
HOUR: Final = 3_600
DAY: Final = 86_400
_PULL: Final = "ErrImagePull ImagePullBackOff"
_QUEUED: Final = "Suspended SchedulingGated"
_DISK: Final = "ephemeral-storage"
_DENIED: Final = "admission webhook .* denied the request"
_ABSENT: Final = "not found|couldn't find key"
_OWN_DISK: Final = r"ephemeral (local )?storage (usage exceeds|limit)|Usage of EmptyDir"
_NOT_ADMITTED: Final = ("UnexpectedAdmissionError", "NodeAffinity", "TopologyAffinityError")
_NOT_THE_TASKS_FAULT: Final = "Nothing is wrong with the task."
_CREATE_IT: Final = "Create what the message names, then retry the run."
_ASK_FOR_DEFAULT: Final = "What every pod needs, the operator can set in defaults.pod."
_CHECK_NODE: Final = "The operator should look at the node."


def _above_whole_quota(facts: Facts) -> bool:
    """Whether the pod asks for more than the entire quota, so that waiting cannot help."""

    def amounts(label: str) -> dict[str, str]:
        listed = re.search(rf"{label}: (\S+)", facts.message)
        return dict(re.findall(r"([^=,]+)=([^,]+)", listed[1])) if listed else {}

    limits = amounts("limited")
    pairs = [
        (parse_quantity(amount), parse_quantity(limits.get(name, "")))
        for name, amount in amounts("requested").items()
    ]
    return any(None not in (want, most) and (want or 0) > (most or 0) for want, most in pairs)


def _above_whole_queue(facts: Facts) -> bool:
    """Whether Kueue could not admit it even if the queue were empty.

    Kueue gives a reason for each flavour of a resource, and one that is only busy is enough.
    """
    is_too_large = re.search("> maximum capacity|unavailable in ClusterQueue", facts.message)
    return bool(is_too_large) and "insufficient unused quota" not in facts.message


# fmt: off
_REFLOAT: Final = (
    Rule("timeout", "user", "The attempt ran past its `timeout`",
         "Raise the task's timeout, or make it do less.", stopped="timeout"),
    Rule("interrupted", "system", "Refloat was shut down while the attempt ran; the retry is free",
         _NOT_THE_TASKS_FAULT, free=True, reasons="Interrupted"),
    Rule("executor-lost", "system", "The executor died, and the attempt could not be adopted",
         "See the executor's log for why it ended.", reasons="ExecutorLost"),
    Rule("outcome-lost", "system", "The attempt has ended, but the bus has lost its outcome",
         "See the NATS server's log, and check that it syncs each write.", reasons="OutcomeLost"),
    Rule("dead-letter", "fatal", "A message about the attempt could not be handled",
         DEAD_LETTER_ADVICE, reasons="DeadLetter"),
    Rule("invalid-input", "fatal", "An expression cannot be evaluated",
         "Correct the expression, or the value that it reads.", reasons="InvalidInput"),
    Rule("invalid-pipeline", "fatal", "A pipeline that a task has made does not compile",
         "Correct the task that makes it.", reasons="InvalidPipeline"),
    Rule("pool-too-small", "fatal", "A pool has fewer units than the task needs, or is gone",
         "Ask for fewer, or change `pools` in the operator's file.", reasons="PoolTooSmall"),
    Rule("pool-deadlock", "fatal", "Groups that hold pools wait for each other's",
         "Take all the pools at one level, or in the same order everywhere.",
         reasons="PoolDeadlock"),
    Rule("previous-outdated", "fatal", "Another run has replaced the champion that this one found",
         "Retry the run, which compares it with the new champion.", reasons="PreviousOutdated"),
    Rule("invalid-spec", "fatal", "A value known only at run time is not valid, such as `4GB`",
         "Correct the value.", reasons="InvalidSpec"),
    Rule("not-allowed", "fatal", "The operator's file rules out a kind, namespace, account or size",
         "Ask the operator.", reasons="NotAllowed"),
    Rule("secret-file-missing", "fatal", "A secret's file is not under REFLOAT_HOME",
         "Create the file, then retry the run.", reasons="SecretNotFound"),
    Rule("artifact-missing", "fatal", "An input in the store is missing or damaged",
         "Run `refloat retry`, which makes it again. If this recurs, check that every executor "
         "has the same REFLOAT_STORE.", reasons="ArtifactMissing"),
    Rule("input-unavailable", "fatal",
         "An input outside the store does not exist, or may not be read",
         "Check the input's address, and the executor's right to read it.",
         reasons="InputUnavailable"),
    Rule("output-undeliverable", "fatal",
         "The bucket or the URL for an output does not exist, or may not be written",
         "Check the output's address, and the right to write there.",
         reasons="OutputUndeliverable"),
    Rule("output-holds-secret", "fatal",
         "A value output holds a secret, which the journal would keep for good",
         "Give the secret itself to the task that needs it, or write it to a path output.",
         reasons="OutputHoldsSecret"),
    Rule("earlier-attempt-running", "fatal",
         "A node has not said that the pod of an earlier attempt has ended",
         "Bring the node back. If it is off for good, delete it from the cluster, or taint it "
         "node.kubernetes.io/out-of-service.", grace=DAY, reasons="EarlierAttemptRunning"),
    Rule("installing-packages", "system", "A component's packages are being installed",
         "Check that pip can reach its index.", grace=HOUR, reasons="InstallingPackages"),
    Rule("awaiting-turn", "system", "With no sandbox, container tasks run one at a time",
         "Install bubblewrap.", grace=30 * DAY, reasons="AwaitingTurn"),
    Rule("package-index-down", "system", "pip cannot reach its index",
         "Check that pip can reach its index.", reasons="SetupFailed",
         text=r"connection broken|timed out|connectionerror|too many 5\d\d|http error 5\d\d"),
    Rule("package-install-failed", "fatal", "pip refuses a task's packages",
         "Correct the step's `packages`, or the component's packages_to_install.",
         reasons="SetupFailed"),
    Rule("metrics-lost", "system", "A trial's objective may be in text that could not be read",
         "Print less, or report the metrics in a file.", reasons="MetricsLost"),
    Rule("storage-error", "system", "The store or the executor's disk failed",
         "Check REFLOAT_STORE, and the free space there and under REFLOAT_HOME.",
         reasons="StorageError"),
    Rule("awaiting-room", "fatal", "A disk or the NATS server is full, so the attempt waits",
         "Free some space there, for example with `refloat delete`.",
         grace=DAY, reasons="AwaitingRoom"),
    Rule("disk-full", "system", "A process failed on a disk that something else had filled",
         "Free some space there, for example with `refloat delete`.", reasons="DiskFull"),
    Rule("filled-disk", "user", "A process filled the executor's disk with its own files",
         "Make the task write less, or put REFLOAT_HOME on a larger disk.", reasons="FilledDisk"),
    Rule("helper-failed", "system", "A helper of Refloat's in the pod failed, or ran out of memory",
         _NOT_THE_TASKS_FAULT, reasons="HelperFailed"),
    Rule("relay-failed", "system", "Files could not be moved through a helper",
         "Check that the executor may use pods/exec, and that the node has disk space.",
         reasons="RelayFailed"),
)

_TASK: Final = (
    Rule("declared-fatal", "fatal", "The task said that its failure is fatal",
         "Remove the cause that the task names.", check=lambda f: f.declared == "fatal"),
    Rule("declared-delay", "user", "The task asked to be retried after a delay",
         "Raise retry.limit, or retry the run later.", check=lambda f: f.retry_after is not None),
    Rule("metric-missing", "user", "A trial succeeded, but did not report its objective",
         "Report the objective in that form, or tell the search where it is.",
         reasons="MetricMissing"),
    Rule("metric-not-finite", "user", "A trial's objective is NaN or infinite",
         "The trial has diverged. If many do, narrow the search's space.",
         reasons="MetricNotFinite"),
    Rule("bad-output", "user", "The task succeeded, but an output is missing or of the wrong type",
         "Write each declared output.", reasons="OutputMissing OutputInvalid"),
)

_API: Final = (
    Rule("request-too-large", "fatal", "The manifest is too large",
         "Pass large inputs as path outputs, not as arguments or env.",
         stage="create", check=lambda f: f.http_status == 413 or "is too large" in f.message),
    Rule("etcd-unavailable", "system", "etcd is changing its leader, or timed out",
         "Check the cluster's control plane.", grace=HOUR, stage="create", text="etcdserver: "),
    Rule("quota-too-small", "fatal", "The request is above the namespace's whole quota",
         "Ask for less, or have the quota raised. Refloat's helpers count too, and the operator "
         "can size them.",
         stage="create", text="exceeded quota", check=_above_whole_quota),
    Rule("quota-full", "fatal", "The quota is full for now",
         "Free the quota, or have it raised.", grace=DAY, stage="create", text="exceeded quota"),
    Rule("quota-needs-resources", "fatal", "The quota demands requests or limits",
         "Give the task what the message names: in `resources`, or in KFP with set_cpu_limit and "
         "set_memory_limit. The operator can set defaults.resources for every task.",
         stage="create", text="failed quota.*must specify"),
    Rule("quota-behind", "system", "The quota's bookkeeping is behind",
         "Check the cluster's controller manager.", grace=HOUR,
         stage="create", text="status unknown for quota|quota evaluation timed out"),
    Rule("quota-race", "system", "Another create changed the quota at the same moment",
         "Check the cluster's API server.", grace=HOUR,
         stage="create", http={409}, text="resourcequotas"),
    Rule("webhook-down", "system", "An admission webhook cannot be reached",
         "The operator must mend the webhook that the message names.", grace=HOUR,
         stage="create", text="failed calling webhook"),
    Rule("webhook-busy", "fatal", "An admission webhook denies it with 429 or 5xx",
         "The operator must mend the webhook that the message names.", grace=MINUTE,
         stage="create", text=_DENIED, http={429, *range(500, 600)}),
    Rule("webhook-denied", "fatal", "An admission webhook denies it",
         f"Change what the webhook objects to. {_ASK_FOR_DEFAULT}", stage="create", text=_DENIED),
    Rule("policy-denied", "fatal", "An admission policy denies it",
         f"Change what the policy objects to. {_ASK_FOR_DEFAULT}",
         stage="create", text="ValidatingAdmissionPolicy"),
    Rule("limit-range", "fatal", "It is outside the namespace's LimitRange",
         "Keep `resources`, the `max` of `retry.memory` and the operator's defaults within the "
         "limits that the message names. A limit for the whole pod counts Refloat's helpers too, "
         "which the operator can size.", stage="create",
         text=r"(maximum|minimum) \S+ usage per|limit to request ratio per"),
    Rule("pod-security", "fatal", "It violates the namespace's PodSecurity level",
         "Remove what the message lists, such as the user 0, from the pipeline or the operator's "
         "defaults, or ask for a namespace that allows it.",
         stage="create", text="violates PodSecurity"),
    Rule("namespace-terminating", "fatal", "The namespace is being deleted",
         "Use another namespace.", stage="create", text="because it is being terminated"),
    Rule("namespace-missing", "fatal", "The namespace does not exist",
         "Create the namespace, or set REFLOAT_NAMESPACE.", grace=30, at_submission="missing",
         stage="create", http={404}, text=r'^namespaces ".*" not found'),
    Rule("version-not-served", "fatal", "The cluster has the kind, but not in this version",
         "Use the version that the message names.", grace=30, at_submission="certain",
         reasons="VersionNotServed"),
    Rule("kind-unknown", "fatal", "The cluster does not have the kind",
         "Check `kind` and `apiVersion`, and that its operator is installed.",
         grace=30, at_submission="missing", stage="create", http={404}),
    Rule("service-account-missing", "fatal", "The service account does not exist",
         "Create the service account.", grace=MINUTE, at_submission="missing",
         stage="create", text="error looking up service account"),
    Rule("rbac-denied", "fatal", "The executor may not create it",
         "The operator must grant this to the executor's account.", grace=30,
         at_submission="missing", stage="create", http={403}, text=r"cannot \w+ (resource|path)"),
    Rule("name-taken", "fatal", "The name belongs to something else",
         "Leave out metadata.name, and each attempt gets its own.", reasons="NameTaken"),
    Rule("nothing-to-delete", "fatal", "The object that a step is to delete is not there",
         "Check its name.", reasons="NothingToDelete"),
    Rule("name-in-use", "system", "An object of that name is still being deleted",
         "See what holds up its deletion.", grace=10 * MINUTE, reasons="AlreadyExists"),
    Rule("credential-expired", "system", "The executor's credential is refused; it is reloaded",
         "The operator must renew the executor's credential.", grace=HOUR,
         stage="create", http={401}),
    Rule("throttled", "system", "The API server throttles the executor; all launches pause",
         "Check the cluster's API server.", grace=HOUR, stage="create", http={429}),
    Rule("certificate-invalid", "fatal", "The API server's certificate cannot be verified",
         "Correct the certificate authority in the executor's kubeconfig.",
         grace=MINUTE, reasons="BadCertificate"),
    Rule("create-timed-out", "system", "A create timed out; it is sent again under the same name",
         "Check the cluster's API server.", grace=HOUR, stage="create",
         check=lambda f: f.http_status == 504 or f.reason == "ServerTimeout"),
    Rule("api-unreachable", "system", "The connection to the API server is refused or cut",
         "Check the executor's route to the API server.", grace=HOUR, stage="create", http={None}),
    Rule("api-unavailable", "system", "The API server is unavailable; all launches pause",
         "Check the cluster's API server.", grace=HOUR,
         stage="create", http={409, *range(500, 600)}),
    Rule("manifest-undecodable", "fatal", "A field is unknown, or of the wrong type",
         "Correct the field that the message names.", stage="create", http={400}),
    Rule("manifest-invalid", "fatal", "A field's value is not valid",
         "Correct the field that the message names.", stage="create", http={422}),
    Rule("api-refused", "fatal", "The API server refuses it for another reason",
         "Change what the message names.", stage="create", http=range(400, 500)),
)

_START: Final = (
    Rule("image-name-invalid", "fatal", "The image's name is malformed",
         "Write [registry/]name[:tag], in lower case.", reasons="InvalidImageName"),
    Rule("image-never-pulled", "fatal", "The node lacks the image, and may not pull it",
         "Load the image on the nodes, or change imagePullPolicy.", reasons="ErrImageNeverPull"),
    Rule("image-not-found", "fatal", "The registry does not have the image, or will not give it",
         "Check the image's name and tag, that it was pushed, and the pull secret.",
         grace=MINUTE, reasons=_PULL,
         text=r"not found|manifest unknown|unauthorized|denied|forbidden|does not exist"),
    Rule("registry-unavailable", "system", "The registry is down or throttling",
         "Check that the nodes can reach the registry.", grace=10 * MINUTE, reasons=_PULL),
    Rule("config-missing", "fatal", "A Secret, a ConfigMap or a key for a variable is missing",
         _CREATE_IT, grace=MINUTE, reasons="CreateContainerConfigError", text=_ABSENT),
    Rule("must-not-be-root", "fatal", "The pod must not run as root, and the image would",
         "Use an image with a numeric user, or name one: with securityContext.runAsUser, in KFP "
         "with kubernetes.set_security_context, or in the operator's defaults.pod.",
         reasons="CreateContainerConfigError", text="runAsNonRoot|non-root policy"),
    Rule("config-unresolved", "system", "The node cannot put the container's settings together",
         _CHECK_NODE, grace=5 * MINUTE, reasons="CreateContainerConfigError"),
    Rule("no-command", "fatal", "Neither the container nor its image has a command",
         "Give the container a command.",
         reasons="CreateContainerError", text="no command specified"),
    Rule("runtime-stuck", "system", "The runtime cannot create the container",
         _CHECK_NODE, grace=3 * MINUTE, reasons="CreateContainerError"),
    Rule("volume-source-missing", "fatal", "A Secret, a ConfigMap or a key for a volume is missing",
         _CREATE_IT, grace=2 * MINUTE, reasons="FailedMount",
         text=r'(secret|configmap)s? "[^"]*" not found|references non-existent'),
    Rule("pod-setup-failed", "system", "A volume cannot be attached, or the network set up",
         _CHECK_NODE, grace=10 * MINUTE,
         reasons="FailedMount FailedAttachVolume FailedCreatePodSandBox NetworkNotReady"),
    Rule("claim-missing", "fatal", "A volume's claim, or its storage class, does not exist",
         _CREATE_IT, grace=2 * MINUTE, reasons="Unschedulable ProvisioningFailed",
         text=r'(persistentvolumeclaim|storageclass\S*) "[^"]*" not found'),
    Rule("claim-unbound", "fatal", "A volume's claim is not bound yet",
         "Check the claim's storage class and its provisioner.", grace=HOUR,
         reasons="Unschedulable ProvisioningFailed",
         text="unbound .*PersistentVolumeClaim|provision"),
    Rule("queue-missing", "fatal", "The queue that it names does not exist",
         "Correct the label kueue.x-k8s.io/queue-name, or have the queue created.",
         grace=MINUTE, reasons=_QUEUED, text=r"Queue \S+ doesn't exist"),
    Rule("queue-too-small", "fatal", "It asks for more than its queue could ever give",
         "Ask for less, use another queue, or have the queue's quota raised.",
         grace=MINUTE, reasons=_QUEUED, check=_above_whole_queue),
    Rule("unschedulable", "fatal", "No node has room for the pod",
         "Ask for less, or add a node that fits.",
         grace=DAY, reasons="Unschedulable SchedulingGated"),
    Rule("kubelet-rejected", "system", "The node would not admit the pod", _NOT_THE_TASKS_FAULT,
         check=lambda f: f.reason.startswith("OutOf") or f.reason in _NOT_ADMITTED),
    Rule("program-missing", "fatal", "The program or a mount path is missing, or cannot be used",
         "Check the command's first word, and that the image or this machine has it.",
         reasons="StartError RunContainerError",
         text="not found|no such file|permission denied|exec format|(is|not) a directory"),
    Rule("arguments-too-long", "fatal", "The arguments or the environment are too large",
         "Pass large inputs as path outputs.", text="argument list too long", stage="start"),
    Rule("start-failed", "system", "The runtime failed to start the process",
         _CHECK_NODE, reasons="StartError RunContainerError"),
)

_RUN: Final = (
    Rule("out-of-disk", "user", "The task went over its disk limit, and `retry.disk` gives it more",
         "Raise resources.disk.", reasons="Evicted", text=_OWN_DISK, grows=_DISK, growth="left"),
    Rule("disk-limit", "fatal", "The task went over its disk limit, and can have no more",
         "Raise resources.disk, or set retry.disk.", reasons="Evicted", text=_OWN_DISK),
    Rule("pod-deadline", "user", "It ran past its own activeDeadlineSeconds",
         "Raise activeDeadlineSeconds.", reasons="DeadlineExceeded"),
    Rule("memory-at-cap", "fatal", "The task ran out of memory at `retry.memory.max`",
         "Raise retry.memory.max, or make the task use less.",
         reasons="OOMKilled", grows="memory", growth="none"),
    Rule("out-of-memory", "user",
         "A container ran out of memory, even if it then exited with 0; `retry.memory` grows it",
         "Raise resources.memory, or set retry.memory.", reasons="OOMKilled", grows="memory"),
    Rule("evicted-over-request", "system", "The node ran short, and the pod was over its request",
         "Ask for as much as the task uses, so that it is not the first to go.",
         reasons="Evicted", text="has larger consumption|exceeds its request"),
    Rule("node-pressure", "system", "The node ran short of memory or disk",
         _NOT_THE_TASKS_FAULT, reasons="Evicted"),
    Rule("preempted", "system", "A pod of higher priority took its place",
         _NOT_THE_TASKS_FAULT, reasons="PreemptionByScheduler Preempting"),
    Rule("preempted-by-queue", "system", "Kueue took the pod's quota back; the retry is free",
         _NOT_THE_TASKS_FAULT, free=True, reasons="WorkloadEvictedDueToPreempted"),
    Rule("node-shutdown", "system", "The node shut down",
         _NOT_THE_TASKS_FAULT, reasons="Terminated Shutdown NodeShutdown"),
    Rule("node-lost", "system", "The node stopped answering",
         _NOT_THE_TASKS_FAULT, grace=5 * MINUTE, reasons="NodeLost"),
    Rule("disrupted", "system", "The pod was drained, tainted off or collected",
         _NOT_THE_TASKS_FAULT, check=lambda f: f.disruption is not None),
    Rule("deleted", "system", "Someone else deleted the pod or the resource",
         _NOT_THE_TASKS_FAULT, reasons="PodDeleted ResourceDeleted"),
    Rule("container-lost", "system", "The node lost track of the container",
         _NOT_THE_TASKS_FAULT, reasons="ContainerStatusUnknown"),
    Rule("command-not-found", "fatal", "Exit 126 or 127: a shell could not find or run a command",
         "Check the command's name, and that the image or this machine has it.",
         reasons="Error", exit_codes={126, 127}),
    Rule("killed", "user", "Exit 137, and nothing says who killed it",
         "The cause is unknown. If it ran out of memory, give it more.",
         reasons="Error", exit_codes={137}),
    Rule("segfault", "user", "Exit 139; the retry prefers another node",
         "Look for a fault in native code, or in the node's hardware.",
         avoids_host=True, reasons="Error", exit_codes={139}),
    Rule("terminated", "user", "Exit 143, and neither Refloat nor the cluster asked it to stop",
         "Find what sent it SIGTERM.", reasons="Error", exit_codes={143}),
    Rule("dask-killed-worker", "user", "Dask's workers kept dying on one piece of work",
         "They have most likely run out of memory, so give them more. `retry.memory` can do that "
         "only if they run with `--no-nanny --memory-limit 0`.",
         reasons="Error", text=r"\.KilledWorker\b"),
    Rule("exception", "user", "A Python step raised an exception",
         "Correct the code. `refloat debug RUN NODE --pdb` runs it here, with the same inputs.",
         reasons="Error", check=lambda f: bool(f.traceback)),
    Rule("exit-code", "user", "The task exited with an error",
         "Read the log and remove the cause.", reasons="Error"),
)

_RESOURCE: Final = (
    Rule("suspended", "fatal", "The resource is suspended, as by a queue",
         "Resume it, or see why its queue does not admit it.", grace=DAY, reasons="Suspended"),
    Rule("operator-absent", "fatal", "No operator has given the resource a status",
         "Check that the operator of this kind is running, and watches this namespace.",
         grace=5 * MINUTE, reasons="NotPickedUp"),
    Rule("crash-loop", "user", "One of its containers keeps failing and being restarted",
         "Read the log and remove the cause.", grace=5 * MINUTE, reasons="CrashLoopBackOff"),
    Rule("resource-invalid", "fatal", "Its operator says that the resource itself is wrong",
         "Correct what the message names.", reasons="ResourceInvalid"),
    Rule("ray-job-lost", "system", "A Ray cluster has lost the job, as it does with its head",
         _NOT_THE_TASKS_FAULT, reasons="RayJobLost"),
    Rule("resource-failed", "user", "The resource failed, and none of its pods says why",
         "Read the message and the log, and remove the cause.", reasons="ResourceFailed"),
)

_REST: Final = (
    Rule("unrecognised", "system", "Any other signal",
         "Refloat does not know this signal; the message is the platform's own.",
         grace=10 * MINUTE),
)
# fmt: on

SECTIONS: Final = {
    "Refloat's own stops and checks": _REFLOAT,
    "What the task says": _TASK,
    "The API server's replies": _API,
    "The pod has not started": _START,
    "The pod ran, or was taken away": _RUN,
    "Resources": _RESOURCE,
    "Anything else": _REST,
}
RULES: Final = tuple(rule for section in SECTIONS.values() for rule in section)
NO_VERDICT: Final = {
    "policy-malformed": ("A `retry` or a duration is malformed", "The run is rejected"),
    "run-deadline": ("The run reaches its `deadline`", "It is stopped, and fails as `fatal`"),
    "approval-rejected": ("A person rejects an approval", "The node fails as `fatal`"),
    "approval-timeout": ("Nobody answers an approval in time", "The node fails as `fatal`"),
    "tuner-failed": ("The tuner cannot propose a trial", "The search fails as `fatal`"),
    "watch-expired": ("A watch has expired, or is cut", "The executor lists again"),
    "sidecar-lingers": (
        "A sidecar never exits",
        "The main container is judged, and the pod deleted",
    ),
}
"""Situations that are handled without a rule: what each is, and what happens. For the docs."""
