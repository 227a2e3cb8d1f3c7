"""Every rule, from the status or the reply that calls for it."""

import pytest

from refloat.config.operator_file import OperatorConfig
from refloat.plan.model import CustomRule, Growth, RetryPolicy
from refloat.protocol.events import Facts
from refloat_executor.backends.kubernetes.pods.status import keep_pull_error, read_pod
from refloat_executor.failures import facts
from refloat_retry.builtin_rules import RULES
from refloat_retry.judge import find_rule
from tests.support.statuses import (
    BEGAN,
    condition,
    disruption,
    event,
    exited,
    failed,
    pod,
    pod_facts,
    reply,
    waiting,
)
from tests.unit.retry.test_judge import verdict

RUNNING = {"running": {"startedAt": BEGAN}}
CREATING = waiting("ContainerCreating")
QUOTA = "exceeded quota: q, requested: cpu=1,memory={}, used: cpu=2,memory=3Gi, limited: cpu=2,memory=4Gi"
DENIED = 'admission webhook "w.example.com" denied the request: '
TOO_LARGE = "insufficient quota for cpu in flavor a, request (8) > maximum capacity (4)"
UNBOUND = [
    condition(
        "PodScheduled",
        "False",
        "Unschedulable",
        "0/3 nodes are available: pod has unbound immediate PersistentVolumeClaims",
    )
]
OWN_DISK = {
    "reason": "Evicted",
    "message": 'Container main exceeded its local ephemeral storage limit "1Gi".',
}
PRESSURE = {"reason": "Evicted", "conditions": disruption("TerminationByKubelet")}
OUT_OF_MEMORY = failed(exited(137, "OOMKilled"))
PREEMPTED = failed(exited(137), conditions=disruption("PreemptionByScheduler"), deleted=True)


def growing(resource, most):
    return {"growth": {resource: Growth(factor=2, max=most)}}


