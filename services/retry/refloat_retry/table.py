"""The rules, in order. The first that matches gives the verdict.

Evidence is weighed from the most certain to the least: Refloat's own stops and checks, the API
server's replies, the pod's own limits, signs of disruption, and last of all the exit code.
"""

import re
from typing import Final

from refloat.events import Facts
from refloat.quantities import parse_quantity
from refloat_retry.rule import Rule

MINUTE: Final = 60
HOUR: Final = 3_600
DAY: Final = 86_400
_PULL: Final = "ErrImagePull ImagePullBackOff"


def _above_whole_quota(facts: Facts) -> bool:
    def amounts(label: str) -> dict[str, str]:
        listed = re.search(rf"{label}: (\S+)", facts.message)
        return dict(re.findall(r"([^=,]+)=([^,]+)", listed[1])) if listed else {}

    limits = amounts("limited")
    pairs = [
        (parse_quantity(amount), parse_quantity(limits.get(name, "")))
        for name, amount in amounts("requested").items()
    ]
    return any(None not in (want, most) and (want or 0) > (most or 0) for want, most in pairs)


# fmt: off
RULES: Final = (
    # Refloat's own stops and checks.
    Rule("timeout", "user", "The attempt ran past its `timeout`",
         "Raise the task's timeout, or make it do less.", stopped="timeout"),
    Rule("interrupted", "system", "Refloat was shut down while the attempt ran",
         "Nothing is wrong with the task.", free=True, reasons="Interrupted"),
    Rule("executor-lost", "system", "The executor died, and the attempt could not be adopted",
         "See the executor's log for why it ended.", reasons="ExecutorLost"),
    Rule("invalid-input", "fatal", "An expression cannot be evaluated",
         "Correct the expression, or the value that it reads.", reasons="InvalidInput"),
    Rule("invalid-spec", "fatal", "A value known only at run time is not valid, such as `4GB`",
         "Correct the value.", reasons="InvalidSpec"),
    Rule("secret-file-missing", "fatal", "A secret's file is not under REFLOAT_HOME",
         "Create the file, then retry the run.", reasons="SecretNotFound"),
    Rule("artifact-missing", "fatal", "An input is no longer in the store",
         "Check that every executor has the same REFLOAT_STORE.", reasons="ArtifactMissing"),
    Rule("installing-packages", "system", "A component's packages are being installed",
         "Check that pip can reach its index.", grace=HOUR, reasons="InstallingPackages"),
    Rule("package-index-down", "system", "pip cannot reach its index",
         "Check that pip can reach its index.", reasons="SetupFailed",
         text=r"connection broken|timed out|connectionerror|too many 5\d\d|http error 5\d\d"),
    Rule("package-install-failed", "fatal", "pip refuses a component's packages",
         "Correct the component's packages_to_install.", reasons="SetupFailed"),
    Rule("storage-error", "system", "The store or the executor's disk failed",
         "Check REFLOAT_STORE, and the free space there and under REFLOAT_HOME.",
         reasons="StorageError"),
    Rule("bad-output", "user", "The task exited 0, but an output is missing or of the wrong type",
         "Write each declared output.", reasons="OutputMissing OutputInvalid"),

    # The API server's replies to a create.
    Rule("request-too-large", "fatal", "The manifest is too large",
         "Pass large inputs as path outputs, not as arguments or env.",
         stage="create", check=lambda f: f.http_status == 413 or "is too large" in f.message),
    Rule("quota-too-small", "fatal", "The request is above the namespace's whole quota",
         "Ask for less, or have the quota raised.",
         stage="create", text="exceeded quota", check=_above_whole_quota),
    Rule("quota-full", "fatal", "The quota is full for now",
         "Free the quota, or have it raised.", grace=DAY, stage="create", text="exceeded quota"),
    Rule("quota-needs-resources", "fatal", "The quota demands requests or limits",
         "Set the resources that the message names.",
         stage="create", text="failed quota.*must specify"),
    Rule("namespace-missing", "fatal", "The namespace does not exist",
         "Create the namespace, or set REFLOAT_NAMESPACE.",
         grace=30, stage="create", http={404}, text=r'^namespaces ".*" not found'),
    Rule("service-account-missing", "fatal", "The service account does not exist",
         "Create the service account.",
         grace=MINUTE, stage="create", text="error looking up service account"),
    Rule("api-unavailable", "system", "The API server is down, busy, or cannot be reached",
         "Check the cluster's API server, and the executor's route to it.", grace=HOUR,
         stage="create", http={None, 401, 409, 429, *range(500, 600)}),
    Rule("rbac-denied", "fatal", "The executor may not create pods",
         "The operator must let the executor's account create pods in this namespace.",
         grace=30, stage="create", http={403}, text="cannot create resource"),
    Rule("api-refused", "fatal", "The API server refuses the manifest",
         "Change what the message names.", stage="create", http=range(400, 500)),

    # The pod has not started.
    Rule("image-name-invalid", "fatal", "The image's name is malformed",
         "Write [registry/]name[:tag], in lower case.", reasons="InvalidImageName"),
    Rule("image-not-found", "fatal", "The registry does not have the image, or will not give it",
         "Check the image's name and tag, that it was pushed, and the pull secret.",
         grace=MINUTE, reasons=_PULL,
         text=r"not found|manifest unknown|unauthorized|denied|forbidden|does not exist"),
    Rule("registry-unavailable", "system", "The registry is down or throttling",
         "Check that the nodes can reach the registry.", grace=10 * MINUTE, reasons=_PULL),
    Rule("config-missing", "fatal", "A Secret, a ConfigMap or one of their keys is missing",
         "Create it in the run's namespace, then retry the run.", grace=MINUTE,
         reasons="CreateContainerConfigError", text="not found|couldn't find key"),
    Rule("unschedulable", "fatal", "No node has room for the pod",
         "Ask for less, or add a node that fits.",
         grace=DAY, reasons="Unschedulable SchedulingGated"),
    Rule("program-missing", "fatal", "The program does not exist, or cannot be executed",
         "Check the command's first word, and that the image or this machine has it.",
         reasons="StartError",
         text="not found|no such file|permission denied|exec format|(is|not) a directory"),
    Rule("arguments-too-long", "fatal", "The arguments or the environment are too large",
         "Pass large inputs as path outputs.", text="argument list too long", stage="start"),

    # The pod ran, or was taken away.
    Rule("out-of-memory", "user", "The task went over its memory limit",
         "Raise resources.memory.", reasons="OOMKilled"),
    Rule("disrupted", "system", "The pod was preempted, evicted or drained",
         "Nothing is wrong with the task.", check=lambda f: f.disruption is not None),
    Rule("pod-deleted", "system", "Someone else deleted the pod",
         "Nothing is wrong with the task.", reasons="PodDeleted"),
    Rule("command-not-found", "fatal", "The shell could not find or execute a command",
         "Check the command's name, and that the image or this machine has it.",
         reasons="Error", exit_codes={126, 127}),
    Rule("killed", "user", "The process was killed, and nothing says why",
         "If it ran out of memory, give it more.", reasons="Error", exit_codes={137}),
    Rule("exit-code", "user", "The task exited with an error",
         "Read the log and remove the cause.", reasons="Error"),
    Rule("unrecognised", "system", "Anything else",
         "Refloat does not know this signal; the message is the platform's own.",
         grace=10 * MINUTE),
)
# fmt: on
