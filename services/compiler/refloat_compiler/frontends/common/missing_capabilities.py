"""Fits a finished plan to a back end that cannot create resources, or cannot run pods.

Without resources, a Pod or a Job with one container is converted to a task, and any other kind is
refused. Without pods, a task's pod patch is ignored if it only affects placement, and is refused if
it would change the task's result.
"""

import re
from typing import Final

from refloat.documents.fields import Problems
from refloat.plan.manifests import subfield
from refloat.plan.model import NodeSpec, Plan, Resource, RetryPolicy, Secret, Task
from refloat.plan.nesting import every_node
from refloat.plan.terms import Constant, Convert, ListOf, MapOf, Term
from refloat_compiler.capabilities import USE_KUBERNETES, Capabilities
from refloat_compiler.frontends.common.manifests import entries_of, expand_variables, items_of

_POD_ONLY_FIELDS: Final = (
    "initContainers",
    "volumeMounts",
    "volumeDevices",
    "envFrom",
    "lifecycle",
)


def fit_to_capabilities(plan: Plan, capabilities: Capabilities, problems: Problems) -> None:
    """Change `plan` in place, and report whatever the back end cannot run."""
    if capabilities.creates_resources and capabilities.runs_pods:
        return
    for node in every_node(plan):
        if isinstance(node.body, Resource) and not capabilities.creates_resources:
            node.body = resource_as_task(node, node.body, problems, has_pod=False)
        elif isinstance(node.body, Task) and node.body.pod and not capabilities.runs_pods:
            _check_patch_without_pod(node.body, problems)


def resource_as_task(node: NodeSpec, body: Resource, problems: Problems, *, has_pod: bool) -> Task:
    """With `has_pod`, the task is for a pod, and the rest of the manifest becomes its patch."""
    return _ResourceAsTask(node, body, problems, has_pod).task()


def _check_patch_without_pod(task: Task, problems: Problems) -> None:
    """Refuse the fields of a pod patch that would change the task's result, or add a container."""
    assert task.pod is not None
    fields = "|".join((*_POD_ONLY_FIELDS, "env", "command", "args", "workingDir"))
    pattern = rf"(spec\.)?((containers\[0\]\.)?({fields})|containers\[1\])"
    for field in task.pod.lines:
        if re.fullmatch(pattern, field):
            problems.add(task.pod.origin(field), "a process cannot have this", USE_KUBERNETES)


