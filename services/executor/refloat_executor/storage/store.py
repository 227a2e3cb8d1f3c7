"""The store's basic operations, on a local folder or on any file system of fsspec.

A *key* is a path relative to the store's root. All I/O here is blocking, and a method that reads
raises FileNotFoundError if there is no such key.

A method that writes returns only once the data would survive a power cut. `put_file` is the
exception: its files are durable only when `publish` has moved them to their final keys.
"""

import errno
import hashlib
import math
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Final

from pydantic_core import from_json, to_json

from refloat.common import buckets, limits
from refloat.common.errors import Refused
from refloat.common.problems import Invalid
from refloat.protocol.bundles import inner_path
from refloat.protocol.internal import Member
from refloat.protocol.projects import PROJECTS
from refloat_executor.storage import azure, disk
from refloat_executor.storage.transfer_turns import turn_for

_LISTING: Final = ".members"
"""The suffix of the file in which a remote store keeps the entries and modes of a tree."""
_BLOCK: Final = 16 * limits.MIB
_MAX_PARTS: Final = 9900
"""S3 allows 10,000 parts for an object, and Azure more."""
_COPIED_IN_PARTS: Final = 5 * 1024 * limits.MIB
"""s3fs always copies a larger object in parts, and takes a size for them only when it does."""
_VERSION_FIELDS: Final = ("size", "ETag", "etag", "generation", "VersionId", "mtime")
"""The fields that change when an object is rewritten. Each file system has some of them."""


class Store:
    """A store in a local folder. `RemoteStore` has the same interface."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.url = f"file://{root}"

    @property
    def location(self) -> str:
        """The store's address as a task would use it: a plain path if it is local, or its URL."""
        return self.url.removeprefix("file://")

    def key_of(self, uri: str) -> str | None:
        """The key that `uri` names, or None if it is outside this store or in another project's."""
        place = uri.removeprefix("file://")
        key = place.removeprefix(f"{self.location}/")
        names = key.split("/")
        is_own = ".." not in names and names[0].lower() not in ("", ".", PROJECTS)
        return key if key != place and is_own else None

    def local_path(self, key: str) -> Path | None:
        """A path at which `key` can be read without a copy, if there is one."""
        return self._at(key)

    def put_path(self, path: Path, key: str) -> None:
        """Store a file, or a folder that holds no links. It may be moved away from `path`."""
        target = self._with_parent(key)
        if target.is_dir():  # An executor stored it, and died before it could report.
            shutil.rmtree(target)
        try:
            shutil.move(path, target)
        except OSError:  # Between two disks it is a copy, half of which would keep the store full.
            with suppress(OSError):
                self.remove(key)
            raise
        for each in (*target.rglob("*"), target, target.parent):
            disk.sync(each)

    def fetch(self, key: str, to: Path) -> None:
        """Copy a file or a folder that is not in the content store to the local path `to`."""
        to.parent.mkdir(parents=True, exist_ok=True)
        source = self._at(key)
        if source.is_dir():
            shutil.copytree(source, to)
        else:
            shutil.copy(source, to)

    def members(self, key: str) -> list[Member]:
        """The entries of the file or the folder at `key`."""
        return members(self._at(key))

    def read(self, key: str, offset: int = 0, size: int = 1024 * limits.MIB) -> bytes:
        path = self._at(key)
        return disk.read_piece(path, offset, min(size, path.stat().st_size))

    def write(self, key: str, data: bytes) -> None:
        """Write atomically, so that no reader sees a part of `data`."""
        while True:
            # Try again if `prune` has just removed the new folder.
            with suppress(FileNotFoundError):
                target = self._with_parent(key)
                draft = target.with_name(f".draft-{secrets.token_hex(4)}") if data else target
                try:
                    draft.write_bytes(data)
                except OSError:
                    if data:
                        draft.unlink(missing_ok=True)
                    raise
                disk.sync(draft)
                draft.replace(target)
                disk.sync(target.parent)
                return

    def names(self, key: str) -> list[str]:
        """The names directly below `key`. The list is empty if there is no such folder."""
        with suppress(FileNotFoundError, NotADirectoryError):
            found = [path.name for path in self._at(key).iterdir()]
            return [name for name in found if not name.startswith(".draft-")]
        return []

    def exists(self, key: str) -> bool:
        return self._at(key).exists()

    def remove(self, key: str) -> None:
        """Remove a file or a whole folder, if it exists."""
        path = self._at(key)
        with suppress(FileNotFoundError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def prune(self, key: str) -> None:
        """Remove a folder if it is empty."""
        with suppress(OSError):
            self._at(key).rmdir()

    def put_file(self, source: Path, key: str, *, move: bool, digest: str = "") -> str:
        """Store one file, reading it at most once, and return its digest.

        With `move`, the file is renamed if that is possible. It is then not read at all if the
        caller gives its `digest`.
        """
        target = self._at(key)
        executable = os.access(source, os.X_OK)
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if move:
                source.rename(target)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EACCES, errno.EPERM):
                raise
            move = False
        digest = (digest or disk.hash_file(target)) if move else disk.copy_file(source, target)
        target.chmod(0o555 if executable else 0o444)
        return digest

    def publish(self, draft: str, key: str, listing: Collection[Member]) -> None:
        """Move the files that `put_file` put below `draft` to below `key`, each atomically."""
        folders = {self._at(key), *(self._at(key) / m.name for m in listing if m.is_folder)}
        for folder in sorted(folders):
            disk.make_folder(folder)
        for member in (member for member in listing if member.is_file):
            path = self._root / draft / member.name
            disk.sync(path)
            path.replace(self._at(key) / member.name)
        for folder in folders:
            disk.sync(folder)

    def get_file(self, key: str, target: Path) -> str:
        """Copy one file out of the store, and return the digest of the copy."""
        return disk.copy_file(self._at(key), target)

    def hash_file(self, key: str) -> str:
        return disk.hash_file(self._at(key))

    def stamps(self, key: str) -> dict[str, str]:
        """For each file below `key`, a text that changes whenever the file is written."""
        root = self._at(key)
        files = (path for path in root.rglob("*") if path.is_file())
        return {path.relative_to(root).as_posix(): disk.stamp(path.stat()) for path in files}

    def _at(self, key: str) -> Path:
        return self._root / _checked(key)

    def _with_parent(self, key: str) -> Path:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        disk.make_folder(self._at(key).parent)
        return self._at(key)


