"""Turns a Flyte task into a node: a Python step, or for a `ContainerTask` a command."""

from functools import partial
from typing import Final

from refloat.common.model import Json
from refloat.documents.fields import Place
from refloat.plan.manifests import at, field_names, mappings, merge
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
from refloat_compiler.frontends.flyte.workloads import Workloads

_CHECKPOINT_EVERY: Final = 60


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
        if flyte.interruptible is not None:  # Otherwise the operator's default holds.
            node.interruptible = flyte.interruptible
        # A Flyte task that does not ask for the cache may well have effects.
        node.cache = Cache(scope=flyte.cache.version) if flyte.cache else None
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
            if each.env_var and not each.is_file:
                task.secrets[each.env_var] = task.secrets[name]
            if each.is_file and flyte.container:
                fix = "Give it mount_requirement=Secret.MountType.ENV_VAR."
                place.problem("a ContainerTask cannot have a secret as a file", fix)
        if not self._reading.has_bad_sizes:
            _add_pod(task, flyte, place, has_pod=capabilities.runs_pods)
        if flyte.pod_template_name and capabilities.runs_pods and capabilities.is_chosen:
            message = "`pod_template_name` names an object that only Flyte reads"
            place.problem(message, "Give the template itself, as `pod_template`.")
        if flyte.plugin and not self._reading.has_bad_sizes:
            self._add_workload(task, flyte, place)
        if flyte.container:
            read_raw_container(task, flyte.container, flyte.outputs, place)
        else:
            self._add_step(task, flyte, place)
        return task

    def _add_workload(self, task: Task, flyte: FlyteTask, place: Place) -> None:
        capabilities = self._context.capabilities
        if not capabilities.runs_pods:
            if (nodes := at(flyte.plugin_config, "elasticConfig.minReplicas") or 1) > 1:
                message = f"it needs {nodes} machines, and a process would wait for the others"
                place.problem(message, "Give it nnodes=1, or use --backend kubernetes.")
            return
        manifest = Workloads(flyte, partial(self._context.note, place)).manifest()
        if manifest is None:
            if capabilities.is_chosen:
                message = f"a task of the type {flyte.plugin} does not run on Kubernetes"
                fix = "Run it as a process, or write its manifest as a `resource`."
                place.problem(message, fix)
            return
        task.workload = _written_at(manifest, place, "task_config")
        parts = [each for _, each in mappings(manifest)]
        if any(each.get("restartPolicy") == "Always" and "replicas" in each for each in parts):
            place.problem("with RestartPolicy.ALWAYS it would never end", "Use NEVER or FAILURE.")
        lacks_image = any("image" not in p["containers"][0] for p in parts if "containers" in p)
        if lacks_image and not flyte.image and self._context.needs_image:
            message = f"Flyte's default image has no {manifest['kind'].removesuffix('Job')}"
            place.problem(message, "Give the task a `container_image` with that and its plug-in.")

    def _add_step(self, task: Task, flyte: FlyteTask, place: Place) -> None:
        in_image = self._context.capabilities.runs_images
        listed = [] if in_image and flyte.is_built else list(flyte.packages)
        if in_image and flyte.lacks_flytekit and not any("flytekit" in each for each in listed):
            listed.append(f"flytekit=={self._reading.flyte.flytekit}")
        packages = read_packages([make_place(place, listed)], self._context) if listed else []
        step = make_step(task, flyte.call, packages, self._context, plans=flyte.dynamic)
        step.flyte = {"resolver": flyte.resolver, "in_image": in_image}
        if files := [each.model_dump() for each in flyte.secrets if each.is_file]:
            step.flyte["secret_files"] = files
        if flyte.dynamic and flyte.interruptible:
            step.flyte["interruptible"] = True
        if task.workload:
            step.flyte["plugin"] = flyte.plugin
        step.ignored = flyte.cache.ignored if flyte.cache else []
        task.outputs = {name: Output(type="json") for name in flyte.outputs}
        if flyte.has_deck and not task.outputs:  # Nothing is read from a pod without outputs.
            task.outputs = {"deck.html": Output(type="path", optional=True)}
        if flyte.dynamic:
            task.outputs = {"source": Output(type="json"), "params": Output(type="json")}
        if in_image and flyte.image_id:
            task.env["_F_IMG_ID"] = flyte.image_id
        if flyte.plugin == "ray":
            task.env.setdefault("RAY_USAGE_STATS_ENABLED", "0")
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
        task.pod = _written_at(pod, place, "pod_template")


def _written_at(value: Json, place: Place, argument: str) -> Manifest:
    lines, path = dict.fromkeys(field_names(value), place.line), f"{place.path}.{argument}"
    return Manifest(term=Constant(value=value), path=path, file=place.file, lines=lines)