class _ResourceAsTask:
    """Converts a Pod or a Job to a task. Its retry limit and its deadline move to the node."""

    def __init__(
        self, node: NodeSpec, resource: Resource, problems: Problems, has_pod: bool
    ) -> None:
        self._node, self._resource, self._problems = node, resource, problems
        self._has_pod = has_pod
        self._task = Task(artifacts=resource.artifacts, isolated=True)

    def task(self) -> Task:
        resource = self._resource
        top = entries_of(resource.manifest.term)
        spec, field = entries_of(top.get("spec")), "spec"
        kind = (top.get("apiVersion"), top.get("kind"))
        if kind not in (("v1", "Pod"), ("batch/v1", "Job")):
            self._refuse(
                "kind", f"a {kind[1]} needs a cluster; only a Pod or a Job runs as a process"
            )
            return self._task
        if resource.success or resource.failure or resource.outputs:
            self._refuse(
                "", "a process has no status for `success`, `failure` or `outputs` to read"
            )
        self._read_limits(spec, field)
        template = top
        if top["kind"] == "Job":
            template = entries_of(spec.get("template"))
            spec = entries_of(template.get("spec"))
            field = "spec.template.spec"
            self._read_limits(spec, field)
        containers = items_of(spec.get("containers"))
        primary = [
            each for each in containers if entries_of(each).get("name") == resource.container
        ]
        index = containers.index(primary[0]) if primary else 0
        if len(primary or containers) != 1:
            self._refuse(f"{field}.containers", "only a pod with one container runs as a process")
            return self._task
        container, inner = entries_of(containers[index]), f"{field}.containers[{index}]"
        if self._has_pod:
            outer, own = (entries_of(each.get("metadata")) for each in (top, template))
            metadata = {key: term for key, term in outer.items() if key == "namespace"}
            for key in ("labels", "annotations"):  # The Job's may name its queue.
                metadata[key] = MapOf(entries=entries_of(outer.get(key)) | entries_of(own.get(key)))
            self._keep_pod(metadata, spec, containers, index)
            return self._task
        for where, fields in ((field, spec), (inner, container)):
            for key in fields.keys() & {*_POD_ONLY_FIELDS, "workingDir"}:
                self._refuse(subfield(where, key), "a process cannot have this")
        self._read_container(container, inner)
        return self._task

    def _keep_pod(
        self, metadata: dict[str, Term], spec: dict[str, Term], containers: list[Term], index: int
    ) -> None:
        task, main = self._task, dict(entries_of(containers[index]), name="main")
        # Any name may come from `envFrom`, and Kubernetes leaves alone those that it does not know.
        self._read_command(main, re.findall(r"\$\(([^()]+)\)", repr(main)))
        task.image, task.origins["image"] = main.get("image"), self._resource.manifest.origin()
        others = containers[:index] + containers[index + 1 :]
        listed = ListOf(items=[_without(main, "image", "command", "args"), *others])
        pod = spec | {"containers": listed}
        entries: dict[str, Term] = {
            "metadata": MapOf(entries=metadata),
            "spec": _without(pod, "restartPolicy", "activeDeadlineSeconds"),
        }
        task.pod = self._resource.manifest.model_copy(update={"term": MapOf(entries=entries)})

    def _read_limits(self, spec: dict[str, Term], field: str) -> None:
        for key in ("completions", "parallelism", "backoffLimit", "activeDeadlineSeconds"):
            term = spec.get(key)
            number = term.value if isinstance(term, Constant) else None
            if term is None:
                continue
            if not isinstance(number, int) or (
                key in ("completions", "parallelism") and number != 1
            ):
                self._refuse(subfield(field, key), "a process cannot have this")
            elif key == "backoffLimit":
                policy = self._node.retry or RetryPolicy()
                # Each attempt at the Job would have run up to backoffLimit + 1 pods.
                limit = (policy.limit + 1) * (number + 1) - 1
                self._node.retry = policy.model_copy(update={"limit": limit})
            elif key == "activeDeadlineSeconds":
                self._node.timeout = min(number, self._node.timeout or number)

    def _read_container(self, container: dict[str, Term], field: str) -> None:
        task, declared = self._task, list[str]()
        for index, item in enumerate(items_of(container.get("env"))):
            variable = entries_of(item)
            name, source = variable.get("name"), entries_of(variable.get("valueFrom"))
            secret = entries_of(source.get("secretKeyRef"))
            if isinstance(name, str) and not source:
                task.env[name] = expand_variables(variable.get("value", ""), declared)
            elif isinstance(name, str) and "name" in secret and isinstance(secret.get("key"), str):
                optional = secret.get("optional") == Constant(value=True)
                task.secrets[name] = Secret(
                    name=secret["name"], key=str(secret["key"]), optional=optional
                )
            else:
                self._refuse(f"{field}.env[{index}]", "a process can have only values and secrets")
            declared.append(str(name))
        self._read_command(container, declared)
        if not task.command:
            self._refuse(
                field, "the container has no command, and a process has no image to give one"
            )

    def _read_command(self, container: dict[str, Term], variables: list[str]) -> None:
        for key in ("command", "args"):
            if term := container.get(key):
                words = [term] if isinstance(term, Convert) else items_of(term)
                setattr(self._task, key, [expand_variables(word, variables) for word in words])

    def _refuse(self, field: str, message: str) -> None:
        origin = self._resource.manifest.origin(field)
        if self._has_pod:
            message = "with pbt a trial is a Job or a Pod that runs one pod, with no conditions"
            self._problems.add(origin, message, "Train in one such Job.")
        else:
            self._problems.add(origin, message, USE_KUBERNETES)


def _without(entries: dict[str, Term], *keys: str) -> Term:
    return MapOf(entries={key: term for key, term in entries.items() if key not in keys})
