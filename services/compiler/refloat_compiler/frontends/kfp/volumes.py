"""Reads the kfp-kubernetes settings that mount a volume."""

import re
from dataclasses import dataclass, field
from typing import Final

from refloat.documents.fields import Place
from refloat.plan.terms import NOTHING, Constant, MapOf, Term
from refloat_compiler.frontends.common.fields import child, flag, items, text
from refloat_compiler.frontends.kfp.pod_values import (
    PodValues,
    listed,
    mapping,
    non_empty,
    only_if_given,
)

WORKSPACE: Final = "/kfp-workspace"
_OLD_CLAIM_NAMES: Final = ("constant", "taskOutputParameter", "componentInputParameter")
_EPHEMERAL: Final = (
    "volumeName", "mountPath", "accessModes", "size", "defaultStorageClass", "storageClassName",
    "metadata",
)  # fmt: skip
_DNS_LABEL: Final = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


@dataclass
class Volumes:
    """Collects the `volumes` of a pod, and the `volumeMounts` of its main container."""

    values: PodValues
    volumes: list[Term] = field(default_factory=list)
    mounts: list[Term] = field(default_factory=list)
    _names: dict[str, str] = field(default_factory=dict)

    def read(self, fields: dict[str, Place], workspace: Term | None) -> None:
        values = self.values
        for kind, key in (("secret", "secretName"), ("configMap", "name")):
            for item in items(fields.get(f"{kind}AsVolume")):
                name = values.name(item, f"{kind}Name", ("mountPath", "optional"))
                source = mapping(**{key: name}, optional=Constant(value=flag(item, "optional")))
                self._mount(item, self._volume_for(kind, item, f"{kind}Name"), kind, source, name)
        for item in items(fields.get("pvcMount")):
            name = values.name(item, "pvcName", ("mountPath", "subPath", *_OLD_CLAIM_NAMES))
            if child(item, "pvcNameParameter") is None:
                name = values.text(child(item, "constant")) or values.input(
                    item, only=_OLD_CLAIM_NAMES
                )
            volume = self._volume_for("claim", item, "constant")
            self._mount(item, volume, "persistentVolumeClaim", mapping(claimName=name), name)
        for item in items(fields.get("emptyDirMounts")):
            own = item.fields(("volumeName", "mountPath", "medium", "sizeLimit"))
            options = {key: values.text(own[key]) for key in ("medium", "sizeLimit") if key in own}
            self._mount(item, text(item, "volumeName"), "emptyDir", MapOf(entries=options))
        for item in items(fields.get("genericEphemeralVolume")):
            self._mount(item, text(item, "volumeName"), "ephemeral", self._ephemeral(item))
        if memory := fields.get("enabledSharedMemory"):
            size = values.text(memory.fields(("volumeName", "size")).get("size"))
            source = mapping(medium="Memory", sizeLimit=non_empty(size))
            self._mount("/dev/shm", text(memory, "volumeName") or "shm", "emptyDir", source)
        if workspace:
            source = mapping(claimName=workspace)
            self._mount(WORKSPACE, "kfp-workspace", "persistentVolumeClaim", source)

    def _mount(
        self, at: Place | str, volume: str, kind: str, source: Term, needs: Term = "-"
    ) -> None:
        """Add a volume and its mount. Both are left out if `needs`, the source's name, is null."""
        path = at if isinstance(at, str) else self.values.text(child(at, "mountPath"))
        part = NOTHING if isinstance(at, str) else non_empty(self.values.text(child(at, "subPath")))
        self.volumes.append(only_if_given(needs, mapping(name=volume, **{kind: source})))
        self.mounts.append(only_if_given(needs, mapping(name=volume, mountPath=path, subPath=part)))

    def _volume_for(self, kind: str, item: Place, literal: str) -> str:
        """The name for a volume, which is the same for all mounts of one source.

        It is the source's own name where possible, because an init container may mount it by that
        name.
        """
        name = text(item, literal)
        specs = [
            place.value()
            for key, place in item.entries().items()
            # Such a field says which parameter gives the source's name.
            if key.endswith("Parameter")
        ]
        usable = _DNS_LABEL.fullmatch(name) and name not in self._names.values()
        chosen = name if usable else f"kfp-{len(self._names)}"
        return self._names.setdefault(repr((kind, name, specs)), chosen)

    def _ephemeral(self, item: Place) -> Term:
        own, values = item.fields(_EPHEMERAL), self.values
        by_default = flag(item, "defaultStorageClass")
        spec = mapping(
            accessModes=listed([values.text(mode) for mode in items(item, "accessModes")]),
            resources=mapping(requests=mapping(storage=values.text(own.get("size")))),
            storageClassName=NOTHING if by_default else text(item, "storageClassName"),
        )
        metadata = values.metadata(own.get("metadata"))
        return mapping(volumeClaimTemplate=mapping(metadata=metadata, spec=spec))
