"""Describes where a task runs: its image, its sizes and its pod. Nothing is built or pushed."""

from __future__ import annotations

import copy
import dataclasses
import os
import sys
from collections.abc import Callable
from typing import Any

import flytekit
from flytekit import ImageSpec
from flytekit.configuration import ImageConfig
from flytekit.core.python_auto_container import get_registerable_container_image
from flytekit.core.resources import (
    construct_extended_resources,
    convert_resources_to_resource_model,
)
from google.protobuf.json_format import MessageToDict

from refloat.steps.flyte.quantities import RESOURCES, by_resource

_NEED_NO_BUILD = {
    "name", "registry", "registry_config", "builder", "builder_options", "builder_config",
    "platform", "tag_format", "python_version", "base_image", "env", "packages", "requirements",
    "runtime_packages", "pip_index", "pip_extra_index_url", "source_root", "source_copy_mode",
}  # fmt: skip
"""The fields of an `ImageSpec` that a base image and pip can stand in for."""
_ACCELERATOR = "k8s.amazonaws.com/accelerator"
"""The label that Flyte uses by default."""


def describe_container(task: Any, node: Any, note: Callable[[str], None]) -> dict[str, Any]:
    """`node` may override what the task says."""
    pod, own = _pod(getattr(node, "_pod_template", None) or task.pod_template)
    for key in ("labels", "annotations"):
        if given := getattr(task.metadata, key, None):
            pod.setdefault("metadata", {})[key] = pod.get("metadata", {}).get(key, {}) | given
    image = getattr(node, "_container_image", None) or own.get("image") or _own_image(task)
    described = _image(image, note, is_for_ray=task.task_type == "ray")
    described["env"] = described.get("env", {}) | (task.environment or {}) | own.get("env", {})
    sizes = convert_resources_to_resource_model(task.resources.requests, task.resources.limits)
    requests, limits = _amounts(sizes)
    if not (requests or limits):
        requests, limits = (own.get("resources", {}).get(k, {}) for k in ("requests", "limits"))
    if overrides := getattr(node, "_resources", None):
        more, higher = _amounts(overrides)
        requests, limits = (
            requests | more,
            {k: v for k, v in limits.items() if k not in more} | higher,
        )
    extended = getattr(node, "_extended_resources", None) or construct_extended_resources(
        accelerator=getattr(task, "accelerator", None),
        shared_memory=getattr(task, "shared_memory", None),
    )
    wanted = MessageToDict(extended) if extended else {}
    if RESOURCES["gpu"] not in requests | limits:  # As in Flyte, it then needs no accelerator.
        wanted.pop("gpuAccelerator", None)
    placement = _placement(wanted, pod.get("spec", {}).get("tolerations", []), note)
    _move_shared_memory(pod, placement["spec"])
    return described | {
        "requests": {name: str(amount) for name, amount in requests.items()},
        "limits": {name: str(amount) for name, amount in limits.items()},
        "pod": pod,
        "placement": placement if placement["spec"] else {},
        "pod_template_name": task.metadata.pod_template_name or "",
    }


def _own_image(task: Any) -> Any:
    return task._image if task.task_type == "raw-container" else task.container_image


def _amounts(sizes: Any) -> list[dict[str, str]]:
    written = MessageToDict(sizes.to_flyte_idl())
    return [by_resource(written.get(side, [])) for side in ("requests", "limits")]


def default_image(python: str | None = None) -> str:
    python = ".".join((python or "{}.{}".format(*sys.version_info)).split(".")[:2])
    return f"cr.flyte.org/flyteorg/flytekit:py{python}-{flytekit.__version__}"


def image_config() -> Any:
    return ImageConfig.auto(img_name=default_image())


