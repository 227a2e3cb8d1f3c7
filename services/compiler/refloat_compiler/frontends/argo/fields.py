"""Reads Argo's fields and scalars as Argo does.

Each field is supported, or has no effect here and gets a note, or is refused. Argo reads a file as
YAML 1.1, so an unquoted scalar such as `yes` or `0755` means something else than in the native
format.
"""

import math
import re
from collections.abc import Collection, Mapping
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import quote
from refloat.documents.fields import Place
from refloat.documents.yaml_tree import Scalar
from refloat.expressions.golang.printing import printed, without_exponent
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import text

AS_RESOURCE: Final = "To have Argo itself run it, make the Workflow a task's `resource`."
BODIES: Final = (
    "container",
    "script",
    "containerSet",
    "resource",
    "http",
    "suspend",
    "steps",
    "dag",
)
LOOPS: Final = ("withItems", "withParam", "withSequence")
POD: Final = (
    "nodeSelector", "affinity", "tolerations", "securityContext", "serviceAccountName",
    "automountServiceAccountToken", "hostAliases", "schedulerName", "imagePullSecrets",
    "hostNetwork", "dnsPolicy", "dnsConfig", "priorityClassName", "resourceClaims",
)  # fmt: skip
SPEC: Final = (
    *POD, "entrypoint", "templates", "arguments", "onExit", "hooks", "volumes",
    "volumeClaimTemplates", "parallelism", "activeDeadlineSeconds", "retryStrategy", "podMetadata",
    "podSpecPatch", "podPriorityClassName", "templateDefaults", "workflowTemplateRef",
    "workflowMetadata", "synchronization", "suspend", "priority", "artifactRepositoryRef",
)  # fmt: skip
INERT_IN_SPEC: Final = (
    "ttlStrategy", "podGC", "archiveLogs", "artifactGC", "executor", "metrics", "volumeClaimGC",
    "podDisruptionBudget",
)  # fmt: skip
TEMPLATE: Final = (
    *BODIES, *POD, "name", "inputs", "outputs", "metadata", "volumes", "initContainers", "sidecars",
    "podSpecPatch", "retryStrategy", "parallelism", "timeout", "activeDeadlineSeconds",
    "synchronization", "memoize", "failFast", "archiveLocation",
)  # fmt: skip
INERT_IN_TEMPLATE: Final = ("executor", "annotations", "progress", "priority", "metrics")
_REFUSED: Final = """
    daemon plugin data shutdown oss hdfs artifactory event flags mergeStrategy
    manifestFrom roleARN encryptionOptions caSecret objectLocking oauth2 clientCert
    sshPrivateKeySecret insecureIgnoreHostKey insecureSkipTLS
"""
_CLEANUP_REASON: Final = (
    "pods are removed when they end, and logs and artifacts are kept with the run"
)
_NO_EFFECT: Final = {
    **dict.fromkeys(("ttlStrategy", "podGC", "archiveLogs"), _CLEANUP_REASON),
    **dict.fromkeys(
        ("executor", "annotations", "progress", "priority"), "it is for Argo's controller"
    ),
    **dict.fromkeys(
        ("successfulJobsHistoryLimit", "failedJobsHistoryLimit"), "runs stay until they are deleted"
    ),
    **dict.fromkeys(
        ("keyFormat", "keyPrefix", "blobNameFormat"),
        "an artifact without a key is kept in Refloat's store",
    ),
    "artifactGC": "an artifact goes with its run, or stays for good if it has a key",
    "podDisruptionBudget": "a step that is evicted is run again",
    "metrics": "there are no custom Prometheus metrics",
    "volumeClaimGC": "claims are removed when the run succeeds, and kept for a retry if it fails",
    "globalName": "only an output can be global",
}
_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,127}")
_VALUE_NAME: Final = re.compile(r"[A-Za-z0-9_-]{1,128}")

# The unquoted scalars that are not text in YAML 1.1.
_WORDS: Final[dict[str, bool | None]] = {
    spelling: meaning
    for words, meaning in (("true yes y on", True), ("false no n off", False), ("null ~", None))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
_OCTAL: Final = re.compile(r"[-+]?0[0-7]+")
_INTEGER: Final = re.compile(r"[-+]?(0|[1-9][0-9]*|0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+)")
_FLOAT: Final = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def read_fields(
    place: Place | None,
    known: Collection[str],
    context: CompileContext,
    inert: Collection[str] = (),
) -> dict[str, Place]:
    """Like `Place.fields`, but an `inert` field gets a note, and a refused one a fix."""
    if place is None:
        return {}
    refused: Mapping[str, str] = dict.fromkeys(_REFUSED.split(), AS_RESOURCE)
    # An SDK may write out a default, such as `daemon: false`, which is no reason to refuse.
    written = place.entries()
    unset = [key for key in written if key in refused and written[key].value() in (False, None, [])]
    fields = place.fields([*known, *inert, *unset], refused)
    for key in (key for key in fields if key in inert):
        context.note(fields[key], f"`{key}` has no effect: {_NO_EFFECT[key]}")
    return {key: each for key, each in fields.items() if key in known}


def is_on(place: Place | None) -> bool:
    """Whether a switch is there and true. Any value that is no bool is a problem."""
    value = place.value(meaning) if place else None
    if place and not isinstance(value, bool | None):
        place.problem(f"{quote(value)} is not true or false", "Write one of them, without quotes.")
    return value is True


def set_fields(place: Place) -> dict[str, Place]:
    """The fields that are not null, for a look ahead that leaves their checking to another."""
    return {key: each for key, each in place.entries().items() if not each.is_null}


def loop_of(step: Place) -> str | None:
    """The field that makes a step a loop, if there is one.

    Argo runs a step with an empty loop field as an ordinary step, unless the step reads `item`.
    """
    written = step.entries()
    for key in (key for key in LOOPS if key in written and not written[key].is_null):
        is_empty = written[key].value() in ([], "")
        if not is_empty or re.search(r"\{\{[^}]*\bitem\b", repr(step.value())):
            return key
    return None


def by_name(places: list[Place], *, values: bool = False) -> dict[str, Place]:
    """Index a list by its items' `name`, and report names that are invalid or repeated.

    With `values` the items are parameters or artifacts, whose names may also hold `_`.
    """
    named: dict[str, Place] = {}
    for place in places:
        written = place.entries().get("name")
        name = text(written)
        if not (_VALUE_NAME if values else _NAME).fullmatch(name):
            (written or place).problem(
                f"{quote(name)} is not a valid name", "Use letters, digits and -."
            )
        elif name in named:
            place.problem(
                f"the name {name} is used on line {named[name].line}", "Rename one of them."
            )
        else:
            named[name] = place
    return named


def meaning(scalar: Scalar) -> Json:
    """The value of a scalar in YAML 1.1, for `Place.value`."""
    text = scalar.text
    if not scalar.plain or len(text) > 300 or text.startswith("_"):
        return text
    if text in _WORDS or not text:
        return _WORDS.get(text)
    digits = text.replace("_", "")
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits) and -(2**63) <= int(digits, 0) < 2**64:
        return int(digits, 0)
    is_float = _FLOAT.fullmatch(digits) and math.isfinite(float(digits))
    return float(digits) if is_float else text


def parameter_text(place: Place) -> str | None:
    """The text that Argo makes of a number or a bool in a parameter. None for any other value."""
    value = place.value(meaning)
    if isinstance(value, bool):
        return printed(value)
    return without_exponent(float(value)) if isinstance(value, int | float) else None
