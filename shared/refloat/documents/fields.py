"""Reads typed values from a document's tree, and collects every problem on the way.

A wrong value does not raise an exception. `Place` records a problem with the path and the line, and
returns None or an empty collection. The caller carries on, so that the user sees all the mistakes
of a file at once:

    fields = place.fields(("image", "timeout"))  # Records a problem for any other field.
    if "timeout" in fields:
        seconds = fields["timeout"].read(parse_duration)  # None if it is not a duration.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Final, TypeVar

from refloat.common.model import Json
from refloat.common.problems import Invalid, Problem, quote, suggest
from refloat.common.values import ValueType, from_text
from refloat.documents import yaml_tree
from refloat.documents.yaml_tree import Scalar, Tree
from refloat.plan.model import Origin

T = TypeVar("T")

MAX_PROBLEMS: Final = 200


class TooManyProblems(Exception):
    """`MAX_PROBLEMS` have been collected, so the reading stops."""


class Problems(list[Problem]):
    """The problems found so far. `add` drops duplicates, and may raise TooManyProblems."""

    def add(self, origin: Origin, message: str, fix: str) -> None:
        problem = Problem(**origin.model_dump(), message=message, fix=fix)
        if problem not in self:
            self.append(problem)
        if len(self) >= MAX_PROBLEMS:
            raise TooManyProblems


@dataclass(slots=True, frozen=True)
class Place:
    """A value in a document, with its path and its line, and the list that its problems go to."""

    tree: Tree
    path: str
    line: int
    problems: Problems
    file: str | None = None

    @property
    def origin(self) -> Origin:
        return Origin(path=self.path, line=self.line, file=self.file)

    @property
    def is_null(self) -> bool:
        return isinstance(self.tree, Scalar) and yaml_tree.meaning(self.tree) is None

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.tree, yaml_tree.Mapping)

    @property
    def is_list(self) -> bool:
        return isinstance(self.tree, yaml_tree.Sequence)

    def problem(self, message: str, fix: str) -> None:
        """Record a problem at this place."""
        self.problems.add(self.origin, message, fix)

    def entries(self) -> dict[str, "Place"]:
        """Return all the entries of a mapping. This is for keys that the user chooses."""
        if not isinstance(self.tree, yaml_tree.Mapping):
            if not self.is_null:
                self._report_wrong_shape("a mapping", "Write `name: value` pairs.")
            return {}
        dot = "." if self.path else ""
        lines, files = self.tree.key_lines, self.tree.key_files
        return {
            key: Place(
                tree,
                f"{self.path}{dot}{key[:100]}",
                lines[key],
                self.problems,
                files.get(key, self.file),
            )
            for key, tree in self.tree.entries.items()
        }

    def fields(
        self, known: Collection[str], refused: Mapping[str, str] | None = None
    ) -> dict[str, "Place"]:
        """Return the `known` fields that are not null, and record a problem for each unknown one.

        `refused` lists fields that are deliberately not supported, each with the fix to show.
        """
        fields = {}
        for key, place in self.entries().items():
            if key in known:
                if not place.is_null:
                    fields[key] = place
            elif refused and key in refused:
                place.problem(f"{quote(key)} is not supported here", refused[key])
            else:
                place.problem(f"unknown field {quote(key)}", suggest(key, known, "fields"))
        return fields

    def items(self) -> list["Place"]:
        if not isinstance(self.tree, yaml_tree.Sequence):
            if not self.is_null:
                self._report_wrong_shape("a list", "Write it as [a, b].")
            return []
        return [
            Place(tree, f"{self.path}[{index}]", tree.line, self.problems, self.file)
            for index, tree in enumerate(self.tree.items)
        ]

    def one_or_more(self) -> list["Place"]:
        """Return the items of a list, or a single scalar as if it were a list of one."""
        return [self] if isinstance(self.tree, Scalar) else self.items()

    def text(self) -> str | None:
        """Return a scalar exactly as it was spelled."""
        if isinstance(self.tree, Scalar):
            return self.tree.text
        self._report_wrong_shape("a single value", "If it is meant as text, put it in quotes.")
        return None

    def read(self, convert: Callable[[str], T]) -> T | None:
        """Convert a scalar's text. If `convert` raises Invalid, record that and return None."""
        text = self.text()
        return None if text is None else self.try_compute(lambda: convert(text))

    def try_compute(self, compute: Callable[[], T]) -> T | None:
        """Call `compute`. If it raises Invalid, record that at this place and return None."""
        try:
            return compute()
        except Invalid as error:
            self.problem(error.message, error.fix)
            return None

    def choice(self, choices: Collection[str], what: str) -> str | None:
        """Return the text if it is among `choices`. `what` is the plural noun for them."""
        text = self.text()
        if text is not None and text not in choices:
            self.problem(f"{quote(text)} is not one of the {what}", suggest(text, choices, what))
            return None
        return text

    def value(self, meaning: Callable[[Scalar], Json] = yaml_tree.meaning) -> Json:
        """Return the value at this place as JSON. `meaning` converts each scalar."""
        return _to_json(self.tree, meaning)

    def _report_wrong_shape(self, wanted: str, fix: str) -> None:
        if isinstance(self.tree, Scalar):
            found = quote(self.tree.text)
        else:
            found = "a list" if self.is_list else "a mapping"
        self.problem(f"expected {wanted}, found {found}", fix)


def number(kind: ValueType, low: float, high: float, fix: str) -> Callable[[str], Json]:
    """A converter for a number from `low` to `high`, both included."""

    def read(text: str) -> Json:
        value = from_text(text, kind)
        if not low <= value <= high:
            raise Invalid(f"{quote(text)} is out of range", fix)
        return value

    return read


def _to_json(tree: Tree, meaning: Callable[[Scalar], Json]) -> Json:
    if isinstance(tree, Scalar):
        return meaning(tree)
    if isinstance(tree, yaml_tree.Sequence):
        return [_to_json(item, meaning) for item in tree.items]
    return {key: _to_json(item, meaning) for key, item in tree.entries.items()}