# The rule, its verdict, whether it waits first, the facts, and the task's policy.
CASES = [
    (
        "timeout",
        "user",
        False,
        Facts(stage="run", reason="Error", exit_code=143, stopped="timeout"),
    ),
    ("interrupted", "system", False, facts("run", "Interrupted")),
    ("executor-lost", "system", False, facts("run", "ExecutorLost")),
    ("outcome-lost", "system", False, facts("run", "OutcomeLost")),
    ("dead-letter", "fatal", False, facts("run", "DeadLetter")),
    ("invalid-input", "fatal", False, facts("prepare", "InvalidInput")),
    ("invalid-pipeline", "fatal", False, facts("prepare", "InvalidPipeline")),
    ("exception", "user", False, facts("run", "Error", "KeyError: 1", traceback="File a.py")),
    ("pool-too-small", "fatal", False, facts("prepare", "PoolTooSmall")),
    ("previous-outdated", "fatal", False, facts("prepare", "PreviousOutdated")),
    ("pool-deadlock", "fatal", False, facts("prepare", "PoolDeadlock")),
    ("invalid-spec", "fatal", False, facts("prepare", "InvalidSpec")),
    ("not-allowed", "fatal", False, facts("prepare", "NotAllowed")),
    ("secret-file-missing", "fatal", False, facts("prepare", "SecretNotFound")),
    ("artifact-missing", "fatal", False, facts("prepare", "ArtifactMissing")),
    ("output-undeliverable", "fatal", False, facts("collect", "OutputUndeliverable")),
    ("input-unavailable", "fatal", False, facts("prepare", "InputUnavailable")),
    ("output-holds-secret", "fatal", False, facts("collect", "OutputHoldsSecret")),
    ("earlier-attempt-running", "fatal", True, facts("create", "EarlierAttemptRunning")),
    ("installing-packages", "system", True, facts("prepare", "InstallingPackages")),
    ("awaiting-turn", "system", True, facts("prepare", "AwaitingTurn")),
    (
        "package-index-down",
        "system",
        False,
        facts("prepare", "SetupFailed", "Retrying after connection broken"),
    ),
    (
        "package-install-failed",
        "fatal",
        False,
        facts("prepare", "SetupFailed", "No matching distribution"),
    ),
    ("storage-error", "system", False, facts("collect", "StorageError")),
    ("awaiting-room", "fatal", True, facts("prepare", "AwaitingRoom")),
    ("disk-full", "system", False, facts("run", "DiskFull")),
    ("filled-disk", "user", False, facts("run", "FilledDisk")),
    (
        "helper-failed",
        "system",
        False,
        failed(waiting("PodInitializing"), init={"refloat-fill": exited(137, "OOMKilled")}),
    ),
    ("relay-failed", "system", False, facts("prepare", "RelayFailed", http_status=403)),
    ("declared-fatal", "fatal", False, failed(exited(1, message='{"fatal": true}'))),
    ("declared-delay", "user", False, failed(exited(127, message='{"retry_after": "5m"}'))),
    ("metrics-lost", "system", False, facts("collect", "MetricsLost")),
    ("metric-missing", "user", False, facts("collect", "MetricMissing")),
    ("metric-not-finite", "user", False, facts("collect", "MetricNotFinite")),
    ("bad-output", "user", False, facts("collect", "OutputMissing")),
    ("request-too-large", "fatal", False, reply(413, "Request entity too large")),
    ("request-too-large", "fatal", False, reply(500, "etcdserver: request is too large")),
    (
        "etcd-unavailable",
        "system",
        True,
        reply(403, 'pods "p" is forbidden: etcdserver: leader changed'),
    ),
    ("quota-too-small", "fatal", False, reply(403, QUOTA.format("4300M"))),
    ("quota-full", "fatal", True, reply(403, QUOTA.format("4096Mi"))),
    ("quota-full", "fatal", True, reply(400, DENIED + QUOTA.format("2Gi"))),
    (
        "quota-needs-resources",
        "fatal",
        False,
        reply(403, "failed quota: q: must specify limits.cpu for: main"),
    ),
    ("quota-behind", "system", True, reply(403, "status unknown for quota: q")),
    ("quota-behind", "system", True, reply(500, "resource quota evaluation timed out")),
    (
        "quota-race",
        "system",
        True,
        reply(409, 'Operation cannot be fulfilled on resourcequotas "q"', "Conflict"),
    ),
    ("webhook-down", "system", True, reply(500, 'failed calling webhook "w.example.com"')),
    ("webhook-busy", "fatal", True, reply(429, DENIED + "slow down")),
    ("webhook-denied", "fatal", False, reply(404, DENIED + "team not found")),
    (
        "policy-denied",
        "fatal",
        False,
        reply(422, "is forbidden: ValidatingAdmissionPolicy 'p' with binding 'b' denied request"),
    ),
    (
        "limit-range",
        "fatal",
        False,
        reply(403, "minimum cpu usage per Pod is 1, but request is 10m"),
    ),
    ("pod-security", "fatal", False, reply(403, 'violates PodSecurity "restricted:latest"')),
    (
        "namespace-terminating",
        "fatal",
        False,
        reply(403, "unable to create new content in namespace n because it is being terminated"),
    ),
    ("namespace-missing", "fatal", True, reply(404, 'namespaces "n" not found')),
    ("version-not-served", "fatal", True, reply(404, "", "VersionNotServed")),
    ("kind-unknown", "fatal", True, reply(404, "404 page not found")),
    ("service-account-missing", "fatal", True, reply(403, "error looking up service account n/a")),
    ("rbac-denied", "fatal", True, reply(403, 'User "u" cannot create resource "pods"')),
    ("name-taken", "fatal", False, reply(409, "", "NameTaken")),
    ("nothing-to-delete", "fatal", False, facts("run", "NothingToDelete")),
    ("name-in-use", "system", True, reply(409, "object is being deleted", "AlreadyExists")),
    ("credential-expired", "system", True, reply(401, "Unauthorized")),
    ("throttled", "system", True, reply(429, "Too many requests, please try again later.")),
    (
        "certificate-invalid",
        "fatal",
        True,
        reply(None, "certificate verify failed", "BadCertificate"),
    ),
    ("create-timed-out", "system", True, reply(504, "", "Timeout")),
    ("create-timed-out", "system", True, reply(500, "", "ServerTimeout")),
    ("api-unreachable", "system", True, reply(None, "Connection reset by peer", "Unreachable")),
    ("api-unavailable", "system", True, reply(502, "Bad Gateway")),
    (
        "manifest-undecodable",
        "fatal",
        False,
        reply(400, 'Pod in version "v1" cannot be handled as a Pod'),
    ),
    ("manifest-invalid", "fatal", False, reply(422, 'Pod "p" is invalid')),
    ("api-refused", "fatal", False, reply(403, "no PriorityClass with name high was found")),
    (
        "image-name-invalid",
        "fatal",
        False,
        pod_facts(waiting("PodInitializing"), init={"i": waiting("InvalidImageName")}),
    ),
    ("image-never-pulled", "fatal", False, pod_facts(waiting("ErrImageNeverPull"))),
    ("image-not-found", "fatal", True, pod_facts(waiting("ErrImagePull", "manifest unknown"))),
    (
        "registry-unavailable",
        "system",
        True,
        pod_facts(waiting("ErrImagePull", "pull QPS exceeded")),
    ),
    (
        "config-missing",
        "fatal",
        True,
        pod_facts(waiting("CreateContainerConfigError", "couldn't find key k in Secret n/s")),
    ),
    (
        "must-not-be-root",
        "fatal",
        False,
        pod_facts(
            waiting(
                "CreateContainerConfigError",
                "container has runAsNonRoot and image will run as root",
            )
        ),
    ),
    (
        "config-unresolved",
        "system",
        True,
        pod_facts(waiting("CreateContainerConfigError", "failed to sync secret cache")),
    ),
    (
        "no-command",
        "fatal",
        False,
        pod_facts(waiting("CreateContainerError", "no command specified")),
    ),
    (
        "runtime-stuck",
        "system",
        True,
        pod_facts(waiting("CreateContainerError", "failed to reserve container name")),
    ),
    (
        "volume-source-missing",
        "fatal",
        True,
        pod_facts(CREATING, events=[event("FailedMount", 'configmap "c" not found')]),
    ),
    (
        "pod-setup-failed",
        "system",
        True,
        pod_facts(CREATING, events=[event("FailedAttachVolume", "Multi-Attach error")]),
    ),
    (
        "claim-missing",
        "fatal",
        True,
        pod_facts(
            conditions=UNBOUND,
            events=[
                event(
                    "ProvisioningFailed",
                    'storageclass.storage.k8s.io "fast" not found',
                    "PersistentVolumeClaim",
                )
            ],
        ),
    ),
    ("claim-unbound", "fatal", True, pod_facts(conditions=UNBOUND)),
    (
        "unschedulable",
        "fatal",
        True,
        pod_facts(conditions=[condition("PodScheduled", "False", "SchedulingGated")]),
    ),
    ("kubelet-rejected", "system", False, failed(reason="OutOfnvidia.com/gpu")),
    ("kubelet-rejected", "system", False, failed(reason="UnexpectedAdmissionError")),
    (
        "program-missing",
        "fatal",
        False,
        failed(exited(128, "StartError", "executable file not found in $PATH")),
    ),
    (
        "arguments-too-long",
        "fatal",
        False,
        failed(exited(128, "StartError", "argument list too long")),
    ),
    ("start-failed", "system", False, failed(exited(128, "StartError", "context canceled"))),
    (
        "out-of-disk",
        "user",
        False,
        failed(exited(137), **OWN_DISK),
        growing("ephemeral-storage", "2Gi"),
    ),
    ("disk-limit", "fatal", False, failed(exited(137), **OWN_DISK)),
    (
        "disk-limit",
        "fatal",
        False,
        failed(exited(137), **OWN_DISK),
        growing("ephemeral-storage", "1Gi"),
    ),
    ("pod-deadline", "user", False, failed(exited(137), reason="DeadlineExceeded")),
    ("memory-at-cap", "fatal", False, OUT_OF_MEMORY, growing("memory", "1Gi")),
    ("out-of-memory", "user", False, pod_facts(exited(0, "OOMKilled"), "Succeeded")),
    (
        "out-of-memory",
        "user",
        False,
        failed(exited(137, "OOMKilled"), conditions=disruption("EvictionByEvictionAPI")),
    ),
    (
        "evicted-over-request",
        "system",
        False,
        failed(
            exited(137),
            **PRESSURE,
            message="The node was low on resource: memory. Container main was using 2Gi, request is 1Gi, has larger consumption of memory.",
        ),
    ),
    (
        "node-pressure",
        "system",
        False,
        failed(
            exited(137, "ContainerStatusUnknown"),
            **PRESSURE,
            message="The node was low on resource: ephemeral-storage.",
        ),
    ),
    ("preempted", "system", False, PREEMPTED),
    (
        "preempted",
        "system",
        False,
        pod_facts(
            exited(0, "Completed"),
            "Succeeded",
            conditions=disruption("PreemptionByScheduler"),
            deleted=True,
        ),
    ),
    ("node-shutdown", "system", False, failed(exited(143), reason="Terminated")),
    (
        "node-lost",
        "system",
        True,
        pod_facts(
            RUNNING,
            "Running",
            conditions=[condition("Ready", "False"), condition("ContainersReady", "True")],
        ),
    ),
    (
        "disrupted",
        "system",
        False,
        failed(exited(1), conditions=disruption("DeletionByTaintManager")),
    ),
    ("deleted", "system", False, failed(exited(143), deleted=True)),
    ("container-lost", "system", False, failed(exited(137, "ContainerStatusUnknown"))),
    ("command-not-found", "fatal", False, failed(exited(126))),
    ("killed", "user", False, failed(exited(137))),
    ("segfault", "user", False, failed(exited(139))),
    ("terminated", "user", False, failed(exited(143))),
    ("exit-code", "user", False, pod_facts(exited(1), "Running")),
    ("suspended", "fatal", True, facts("start", "Suspended")),
    ("operator-absent", "fatal", True, facts("start", "NotPickedUp")),
    ("crash-loop", "user", True, pod_facts(waiting("CrashLoopBackOff"))),
    ("resource-invalid", "fatal", False, facts("run", "ResourceInvalid")),
    (
        "dask-killed-worker",
        "user",
        False,
        facts("run", "Error", "distributed.scheduler.KilledWorker: Attempted to run task"),
    ),
    ("ray-job-lost", "system", False, facts("run", "RayJobLost")),
    ("queue-missing", "fatal", True, facts("start", "Suspended", "ClusterQueue q doesn't exist")),
    ("queue-too-small", "fatal", True, facts("start", "SchedulingGated", TOO_LARGE)),
    (
        "suspended",
        "fatal",
        True,
        facts("start", "Suspended", f"{TOO_LARGE}, insufficient unused quota for cpu in flavor b"),
    ),
    (
        "preempted-by-queue",
        "system",
        False,
        failed(
            exited(137),
            conditions=[condition("TerminationTarget", "True", "WorkloadEvictedDueToPreempted")],
            deleted=True,
        ),
    ),
    ("resource-failed", "user", False, facts("run", "ResourceFailed")),
    ("unrecognised", "system", True, failed(reason="SomethingNew")),
]


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_the_rule_for(case):
    rule = find_rule(case[3], RetryPolicy(**dict(*case[4:])), OperatorConfig())
    assert (rule.name, rule.verdict, rule.grace > 0) == case[:3]


