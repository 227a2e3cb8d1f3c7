"""Copies a remote artifact into the content store, or stored content to a remote artifact."""

import posixpath
from pathlib import Path
from typing import Final

from refloat.plan.identity import digest
from refloat_executor.storage import disk, external_artifacts
from refloat_executor.storage.content import ContentStore
from refloat_executor.storage.external_artifacts import Importer
from refloat_executor.storage.remotes import buckets, git, packing, web
from refloat_executor.storage.remotes.access import Access

_NAME: Final = "data"


def copy_in(access: Access, importer: Importer, owner: str) -> tuple[str, str]:
    """Returns the URI of the copy, and the original's version.

    Raises FileNotFoundError if there is no such artifact, and Invalid for another lasting fault.
    """
    remote, known = access.remote, ""
    if remote.kind not in ("http", "git"):
        files, root, objects = buckets.list_objects(access)
        known = digest(objects)

    def download(to: Path) -> str:
        if remote.kind == "git":
            return git.clone(access, to)
        if remote.kind == "http":
            web.download(access, to)
        else:
            external_artifacts.download(files, root, objects, to)
        version = known or disk.hash_file(to)
        packing.unpack(to, remote.archive)
        return version

    source = digest([access.uri, remote.endpoint, remote.archive])
    return importer.copy_download(source, known, _NAME, download, owner)


def copy_out(access: Access, content: ContentStore, uri: str, scratch: Path) -> None:
    """Write the stored artifact at `uri` to the remote one, by way of the folder `scratch`."""
    place = content.locate(uri)
    assert place is not None
    content.fetch(place[0], scratch / "content")
    source, remote = scratch / "content" / place[1], access.remote
    if remote.archive != "none":
        name = posixpath.basename(remote.name.rstrip("/")) or place[1]
        packing.pack(source, name, remote.archive, scratch / "packed")
        source = scratch / "packed"
    (web.upload if remote.kind == "http" else buckets.upload)(access, source)
