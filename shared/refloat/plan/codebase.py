"""A codebase: the user's folder of code and data, which travels with a run that has Python steps.

A step is given every module that travels as source, but only those other files that its code or its
arguments name. The same files count in its identity. So a file that does not count cannot have been
read, and refloat/steps/guard.py fails a step that looks for one. `FileIndex` decides which files
some strings name, for the compiler, the scheduler and the executor alike.
"""

import posixpath
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Final

from pydantic import Field

from refloat.common.model import Json, Model

TOP: Final = "codebase"
"""The one folder at the top of each of a codebase's parts in the content store."""
LONGEST_WORD: Final = 300
READS_VARIABLES: Final = "os.environ"
"""Among what a step uses from outside, this says that an argument may name a variable."""
_SEPARATORS: Final = re.compile(r"""[\s=,:;"'()<>|&`]+""")
_WILDCARD: Final = re.compile(r"[*?\[{%$]")


class CodebaseFile(Model):
    digest: str
    part: str = Field(default="", pattern="^([0-9a-f]{64})?$")
    """The digest of the content that holds it. It is empty for a file among the `sources`."""
    mentions: list[str] = Field(default_factory=list)
    """For a script or a configuration, its words that name other files, and `python`."""


class Codebase(Model):
    python: str = "3.11"
    """The version of the user's Python."""
    roots: list[str] = Field(default_factory=lambda: [".", "src"])
    """The folders that modules are imported from. All paths are relative to the codebase's."""
    folder: str = "."
    """The working folder of the steps."""
    main: str = "__main__"
    """The name of the module that was `__main__` for the user."""
    files: dict[str, CodebaseFile] = Field(default_factory=dict)
    sources: dict[str, str] = Field(default_factory=dict)
    """In base64, the modules that steps can reach, and the files of requirements."""
    folders: list[str] = Field(default_factory=list)
    ignored: list[str] = Field(default_factory=list)
    """What was left behind as hidden, or because git ignores it. A folder ends with a slash."""
    store: str = ""
    """The start of the URI of each part."""

    @cached_property
    def top_names(self) -> set[str]:
        """The first words of the names that its modules are imported by."""
        modules = [name for name in self.files if name.endswith(".py")]
        below = (name.removeprefix(f"{root}/") for root in self.roots for name in modules)
        return {name.partition("/")[0].removesuffix(".py") for name in below} | {"refloat"}

    @property
    def parts(self) -> set[str]:
        return {each.part for each in self.files.values()} - {""}


class FileIndex:
    """Finds the files that strings may name. It takes no longer for a large codebase."""

    def __init__(self, files: Mapping[str, CodebaseFile]) -> None:
        self.files = files
        self._by_name, self._by_folder, self._by_suffix = (
            defaultdict[str, set[str]](set) for _ in range(3)
        )
        for name in files:
            *folders, base = name.split("/")
            self._by_name[base].add(name)
            if base.endswith(".so"):  # An import names an extension module by its stem.
                self._by_name[f"{base.partition('.')[0]}.so"].add(name)
            # A column that is called like a package must not make a step depend on all its code.
            if not base.endswith(".py"):
                self._by_suffix[posixpath.splitext(base)[1]].add(name)
                for folder in folders:
                    self._by_folder[folder].add(name)

    @cached_property
    def _data_names(self) -> list[str]:
        return sorted(name for name in self._by_name if not name.endswith(".py"))

    def _starting_with(self, start: str) -> list[str]:
        names = self._data_names
        return names[bisect_left(names, start) : bisect_left(names, f"{start}\U0010ffff")]

    def named(self, texts: Iterable[str]) -> set[str]:
        """The files that `texts` name, and those that such files name in turn."""
        found: set[str] = set()
        pending = list(words_in(texts)) if self.files else []
        for word in pending:
            for name in self.named_by(word) - found:
                found.add(name)
                pending += self.files[name].mentions
        return found

    def named_by(self, word: str) -> set[str]:
        *folders, last = [piece for piece in word.split("/") if piece.strip(".")] or [""]
        inside = [self._by_folder[each] for each in folders if each in self._by_folder]
        options = [self._by_name.get(last), self._by_folder.get(last)]
        if _WILDCARD.search(last) or last.startswith("."):
            suffix = last[last.rfind(".") :] if "." in last else ""
            if suffix and not _WILDCARD.search(suffix):
                options.append(self._by_suffix.get(suffix))
            elif inside:
                options.append(inside[0])
            elif len(start := _WILDCARD.split(last)[0]) > 1 and start != last:
                options += (self._by_name[name] for name in self._starting_with(start))
        found = set[str]().union(*filter(None, options))
        return found.intersection(*inside) or (found if last in self._by_name else set())


def words_in(texts: Iterable[str]) -> set[str]:
    """Each text if it is short enough for a path, and each of its words."""
    words = set[str]()
    for text in texts:
        words.update([text], _SEPARATORS.split(text))
    return {word for word in words if 0 < len(word) <= LONGEST_WORD}


def strings_in(value: Json) -> Iterator[str]:
    """The strings in a step's arguments that may name files. A long text is taken for data."""
    if isinstance(value, str):
        if len(value) <= LONGEST_WORD:
            yield value
    elif isinstance(value, dict) and value.get("type") == "path" and "metadata" in value:
        metadata = value["metadata"]
        yield from strings_in([metadata.get("words"), metadata.get("outline", {}).get("attribute")])
        yield from strings_in([metadata.get("outline", {}).get(how) for how in ("item", "nth")])
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
