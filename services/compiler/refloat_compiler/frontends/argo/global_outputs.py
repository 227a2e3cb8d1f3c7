"""Compiles `globalName` and `workflow.outputs`, with no variable that the whole run shares.

A value travels as any other does. Each group passes the latest one up as an output, and is given
the latest one from before it as an input. So a step reads what the last of the steps before it has
set.
"""

from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from refloat.plan.terms import FirstOf, Read, Term, text_operator
from refloat_compiler.frontends.argo.templates import Library, Template
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, text

PREFIX: Final = "workflow.outputs."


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
        self.are_read = "workflow.outputs" in library.text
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

    def carriers_of(self, template: Template) -> list[str]:
        return [carrier(name) for name in sorted(self._inside[template])]

    @property
    def inherited(self) -> dict[str, Term]:
        """The variables as a group finds them before any of its own steps has run."""
        return {PREFIX + name: Read(address=("params", carrier(name))) for name in self.names}


def _declared(template: Template, context: CompileContext) -> dict[str, str]:
    found = {}
    for output, place in template.outputs.items():
        if "{{" in (name := text(place, "globalName")):
            message = "a `globalName` that is computed is not among the run's outputs"
            context.note(child(place, "globalName") or place, message)
        elif name:
            found[f"{output.partition('.')[0]}.{name}"] = template.keys[output]
    return found
