"""The `argo` section of the operator's file, which stands in for Argo's own configuration."""

from dataclasses import dataclass, field

from refloat.documents.fields import Place
from refloat.plan.requirements import check_image


@dataclass
class ArgoSettings:
    artifact_repository: Place | None = None
    """Where an artifact is that has only a key. The compiler reads it, as it does an artifact."""
    http_image: str = "python:3.13-alpine"
    """The image in which an `http` template makes its request. It needs only Python."""
    images: dict[str, tuple[list[str], list[str]]] = field(default_factory=dict)
    """The entry point and the default arguments of each image that is not to be looked up."""


def read_argo_settings(place: Place) -> ArgoSettings:
    fields = place.fields(("artifact_repository", "http_image", "images"))
    settings = ArgoSettings(fields.get("artifact_repository"))
    if repository := settings.artifact_repository:
        repository.fields(("s3", "gcs", "azure"))
        if len(repository.entries()) != 1:
            repository.problem("a repository is one bucket", "Give it `s3`, `gcs` or `azure`.")
    if image := fields.get("http_image"):
        image.read(check_image)
        settings.http_image = image.text() or ""
    for name, entry in fields["images"].entries().items() if "images" in fields else ():
        words = {
            key: [word.text() or "" for word in listed.items()]
            for key, listed in entry.fields(("entrypoint", "cmd")).items()
        }
        settings.images[name] = words.get("entrypoint", []), words.get("cmd", [])
    return settings
