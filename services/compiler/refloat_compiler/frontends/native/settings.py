"""The settings that a task takes from `defaults` and from the groups around it."""

from dataclasses import dataclass, field

from refloat.config.task_settings import SETTINGS, resource_fields, retry_fields
from refloat.documents.fields import Place


@dataclass
class Settings:
    """The settings that apply at one level of a pipeline.

    `env`, `resources` and `retry` are merged by key, and the lists of `files` and
    `packages` are appended.
    """

    latest: dict[str, Place] = field(default_factory=dict)
    """Each setting as the innermost level wrote it, with no merging."""
    env: dict[str, Place] = field(default_factory=dict)
    resources: dict[str, Place] = field(default_factory=dict)
    retry: dict[str, Place] = field(default_factory=dict)
    files: tuple[Place, ...] = ()
    packages: tuple[Place, ...] = ()

    def merged_with(self, fields: dict[str, Place]) -> "Settings":
        """The settings one level further in, where `fields` take precedence."""
        env = fields["env"].entries() if "env" in fields else {}
        resources = resource_fields(fields["resources"]) if "resources" in fields else {}
        policy = retry_fields(fields["retry"]) if "retry" in fields else {}
        return Settings(
            self.latest | {name: fields[name] for name in SETTINGS if name in fields},
            self.env | env,
            self.resources | resources,
            self.retry | policy,
            (*self.files, fields["files"]) if "files" in fields else self.files,
            (*self.packages, fields["packages"]) if "packages" in fields else self.packages,
        )
