"""Extracts the names, paths and variables from a command, a script or a source file.

It uses regular expressions and no parser, so that it works for any language. It finds many words
that mean nothing, and digests.py keeps those that name something on this machine.
"""

import os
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
    r"_|SHLVL|PWD|OLDPWD|PATH|HOSTNAME|TERM|COLUMNS|LINES|TRACEPARENT"
    r"|REFLOAT_(OUTPUTS|FAILURE|CHECKPOINT)"
)
"""The variables that are never dependencies.

They differ from shell to shell, or are Refloat's own. PATH counts through the programs that are
found on it.
"""
_LARGEST_READ: Final = 64 * limits.MIB
"""A larger file is not hashed."""
_LARGEST_SCRIPT: Final = 2 * limits.MIB
"""A larger file is not searched for words."""


class Words(NamedTuple):
    """The words of one text, by what they might name."""

    names: frozenset[str]
    """Every identifier. Each might be a variable or a module."""
    commands: frozenset[str]
    """The words that might be programs on PATH."""
    paths: frozenset[str]
    """Absolute paths, including those that start with `~` or a variable."""
    variables: frozenset[str]
    """The variables that are clearly read, as in `$NAME`. They count even while unset."""
    imported: frozenset[str]
    """The words after `import`, `from` or `-m`."""
    quoted_paths: frozenset[str]
    relative_paths: frozenset[str]
    folders: frozenset[str]
    """The folders that the text changes to, or puts on Python's path."""
    prefixes: frozenset[str]
    """Quoted prefixes such as "APP_". A settings library reads every variable with one."""


def words_of(text: str | bytes) -> Words:
    """The words of a text. Binary data has none."""
    if isinstance(text, bytes):
        text = "" if b"\0" in text else text.decode(errors="replace")
    patterns: tuple[re.Pattern[str], ...] = (_NAME, _COMMAND, _PATH, _VARIABLE, _IMPORTED)
    patterns += (_QUOTED_PATH, _RELATIVE_CODE, _FOLDER, _PREFIX)
    return Words(*(frozenset(pattern.findall(text)) for pattern in patterns))


def named_variables(texts: Collection[Words], variables: Mapping[str, str]) -> set[str]:
    """The variables that the texts clearly read, and those in `variables` that they mention."""
    named = {name for each in texts for name in each.variables | (each.names & variables.keys())}
    return {name for name in named if not _INCIDENTAL.fullmatch(name)}


def file_words(path: Path) -> Words:
    try:
        return _file_words(path, _version(path.stat()))
    except OSError:
        return words_of("")


def file_digest(path: Path) -> str:
    """A file's digest, cached until the file changes. A very large one gives its size and time."""
    if (status := path.stat()).st_size > _LARGEST_READ:
        return f"{status.st_size}-{status.st_mtime_ns}"
    return _file_digest(path, _version(status))


def _version(status: os.stat_result) -> object:
    """A cache key for a file's content. A file that was just written gets a unique one."""
    return disk.stamp(status) if disk.is_settled(status, time.time()) else object()


@lru_cache(4096)
def _file_words(path: Path, _version: object) -> Words:
    return words_of(path.read_bytes() if path.stat().st_size <= _LARGEST_SCRIPT else "")


@lru_cache(16_384)
def _file_digest(path: Path, _version: object) -> str:
    return disk.hash_file(path)
