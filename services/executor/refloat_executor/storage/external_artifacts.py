"""Finds the versions of artifacts outside the store, and copies such artifacts into it.

An external artifact is a path on the executor's machine, or objects in some bucket. A task that
reads one depends on its version. For a local path, the version is the digest of its content. For a
bucket, it is a digest of the objects' etags and similar fields, so it needs no download. All I/O
here is blocking.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from refloat.common import buckets
from refloat.common.problems import Invalid
from refloat.plan.identity import digest
from refloat.protocol.bundles import inner_path
from refloat.protocol.file_trees import Tree, list_tree
from refloat_executor.storage import azure, disk
from refloat_executor.storage.bounds import without_store
from refloat_executor.storage.content import ContentStore
from refloat_executor.storage.store import Store, versions
from refloat_executor.storage.transfer_turns import turn_for


def local_path(uri: str) -> Path | None:
    """The path that `uri` names, if it is an absolute path or a `file://` URI."""
    return Path(uri.removeprefix("file://")) if uri.startswith(("/", "file:///")) else None


def is_in_bucket(uri: str) -> bool:
    return buckets.driver_for(uri) is not None


def bucket_version(uri: str, store: Store) -> str:
    """The version of the objects at `uri`. Raises Invalid, or an error of the bucket's library."""
    return digest(_objects(uri, store)[2])


class Importer:
    """Copies external artifacts into the content store, unless an unchanged copy is there.

    The folder `imports` in the home has a small file for each URI, which holds the version that was
    last copied and the digest of the copy.
    """

    def __init__(self, content: ContentStore, home: Path) -> None:
        self._content, self._folder = content, home / "imports"

    def copy_in(self, uri: str, owner: str) -> tuple[str, str]:
        """Copy `uri` for `owner`. Returns the URI of the copy, and the version of the original."""
        name = Path(uri.rstrip("/")).name
        if not name.strip("."):
            name = "data"
        if (key := self._content.store.key_of(uri)) is not None:
            with self._scratch() as scratch:
                self._content.store.fetch(key, Path(scratch, name))
                version = stored = self._put(Path(scratch, name), owner)
        elif path := local_path(uri):
            version = stored = self._copy_local(uri, name, path, owner)
        else:
            files, root, objects = _objects(uri, self._content.store)
            fetch = partial(download, files, root, objects)
            return self.copy_download(uri, digest(objects), name, fetch, owner)
        return self._content.uri(stored, name), version

    def copy_download(
        self, source: str, version: str, name: str, fetch: Callable[[Path], str | None], owner: str
    ) -> tuple[str, str]:
        """Like `copy_in`, for what `fetch` writes to the path that it is given.

        If the `version` of `source` is not known beforehand, it is empty, and `fetch` returns it.
        """
        if not (stored := version and self._earlier_copy(source, version, owner)):
            with self._scratch() as scratch:
                version = fetch(Path(scratch, name)) or version
                stored = self._put(Path(scratch, name), owner)
            self._record_copy(source, version, stored)
        return self._content.uri(stored, name), version

    def _copy_local(self, uri: str, name: str, path: Path, owner: str) -> str:
        if not path.exists():
            raise FileNotFoundError(2, "there is no such file or folder", str(path))
        if (store := self._content.store.local_path("")) and store.is_relative_to(path.resolve()):
            raise Invalid("it holds Refloat's own store", "Name a folder that holds only the data.")
        began = time.time()
        tree = list_tree({name: path})
        stamps = _stamps(tree)
        if stored := self._earlier_copy(uri, stamps, owner):
            return stored
        stored = self._content.put(tree, owner)
        if _stamps(list_tree({name: path})) != stamps:
            raise Invalid("it changed while it was copied", "Let its writer finish, and try again.")
        # A file that was just written could change and keep its stamp, so such a copy is not
        # recorded for reuse.
        if all(disk.is_settled(each.stat(), began) for _, each in tree):
            self._record_copy(uri, stamps, stored)
        return stored

    def _put(self, path: Path, owner: str) -> str:
        tree = list_tree({path.name: path})
        return self._content.put(tree, owner, {each for _, each in tree})

    def _earlier_copy(self, uri: str, version: str, owner: str) -> str:
        """The digest of an intact copy of this version, which `owner` then owns, or else ""."""
        with suppress(FileNotFoundError, ValueError):
            seen, stored = json.loads((self._folder / digest(uri)).read_bytes())
            if seen == version and self._content.acquire(stored, owner):
                return str(stored)
        return ""

    def _record_copy(self, uri: str, version: str, stored: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / digest(uri)).write_text(json.dumps([version, stored]))

    def _scratch(self) -> "tempfile.TemporaryDirectory[str]":
        self._folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=self._folder)


def _stamps(tree: Tree) -> str:
    return digest([[m.name, str(path), m.is_folder or disk.stamp(path.stat())] for m, path in tree])


def _objects(uri: str, store: Store) -> tuple[Any, str, dict[str, str]]:
    """A bucket's file system, the path in it, and the version of each object at that path."""
    files, root = open_bucket(uri)
    if not (objects := data_among(versions(files, root), uri, store)):
        raise FileNotFoundError(2, "there is no such object", uri)
    return files, root, objects


def data_among(objects: dict[str, str], uri: str, store: Store) -> dict[str, str]:
    """The objects of the folder at `uri`, without the store's if that lies in it."""
    is_kept = without_store(store, uri)
    return {name: version for name, version in objects.items() if is_kept(f"{uri}/{name}")}


def open_bucket(uri: str) -> tuple[Any, str]:
    """A bucket's file system, and the path in it."""
    import fsspec

    buckets.check_installed(uri)
    driver = buckets.driver_for(uri)
    assert driver is not None
    scheme, _, root = uri.rstrip("/").partition("://")
    endpoints = (os.environ.get(name) for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"))
    if scheme == "minio" and not any(
        [*endpoints, fsspec.config.conf.get("s3", {}).get("endpoint_url")]
    ):
        fix = "Set AWS_ENDPOINT_URL for the executor to the MinIO server."
        raise Invalid("no MinIO server is configured", fix)
    files = fsspec.filesystem(driver.protocol, use_listings_cache=False)
    if driver == buckets.AZURE:
        root = azure.without_account(files, root)
    return files, root


def download(files: Any, root: str, objects: dict[str, str], to: Path) -> None:
    for name in objects:
        if inner_path(name) is None:
            raise Invalid(f"the object {name!r} would lie outside its folder", "Rename it.")
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        source = f"{root}/{name}".rstrip("/")
        with turn_for(files.size(source)):
            files.get_file(source, str(to / name))
