"""Packs and unpacks the archives in which Argo keeps artifacts.

No link is ever made while unpacking, so no entry can be written outside its folder. A link becomes
the file that stands for one in the store.
"""

import gzip
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO

from refloat.common.problems import Invalid, quote
from refloat.protocol.bundles import inner_path
from refloat.protocol.file_trees import LINK_SUFFIX, check_depth


def pack(source: Path, name: str, archive: str, to: Path) -> None:
    """Write an archive whose one top entry is `source`, under `name`."""
    if archive != "zip":
        with tarfile.open(to, "w:gz", compresslevel=6) as packed:
            packed.add(source, name)
        return
    with zipfile.ZipFile(to, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
        for path in (source, *sorted(source.rglob("*"))):
            if not path.is_symlink():
                zipped.write(path, Path(name, path.relative_to(source)))


def unpack(path: Path, archive: str) -> None:
    """Replace an archive by its content: its one top entry, or else a folder with all of them."""
    if archive == "none" or not (archive or _is_tarball(path)):
        return
    folder = path.with_name(f"{path.name}.unpacked")
    folder.mkdir()
    try:
        (_unzip if archive == "zip" else _untar)(path, folder)
    except (
        tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError,
        IsADirectoryError,
    ) as error:  # fmt: skip
        fix = "If it is not packed, give it `archive: {none: {}}`."
        raise Invalid(f"it is not a whole {archive or 'tar'} archive: {error}", fix) from None
    path.unlink()
    entries = list(folder.iterdir())
    (entries[0] if len(entries) == 1 else folder).rename(path)


def replace_links(folder: Path) -> None:
    """Keep the links in a folder as links. Storing it would otherwise copy what they point to."""
    for path in [each for each in folder.rglob("*") if each.is_symlink()]:
        target = os.fsencode(path.readlink())
        path.unlink()
        _stand_in(path).write_bytes(target)


def _stand_in(link: Path) -> Path:
    path = link.with_name(link.name + LINK_SUFFIX)
    if path.is_symlink():
        raise Invalid(f"the link {quote(path.name)} cannot be stored", "Rename it.")
    return path


def _is_tarball(path: Path) -> bool:
    with (
        suppress(tarfile.TarError, OSError, EOFError, zlib.error),
        tarfile.open(path, "r:gz") as tar,
    ):
        return tar.next() is not None
    return False


def _untar(path: Path, folder: Path) -> None:
    with tarfile.open(path, "r:gz") as packed:
        for entry in packed:
            target = _inside(folder, entry.name)
            if entry.isdir():
                target.mkdir(exist_ok=True)
            elif entry.issym():
                _stand_in(target).write_bytes(os.fsencode(entry.linkname))
            elif entry.isfile() and (content := packed.extractfile(entry)):
                _write(content, target, entry.mode)


def _unzip(path: Path, folder: Path) -> None:
    with zipfile.ZipFile(path) as packed:
        for entry in packed.infolist():
            target = _inside(folder, entry.filename)
            if entry.is_dir():
                target.mkdir(exist_ok=True)
            else:
                with packed.open(entry) as content:
                    _write(content, target, entry.external_attr >> 16)


def _inside(folder: Path, name: str) -> Path:
    if (inner := inner_path(name.lstrip("/"))) is None:
        raise Invalid(f"its entry {quote(name)} leads out of its folder", "Pack it again.")
    check_depth(inner)
    (folder / inner).parent.mkdir(parents=True, exist_ok=True)
    return folder / inner


def _write(content: IO[bytes], target: Path, mode: int) -> None:
    with target.open("wb") as file:
        shutil.copyfileobj(content, file)
    target.chmod(0o755 if mode & stat.S_IXUSR else 0o644)