def _image(image: Any, note: Callable[[str], None], *, is_for_ray: bool) -> dict[str, Any]:
    if not isinstance(image, ImageSpec):
        return {"image": image and get_registerable_container_image(image, image_config())}
    # Only a build expands such a value as "/opt/bin:$PATH".
    plain = {name: value for name, value in (image.env or {}).items() if "$" not in value}
    described = {"image_id": image.id, "env": plain}
    given = {each.name for each in dataclasses.fields(image) if getattr(image, each.name)}
    built = given - _NEED_NO_BUILD
    built |= {"base_image"} if isinstance(image.base_image, ImageSpec) else set()
    built |= {f"${name}" for name in (image.env or {}).keys() - plain}
    packages = [*(image.packages or ()), *(image.runtime_packages or ())]
    if str(image.requirements).endswith((".txt", ".in")):
        packages.append(os.path.relpath(image.requirements))
    elif image.requirements:
        built.add("requirements")
    packages += [f"--index-url {image.pip_index}"] if image.pip_index and packages else []
    packages += (
        f"--extra-index-url {each}" for each in image.pip_extra_index_url or () if packages
    )
    if built:
        what = f"The ImageSpec {image.name} has {', '.join(sorted(built))}"
        note(f"{what}, so a process lacks that, and a pod needs its image to be pushed already")
    elif is_for_ray and packages:
        note(f"Ray starts before a task can install anything, so its pods need {image.name} pushed")
    if built or (is_for_ray and packages):
        return described | {"image": image.image_name(), "packages": packages, "is_built": True}
    if image.base_image:
        return described | {"image": image.base_image, "packages": packages, "lacks_flytekit": True}
    base = default_image(image.python_version) if image.python_version else None
    return described | {"image": base, "packages": packages}


def _pod(template: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A patch on the pod, and those fields of the task's container that a process can have too."""
    if template is None:
        return {}, {}
    from kubernetes.client import ApiClient  # type: ignore[import-untyped]

    spec = copy.deepcopy(template.pod_spec)
    images = {each.name: each.image for each in spec.containers}
    for each in (each for each in spec.containers if isinstance(each.image, ImageSpec)):
        each.image = each.image.image_name()
    spec, primary = ApiClient().sanitize_for_serialization(spec), template.primary_container_name
    containers = spec.pop("containers", [])
    main: dict[str, Any] = next((each for each in containers if each["name"] == primary), {})
    others = [each for each in containers if each is not main]
    variables = main.pop("env", [])
    own = {
        "image": images.get(primary),
        "resources": main.pop("resources", {}),
        "env": {
            each["name"]: each.get("value", "") for each in variables if "valueFrom" not in each
        },
    }
    # Flyte puts its own command in place of the template's.
    main = {key: value for key, value in main.items() if key not in ("image", "command", "args")}
    if computed := [each for each in variables if "valueFrom" in each]:
        main["env"] = computed
    spec["containers"] = [main | {"name": "main"}, *others]
    metadata = {key: getattr(template, key) for key in ("labels", "annotations")}
    return {"metadata": {key: value for key, value in metadata.items() if value}, "spec": spec}, own


def _move_shared_memory(pod: dict[str, Any], placement: dict[str, Any]) -> None:
    """PyTorch's plug-in adds /dev/shm to each task's pod template. A process has that anyway."""
    spec = pod.get("spec", {"containers": [{}]})
    main = spec["containers"][0]
    if [each["mountPath"] for each in main.get("volumeMounts", ())] == ["/dev/shm"]:
        placement["volumes"] = spec.pop("volumes", [])
        placement["containers"] = [{"name": "main", "volumeMounts": main.pop("volumeMounts")}]


def _placement(
    extended: dict[str, Any], tolerations: list[Any], note: Callable[[str], None]
) -> dict[str, Any]:
    """A patch for what only a pod needs, and a process can do without."""
    spec: dict[str, Any] = {}
    if accelerator := extended.get("gpuAccelerator"):
        spec["nodeSelector"] = {_ACCELERATOR: accelerator["device"]}
        if size := accelerator.get("partitionSize"):
            spec["nodeSelector"]["k8s.amazonaws.com/gpu-partition-size"] = size
        taints = spec["nodeSelector"].items()
        spec["tolerations"] = tolerations + [
            {"key": k, "value": v, "effect": "NoSchedule"} for k, v in taints
        ]
        note(f"A pod finds its accelerator by the label {_ACCELERATOR}")
    if shared := extended.get("sharedMemory"):
        limit = {"sizeLimit": shared["sizeLimit"]} if "sizeLimit" in shared else {}
        mount = {"name": shared["mountName"], "mountPath": shared["mountPath"]}
        spec["volumes"] = [{"name": shared["mountName"], "emptyDir": {"medium": "Memory", **limit}}]
        spec["containers"] = [{"name": "main", "volumeMounts": [mount]}]
    return {"spec": spec}
