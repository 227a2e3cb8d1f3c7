"""Turns a task that has a `workload` into the resource that runs it. It does no I/O."""

import copy
import shlex
from typing import Final

from refloat.common.model import Json
from refloat.config.operator_file import OperatorConfig
from refloat.config.settings import Settings
from refloat.plan.manifests import merge, select
from refloat.plan.model import Resource, Task
from refloat.plan.terms import Constant, evaluate
from refloat.protocol.internal import AttemptRequest
from refloat_executor.backends.kubernetes.pods.manifest import (
    DEFAULT_CONTAINER,
    DRAIN,
    RELEASED_DRAIN,
    pod_manifest,
)
from refloat_executor.render import Launch

_SUBMITTER: Final = "spec.submitterPodTemplate"
_SUBMITTER_SIZES: Final = {
    "requests": {"cpu": "100m", "memory": "200Mi"},
    "limits": {"cpu": "1", "memory": "1Gi"},
}
"""It only starts Ray's job and copies its log, so it must not hold the task's GPUs."""


def as_resource(
    request: AttemptRequest, launch: Launch, settings: Settings, config: OperatorConfig
) -> AttemptRequest:
    """The same request, for a resource in which each pod template is the task's pod."""
    task = request.body
    assert isinstance(task, Task) and task.workload
    manifest = copy.deepcopy(evaluate(task.workload.term, {"inputs": request.inputs}))
    kind = config.kind_of(manifest)
    # The hosts are chosen later, as they are for any resource.
    anywhere = request.placement.model_copy(update={"avoid_hosts": []})
    pod = pod_manifest(request.model_copy(update={"placement": anywhere}), launch, settings)
    if namespace := pod["metadata"].pop("namespace", None):
        manifest["metadata"] = {"namespace": namespace}
    del pod["metadata"]["name"], pod["spec"]["restartPolicy"]
    if kind.builtin == "RayJob":  # KubeRay starts Ray in each pod, and the head runs the command.
        manifest["spec"]["entrypoint"] = shlex.join(launch.command)
        del pod["spec"]["containers"][0]["command"]
    templates = [each for path in kind.templates for each in select(manifest, path)]
    for number, (field, template) in enumerate(templates):
        own = copy.deepcopy({key: pod[key] for key in ("metadata", "spec")})
        name = template["spec"]["containers"][0]["name"]
        own["spec"]["containers"][0]["name"] = name
        own["metadata"]["annotations"][DEFAULT_CONTAINER] = name
        if field == _SUBMITTER:
            _make_submitter(own["spec"])
        elif number:
            _give_no_results(own["spec"])
        for _, helper in select(own, "spec.containers.*"):
            if helper["name"] == DRAIN:
                helper["command"] = list(RELEASED_DRAIN)
        template.update(merge(own, template))
    written = task.workload.model_copy(update={"term": Constant(value=manifest)})
    return request.model_copy(update={"body": Resource(manifest=written)})


def _give_no_results(spec: Json) -> None:
    """The pods share no folder, so what this one wrote among the outputs would be lost unseen."""
    spec["containers"] = [each for each in spec["containers"] if each["name"] != DRAIN]
    for mount in spec["containers"][0]["volumeMounts"]:
        if mount["name"] == "refloat-outputs":
            mount["readOnly"] = True


def _make_submitter(spec: Json) -> None:
    spec["containers"] = [spec["containers"][0] | {"resources": copy.deepcopy(_SUBMITTER_SIZES)}]
    spec["restartPolicy"] = "Never"
    spec.pop("initContainers", None)
