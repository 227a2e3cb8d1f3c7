"""Compiles `globalName` and `workflow.outputs`, with no variable that the whole run shares.

A value travels as any other does. Each group passes the latest one up as an output, and is given
the latest one from before it as an input. So a step reads what the last of the steps before it has
set.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from refloat.documents.fields import Place
from refloat.plan.terms import FirstOf, Read, Term, text_operator
from refloat_compiler.frontends.argo.templates import Library, Template
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, text

PREFIX: Final = "workflow.outputs."
_READ: Final = re.compile(r"workflow\W{1,5}outputs\W{1,5}(parameters|artifacts)\W{1,5}([\w-]+)")


class Writer(NamedTuple):
    """A node that may set global outputs."""

    node: str
    keys: Mapping[str, list[str]]
    """By global output, the node's outputs that may hold it, the latest first."""
    is_loop: bool = False


def carrier(name: str) -> str:
    """The output or the input of a group that holds the global output `name`."""
    return f"$global.{name}"


def latest(name: str, writers: Iterable[Writer]) -> list[Term]:
    """The terms that may give the global output `name`, the latest first. Writers are in order."""
    found: list[Term] = []
    for writer in writers:
        for key in reversed(writer.keys.get(name, ())):
            value = Read(address=("tasks", writer.node, "outputs", key))
            found.append(text_operator("last", value) if writer.is_loop else value)
    return found[::-1]


def carried(writers: list[Writer]) -> dict[str, Term]:
    """The outputs with which a group of these nodes passes their global outputs up."""
    names = dict.fromkeys(name for writer in writers for name in writer.keys)
    return {carrier(name): FirstOf(options=latest(name, writers)) for name in names}


class GlobalOutputs:
    """Which templates set which global outputs, each named as `parameters.x` or `artifacts.x`."""

    def __init__(self, library: Library, context: CompileContext) -> None:
        self._own = {template: _declared(template, context) for template in library.callees}
        self._inside: dict[Template, set[str]] = {template: set() for template in library.callees}
        self.names = sorted({name for own in self._own.values() for name in own})
        self.are_read = bool(_READ.search(library.text))
        self._reads = {each: read_in(each.place) for each in library.callees if self.are_read}
        has_grown = bool(self.names)
        while has_grown:  # Templates may call each other in a circle.
            has_grown = False
            for template, callees in reversed(library.callees.items()):
                found = {name for each in callees for name in self.keys_of(each)}
                has_grown |= found != self._inside[template]
                self._inside[template] = found

    def keys_of(self, template: Template) -> dict[str, list[str]]:
        """The `Writer.keys` of a node that calls `template`."""
        keys = {name: [key] for name, key in self._own[template].items()}
        for name in sorted(self._inside[template]):
            keys.setdefault(name, []).append(carrier(name))
        return keys

    def set_by(self, template: Template) -> set[str]:
        """The global outputs among the template's own."""
        return set(self._own[template])

    def read_by(self, templates: Iterable[Template]) -> set[str]:
        return {name for each in templates for name in self._reads.get(each, ())}

    def carriers_of(self, template: Template) -> list[str]:
        return [carrier(name) for name in sorted(self._inside[template])]

    @property
    def inherited(self) -> dict[str, Term]:
        """The variables as a group finds them before any of its own steps has run."""
        return {PREFIX + name: Read(address=("params", carrier(name))) for name in self.names}


def read_in(place: Place) -> set[str]:
    """The global outputs that are named anywhere in `place`."""
    return {f"{kind}.{name}" for kind, name in _READ.findall(json.dumps(place.value()))}


def _declared(template: Template, context: CompileContext) -> dict[str, str]:
    found = {}
    for output, place in template.outputs.items():
        if "{{" in (name := text(place, "globalName")):
            message = "a `globalName` that is computed is not among the run's outputs"
            context.note(child(place, "globalName") or place, message)
        elif name:
            found[f"{output.partition('.')[0]}.{name}"] = template.keys[output]
    return found
