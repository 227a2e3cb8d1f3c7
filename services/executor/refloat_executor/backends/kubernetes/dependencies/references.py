"""Finds what a manifest or a pod takes from outside: images, Secrets, ConfigMaps and volumes.

They are recognised by their shape and not by their path, so this works for a resource of any kind.
Refloat's own helpers are left out, since they do not affect a result.
"""

import base64
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Final, Literal, NamedTuple

from refloat.common.model import Json
from refloat.common.values import to_text
from refloat.plan.manifests import containers, containers_of, mappings, select
from refloat.plan.resource_kinds import Kind
from refloat_executor.backends.kubernetes.pods.manifest import HELPERS

ConfigKind = Literal["secret", "config map"]

_PREFIXES: Final[dict[str, ConfigKind]] = {"secret": "secret", "configMap": "config map"}
_KNOWN_CONTENT: Final = {"name", "emptyDir", "secret", "configMap", "projected", "downwardAPI"}
"""The fields of a volume whose content is empty, or comes from objects that Refloat can read."""


class Reference(NamedTuple):
    """One use of a Secret or a ConfigMap."""

    kind: ConfigKind
    name: str
    key: str | None
    """None if every key is used."""
    optional: bool = False
    mounted: bool = False
    """Whether it is used as files, which the kubelet updates while the pod runs."""

    @property
    def label(self) -> str:
        return self.name if self.key is None else f"{self.name}/{self.key}"


def references_in(value: Json) -> set[Reference]:
    """Every use of a Secret or a ConfigMap in a manifest, or in a part of one."""
    found = set()
    helper_prefixes: tuple[str, ...] = ()
    for field, mapping in mappings(value):
        if mapping.get("name") in HELPERS:
            helper_prefixes += (f"{field}.",)
        elif not field.startswith(helper_prefixes):
            found |= {*_references_at(mapping)}
    # A name with a placeholder is left out. The operator fills it in, and the real name is then
    # found in the operator's pods.
    return {each for each in found if each.name and not is_placeholder(each.label)}


def _references_at(mapping: Json) -> Iterator[Reference]:
    for prefix, kind in _PREFIXES.items():
        for _, source in select(mapping, f"{prefix}KeyRef"):
            yield _reference(kind, source, str(source.get("key")))
        for _, source in select(mapping, f"envFrom.*.{prefix}Ref"):
            yield _reference(kind, source, None)
        for _, source in select(mapping, prefix):
            keys: list[str | None] = [str(item.get("key")) for _, item in select(source, "items.*")]
            for key in keys or [None]:
                yield _reference(kind, source, key)._replace(mounted=True)


def _reference(kind: ConfigKind, source: Json, key: str | None) -> Reference:
    name = source.get("secretName") or source.get("name") or ""
    return Reference(kind, str(name), key, source.get("optional") is True)


def is_placeholder(text: str) -> bool:
    """Whether the text has a part that an operator has yet to fill in."""
    return "{{" in text or "$(" in text


def volumes_of(pod: Json, container: Json) -> list[Json]:
    """The pod's volumes that this container uses."""
    used = {
        each.get("name")
        for field in ("volumeMounts", "volumeDevices")
        for each in container.get(field) or ()
    }
    return [volume for volume in pod["spec"].get("volumes") or () if volume["name"] in used]


def has_unknown_content(value: Json) -> bool:
    """Whether a manifest has a volume, such as a claim, whose files can change unseen."""
    volumes = (v for _, mapping in mappings(value) for _, v in select(mapping, "volumes.*"))
    return any(not volume.keys() <= _KNOWN_CONTENT for volume in volumes)


class WrittenImages:
    """The images that the user wrote in a manifest.

    It tells the user's containers from those that an operator, a webhook or Refloat adds to a pod.
    """

    def __init__(self, manifest: Json, kind: Kind) -> None:
        written = [c for _, c in containers(manifest, kind) if c.get("name") not in HELPERS]
        self._names = {str(each.get("name")) for each in written}
        self._pairs = {
            (str(each.get("name")), image)
            for each in written
            if isinstance(image := each.get("image"), str) and not is_placeholder(image)
        }
        """The name and the image of each container in the manifest."""
        self.images = {image for _, image in self._pairs}
        # Some kinds, such as SparkApplication, name an image outside any container.
        self._strings = {
            value
            for _, each in mappings(manifest)
            for value in each.values()
            if isinstance(value, str)
        }

    def in_pod(self, pod: Json, mains: Collection[str]) -> Iterator[tuple[Json, str]]:
        """Yield each of the user's containers in a pod, with its image as the user named it."""
        for _, container in containers_of(pod["spec"]):
            name, image = container["name"], container.get("image", "")
            if name in HELPERS or not (name in (*mains, *self._names) or image in self._strings):
                continue
            # An admission webhook may have replaced a tag by its digest. The result still depends
            # on the tag, which can move.
            asked = {each for owner, each in self._pairs if owner == name} or self.images
            if "@" in image and image not in self._strings and len(asked) == 1:
                [image] = asked
            yield container, image


def secret_values_in(manifest: Json) -> Iterator[tuple[str, bytes]]:
    """If the manifest is a Secret, yield each key with its value, both plain and in base64."""
    if (manifest.get("apiVersion"), manifest.get("kind")) != ("v1", "Secret"):
        return
    for field in ("data", "stringData"):
        for _, entries in select(manifest, field):
            for key, value in entries.items():
                written = to_text(value).encode(errors="replace")
                yield key, written
                convert = base64.b64decode if field == "data" else base64.b64encode
                with suppress(ValueError):  # The API server will refuse what is not base64.
                    yield key, convert(written)
