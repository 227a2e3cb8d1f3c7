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
        self._own = {template: _declared(template) for template in library.callees}
        self._inside: dict[Template, set[str]] = {template: set() for template in library.callees}
        self.names = sorted({name for own in self._own.values() for name in own})
        self.are_read = bool(_READ.search(library.text))
        self._reads = {each: read_in(each.place) for each in library.callees if self.are_read}
        for template in library.callees:
            _check_computed(template, self.names, context)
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


def _declared(template: Template) -> dict[str, str]:
    return {
        f"{output.partition('.')[0]}.{name}": template.keys[output]
        for output, place in template.outputs.items()
        if (name := text(place, "globalName")) and "{{" not in name
    }


def _check_computed(template: Template, names: list[str], context: CompileContext) -> None:
    """A computed name sets nothing, so it must not be able to stand for one of the `names`."""
    for output, place in template.outputs.items():
        if (written := child(place, "globalName")) and "{{" in (name := text(written)):
            start = f"{output.partition('.')[0]}.{name.partition('{{')[0]}"
            end = name.rpartition("}}")[2]
            if same := next((n for n in names if n.startswith(start) and n.endswith(end)), None):
                message = f"a `globalName` that is computed cannot set {PREFIX}{same}"
                written.problem(message, "Write the name out, or give it a prefix of its own.")
            else:
                message = "a `globalName` that is computed is not among the run's outputs"
                context.note(written, message)
