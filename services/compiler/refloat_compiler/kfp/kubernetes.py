"""A task's kfp-kubernetes settings, as a patch on its pod."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Final

from refloat import document
from refloat.plan import Manifest, Secret, Task
from refloat.reader import Place
from refloat.terms import (
    NOTHING,
    Constant,
    Convert,
    Each,
    IfPresent,
    MapOf,
    Read,
    Term,
    apply,
)
from refloat_compiler.kfp import placement
from refloat_compiler.kfp.definitions import child, entries, flag, items, text
from refloat_compiler.kfp.placeholders import Placeholders
from refloat_compiler.kfp.placement import filled, listed, mapping, whole
from refloat_compiler.kfp.wiring import Wiring
from refloat_compiler.processes import USE_KUBERNETES, expand_variables
from refloat_compiler.submission import Submission

WORKSPACE: Final = "/kfp-workspace"
_NEED_A_POD: Final = (
    "secretAsVolume", "configMapAsVolume", "configMapAsEnv", "fieldPathAsEnv", "pvcMount",
    "genericEphemeralVolume", "emptyDirMounts", "initContainers",
)  # fmt: skip
_PLACEMENT: Final = (
    "nodeSelector", "tolerations", "nodeAffinity", "podAffinity", "podMetadata", "imagePullSecret",
    "imagePullPolicy", "enabledSharedMemory", "securityContext", "podResourceClaims",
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
    place: Place | None
    component: Place
    wiring: Wiring
    placeholders: Placeholders
    submission: Submission
    workspace: Term | None
    """The name of the run's claim."""
    accelerator: tuple[Term, Term] | None = None
    """Its type and count, if the type is not a constant."""
    variables: list[str] = field(default_factory=list)
    _lists: dict[str, list[Term]] = field(default_factory=lambda: defaultdict(list))
    _volumes: dict[str, str] = field(default_factory=dict)

    @property
    def timeout(self) -> int | None:
        limit = child(self.place, "activeDeadlineSeconds")
        return (limit and whole(limit)) or None

    def apply(self, task: Task, env: dict[str, Term]) -> None:
        """Give the task what is meant for it, and its TaskConfig what is passed through."""
        known = (*_NEED_A_POD, *_PLACEMENT, "secretAsEnv", "activeDeadlineSeconds")
        fields = self.place.fields(known) if self.place else {}
        self._check_backend(fields)
        secrets = self._read_env(fields)
        self._read_volumes(fields)
        parts = self._parts(fields)
        passed, withheld = self._passthroughs()
        own: list[Term] = [mapping(name=name, value=value) for name, value in env.items()]
        limits = MapOf(entries=task.limits) if self.accelerator is None else self._devices()
        config = parts | {
            "env": listed([*own, *self._lists["secrets"], *self._lists["env"]]),
            "resources": mapping(requests=mapping(**task.requests), limits=filled(limits)),
        }
        for name in self.placeholders.declared.task_configs:
            self.placeholders.late[name] = MapOf(entries={key: config[key] for key in passed})
        if "resources" in withheld:
            task.requests, task.limits, self.accelerator = {}, {}, None
        if "env" not in withheld:
            task.secrets = secrets
            for name, value in env.items():
                task.env[name] = expand_variables(value, [*secrets, *task.env], escapes=False)
            self.variables += [*env, *secrets]
        if self.submission.backend != "process" and (fields or self.workspace or self.accelerator):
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

    def _check_backend(self, fields: dict[str, Place]) -> None:
        for key, place in fields.items() if self.submission.backend == "process" else ():
            if key in _PLACEMENT:
                self.submission.note(place, f"{key} is about pods, and does not apply to processes")
            elif key in _NEED_A_POD and not all(flag(item, "optional") for item in place.items()):
                place.problem(f"a process cannot have {key}", USE_KUBERNETES)

    def _passthroughs(self) -> tuple[list[str], list[str]]:
        passed: list[str] = []
        withheld: list[str] = []
        for item in items(self.component, "taskConfigPassthroughs"):
            name = item.fields(("field", "applyToTask")).get("field")
            keys = _PASSTHROUGHS[(name and name.choice(_PASSTHROUGHS, "fields")) or "NONE"]
            passed += keys
            withheld += () if flag(item, "applyToTask") else keys
        return passed, withheld

    def _parts(self, fields: dict[str, Place]) -> dict[str, Term]:
        selector, tolerations = fields.get("nodeSelector"), fields.get("tolerations")
        claims = Each(
            items=listed([self._claim(item) for item in items(fields.get("podResourceClaims"))]),
            term=mapping(name=_CLAIM_TEMPLATE, resourceClaimTemplateName=_CLAIM_TEMPLATE),
        )
        return {
            "env": listed(self._lists["env"]),
            "volumes": listed(self._lists["volumes"]),
            "volumeMounts": listed(self._lists["volumeMounts"]),
            "resourceClaims": claims,
            "nodeSelector": placement.read_node_selector(selector, self._json)
            if selector
            else NOTHING,
            "tolerations": placement.read_tolerations(tolerations, self._json)
            if tolerations
            else NOTHING,
            "affinity": placement.read_affinity(
                fields.get("nodeAffinity"), fields.get("podAffinity"), self._json
            ),
        }

    def _patch(self, fields: dict[str, Place], parts: dict[str, Term]) -> Term:
        security = (
            fields["securityContext"].fields(("runAsUser", "runAsGroup", "runAsNonRoot"))
            if "securityContext" in fields
            else {}
        )
        context = {
            n: text(p) == "true" if n == "runAsNonRoot" else whole(p) for n, p in security.items()
        }
        used = Each(
            items=parts["resourceClaims"], term=mapping(name=Read(address=("each", "name")))
        )
        main = mapping(
            name="main",
            env=parts.pop("env"),
            volumeMounts=parts.pop("volumeMounts"),
            imagePullPolicy=filled(self._text(fields.get("imagePullPolicy"))),
            securityContext=filled(Constant(value=context)),
            resources=mapping(claims=used, limits=self._devices()),
        )
        pulls = [
            mapping(name=self._name(item, "secretName", ()))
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
        return MapOf(entries={"metadata": self._metadata(fields.get("podMetadata")), "spec": spec})

    def _read_env(self, fields: dict[str, Place]) -> dict[str, Secret]:
        secrets = {}
        for kind, group in (("secret", "secrets"), ("configMap", "env")):
            for item in items(fields.get(f"{kind}AsEnv")):
                name, optional = (
                    self._name(item, f"{kind}Name", ("keyToEnv", "optional")),
                    flag(item, "optional"),
                )
                for pair in items(item, "keyToEnv"):
                    pair.fields((f"{kind}Key", "envVar"))
                    key, variable = text(pair, f"{kind}Key"), text(pair, "envVar")
                    source = mapping(name=name, key=key, optional=Constant(value=optional))
                    entry = mapping(name=variable, valueFrom=mapping(**{f"{kind}KeyRef": source}))
                    self._lists[group].append(_only_with(name, entry))
                    if kind == "secret":
                        secrets[variable] = Secret(name=name, key=key, optional=optional)
                    else:
                        self.variables.append(variable)
        for item in items(fields.get("fieldPathAsEnv")):
            item.fields(("name", "fieldPath"))
            source = Constant(value={"fieldRef": {"fieldPath": text(item, "fieldPath")}})
            self._lists["env"].append(mapping(name=text(item, "name"), valueFrom=source))
            self.variables.append(text(item, "name"))
        return secrets

    def _read_volumes(self, fields: dict[str, Place]) -> None:
        for kind, key in (("secret", "secretName"), ("configMap", "name")):
            for item in items(fields.get(f"{kind}AsVolume")):
                name = self._name(item, f"{kind}Name", ("mountPath", "optional"))
                source = mapping(**{key: name}, optional=Constant(value=flag(item, "optional")))
                self._mount(item, self._volume_for(kind, item, f"{kind}Name"), kind, source, name)
        for item in items(fields.get("pvcMount")):
            old = ("constant", "taskOutputParameter", "componentInputParameter")
            name = self._name(item, "pvcName", ("mountPath", "subPath", *old))
            if child(item, "pvcNameParameter") is None:
                name = text(item, "constant") or self._input(_only(item, old))
            volume = self._volume_for("claim", item, "constant")
            self._mount(item, volume, "persistentVolumeClaim", mapping(claimName=name), name)
        for item in items(fields.get("emptyDirMounts")):
            own = item.fields(("volumeName", "mountPath", "medium", "sizeLimit"))
            source = MapOf(
                entries={key: self._text(own[key]) for key in ("medium", "sizeLimit") if key in own}
            )
            self._mount(item, text(item, "volumeName"), "emptyDir", source)
        for item in items(fields.get("genericEphemeralVolume")):
            self._mount(item, text(item, "volumeName"), "ephemeral", self._ephemeral(item))
        if memory := fields.get("enabledSharedMemory"):
            source = mapping(
                medium="Memory",
                sizeLimit=filled(self._text(memory.fields(("volumeName", "size")).get("size"))),
            )
            self._mount("/dev/shm", text(memory, "volumeName") or "shm", "emptyDir", source)
        if self.workspace:
            self._mount(
                WORKSPACE,
                "kfp-workspace",
                "persistentVolumeClaim",
                mapping(claimName=self.workspace),
            )

    def _mount(
        self, at: Place | str, volume: str, kind: str, source: Term, needs: Term = "-"
    ) -> None:
        path = at if isinstance(at, str) else self._text(child(at, "mountPath"))
        part = NOTHING if isinstance(at, str) else filled(self._text(child(at, "subPath")))
        self._lists["volumes"].append(_only_with(needs, mapping(name=volume, **{kind: source})))
        self._lists["volumeMounts"].append(
            _only_with(needs, mapping(name=volume, mountPath=path, subPath=part))
        )

    def _volume_for(self, kind: str, item: Place, literal: str) -> str:
        """Named after its source where that is possible, since an init container may mount it."""
        name = text(item, literal)
        specs = [p.value() for key, p in item.entries().items() if key.endswith("NameParameter")]
        usable = (
            re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name)
            and name not in self._volumes.values()
        )
        return self._volumes.setdefault(
            repr((kind, name, specs)), name if usable else f"kfp-{len(self._volumes)}"
        )

    def _ephemeral(self, item: Place) -> Term:
        known = ("accessModes", "size", "defaultStorageClass", "storageClassName", "metadata")
        own = item.fields(("volumeName", "mountPath", *known))
        spec = mapping(
            accessModes=listed([self._text(mode) for mode in items(item, "accessModes")]),
            resources=mapping(requests=mapping(storage=self._text(own.get("size")))),
            storageClassName=NOTHING
            if flag(item, "defaultStorageClass")
            else text(item, "storageClassName"),
        )
        return mapping(
            volumeClaimTemplate=mapping(metadata=self._metadata(own.get("metadata")), spec=spec)
        )

    def _init_container(self, item: Place) -> Term:
        own = item.fields(
            (
                "name",
                "image",
                "command",
                "args",
                "env",
                "volumeMounts",
                "restartPolicy",
                "resources",
            )
        )
        mounts = [
            mapping(name=text(m, "volumeName"), mountPath=text(m, "mountPath"))
            for m in items(item, "volumeMounts")
        ]
        container: dict[str, Term] = {
            key: self._text(own[key]) for key in ("name", "image", "restartPolicy") if key in own
        }
        container |= {
            key: listed([self._text(word) for word in items(item, key)])
            for key in ("command", "args")
        }
        variables = [
            mapping(name=text(v, "name"), value=self._text(child(v, "value")))
            for v in items(item, "env")
        ]
        sides = {
            side: self._texts(child(item, "resources", side)) for side in ("requests", "limits")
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
            return filled(self._json(own["resourceClaimJson"]))
        return mapping(resourceClaimTemplateName=self._text(own.get("resourceClaimTemplateName")))

    def _devices(self) -> Term:
        if self.accelerator is None:
            return NOTHING
        kind, count = self.accelerator
        return _only_with(kind, apply("map", kind, count))

    def _metadata(self, place: Place | None) -> Term:
        fields = place.fields(("labels", "annotations")) if place else {}
        return mapping(**{key: self._texts(each) for key, each in fields.items()})

    def _texts(self, place: Place | None) -> Term:
        pairs = [
            (self.placeholders.text(key), self._text(value))
            for key, value in entries(place).items()
        ]
        return filled(apply("map", *(term for pair in pairs for term in pair)))

    def _text(self, place: Place | None) -> Term:
        return (place and place.read(self.placeholders.text)) or ""

    def _name(self, item: Place, key: str, others: tuple[str, ...]) -> Term:
        """A name, from its parameter if there is one. It is absent if that is null."""
        fields = item.fields((key, f"{key}Parameter", *others))
        spec = fields.get(f"{key}Parameter")
        return filled(self._input(spec) if spec else self._text(fields.get(key)))

    def _json(self, spec: Place) -> Read:
        read, inputs = self._input(spec), self.placeholders.inputs
        parsed = apply("parsed", filled(inputs[read.address[1]]))
        inputs[read.address[1]] = Convert(term=parsed, to="whole")
        return read

    def _input(self, spec: Place) -> Read:
        """These resolve in the DAG around the task, and need not be among its inputs."""
        task, inputs = self.placeholders.task, self.placeholders.inputs
        name = f"$kubernetes.{sum(key.startswith('$kubernetes') for key in inputs)}"
        inputs[name] = self.wiring.channel(spec) or self.wiring.constant(task, spec, None, inputs)
        return Read(address=("inputs", name))


def _only(place: Place, keys: tuple[str, ...]) -> Place:
    """A mapping without its other entries."""
    kept = {key: each.tree for key, each in place.entries().items() if key in keys}
    return replace(place, tree=document.Mapping(place.line, kept, dict.fromkeys(kept, place.line)))


def _only_with(name: Term, term: Term) -> Term:
    return IfPresent(test=filled(name), then=term, otherwise=NOTHING)
