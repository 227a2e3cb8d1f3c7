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
_NOT_RESOURCES: Final = dict.fromkeys(
    ("requests", "limits"), "Write resources: {cpu: 1, memory: 4Gi}; memory sets both."
)


@dataclass
class Settings:
    """`env`, `resources` and `retry` are merged by key, and `files` add up."""

    latest: dict[str, Place] = field(default_factory=dict)
    """Those that replace each other."""
    env: dict[str, Place] = field(default_factory=dict)
    resources: dict[str, Place] = field(default_factory=dict)
    retry: dict[str, Place] = field(default_factory=dict)
    files: tuple[Place, ...] = ()

    def merged_with(self, fields: dict[str, Place]) -> "Settings":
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
