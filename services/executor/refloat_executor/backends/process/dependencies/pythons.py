"""Computes digests of what a Python can import: installed packages, and the user's own modules.

Installed packages are identified by their RECORD files, which pip rewrites with each install. The
user's modules, on PYTHONPATH or installed as editable, change without any install, so their source
is hashed. All I/O here is blocking.
"""

import json
import os
import re
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Final, NamedTuple
from urllib.parse import unquote

from refloat.plan.identity import digest
from refloat_executor.backends.process.dependencies.words import Words, file_digest

_PROBE: Final = """
import json, site, sys, sysconfig
sites = site.getsitepackages() + [site.getusersitepackages()]
print(json.dumps([sys.version, sysconfig.get_path("stdlib"), sites, sys.path]))
"""
_SOURCES: Final = (".py", ".so")
_MAX_ENTRIES: Final = 50_000
"""A package with more files and folders is not hashed, and its digest counts as unknown."""
_probe_lock: Final = threading.Lock()
"""Makes threads that ask at the same time share one run of the interpreter."""


class PythonPaths(NamedTuple):
    """An interpreter's version, and the folders that it imports from."""

    version: str
    sites: tuple[Path, ...]
    """The folders for installed packages."""
    others: tuple[Path, ...]
    """The folders on its path that are neither the standard library nor for installed packages."""


def is_python(program: Path) -> bool:
    return re.fullmatch(r"python[0-9.]*", program.name) is not None


def paths_of(python: Path, variables: Mapping[str, str], lookup_scope: str) -> PythonPaths | None:
    """Ask an interpreter for its paths, once in each `lookup_scope`. None if it does not work."""
    with _probe_lock:
        return _paths_of(python, tuple(variables.items()), lookup_scope)


@lru_cache(64)
def _paths_of(
    python: Path, variables: tuple[tuple[str, str], ...], _lookup_scope: str
) -> PythonPaths | None:
    with suppress(OSError, ValueError, IndexError, subprocess.SubprocessError):
        output = subprocess.check_output(
            [python, "-B", "-c", _PROBE],
            env=dict(variables),
            cwd="/",
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=60,
        )
        version, standard, sites, path = json.loads(output.splitlines()[-1])
        folders = [Path(each) for each in path if each not in ("", "/")]
        own = [
            f for f in folders if str(f) in sites or f.name in ("site-packages", "dist-packages")
        ]
        others = [f for f in folders if f not in own and not f.is_relative_to(standard)]
        return PythonPaths(version, tuple(own), tuple(filter(Path.is_dir, others)))
    return None


def environment_digest(found: PythonPaths) -> str:
    """A digest of an interpreter's version, its installed packages and its import path."""
    return _environment_digest(found, _cache_token(found))


def own_folders(found: PythonPaths) -> list[Path]:
    """The folders in which an interpreter finds the user's own modules.

    Some editable installs use an import hook and add no folder to `sys.path`, so their projects'
    folders are added.
    """
    return _own_folders(found, _cache_token(found))


def _cache_token(found: PythonPaths) -> object:
    """A value that changes each second, and whenever pip changes a folder of packages.

    As part of a cache key, it lets the items of a loop share one scan of the packages.
    """
    return int(time.monotonic()), tuple(
        site.stat().st_mtime_ns for site in found.sites if site.is_dir()
    )


@lru_cache(16)
def _environment_digest(found: PythonPaths, _cache_token: object) -> str:
    files = (
        path
        for site in found.sites
        for pattern in ("*-info/RECORD", "*-info/PKG-INFO", "*.pth", "*.py")
        for path in sorted(site.glob(pattern))
    )
    packages = [[str(path), file_digest(path)] for path in files]
    return digest([found.version, packages, [str(folder) for folder in found.others]])


@lru_cache(16)
def _own_folders(found: PythonPaths, _cache_token: object) -> list[Path]:
    folders = list(found.others)
    for site in found.sites:
        if not any(site.glob("__editable__*.py")):
            continue
        for direct_url in site.glob("*.dist-info/direct_url.json"):
            with suppress(OSError, ValueError, KeyError):
                origin = json.loads(direct_url.read_bytes())
                if origin["dir_info"]["editable"]:
                    project = Path(unquote(origin["url"].removeprefix("file://")))
                    folders += [project, project / "src"]
    return folders


def entries_by_stem(folder: Path) -> dict[str, list[Path]]:
    """A folder's entries, by the name under which Python would import each."""
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*")):
        found.setdefault(path.name.partition(".")[0], []).append(path)
    return found


def modules_named(words: Words, folders: list[dict[str, list[Path]]]) -> Iterator[Path]:
    """The modules and packages whose names are among `words`, from each `entries_by_stem`."""
    for entries in folders:
        for name, path in ((n, p) for n in entries if n in words.names for p in entries[n]):
            # Unlike `is_file`, this raises nothing for a folder that is another user's.
            is_module = path.suffix in _SOURCES or os.path.isfile(path / "__init__.py")  # noqa: PTH113
            # Python can import a folder without `__init__.py`, but one that is only mentioned and
            # never imported probably holds data.
            if is_module or (path.name == name and name in words.imported and path.is_dir()):
                yield path


def module_files(module: Path) -> list[Path] | None:
    """A module's file, or a package's source and data files. None if there are too many."""
    files = [module] if module.is_file() else []
    entries = 0
    for parent, folders, names in os.walk(module):
        folders[:] = sorted(name for name in folders if name != "__pycache__" and name[0] != ".")
        visible = (Path(parent, name) for name in sorted(names) if name[0] != ".")
        files += filter(Path.is_file, visible)
        entries += len(names) + 1
        if entries > _MAX_ENTRIES:
            return None
    return files


def module_digest(module: Path) -> str | None:
    files = module_files(module)
    return None if files is None else digest([[str(path), file_digest(path)] for path in files])
