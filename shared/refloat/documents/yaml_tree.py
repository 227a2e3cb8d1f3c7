"""Parses YAML or JSON text into a tree that records where, and how, each value was written.

`yaml.safe_load` would lose two things that Refloat needs. One is the line of each value, which
every problem names. The other is the spelling of a scalar. Here a scalar stays text, and the code
that reads it decides on its type. So `1.10` in a command stays `1.10`, and `no` is false only where
a bool is expected.

The tree is built from the events of PyYAML's parser. Its depth and its size are checked against
`limits` along the way, with aliases counted as expanded, so that a small file cannot exhaust the
memory or the stack of the code that walks the tree.
"""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import yaml

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Problem, quote
from refloat.documents import pasted_text

_KEYWORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,39})(_[0-9]{3})*")
"""A number with a leading zero does not match, so a value such as `0755` stays text."""
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_SURROGATE_PAIR = re.compile(r"\\\\|\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
"""An escaped backslash matches too, so that a `u` after it is not taken for an escape."""
_CORE_TAG = "tag:yaml.org,2002:"
_MAX_PROBLEMS = 100


@dataclass(slots=True)
class Scalar:
    line: int
    text: str
    plain: bool
    """Whether it was written without quotes, and so may stand for a number, a bool or null."""


@dataclass(slots=True)
class Sequence:
    line: int
    items: list["Tree"] = field(default_factory=list)


@dataclass(slots=True)
class Mapping:
    line: int
    entries: dict[str, "Tree"] = field(default_factory=dict)
    key_lines: dict[str, int] = field(default_factory=dict)
    key_files: dict[str, str] = field(default_factory=dict)
    """For a document that was made from other files, the file that each entry comes from."""


Tree: TypeAlias = Scalar | Sequence | Mapping


class Unreadable(Exception):
    """The text has a mistake after which it cannot be read any further."""

    def __init__(self, line: int | None, message: str, fix: str, path: str = "") -> None:
        super().__init__(message)
        self.problem = Problem(path=path, line=line, message=message, fix=fix)


def decode(data: bytes) -> str:
    """Return the text of a file that was saved as UTF-8, UTF-16 or UTF-32, or raise Unreadable."""
    check_size(len(data))
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif data[:4].count(0) == 2:  # Two ASCII characters in UTF-16, with no byte order mark.
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"the byte 0x{error.object[error.start]:02x} is not {error.encoding.upper()} text"
        raise Unreadable(line, message, "Save the file as UTF-8.") from None


def check_size(size: int) -> None:
    if size > limits.SOURCE_BYTES:
        message = f"the source is larger than {limits.SOURCE_BYTES // limits.MIB} MiB"
        raise Unreadable(None, message, "Move data out of the pipeline, into files or a store.")


def parse(text: str) -> tuple[list[Tree], list[Problem]]:
    """Return a tree for each document in `text` that is not empty, and the problems found.

    Those problems are mistakes that do not stop the parsing, such as a duplicate key. Any other
    mistake raises Unreadable.
    """
    check_size(len(text))
    text = text.removeprefix("\ufeff")
    if is_json(text):
        # The YAML parser reads JSON too, with two exceptions: it refuses tabs as indentation, and
        # the surrogate pair of two escapes with which JSON spells an emoji.
        text = re.sub(r"(?m)^\t+", " ", _SURROGATE_PAIR.sub(_join_surrogates, text))
    # This is libyaml, which PyYAML's wheels include. The pure Python parser is no substitute: it is
    # much slower, and it refuses valid YAML such as a tab after a colon.
    builder = _TreeBuilder(yaml.parse(text, yaml.CBaseLoader))
    try:
        return builder.documents(), builder.problems
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except (yaml.YAMLError, UnicodeError):
        # These errors are about a character that YAML forbids, and they name no line.
        control = re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff]", text)
        line = text.count("\n", 0, control.start()) + 1 if control else None
        message = (
            f"the source holds the control character {control[0]!r}" if control else "not text"
        )
        raise Unreadable(line, message, "Remove it, or write it as an escape in quotes.") from None


def is_json(text: str) -> bool:
    """Whether the text begins like a JSON object."""
    return re.match(r'\ufeff?\s*\{\s*"', text) is not None


def meaning(scalar: Scalar) -> Json:
    """Return the value of a scalar whose type is not declared.

    Without quotes, it is a number, a bool or null if it looks like one. Otherwise it is text.
    Unlike in YAML 1.1, `no`, `on` and dates are text.
    """
    text = scalar.text
    if not scalar.plain:
        return text
    if text.lower() in _KEYWORDS:
        return _KEYWORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if len(text) < 100 and _FLOAT.fullmatch(text) else text


def _join_surrogates(match: re.Match[str]) -> str:
    return bytes.fromhex(match[1] + match[2]).decode("utf-16-be") if match[1] else match[0]


