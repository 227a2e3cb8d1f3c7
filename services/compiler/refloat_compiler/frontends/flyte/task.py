"""Turns a Flyte task into a node: a Python step, or for a `ContainerTask` a command."""

from typing import Final

from refloat.documents.fields import Place
from refloat.plan.manifests import field_names, merge
from refloat.plan.model import (
    ARGUMENT,
    Cache,
    Manifest,
    NodeSpec,
    Output,
    RetryPolicy,
    Secret,
    Task,
)
from refloat.plan.terms import Constant, Term
from refloat_compiler.frontends.common.fields import make_place
from refloat_compiler.frontends.common.packages import read_packages
from refloat_compiler.frontends.common.steps import make_step
from refloat_compiler.frontends.flyte.raw_container import read_raw_container
from refloat_compiler.frontends.flyte.reading import Reading
from refloat_compiler.frontends.flyte.source import FlyteTask

_CHECKPOINT_EVERY: Final = 60
_AS_A_PROCESS: Final = {"ray": {"RAY_USAGE_STATS_ENABLED": "0"}, "pytorch": {"PET_NNODES": "1"}}
"""One process must not wait for PyTorch's other machines."""


class Tasks:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._context = reading, reading.context
        self._bodies: dict[tuple[str, ...], Task] = {}

    def node(self, key: str, inputs: dict[str, Term]) -> NodeSpec:
        flyte = self._reading.flyte.tasks[key]
        if (variant := (key, *inputs)) not in self._bodies:
            self._bodies[variant] = self._body(flyte, list(inputs))
        node = NodeSpec(
            inputs={ARGUMENT + name: term for name, term in inputs.items()},
            retry=RetryPolicy(limit=flyte.retries) if flyte.retries else None,
            timeout=flyte.timeout,
            body=self._bodies[variant],
        )
        # A switch that the task leaves out is left unset, for the operator's defaults.
        if flyte.interruptible:
            node.interruptible = True
        if flyte.cache:
            node.cache = Cache(scope=flyte.cache.version)
        return node

    def _body(self, flyte: FlyteTask, inputs: list[str]) -> Task:
        place, capabilities = self._reading.at(flyte.place, flyte.name), self._context.capabilities
        task = Task(artifacts=[ARGUMENT + name for name in inputs], env=dict(flyte.env))
        task.origins[""] = task.origins["image"] = place.origin
        task.image = flyte.image
        if not flyte.image and self._context.needs_image:
            task.image = self._reading.flyte.default_image
        for each in flyte.secrets:
            name = f"_FSEC_{each.group}_{each.key}".upper()
            task.secrets[name] = Secret(name=each.group, key=each.key)
        if not self._reading.has_bad_sizes:
            _add_pod(task, flyte, place, has_pod=capabilities.runs_pods)
        if capabilities.runs_pods and capabilities.is_chosen:
            _refuse_as_pod(flyte, place)
        if flyte.container:
            read_raw_container(task, flyte.container, flyte.outputs, place)
        else:
            self._add_step(task, flyte, place)
        return task

    def _add_step(self, task: Task, flyte: FlyteTask, place: Place) -> None:
        in_image = self._context.capabilities.runs_images
        listed = [] if in_image and flyte.is_built else list(flyte.packages)
        if in_image and flyte.lacks_flytekit and not any("flytekit" in each for each in listed):
            listed.append(f"flytekit=={self._reading.flyte.flytekit}")
        packages = read_packages([make_place(place, listed)], self._context) if listed else []
        step = make_step(task, flyte.call, packages, self._context, plans=flyte.dynamic)
        step.flyte = {"resolver": flyte.resolver, "in_image": in_image}
        step.ignored = flyte.cache.ignored if flyte.cache else []
        task.outputs = {name: Output(type="json") for name in flyte.outputs}
        if flyte.dynamic:
            task.outputs = {"source": Output(type="json"), "params": Output(type="json")}
        if in_image and flyte.image_id:
            task.env["_F_IMG_ID"] = flyte.image_id
        if not in_image:
            task.env = dict[str, Term](_AS_A_PROCESS.get(flyte.plugin, {})) | task.env
        if flyte.retries or flyte.interruptible:
            task.checkpoint_every = _CHECKPOINT_EVERY


def _add_pod(task: Task, flyte: FlyteTask, place: Place, *, has_pod: bool) -> None:
    """In Flyte, a request is also the limit, unless that is given."""
    task.requests, task.limits = dict(flyte.requests), dict(flyte.requests | flyte.limits)
    for side in ("requests", "limits"):
        for name in getattr(task, side):
            path = f"{place.path}.{side}.{name}"
            task.origins[f"{side}.{name}"] = place.origin.model_copy(update={"path": path})
    if pod := merge(flyte.pod, flyte.placement) if has_pod else flyte.pod:
        lines = dict.fromkeys(field_names(pod), place.line)
        path = f"{place.path}.pod_template"
        task.pod = Manifest(term=Constant(value=pod), path=path, file=place.file, lines=lines)


def _refuse_as_pod(flyte: FlyteTask, place: Place) -> None:
    if flyte.plugin:
        message = f"a task of the type {flyte.plugin} does not run on Kubernetes"
        place.problem(message, "Run it as a process, or write its manifest as a `resource`.")
    if flyte.pod_template_name:
        message = "`pod_template_name` names an object that only Flyte reads"
        place.problem(message, "Give the template itself, as `pod_template`.")
