"""Reads a task's kfp-kubernetes settings as its variables, its secrets and a patch on its pod.

A component may also ask for some of the settings as an input of type TaskConfig, to use them for a
workload that it starts. Those settings are *passed* through to it, and are *withheld* from its own
pod unless it sets `applyToTask`.
"""

from dataclasses import dataclass, field
from typing import Final

from refloat.documents.fields import Place
from refloat.plan.model import Manifest, Secret, Task
from refloat.plan.terms import NOTHING, Constant, Each, MapOf, Read, Term, apply
from refloat_compiler.capabilities import USE_KUBERNETES
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, flag, integer, items, text
from refloat_compiler.frontends.common.manifests import expand_variables
from refloat_compiler.frontends.kfp import placement
from refloat_compiler.frontends.kfp.placeholders import Placeholders
from refloat_compiler.frontends.kfp.pod_values import (
    PodValues,
    listed,
    mapping,
    non_empty,
    only_if_given,
)
from refloat_compiler.frontends.kfp.scope import Scope
from refloat_compiler.frontends.kfp.volumes import Volumes

_POD_ONLY_FIELDS: Final = {
    # The settings that need a pod, each with the part of a TaskConfig that can withhold it.
    "secretAsVolume": "volumes",
    "configMapAsVolume": "volumes",
    "pvcMount": "volumes",
    "genericEphemeralVolume": "volumes",
    "emptyDirMounts": "volumes",
    "configMapAsEnv": "env",
    "fieldPathAsEnv": "env",
    "initContainers": None,
}
_PLACEMENT: Final = (
    "nodeSelector", "tolerations", "nodeAffinity", "podAffinity", "podMetadata", "imagePullSecret",
    "imagePullPolicy", "enabledSharedMemory", "securityContext", "podResourceClaims",
)  # fmt: skip
_INIT_CONTAINER: Final = (
    "name", "image", "command", "args", "env", "volumeMounts", "restartPolicy", "resources",
)  # fmt: skip
_CLAIM_TEMPLATE: Final = Read(address=("each", "resourceClaimTemplateName"))
_PASSTHROUGHS: Final = {
    "RESOURCES": ("resources",),
    "ENV": ("env",),
    "KUBERNETES_AFFINITY": ("affinity",),
    "KUBERNETES_TOLERATIONS": ("tolerations",),
    "KUBERNETES_NODE_SELECTOR": ("nodeSelector",),
    "KUBERNETES_VOLUMES": ("volumes", "volumeMounts"),
    "KUBERNETES_RESOURCE_CLAIMS": ("resourceClaims",),
    "NONE": (),
}