class RemoteStore(Store):
    """A store in a bucket, or in another file system that fsspec can open."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url, self._driver = url.rstrip("/"), buckets.driver_for(url)
        try:
            buckets.check_installed(url)
            self._fs, self._prefix = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except Invalid as error:
            raise Refused("invalid", f"REFLOAT_STORE: {error.message}. {error.fix}") from None
        except (ImportError, ValueError) as error:
            fix = f" {azure.SETTINGS_FIX}" if self._driver == buckets.AZURE else ""
            raise Refused("invalid", f"REFLOAT_STORE: {error}{fix}") from None

    def local_path(self, key: str) -> Path | None:
        return None

    # `put_path` and `fetch` go file by file, because fsspec's recursive calls read `[` and `*` in a
    # name as a glob pattern.
    def put_path(self, path: Path, key: str) -> None:
        listing = members(path)
        for member in listing:
            if member.size is not None:
                self._upload(path / member.name, member.size, f"{key}/{member.name}".rstrip("/"))
        # A bucket has neither folders nor modes, so a listing records them. A plain file needs
        # none.
        if listing[0].executable:
            self.write(f"{key}{_LISTING}", to_json(listing))

    def fetch(self, key: str, to: Path) -> None:
        for member in self.members(key):
            path = to / member.name
            (path if member.size is None else path.parent).mkdir(parents=True, exist_ok=True)
            if member.size is not None:
                with turn_for(member.size):
                    self._fs.get_file(self._path(key, member.name), str(path))
                path.chmod(path.stat().st_mode | (0o111 if member.executable else 0))
                if member.modified:
                    os.utime(path, (member.modified, member.modified))

    def members(self, key: str) -> list[Member]:
        try:
            listing = from_json(self._fs.cat_file(self._path(f"{key}{_LISTING}")))
        except FileNotFoundError:
            return [Member(name="", size=self._fs.size(self._path(key)))]
        found = [Member.model_validate(member) for member in listing]
        if any(inner_path(member.name) is None for member in found):  # A pod may have written it.
            raise PermissionError(f"an entry of {key} leads out of its folder")
        return found

    def write(self, key: str, data: bytes) -> None:
        self._fs.pipe_file(self._path_for_writing(key), data)

    def names(self, key: str) -> list[str]:
        try:
            found = self._fs.ls(self._path(key), detail=False)
        except FileNotFoundError:
            return []
        return [name.rstrip("/").rpartition("/")[2] for name in found]

    def exists(self, key: str) -> bool:
        return bool(self._fs.exists(self._path(key)))

    def remove(self, key: str) -> None:
        for path in self._fs.find(self._path(key)):
            with suppress(FileNotFoundError):
                self._fs.rm_file(path)

    def prune(self, key: str) -> None:
        """Do nothing, since a bucket has no folders."""

    def put_file(self, source: Path, key: str, *, move: bool, digest: str = "") -> str:
        size = source.stat().st_size
        block = _part_size(size)
        with (
            turn_for(size),
            source.open("rb") as reader,
            self._fs.open(self._path_for_writing(key), "wb", block_size=block) as writer,
        ):
            return disk.copy_stream(reader, writer)

    def publish(self, draft: str, key: str, listing: Collection[Member]) -> None:
        """Copy the files inside the bucket, so that their data does not pass through here again."""
        for member in (member for member in listing if member.is_file):
            size, target = member.size or 0, self._path_for_writing(key, member.name)
            is_in_parts = self._driver == buckets.S3 and size > _COPIED_IN_PARTS
            options = {"block": max(_part_size(size), 4 * _BLOCK)} if is_in_parts else {}
            self._fs.cp_file(self._path(draft, member.name), target, **options)
            if self._driver == buckets.AZURE:
                azure.wait_for_copy(self._fs, target)

    def get_file(self, key: str, target: Path) -> str:
        with self._open(key) as reader, target.open("wb") as writer:
            return disk.copy_stream(reader, writer)

    def hash_file(self, key: str) -> str:
        hasher = hashlib.sha256()
        with self._open(key) as reader:
            while piece := reader.read(_BLOCK):
                hasher.update(piece)
        return hasher.hexdigest()

    def stamps(self, key: str) -> dict[str, str]:
        return versions(self._fs, self._path(key))

    def _upload(self, source: Path, size: int, key: str) -> None:
        if self._driver != buckets.S3:  # A stream holds one part in memory, whatever the library.
            self.put_file(source, key, move=False)
            return
        # This way s3fs sends parts side by side. By default it would hold ten of 50 MiB at once.
        with turn_for(size):
            self._fs.put_file(
                str(source), self._path(key), chunksize=_part_size(size), max_concurrency=2
            )

    @contextmanager
    def _open(self, key: str) -> Iterator[Any]:
        # The files of a bucket know their size, but not those of every file system.
        with (
            self._fs.open(self._path(key), "rb", block_size=_BLOCK) as reader,
            turn_for(getattr(reader, "size", None) or 0),
        ):
            yield reader

    def read(self, key: str, offset: int = 0, size: int = 1024 * limits.MIB) -> bytes:
        end = min(offset + size, self._fs.size(self._path(key)))
        if offset >= end:
            return b""
        return bytes(self._fs.cat_file(self._path(key), start=offset, end=end))

    def _path_for_writing(self, key: str, member: str = "") -> str:
        path = self._path(key, member)
        if not self._driver:  # In a bucket, `makedirs` would try to create the bucket.
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def _path(self, key: str, member: str = "") -> str:
        return "/".join(filter(None, (self._prefix, _checked(key), member)))


def _checked(key: str) -> str:
    """Parts of keys come from users, and other projects' stores lie beside this one."""
    if key.startswith("/") or ".." in key.split("/"):
        raise FileNotFoundError(errno.ENOENT, "it is outside the store", key)
    return key


