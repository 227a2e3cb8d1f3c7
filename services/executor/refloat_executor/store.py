"""The store of artifacts and logs, named by an fsspec URL. Its methods block.

Every attempt writes under a folder of its own, and nothing there is read until an event names it.
"""

import os
import shutil
from pathlib import Path
from typing import Any

from refloat.errors import Refused
from refloat.messages import Member


class Store:
    """A store in a local folder."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.url = f"file://{root}"

    def key_of(self, uri: str) -> str | None:
        """Where in this store `uri` is, if it is in it."""
        key = uri.removeprefix(f"{self.url}/")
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


class RemoteStore(Store):
    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url.rstrip("/")
        try:
            self._fs, self._prefix = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise Refused("invalid", f"REFLOAT_STORE: {error}") from None

    def local_path(self, key: str) -> Path | None:
        return None

    # File by file, because fsspec's recursive calls read `[` and `*` in a name as a pattern.
    def take(self, path: Path, key: str) -> None:
        for member in members(path):
            target = self._path(key, member.name)
            if member.size is not None:
                self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._fs.put_file(str(path / member.name), target)
        if path.is_dir():  # A bucket has no folders, so an empty one would vanish.
            self._fs.pipe_file(self._path(f"{key}.folder"), b"")

    def fetch(self, key: str, to: Path) -> None:
        for member in self.members(key):
            path = to / member.name
            (path if member.size is None else path.parent).mkdir(parents=True, exist_ok=True)
            if member.size is not None:
                self._fs.get_file(self._path(key, member.name), str(path))

    def members(self, key: str) -> list[Member]:
        root = self._path(key)
        if not self._fs.exists(f"{root}.folder"):
            return [Member(name="", size=self._fs.size(root))]
        found: dict[str, Any] = self._fs.find(root, detail=True)
        files = (Member(name=n[len(root) + 1 :], size=info["size"]) for n, info in found.items())
        return [Member(name="", size=None), *files]

    def read(self, key: str, offset: int, size: int) -> bytes:
        end = min(offset + size, self._fs.size(self._path(key)))
        return bytes(self._fs.cat_file(self._path(key), offset, end)) if offset < end else b""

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
        size = None if path.is_dir() else path.stat().st_size
        found.append(Member(name=name, size=size, executable=os.access(path, os.X_OK)))
    return found


def copy(source: Path, target: Path) -> None:
    """Copy a file or a folder, with each link replaced by what it points to."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target)
    else:
        shutil.copy(source, target)


def read_piece(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as stream:
        stream.seek(offset)
        return stream.read(size)
