"""The settings that a task takes from `defaults` and from the groups around it."""

from dataclasses import dataclass, field
from typing import Final

from refloat.documents.fields import Place
from refloat_compiler.frontends.native import policies

CONTAINER_SETTINGS: Final = ("image", "env", "resources", "pod", "checkpoint", "files")
SETTINGS: Final = (*CONTAINER_SETTINGS, "retry", "timeout", "interruptible", "cache")
RESOURCES: Final = {
    "cpu": ("cpu", ("requests",)),
    "memory": ("memory", ("requests", "limits")),
    "disk": ("ephemeral-storage", ("requests", "limits")),
    "gpu": ("nvidia.com/gpu", ("limits",)),
}
"""For each short name, the Kubernetes resource, and whether it sets the request or the limit."""
_NOT_RESOURCES: Final = dict.fromkeys(
    ("requests", "limits"), "Write resources: {cpu: 1, memory: 4Gi}; memory sets both."
)


@dataclass
class Settings:
    """The settings that apply at one level of a pipeline.

    `env`, `resources` and `retry` are merged by key, and the `files` lists are appended.
    """

    latest: dict[str, Place] = field(default_factory=dict)
    """Each setting as the innermost level wrote it, with no merging."""
    env: dict[str, Place] = field(default_factory=dict)
    resources: dict[str, Place] = field(default_factory=dict)
    retry: dict[str, Place] = field(default_factory=dict)
    files: tuple[Place, ...] = ()

    def merged_with(self, fields: dict[str, Place]) -> "Settings":
        """The settings one level further in, where `fields` take precedence."""
        env = fields["env"].entries() if "env" in fields else {}
        resources, policy = {}, {}
        if place := fields.get("resources"):
            extended = [name for name in place.entries() if "/" in name]
            resources = place.fields([*RESOURCES, *extended], _NOT_RESOURCES)
        if place := fields.get("retry"):  # `retry: 3` is short for its limit.
            policy = place.fields(policies.RETRY_FIELDS) if place.is_mapping else {"limit": place}
        return Settings(
            self.latest | {name: fields[name] for name in SETTINGS if name in fields},
            self.env | env,
            self.resources | resources,
            self.retry | policy,
            (*self.files, fields["files"]) if "files" in fields else self.files,
        )