def test_every_rule_has_a_case():
    assert {rule.name for rule in RULES} == {case[0] for case in CASES}


def test_what_is_no_failure():
    assert pod_facts(RUNNING, "Running", conditions=disruption("EvictionByEvictionAPI")) is None
    assert (
        pod_facts(
            exited(0, "Completed"), "Succeeded", conditions=disruption("EvictionByEvictionAPI")
        )
        is None
    )
    assert (
        pod_facts(CREATING, events=[event("FailedMount", "timed out"), event("Pulling", "")])
        is None
    )
    with_sidecar = pod(exited(0, "Completed"), "Failed", init={"proxy": exited(137)})
    with_sidecar["spec"]["initContainers"][0]["restartPolicy"] = "Always"
    assert read_pod(with_sidecar).failure is None


def test_backing_off_keeps_the_pull_error():
    error = pod_facts(waiting("ErrImagePull", "not found"))
    assert (
        keep_pull_error(error, pod_facts(waiting("ImagePullBackOff", "Back-off pulling image")))
        == error
    )


def test_only_the_container_that_ran_out_grows_and_only_for_that_cause():
    policy = {"limit": 1, **growing("memory", "1500Mi")}
    in_init = failed(waiting("PodInitializing"), init={"fetch": exited(137, "OOMKilled")})
    sizes = [
        {name: size.limits["memory"] for name, size in verdict(found, **policy).resize.items()}
        for found in (OUT_OF_MEMORY, in_init, PREEMPTED, failed(exited(137)))
    ]
    assert sizes == [{"main": "1500Mi"}, {"fetch": "128Mi"}, {}, {}]


