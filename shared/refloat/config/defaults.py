"""Reads `defaults` and `helpers` of the operator's file.

A mistake in a default would reach every pipeline, so the outer fields of `pod` are checked here,
where the file can still be refused. The API server checks the inner ones, in each run's dry run.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.common.quantities import check_quantity, parse_quantity
from refloat.common.values import ValueType, check_json, from_text
from refloat.config import task_settings
from refloat.documents.fields import Place
from refloat.plan.manifests import as_pod, merge, select, subfield
from refloat.plan.model import Origin, RetryPolicy, Reuse, Secret
from refloat.plan.requirements import check_image

_SIDES: Final = ("requests", "limits")
_SPEC_MAPPINGS: Final = ("affinity", "dnsConfig", "nodeSelector", "os", "securityContext")
_SPEC_LISTS: Final = (
    "containers", "hostAliases", "imagePullSecrets", "initContainers", "resourceClaims",
    "schedulingGates", "tolerations", "topologySpreadConstraints", "volumes",
)  # fmt: skip
_SPEC_SCALARS: Final = (
    "activeDeadlineSeconds", "automountServiceAccountToken", "dnsPolicy", "enableServiceLinks",
    "hostIPC", "hostNetwork", "hostPID", "hostUsers", "preemptionPolicy", "priorityClassName",
    "runtimeClassName", "schedulerName", "serviceAccountName", "shareProcessNamespace",
    "terminationGracePeriodSeconds",
)  # fmt: skip
_SPEC_FIELDS: Final = (*_SPEC_MAPPINGS, *_SPEC_LISTS, *_SPEC_SCALARS)
_NOT_IN_SPEC: Final = {
    "restartPolicy": "Refloat restarts a task itself. Use `retry`.",
    "resources": "Put `resources` beside `pod`, or in the container `main`.",
}
_MAIN_LISTS: Final = ("env", "envFrom", "volumeMounts")
_MAIN_FIELDS: Final = ("name", "imagePullPolicy", "resources", "securityContext", *_MAIN_LISTS)
_NOT_IN_MAIN: Final = {
    "image": "Put `image` beside `pod`.",
    **dict.fromkeys(("command", "args"), "Each task has its own."),
}
_SECURITY_TYPES: Final[dict[str, ValueType]] = {
    **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), "int"),
    **dict.fromkeys(("runAsNonRoot", "allowPrivilegeEscalation", "readOnlyRootFilesystem"), "bool"),
}
"""The API server does not say in which field it finds a wrong type, so the usual ones are checked.
"""


@dataclass
class Defaults:
    """The settings of a task whose pipeline does not state them."""

    image: str | None = None
    env: dict[str, str | Secret] = field(default_factory=dict)
    pod: Json = None
    """A pod with `metadata` and `spec`, and one container. `env` and `resources` are in it too."""
    origins: dict[str, Origin] = field(default_factory=dict)
    """Where each field of `pod` was written, by a name such as `spec.tolerations[0].key`."""
    checkpoint_every: float | None = None
    retry: RetryPolicy | None = None
    timeout: float | None = None
    interruptible: bool = False
    cache: bool = False
    reuse: Reuse | None = None


def read_defaults(place: Place) -> Defaults:
    known = [name for name in task_settings.SETTINGS if name not in ("files", "packages", "pool")]
    fields = place.fields(known, {"files": "Files travel with a pipeline. List them there."})
    defaults = Defaults(
        interruptible=task_settings.read_bool(fields.get("interruptible"), _read_plain),
        cache=task_settings.read_bool(fields.get("cache"), _read_plain),
    )
    if image := fields.get("image"):
        _read_plain(image, check_image)
        defaults.image = image.text()
    if retry := fields.get("retry"):
        defaults.retry = task_settings.read_retry(task_settings.retry_fields(retry), _read_plain)
    if timeout := fields.get("timeout"):
        defaults.timeout = task_settings.read_timeout(timeout, _read_plain)
    if reuse := fields.get("reuse"):
        defaults.reuse = task_settings.read_reuse(reuse, _read_plain) or None
    if checkpoint := fields.get("checkpoint"):
        defaults.checkpoint_every = task_settings.read_checkpoint(checkpoint, _read_plain)
    main: Json = {"name": "main"}
    if env := fields.get("env"):
        defaults.env = _read_env(env)
        main["env"] = [_variable(name, value) for name, value in defaults.env.items()]
    if resources := fields.get("resources"):
        main["resources"] = _read_short_sizes(resources)
    if fields.keys() & {"pod", "env", "resources"}:
        defaults.pod = {"metadata": {}, "spec": {"containers": [main]}}
    if (pod := fields.get("pod")) and _check_pod(pod):
        written = as_pod(_read_json(pod, "", (), defaults.origins))
        for _, variable in select(written, "spec.containers.*.env.*"):
            if (name := variable.get("name")) in defaults.env:
                pod.problem(f"the variable {name} is also set in `env`", "Keep one of the two.")
        defaults.pod = merge(defaults.pod, written)
        _check_sides(pod, defaults.pod["spec"]["containers"][0].get("resources") or {})
    return defaults


def read_helpers(place: Place) -> Json:
    """Return the helpers' requests and limits. They are written as a task's or as a container's."""
    fields = place.fields(("resources",), {"image": "Set REFLOAT_HELPER_IMAGE."})
    if (resources := fields.get("resources")) is None:
        return {}
    if resources.entries().keys().isdisjoint(_SIDES):
        sizes = _read_short_sizes(resources)
    else:
        sizes = _read_sizes(resources)
        _check_sides(resources, sizes)
    if any("/" in name for amounts in sizes.values() for name in amounts):
        resources.problem("a helper has no use for a device", "Give it only cpu, memory and disk.")
    return sizes


