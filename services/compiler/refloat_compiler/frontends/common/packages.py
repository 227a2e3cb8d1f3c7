"""Reads a step's `packages`, which are lists of requirements or files of them."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Final

from refloat.common.problems import quote
from refloat.documents import yaml_tree
from refloat.documents.fields import Place
from refloat_compiler.frontends.common.context import CompileContext

_REQUIREMENT: Final = re.compile(
    r"[A-Za-z0-9][\w.-]*\s*(\[[\w\s,.-]*\])?\s*(\(?([=!~]=|[<>]|===).*|;.*|@\s*[\w+]+://.*|--hash.*)?"
    r"|(?!file:)[\w+]+://.*|-(i|f|e\s+\w+\+|-index-url|-extra-index-url|-find-links|-trusted-host"
    r"|-pre|-no-binary|-only-binary|-prefer-binary|-require-hashes|-no-index)(\b.*)?"
)
_INCLUDE: Final = re.compile(r"(?:-r|--requirement)[\s=]*(.+)")
_ITSELF: Final = re.compile(r"(-e|--editable)?[\s=]*\./?(\[.*\])?")
_PASSWORD: Final = re.compile(r"://[^/@\s:]*:(?!\$\{)[^/@\s]+@")


def read_packages(lists: Sequence[Place], context: CompileContext) -> list[str]:
    """The lines of one requirements file, with those of the pipeline, its groups and the task."""
    lines: list[str] = []
    for place in (each for listed in lists for each in listed.one_or_more()):
        text = (place.text() or "").strip()
        if text.endswith((".txt", ".in")):
            file = posixpath.normpath(posixpath.join(context.code.codebase.folder, text))
            lines += _read_file(place, file, context, ())
        else:
            lines += _checked(place, text, "")
    return list(dict.fromkeys(lines))


def _read_file(
    place: Place, name: str, context: CompileContext, outer: tuple[str, ...]
) -> Iterator[str]:
    if (data := context.codebase_source(name)) is None:
        fix = "Its path is relative to the steps' working folder, and git must not ignore it."
        place.problem(f"the codebase has no file {quote(name)}", fix)
        return
    try:
        text = yaml_tree.decode(data)
    except yaml_tree.Unreadable as error:
        place.problem(f"{name}: {error}", error.problem.fix)
        return
    for written in re.sub(r"\\\r?\n", " ", text).splitlines():
        line = " ".join(re.sub(r"(^|\s)#.*", "", written).split())
        if included := _INCLUDE.fullmatch(line):
            inner = posixpath.normpath(posixpath.join(posixpath.dirname(name), included[1]))
            if inner not in (*outer, name):
                yield from _read_file(place, inner, context, (*outer, name))
        elif _ITSELF.fullmatch(line):
            context.note(place, f"{name} installs the codebase itself, which travels without that")
        elif line:
            yield from _checked(place, line, f"{name}: ")


def _checked(place: Place, line: str, where: str) -> list[str]:
    if _PASSWORD.search(line):
        fix = "It would be stored with the run. Write ${NAME}, and set NAME from a secret in `env`."
        place.problem(f"{where}a requirement holds a password", fix)
    elif not _REQUIREMENT.fullmatch(line):
        fix = "Write one like pandas or pandas==2.2.3. Local paths and constraints are not read."
        place.problem(f"{where}{quote(line)} is not a requirement", fix)
    else:
        return [line]
    return []