def _too_deep(line: int) -> Unreadable:
    return Unreadable(line, f"nested more than {limits.NESTING} deep", "Flatten it.")


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> Unreadable:
    """Describe the parser's error, with a fix that is guessed from the text of its line."""
    lines = re.split(r"\r\n|\r|\n", text.rstrip())
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
    number = next((mark.line for mark in marks if mark.line < len(lines)), len(lines) - 1)
    line = lines[number][:300]
    if "nesting depth" in str(error.problem):  # libyaml looks ahead, and can hit its own limit.
        return _too_deep(number + 1)
    suspects = [number, *(mark.line for mark in marks if mark.line < len(lines))]
    if remnant := pasted_text.behind_error(lines, suspects):
        return Unreadable(*remnant)
    if re.match(r" *\t", line):
        fix = "Indent with spaces, not tabs."
    elif re.search(r"""(^|[^"'\s])\s*[\[,{:][^"']*\$\{\{""", line):
        fix = 'Put a value that holds ${{ }} in quotes: "${{ params.name }}".'
    elif "alias" in (error.context or ""):
        fix = 'Put a value that starts with * in quotes: "*".'
    else:
        fix = "Check the indentation, and quote any value that holds ': ', ' #' or brackets."
    context = f" ({error.context})" if error.context else ""
    return Unreadable(number + 1, f"not valid YAML: {error.problem}{context}", fix)


class _Anchor(NamedTuple):
    """The tree that an anchor names, and what each alias to it adds towards the limits."""

    tree: Tree
    values: int
    size: int
    height: int


class _TreeBuilder:
    """Builds trees from the parser's events, and enforces the limits on depth and size.

    An alias shares the tree of its anchor, but counts as a full copy, because a reader walks it
    again.
    """

    def __init__(self, events: Iterator[Any]) -> None:
        self.problems: list[Problem] = []
        self._events = events
        self._anchors: dict[str, _Anchor] = {}
        self._values = self._bytes = self._deepest = 0

    def documents(self) -> list[Tree]:
        trees = [self._tree(e, "", 0) for e in self._events if isinstance(e, yaml.NodeEvent)]
        return [tree for tree in trees if not isinstance(tree, Scalar) or tree.text]

    def _tree(
        self, event: Any, path: str, depth: int, *, is_key: bool = False, key_line: int = 0
    ) -> Tree:
        """Build the value that begins with `event`, and consume its remaining events."""
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), line, path, depth)
        # The totals before this value. If it has an anchor, the differences give its own size.
        values, size, deepest = self._values, self._bytes, self._deepest
        self._deepest = depth
        self._count(1, len(getattr(event, "value", "")), depth, line)
        if event.tag not in (None, "!") and not event.tag.startswith(_CORE_TAG):
            self._report(path, line, f"the tag {event.tag} means nothing here", "Remove it.")
        tree: Tree
        if isinstance(event, yaml.ScalarEvent):
            tree = Scalar(line, event.value, not event.style and event.tag != _CORE_TAG + "str")
            if not event.style and (
                remnant := pasted_text.in_scalar(
                    tree.text, line, is_key=is_key, follows_key=line == key_line
                )
            ):
                raise Unreadable(*remnant)
        elif isinstance(event, yaml.SequenceStartEvent):
            tree = Sequence(line)
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                tree.items.append(self._tree(item, f"{path}[{len(tree.items)}]", depth + 1))
        else:
            tree = self._mapping(line, path, depth)
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(
                tree, self._values - values, self._bytes - size, self._deepest - depth
            )
        self._deepest = max(deepest, self._deepest)
        return tree

    def _mapping(self, line: int, path: str, depth: int) -> Mapping:
        mapping = Mapping(line)
        merged: list[Tree] = []  # The values of `<<`, which only add the keys that are not set.
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._tree(event, path, depth + 1, is_key=True)
            if not isinstance(key, Scalar):
                fix = "Put a value that starts with {{ in quotes."
                raise Unreadable(key.line, "a key must be text", fix, path)
            inner = f"{path}.{key.text[:100]}" if path else key.text[:100]
            value = self._tree(next(self._events), inner, depth + 1, key_line=key.line)
            if key.text == "<<" and key.plain:
                merged += value.items if isinstance(value, Sequence) else [value]
            elif key.text in mapping.entries:
                message = f"{quote(key.text)} is already set on line {mapping.key_lines[key.text]}"
                self._report(inner, key.line, message, "Remove or rename one of the two.")
            else:
                mapping.entries[key.text] = value
                mapping.key_lines[key.text] = key.line
        for source in merged:
            if not isinstance(source, Mapping):
                raise Unreadable(source.line, "only a mapping can be merged", "Remove <<.", path)
            for name, value in source.entries.items():
                mapping.entries.setdefault(name, value)
                mapping.key_lines.setdefault(name, source.key_lines[name])
        return mapping

    def _alias(self, name: str, line: int, path: str, depth: int) -> Tree:
        if name not in self._anchors:
            fix = f"Define &{name} above it, and not around it; or put the value in quotes."
            raise Unreadable(line, f"the alias *{name} refers to nothing", fix, path)
        tree, values, size, height = self._anchors[name]
        self._count(values, size, depth + height, line)
        return tree

    def _count(self, values: int, size: int, depth: int, line: int) -> None:
        """Add to the totals, and raise Unreadable if one of them passes its limit."""
        self._values += values
        self._bytes += size
        self._deepest = max(self._deepest, depth)
        if depth > limits.NESTING:
            raise _too_deep(line)
        if self._values > limits.DOCUMENT_VALUES or self._bytes > limits.EXPANDED_BYTES:
            message = (
                f"with its aliases expanded, the source has more than {limits.DOCUMENT_VALUES:,} "
                f"values or {limits.EXPANDED_BYTES // limits.MIB} MiB of text"
            )
            raise Unreadable(line, message, "Use fewer aliases, or split the pipeline.")

    def _report(self, path: str, line: int, message: str, fix: str) -> None:
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(Problem(path=path, line=line, message=message, fix=fix))
