"""Reads a document's values as the types that are wanted, collecting every problem on the way."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Final, TypeVar

from refloat.common.model import Json
from refloat.common.problems import Invalid, Problem, quote, suggest
from refloat.documents import yaml_tree
from refloat.documents.yaml_tree import Scalar, Tree
from refloat.plan.model import Origin

T = TypeVar("T")

MAX_PROBLEMS: Final = 200


class TooManyProblems(Exception):
    """x"""


class Problems(list[Problem]):
    """Each problem once, and no more than a person would read."""

    def add(self, origin: Origin, message: str, fix: str) -> None:
        problem = Problem(**origin.model_dump(), message=message, fix=fix)
        if problem not in self:
            self.append(problem)
        if len(self) >= MAX_PROBLEMS:
            raise TooManyProblems


@dataclass(slots=True, frozen=True)
class Place:
    """A value in a document. Asking it for the wrong kind notes a problem and gives nothing."""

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
        self.problems.add(self.origin, message, fix)

    def entries(self) -> dict[str, "Place"]:
        """The entries of a mapping whose keys are the user's own."""
        if not isinstance(self.tree, yaml_tree.Mapping):
            if not self.is_null:
                self._report_wrong_shape("a mapping", "Write `name: value` pairs.")
            return {}
        dot = "." if self.path else ""
        lines = self.tree.key_lines
        return {
            key: Place(tree, f"{self.path}{dot}{key[:100]}", lines[key], self.problems, self.file)
            for key, tree in self.tree.entries.items()
        }

    def fields(
        self, known: Collection[str], refused: Mapping[str, str] | None = None
    ) -> dict[str, "Place"]:
        """The `known` fields that have a value. `refused` gives the fix for some other names."""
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
        return [self] if isinstance(self.tree, Scalar) else self.items()

    def text(self) -> str | None:
        """A scalar exactly as it was spelled."""
        if isinstance(self.tree, Scalar):
            return self.tree.text
        self._report_wrong_shape("a single value", "If it is meant as text, put it in quotes.")
        return None

    def read(self, convert: Callable[[str], T]) -> T | None:
        """A scalar's text, converted by a function that may raise Invalid."""
        text = self.text()
        return None if text is None else self.attempt(lambda: convert(text))

    def attempt(self, compute: Callable[[], T]) -> T | None:
        try:
            return compute()
        except Invalid as error:
            self.problem(error.message, error.fix)
            return None

    def choice(self, choices: Collection[str], what: str) -> str | None:
        text = self.text()
        if text is not None and text not in choices:
            self.problem(f"{quote(text)} is not one of the {what}", suggest(text, choices, what))
            return None
        return text

    def value(self, meaning: Callable[[Scalar], Json] = yaml_tree.meaning) -> Json:
        """Whatever is here, as JSON."""
        return _to_json(self.tree, meaning)

    def _report_wrong_shape(self, wanted: str, fix: str) -> None:
        if isinstance(self.tree, Scalar):
            found = quote(self.tree.text)
        else:
            found = "a list" if self.is_list else "a mapping"
        self.problem(f"expected {wanted}, found {found}", fix)


def _to_json(tree: Tree, meaning: Callable[[Scalar], Json]) -> Json:
    if isinstance(tree, Scalar):
        return meaning(tree)
    if isinstance(tree, yaml_tree.Sequence):
        return [_to_json(item, meaning) for item in tree.items]
    return {key: _to_json(item, meaning) for key, item in tree.entries.items()}
