"""The store of artifacts and logs, named by an fsspec URL. Its methods block.

Every attempt writes under a folder of its own, and nothing there is read until an event names it.
"""

import os
import re
import secrets
import shutil
from pathlib import Path
from typing import Final

from pydantic_core import from_json, to_json

from refloat import limits
from refloat.bundles import inner_path
from refloat.errors import Refused
from refloat.messages import Member
from refloat.problems import Invalid

_AS_SEEN: Final = re.compile(r"^/.*/(?:inputs|at)/([\w-]+-[0-9a-f]{16}/[\w-]+/\d+/outputs/.+)")
_LISTING: Final = ".members"


class Store:
    """A store in a local folder."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.url = f"file://{root}"

    def key_of(self, uri: str) -> str | None:
        """Where in this store `uri` is. The path at which some task saw an artifact counts too."""
        key = seen[1] if (seen := _AS_SEEN.search(uri)) else uri.removeprefix(f"{self.url}/")
        return key if key != uri and ".." not in key.split("/") else None

    def local_path(self, key: str) -> Path | None:
        """A path at which `key` can be read without a copy, if there is one."""
        return self._root / key

    def take(self, path: Path, key: str) -> None:
        """Store a file or a folder that holds no links. It may be gone from `path` afterwards."""
        target = self._root / key
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():  # From an executor that died before it could report.
            shutil.rmtree(target)
        shutil.move(path, target)

    def fetch(self, key: str, to: Path) -> None:
        """Raises FileNotFoundError if there is no such key, as `members` and `read` do."""
        copy(self._root / key, to)

    def members(self, key: str) -> list[Member]:
        return members(self._root / key)

    def read(self, key: str, offset: int, size: int) -> bytes:
        return read_piece(self._root / key, offset, size)

    def write(self, key: str, data: bytes) -> None:
        """Nobody sees a part of `data`."""
        draft = self._root / f"{key}.{secrets.token_hex(4)}"
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(self._root / key)

    def names(self, key: str) -> list[str]:
        """What lies directly below `key`."""
        return [path.name for path in (self._root / key).glob("*")]

    def remove(self, key: str) -> None:
        if (path := self._root / key).is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


class RemoteStore(Store):
    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url.rstrip("/")
        try:
            self._fs, self._prefix = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            fix = " For S3: pip install 'refloat[s3]'" if url.startswith("s3") else ""
            raise Refused("invalid", f"REFLOAT_STORE: {error}.{fix}") from None
        self._is_bucket = url.startswith(("s3", "gs", "gcs", "az", "abfs"))
        # By default s3fs holds ten parts of 50 MiB at once.
        self._put = (
            {"chunksize": 16 * limits.MIB, "max_concurrency": 2} if url.startswith("s3") else {}
        )

    def local_path(self, key: str) -> Path | None:
        return None

    # File by file, because fsspec's recursive calls read `[` and `*` in a name as a pattern.
    def take(self, path: Path, key: str) -> None:
        listing = members(path)
        for member in listing:
            if member.size is not None:
                self._fs.put_file(
                    str(path / member.name), self._ready(key, member.name), **self._put
                )
        if listing[0].executable:  # A bucket has neither folders nor modes.
            self.write(f"{key}{_LISTING}", to_json(listing))

    def fetch(self, key: str, to: Path) -> None:
        for member in self.members(key):
            path = to / member.name
            (path if member.size is None else path.parent).mkdir(parents=True, exist_ok=True)
            if member.size is not None:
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
        self._fs.pipe_file(self._ready(key), data)

    def names(self, key: str) -> list[str]:
        try:
            found = self._fs.ls(self._path(key), detail=False)
        except FileNotFoundError:
            return []
        return [name.rstrip("/").rpartition("/")[2] for name in found]

    def remove(self, key: str) -> None:
        for path in self._fs.find(self._path(key)):
            self._fs.rm_file(path)

    def read(self, key: str, offset: int, size: int) -> bytes:
        end = min(offset + size, self._fs.size(self._path(key)))
        return (
            bytes(self._fs.cat_file(self._path(key), start=offset, end=end))
            if offset < end
            else b""
        )

    def _ready(self, key: str, member: str = "") -> str:
        path = self._path(key, member)
        if not self._is_bucket:  # There it would try to create the bucket.
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def _path(self, key: str, member: str = "") -> str:
        return "/".join(filter(None, (self._prefix, key, member)))


def open_store(url: str | None, home: Path) -> Store:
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


def copy(source: Path, target: Path) -> None:
    """Copy a file or a folder, with each link replaced by what it points to."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target)
    else:
        shutil.copy(source, target)


def check_links(root: Path, within: Path | None) -> None:
    """In a helper, a link could lead to the store's credentials."""
    for path in [root, *root.rglob("*")] if within else []:
        if within and not path.resolve().is_relative_to(within):
            raise Invalid(f"{path.name} links out of {within}", "Copy what it points to.")
        if path.is_symlink() and path.is_dir() and path != root:
            check_links(path.resolve(), within)


def read_piece(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as stream:
        stream.seek(min(offset, stream.seek(0, os.SEEK_END)))  # A file system may refuse more.
        return stream.read(size)
