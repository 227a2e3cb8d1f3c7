"""Remote artifacts: those that a pipeline itself places in a bucket, at a URL or in a repository.

Such an artifact is an ordinary value, so it passes through groups and loops like any other. Its URI
says where it is, and its metadata holds a `Remote`, which says how to get there. The executor
copies an input into the store before the attempt, and an export out of the store afterwards.
"""

from typing import Final, Literal, TypeAlias

from pydantic import Field

from refloat.common.model import Json, Model
from refloat.common.values import artifact, is_artifact

REMOTE: Final = "$remote"
"""The key in an artifact's metadata."""
KEYED: Final = "store://keyed"
"""The start of the URI of an artifact that is kept under its key, in Refloat's store."""
DEFAULT_REPOSITORY: Final = "workflows.argoproj.io/default-artifact-repository"
"""The annotation with which Argo's ConfigMap of repositories names its default one."""

RemoteKind: TypeAlias = Literal["s3", "gcs", "azure", "http", "git", "store"]


class Remote(Model):
    kind: RemoteKind
    endpoint: str = ""
    """The URL of a bucket's server. Empty stands for the executor's own."""
    region: str = ""
    creates_bucket: bool = False
    namespace: str = ""
    """Where the `secrets` are."""
    secrets: dict[str, tuple[str, str]] = Field(default_factory=dict)
    """The name and the key of each secret, by what it is for, such as `user` or `password`."""
    headers: list[tuple[str, str]] = Field(default_factory=list)
    revision: str = ""
    branch: str = ""
    """If this is given, git fetches no other."""
    depth: int = 0
    fetch: list[str] = Field(default_factory=list)
    submodules: bool = True

    archive: Literal["", "none", "tar", "zip"] = ""
    """If this is empty, an input is unpacked if it is a tar.gz, and an export is packed as one."""
    optional: bool = False
    name: str = ""
    """The path of an export in its task, whose last part is its name in an archive."""
    is_key_only: bool = False
    """Whether it has only a key of its own, and takes all the rest from a repository."""


_OWN_FIELDS: Final = ("archive", "optional", "name", "is_key_only")


def remote_of(value: Json) -> Json:
    """The fields of the artifact's `Remote`, or None if it is not a remote artifact."""
    return value["metadata"].get(REMOTE) if is_artifact(value) else None


def relocated(value: Json, repository: Json) -> Json:
    """Put an artifact that has only a key in the bucket of the artifact `repository`."""
    if not (remote := remote_of(value)) or not remote.get("is_key_only"):
        return value
    bucket, key = repository["uri"].split("/")[:3], value["uri"].split("/")[3:]
    own = {name: remote[name] for name in _OWN_FIELDS if name in remote}
    return artifact("/".join(bucket + key), {REMOTE: remote_of(repository) | own})