@dataclass
class PodSettings:
    """The kfp-kubernetes settings of one task, which are at `place` if it has any."""

    place: Place | None
    component: Place
    scope: Scope
    placeholders: Placeholders
    context: CompileContext
    workspace: Term | None
    """The name of the claim for the run's workspace, if the pod mounts one."""
    accelerator: tuple[Term, Term] | None = None
    """The accelerator's type and count, if its type is computed. A constant one is a task's
    limit."""
    variables: list[str] = field(default_factory=list)
    """The names that `$(NAME)` may refer to."""
    _from_secrets: list[Term] = field(default_factory=list)
    _from_cluster: list[Term] = field(default_factory=list)
    """Variables from config maps and from the pod's own fields."""

    @property
    def _values(self) -> PodValues:
        return PodValues(self.scope, self.placeholders)

    @property
    def timeout(self) -> int | None:
        limit = child(self.place, "activeDeadlineSeconds")
        return (limit and integer(limit)) or None

    def apply(self, task: Task, env: dict[str, Term]) -> None:
        """Put the settings and the container's `env` on `task`, and fill its TaskConfig inputs."""
        known = (*_POD_ONLY_FIELDS, *_PLACEMENT, "secretAsEnv", "activeDeadlineSeconds")
        fields = self.place.fields(known) if self.place else {}
        passed, withheld = self._passthroughs()
        runs_pods = self.context.capabilities.runs_pods
        if not runs_pods:
            self._check_without_pod(fields, withheld)
        secrets = self._read_env(fields)
        parts = self._parts(fields)
        own: list[Term] = [mapping(name=name, value=value) for name, value in env.items()]
        limits = MapOf(entries=task.limits) if self.accelerator is None else self._devices()
        config = parts | {
            "env": listed([*own, *self._from_secrets, *self._from_cluster]),
            "resources": mapping(requests=mapping(**task.requests), limits=non_empty(limits)),
        }
        for name in self.placeholders.declared.task_configs:
            self.placeholders.attempt_values[name] = MapOf(
                entries={key: config[key] for key in passed}
            )
        if "resources" in withheld:
            task.requests, task.limits, self.accelerator = {}, {}, None
        if "env" not in withheld:
            task.secrets = secrets
            for name, value in env.items():
                task.env[name] = expand_variables(value, [*secrets, *task.env], escapes=False)
            self.variables += [*env, *secrets]
        if runs_pods and (fields or self.workspace or self.accelerator):
            term = self._patch(
                fields, {k: NOTHING if k in withheld else v for k, v in parts.items()}
            )
            where = self.place or self.component
            task.pod = Manifest(
                term=term,
                path=where.path,
                file=where.file,
                lines={"": where.line, "spec": where.line},
            )

    def _check_without_pod(self, fields: dict[str, Place], withheld: list[str]) -> None:
        for key, place in fields.items():
            if key in _PLACEMENT:
                self.context.note(place, f"{key} is about pods, and does not apply to processes")
            elif (
                key in _POD_ONLY_FIELDS and _POD_ONLY_FIELDS[key] not in withheld and place.items()
            ):
                # An optional source is refused too, because on a cluster it may exist and change
                # the result.
                place.problem(f"a process cannot have {key}", USE_KUBERNETES)

    def _passthroughs(self) -> tuple[list[str], list[str]]:
        """The parts of a TaskConfig that are passed, and those withheld from the pod."""
        passed: list[str] = []
        withheld: list[str] = []
        for item in items(self.component, "taskConfigPassthroughs"):
            name = item.fields(("field", "applyToTask")).get("field")
            keys = _PASSTHROUGHS[(name and name.choice(_PASSTHROUGHS, "fields")) or "NONE"]
            passed += keys
            withheld += () if flag(item, "applyToTask") else keys
        return passed, withheld

    def _parts(self, fields: dict[str, Place]) -> dict[str, Term]:
        """The settings that can go to the pod or to a TaskConfig, by their Kubernetes names."""
        volumes, dynamic = Volumes(self._values), self._values.json
        volumes.read(fields, self.workspace)
        claims = Each(
            items=listed([self._claim(item) for item in items(fields.get("podResourceClaims"))]),
            term=mapping(name=_CLAIM_TEMPLATE, resourceClaimTemplateName=_CLAIM_TEMPLATE),
        )
        return {
            "env": listed(self._from_cluster),
            "volumes": listed(volumes.volumes),
            "volumeMounts": listed(volumes.mounts),
            "resourceClaims": claims,
            "nodeSelector": placement.read_node_selector(fields.get("nodeSelector"), dynamic),
            "tolerations": placement.read_tolerations(fields.get("tolerations"), dynamic),
            "affinity": placement.read_affinity(
                fields.get("nodeAffinity"), fields.get("podAffinity"), dynamic
            ),
        }

    def _patch(self, fields: dict[str, Place], parts: dict[str, Term]) -> Term:
        security = (
            fields["securityContext"].fields(("runAsUser", "runAsGroup", "runAsNonRoot"))
            if "securityContext" in fields
            else {}
        )
        security_context = {
            n: text(p) == "true" if n == "runAsNonRoot" else integer(p) for n, p in security.items()
        }
        used = Each(
            items=parts["resourceClaims"], term=mapping(name=Read(address=("each", "name")))
        )
        main = mapping(
            name="main",
            env=parts.pop("env"),
            volumeMounts=parts.pop("volumeMounts"),
            imagePullPolicy=non_empty(self._values.text(fields.get("imagePullPolicy"))),
            securityContext=non_empty(Constant(value=security_context)),
            resources=mapping(claims=used, limits=self._devices()),
        )
        pulls = [
            mapping(name=self._values.name(item, "secretName", ()))
            for item in items(fields.get("imagePullSecret"))
        ]
        spec = mapping(
            containers=listed([main]),
            initContainers=listed(
                [self._init_container(item) for item in items(fields.get("initContainers"))]
            ),
            imagePullSecrets=listed(pulls),
            **parts,
        )
        return MapOf(
            entries={"metadata": self._values.metadata(fields.get("podMetadata")), "spec": spec}
        )

    def _read_env(self, fields: dict[str, Place]) -> dict[str, Secret]:
        """Collect the variables from secrets, config maps and pod fields. Returns the secrets."""
        secrets = {}
        for kind, group in (("secret", self._from_secrets), ("configMap", self._from_cluster)):
            for item in items(fields.get(f"{kind}AsEnv")):
                name = self._values.name(item, f"{kind}Name", ("keyToEnv", "optional"))
                optional = flag(item, "optional")
                for pair in items(item, "keyToEnv"):
                    pair.fields((f"{kind}Key", "envVar"))
                    key, variable = text(pair, f"{kind}Key"), text(pair, "envVar")
                    source = mapping(name=name, key=key, optional=Constant(value=optional))
                    entry = mapping(name=variable, valueFrom=mapping(**{f"{kind}KeyRef": source}))
                    group.append(only_if_given(name, entry))
                    if kind == "secret":
                        secrets[variable] = Secret(name=name, key=key, optional=optional)
                    else:
                        self.variables.append(variable)
        for item in items(fields.get("fieldPathAsEnv")):
            item.fields(("name", "fieldPath"))
            source = Constant(value={"fieldRef": {"fieldPath": text(item, "fieldPath")}})
            self._from_cluster.append(mapping(name=text(item, "name"), valueFrom=source))
            self.variables.append(text(item, "name"))
        return secrets

    def _init_container(self, item: Place) -> Term:
        own = item.fields(_INIT_CONTAINER)
        mounts = [
            mapping(name=text(m, "volumeName"), mountPath=text(m, "mountPath"))
            for m in items(item, "volumeMounts")
        ]
        container: dict[str, Term] = {
            key: self._values.text(own[key])
            for key in ("name", "image", "restartPolicy")
            if key in own
        }
        container |= {
            key: listed([self._values.text(word) for word in items(item, key)])
            for key in ("command", "args")
        }
        variables = [
            mapping(name=text(v, "name"), value=self._values.text(child(v, "value")))
            for v in items(item, "env")
        ]
        sides = {
            side: self._values.texts(child(item, "resources", side))
            for side in ("requests", "limits")
        }
        return mapping(
            **container,
            env=listed(variables),
            volumeMounts=listed(mounts),
            resources=mapping(**sides),
        )

    def _claim(self, item: Place) -> Term:
        own = item.fields(("resourceClaimTemplateName", "resourceClaimJson"))
        if "resourceClaimJson" in own:
            return non_empty(self._values.json(own["resourceClaimJson"]))
        return mapping(
            resourceClaimTemplateName=self._values.text(own.get("resourceClaimTemplateName"))
        )

    def _devices(self) -> Term:
        if self.accelerator is None:
            return NOTHING
        kind, count = self.accelerator
        return only_if_given(kind, apply("map", kind, count))