def test_another_host_is_preferred_after_the_platforms_fault_or_a_segfault():
    hosts = [
        verdict(found, limit=1).avoid_host
        for found in (PREEMPTED, failed(exited(139)), failed(exited(1)))
    ]
    assert hosts == ["host-1", "host-1", None]


@pytest.mark.parametrize(
    ("conditions", "found", "applies"),
    [
        ({"exit_codes": [137]}, failed(exited(137)), True),
        ({"exit_codes": [137]}, PREEMPTED, False),
        ({"exit_codes": [127]}, failed(exited(127)), True),
        ({"exit_codes": [1]}, failed(exited(1, message='{"retry_after": 5}')), False),
        ({"exit_codes": [1], "log": "CUDA"}, failed(exited(1)), False),
        ({"reasons": ["PreemptionByScheduler"]}, PREEMPTED, True),
        ({"reasons": ["out-of-memory"]}, OUT_OF_MEMORY, True),
        ({"message": "quota: q"}, reply(403, QUOTA.format("1Gi")), True),
    ],
)
def test_a_custom_rule(conditions, found, applies):
    own, operators = (
        CustomRule(name=name, verdict="fatal", **conditions) for name in ("own", "operators")
    )
    assert (
        find_rule(found, RetryPolicy(rules=[own]), OperatorConfig(rules=[operators])).name == "own"
    ) == applies
    assert (
        find_rule(found, RetryPolicy(), OperatorConfig(rules=[operators])).name == "operators"
    ) == applies