def _read_plain(place: Place, convert: Callable[[str], Json]) -> Json:
    """The `ReadScalar` of the operator's file, where an expression has nothing to read."""

    def read(text: str) -> Json:
        if "${{" in text:
            raise Invalid("the operator's file has no expressions", "Write a plain value.")
        return convert(text)

    return place.read(read)


def _read_env(place: Place) -> dict[str, str | Secret]:
    env: dict[str, str | Secret] = {}
    for name, each in place.entries().items():
        task_settings.check_variable(name, each)
        if each.is_mapping:
            env[name] = task_settings.read_secret(each, _read_plain) or ""
        else:
            env[name] = _read_plain(each, str) or ""
    return env


def _variable(name: str, value: str | Secret) -> Json:
    """An entry of a container's `env`, in which Kubernetes reads `$$` as `$`."""
    if isinstance(value, Secret):
        return {"name": name, "valueFrom": {"secretKeyRef": {"name": value.name, "key": value.key}}}
    return {"name": name, "value": value.replace("$", "$$")}


def _read_short_sizes(place: Place) -> Json:
    """Read sizes that are written as a task's `resources`."""
    sizes: Json = {}
    for name, amount in task_settings.resource_fields(place).items():
        resource, sides = task_settings.kubernetes_resource(name)
        for side in sides:
            sizes.setdefault(side, {})[resource] = _read_amount(amount, resource)
    return sizes


def _read_sizes(place: Place) -> Json:
    """Read sizes that are written as a container's `resources`."""
    return {
        side: {name: _read_amount(amount, name) for name, amount in amounts.entries().items()}
        for side, amounts in place.fields(_SIDES).items()
    }


def _read_amount(place: Place, resource: str) -> str:
    _read_plain(place, partial(check_quantity, resource))
    return place.text() or ""


def _check_sides(place: Place, sizes: Json) -> None:
    for name, request in (sizes.get("requests") or {}).items():
        limit = (sizes.get("limits") or {}).get(name, request)
        if (parse_quantity(request) or 0) > (parse_quantity(limit) or float("inf")):
            message = f"the {name} request {request} is above its limit {limit}"
            place.problem(message, "Lower the request or raise the limit.")


def _check_pod(place: Place) -> bool:
    """Check the names and the shapes of a pod's outer fields. Returns whether all are right.

    Reading a value as a mapping, a list or a scalar reports a problem if it has another shape.
    """
    before = len(place.problems)
    top = place.fields(("metadata", "spec", *_SPEC_FIELDS), _NOT_IN_SPEC)
    if metadata := top.pop("metadata", None):
        for each in metadata.fields(("labels", "annotations")).values():
            for value in each.entries().values():
                value.text()
    inner = top.pop("spec").fields(_SPEC_FIELDS, _NOT_IN_SPEC) if "spec" in top else {}
    for name, each in (*top.items(), *inner.items()):
        if name in _SPEC_MAPPINGS:
            each.entries()
        elif name in _SPEC_SCALARS:
            each.text()
        else:
            for item in each.items():
                if name == "containers":
                    _check_main(item)
                elif security := item.entries().get("securityContext"):
                    security.entries()
    return len(place.problems) == before


def _check_main(place: Place) -> None:
    if "name" not in place.entries() or place.entries()["name"].text() != "main":
        fix = "Write `name: main`. A sidecar goes under initContainers, with restartPolicy: Always."
        place.problem("the only container here is `main`", fix)
        return
    for name, each in place.fields(_MAIN_FIELDS, _NOT_IN_MAIN).items():
        if name == "resources":
            _read_sizes(each)
        elif name == "securityContext":
            each.entries()
        elif name in _MAIN_LISTS:
            for item in each.items():
                item.entries()


def _read_json(place: Place, name: str, keys: tuple[str, ...], origins: dict[str, Origin]) -> Json:
    """Read a part of `pod` without its nulls, and add the origin of each field to `origins`."""
    if keys:
        origins[name if keys[0] in ("metadata", "spec") else f"spec.{name}"] = place.origin
    if place.is_mapping:
        return {
            key: _read_json(each, subfield(name, key), (*keys, key), origins)
            for key, each in place.entries().items()
            if not each.is_null
        }
    if place.is_list:
        items = enumerate(place.items())
        return [_read_json(each, subfield(name, n), (*keys, "*"), origins) for n, each in items]
    if keys[-1] == "sizeLimit":
        return _read_amount(place, "storage")
    if kind := _SECURITY_TYPES.get(keys[-1]):
        return _read_plain(place, lambda text: from_text(text, kind))
    is_text = task_settings.is_text_field(keys)
    return _read_plain(place, lambda text: text if is_text else check_json(place.value()))