def _part_size(size: int) -> int:
    """The size of the parts in which a file travels. It is in whole MiB, which GCS needs."""
    return max(_BLOCK, math.ceil(size / _MAX_PARTS / limits.MIB) * limits.MIB)


def open_store(url: str | None, home: Path) -> Store:
    """Open the store that the `store` setting names. The default is a folder in the home."""
    if url is None:
        return Store(home / "store")
    if "://" in url and not url.startswith("file://"):
        return RemoteStore(url)
    return Store(Path(url.removeprefix("file://")).expanduser().resolve())


def members(root: Path) -> list[Member]:
    """`root` and everything below it, each folder before what it holds."""
    found = []
    for path in [root, *sorted(root.rglob("*"))] if root.is_dir() else [root]:
        name = "" if path == root else path.relative_to(root).as_posix()
        if path.is_dir() and not os.access(path, os.R_OK | os.X_OK):  # It would seem to be empty.
            raise PermissionError(f"the folder {path.name} cannot be read")
        size = None if path.is_dir() else path.stat().st_size
        found.append(
            Member(
                name=name,
                size=size,
                executable=os.access(path, os.X_OK),
                modified=path.stat().st_mtime,
            )
        )
    return found


def versions(files: Any, path: str) -> dict[str, str]:
    """The version of each file at or below `path` in an fsspec file system, by relative name."""
    found = files.find(path, detail=True)
    if isinstance(found, list):  # For a single file, adlfs gives no details.
        found = {name: files.info(name) for name in found}
    return {
        name.removeprefix(path).lstrip("/"): version_of(info)
        for name, info in found.items()
        if not name.endswith("/")
    }


def version_of(info: dict[str, Any]) -> str:
    return repr([info.get(field) for field in _VERSION_FIELDS])
