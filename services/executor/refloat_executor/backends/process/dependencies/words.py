"""The names that stand in a command, a script or a source file, whatever its language."""

import re
import time
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Final, NamedTuple

from refloat.common import limits
from refloat_executor.storage import disk

_NAME: Final = re.compile(r"\b[A-Za-z_]\w{0,99}\b", re.ASCII)
_COMMAND: Final = re.compile(r"(?<![\w/.$-])[A-Za-z_][\w.+-]{0,99}", re.ASCII)
_PATH: Final = re.compile(r"(?<![\w/.}])(?:~|\$\w+|\$\{\w+\})?/[\w./+@-]{1,500}")
_QUOTED_PATH: Final = re.compile(r"""["']((?:/|~/|\$)[^"'\n]{1,500})["']""")
_RELATIVE_CODE: Final = re.compile(
    r"(?<![\w.-])(?:\./[\w./-]{1,200}|\w[\w./-]{0,200}\.[a-zA-Z]{1,5}\b)"
)
_FOLDER: Final = re.compile(
    r"""(?:\b(?:cd|pushd)\s+|\bPYTHONPATH=|chdir\(|sys\.path\.\w+\((?:\d,\s*)?)"""
    r"""("[^"\n]+"|'[^'\n]+'|[^\s;&|)]+)"""
)
_VARIABLE: Final = re.compile(
    r"""(?:\$\{?(?=[A-Z])|\$\{(?=\w+:?[-=+?])|(?:environ(?:\.get)?|getenv)[(\[]\\?['"])(\w{1,99})"""
)
_PREFIX: Final = re.compile(r"""["']([A-Z][A-Z0-9]*_)["']""")
_IMPORTED: Final = re.compile(r"(?:\bimport|\bfrom|-m)\s+(\w+)")
_INCIDENTAL: Final = re.compile(
    r"_|SHLVL|PWD|OLDPWD|PATH|HOSTNAME|TERM|COLUMNS|LINES|REFLOAT_(OUTPUTS|FAILURE|CHECKPOINT)"
)
"""These differ from shell to shell, or count through the programs found, or are Refloat's own."""
_LARGEST_READ: Final = 64 * limits.MIB
_LARGEST_SCRIPT: Final = 2 * limits.MIB


class Words(NamedTuple):
    names: frozenset[str]
    commands: frozenset[str]
    paths: frozenset[str]
    variables: frozenset[str]
    """Those that are plainly read, and so matter even while they are unset."""
    imported: frozenset[str]
    quoted_paths: frozenset[str]
    relative_paths: frozenset[str]
    folders: frozenset[str]
    """Those that it changes to, or puts on Python's path."""
    prefixes: frozenset[str]
    """Of variables that may all be read, as settings libraries do with "APP_"."""


def words_of(text: str | bytes) -> Words:
    if isinstance(text, bytes):
        text = "" if b"\0" in text else text.decode(errors="replace")
    patterns: tuple[re.Pattern[str], ...] = (_NAME, _COMMAND, _PATH, _VARIABLE, _IMPORTED)
    patterns += (_QUOTED_PATH, _RELATIVE_CODE, _FOLDER, _PREFIX)
    return Words(*(frozenset(pattern.findall(text)) for pattern in patterns))


def named_variables(texts: Collection[Words], variables: Mapping[str, str]) -> set[str]:
    """The variables that these texts plainly read, and those of `variables` that they mention."""
    named = {name for each in texts for name in each.variables | (each.names & variables.keys())}
    return {name for name in named if not _INCIDENTAL.fullmatch(name)}


def file_words(path: Path) -> Words:
    try:
        return _file_words(path, _version(path))
    except OSError:
        return words_of("")


def file_digest(path: Path) -> str:
    """Each version of a file is read once. A very large one is known by its size and its time."""
    if (status := path.stat()).st_size > _LARGEST_READ:
        return f"{status.st_size}-{status.st_mtime_ns}"
    return _file_digest(path, _version(path))


def _version(path: Path) -> object:
    return disk.stamp(path) if disk.is_settled(path, time.time()) else object()


@lru_cache(4096)
def _file_words(path: Path, _version: object) -> Words:
    return words_of(path.read_bytes() if path.stat().st_size <= _LARGEST_SCRIPT else "")


@lru_cache(16_384)
def _file_digest(path: Path, _version: object) -> str:
    return disk.hash_file(path)
