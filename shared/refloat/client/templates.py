"""Finds the Argo templates that a pipeline refers to, in files and folders on this machine.

Only the documents that are referred to are sent. The rest of their files stays behind, since it may
be anything, such as a Secret. A template that is not found here may yet be in the catalog or in the
cluster, so that is for the compiler to report.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final, TypeAlias

from refloat.common import limits
from refloat.common.errors import Refused
from refloat.documents import yaml_tree
from refloat.documents.argo_templates import TemplateName, defined_by, references_in
from refloat.documents.yaml_tree import Tree

TemplatePaths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_SUFFIXES: Final = (".yaml", ".yml", ".json")
_DOCUMENT_START: Final = re.compile(r"(?m)^(?=---(?:\s|$))")
_MAX_FILES: Final = 20_000


@dataclass(frozen=True)
class Document:
    """One document of a file, which defines a template."""

    file: str
    line: int
    """How many lines of its file come before it."""
    text: str


def as_paths(given: TemplatePaths | None) -> list[str]:
    listed = [given] if isinstance(given, str | os.PathLike) else given or ()
    return [os.path.abspath(each) for each in listed]  # noqa: PTH100


def find_used(
    sources: Iterable[str], paths: Sequence[str], earlier: Mapping[str, str]
) -> list[Document]:
    """The templates that `sources` need, directly or not. Raises Refused or OSError.

    The first of `paths` that has a template gives it. After them come the `earlier` files, by name.
    """
    for path in paths:
        Path(path).stat()
    trees = [tree for text in sources if re.search("[tT]emplate", text) for tree in _parse(text)]
    settled = {defined_by(tree) for tree in trees}
    wanted = [name for tree in trees for name in references_in(tree)]
    if not wanted:
        return []
    shelves = [_index(_texts_in(Path(path))) for path in paths] + [_index(earlier.items())]
    used = []
    for name in wanted:  # The list grows with the references of each template that is found.
        found = next((shelf[name] for shelf in shelves if name in shelf), [])
        if name in settled or not found:
            continue
        settled.add(name)
        if other := next((each for each in found if _differ(each, found[0])), None):
            raise Refused(
                "invalid",
                f"templates: the {name} is in both {found[0].file} and {other.file}, and they "
                "differ. Name the right file first, with another --templates.",
            )
        used.append(found[0])
        wanted += (each for tree in _parse(found[0].text) for each in references_in(tree))
    return used


def as_source(documents: Iterable[Document]) -> str:
    """Some documents of one file, each on the lines that it had, so that problems name those."""
    source = ""
    for document in sorted(documents, key=lambda each: each.line):
        source += "\n" * (document.line - source.count("\n")) + document.text
    return source


def _differ(one: Document, other: Document) -> bool:
    return one.text.removeprefix("---").strip() != other.text.removeprefix("---").strip()


def _texts_in(path: Path) -> Iterator[tuple[str, str]]:
    """A file that is named itself must be readable. In a folder, any other is passed over."""
    if not path.is_dir():
        try:
            yaml_tree.parse(text := _read(path))
        except yaml_tree.Unreadable as error:
            error.problem.file = str(path)
            message = f"{path}: {error}. {error.problem.fix}"
            raise Refused("invalid", message, [error.problem]) from None
        yield str(path), text
        return
    seen = 0
    for parent, folders, names in os.walk(path):
        folders[:] = sorted(each for each in folders if not each.startswith("."))
        for file in (Path(parent, name) for name in sorted(names) if name.endswith(_SUFFIXES)):
            if (seen := seen + 1) > _MAX_FILES:
                message = f"templates: {path} has over {_MAX_FILES:,} files. Name a smaller folder."
                raise Refused("invalid", message)
            with suppress(OSError, yaml_tree.Unreadable):
                if file.is_file():
                    yield str(file), _read(file)


def _read(path: Path) -> str:
    with path.open("rb") as stream:
        return yaml_tree.decode(stream.read(limits.SOURCE_BYTES + 1))


def _index(files: Iterable[tuple[str, str]]) -> dict[TemplateName, list[Document]]:
    index: dict[TemplateName, list[Document]] = {}
    for file, source in files:
        line = 0
        for text in _DOCUMENT_START.split(source) if "WorkflowTemplate" in source else ():
            for name in filter(None, map(defined_by, _parse(text))):
                index.setdefault(name, []).append(Document(file, line, text))
            line += text.count("\n")
    return index


def _parse(text: str) -> list[Tree]:
    with suppress(yaml_tree.Unreadable):
        return yaml_tree.parse(text)[0]
    return []
