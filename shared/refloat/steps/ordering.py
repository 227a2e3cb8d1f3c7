"""Orders the nodes of a graph around its gates, which are its approvals and sleeps.

Other steps are ordered only by the values that they pass. But code that stands below an approval
reads as if it could not run without it, so a gate divides its graph: it waits for the nodes before
it, and every later node waits for it. A group that holds a gate divides its own graph likewise.

`after` alone would not do, because it lets a node run if the gate is skipped, as a sleep is whose
duration was not produced. So each later node also has the condition that the gate has succeeded.
"""

from __future__ import annotations

import inspect
from types import CodeType, FunctionType, ModuleType
from typing import Any

from refloat.steps import gates
from refloat.steps.decorators import definition_of
from refloat.steps.errors import Mistake, is_users

PASSED = "gates-passed"
"""The output by which a group says that none of its gates was skipped."""
_GATES = ("approval", "sleep")
_UNSURE = ("when", "allow_failure", "search")
"""The options with which a group can end well without its approval having been given."""


class Ordering:
    """It is told of each node of one graph, in the order of the calls."""

    def __init__(self) -> None:
        self.last_gate = ""
        self.condition = ""
        """An expression that is true if the gates so far have succeeded."""
        self.asks = False
        """Whether any gate is an approval."""
        self.waits_for_all = False
        """Whether a gate waits for all that came before it, and so for the graphs around this."""
        self._loose: list[str] = []
        """The nodes that no gate waits for yet."""
        self._unsure = ""
        """Why no further node can be placed."""

    def place(self, name: str, node: dict[str, Any]) -> None:
        """Make a new node wait for the gates so far. Each of them implies those before it."""
        if self._unsure:
            fix = "Call it earlier, or inside that pipeline. A dynamic pipeline can ask under `if`."
            raise Mistake(f"{name} is called after {self._unsure}", fix)
        if self.last_gate:
            node["after"] = [*node.get("after", ()), self.last_gate]
        if self.condition and (own := node.get("when", True)) is not False:
            inside = str(own).strip().removeprefix("${{").removesuffix("}}")
            both = self.condition if own is True else f"{self.condition} && ({inside})"
            node["when"] = "${{ " + both + " }}"
        self._loose.append(name)

    def add_gate(self, name: str, node: dict[str, Any], *, waits_for_all: bool) -> None:
        self._divide(name, node, waits_for_all)
        self.condition = f"tasks['{name}'].state == 'succeeded'"
        self.asks |= "approval" in node

    def add_group(self, name: str, node: dict[str, Any], inner: Ordering, given: Any) -> None:
        """Take in the gates of a group that has been traced. `given` are its options."""
        if not inner.last_gate:
            return
        self._divide(name, node, inner.waits_for_all)
        self.asks |= inner.asks
        option = next((each for each in _UNSURE if _is_set(each, given.get(each))), None)
        if inner._unsure or (option and inner.asks):
            self._unsure = inner._unsure or f"{name}, whose `{option}` could get round its approval"
        elif inner.asks:
            node["outputs"][PASSED] = "${{ " + inner.condition + " }}"
            passed = f"tasks['{name}'].outputs['{PASSED}']"
            every = f"size({passed}) > 0 && {passed}.all(each, each == true)"
            self.condition = every if "for_each" in node else f"{passed} == true"

    def add_dynamic(self, function: Any) -> None:
        """Take in the gates that the node `graph` may turn out to have."""
        if found := gates_named_by(function):
            self.last_gate, self.waits_for_all, self.asks = "graph", True, "approval" in found
            self.condition = f"tasks.graph.outputs['{PASSED}'] == true"

    def outputs_of_dynamic(self, known: set[str]) -> dict[str, Any]:
        """What a dynamic pipeline tells its caller, which expects the `known` gates."""
        if self.asks and "approval" not in known:
            message = (
                "this dynamic pipeline asks for an approval in a way that its caller cannot see"
            )
            raise Mistake(
                message, "Call refloat.approval by name, in it or in a function it names."
            )
        if self._unsure:
            raise Mistake(f"a dynamic pipeline calls {self._unsure}", "Call that under `if`.")
        return {PASSED: "${{ " + (self.condition or "true") + " }}"} if known else {}

    def _divide(self, name: str, node: dict[str, Any], waits_for_all: bool) -> None:
        self._loose.remove(name)
        if waits_for_all:
            node["after"] = [*node.get("after", ()), *self._loose]
            self._loose, self.waits_for_all = [], True
        self.last_gate = name


def _is_set(option: str, value: object) -> bool:
    return value is not None and value is not (option == "when")


def gates_named_by(function: Any) -> set[str]:
    """The kinds of gates that a function names, itself or through the user's other functions."""
    found: set[str] = set()
    pending: list[tuple[Any, frozenset[str]]] = [(function, frozenset())]
    seen = set()
    for value, names in pending:  # `names` are those in the code that mentions the value.
        kind, definition = type(value), definition_of(value)
        if (key := (id(value), names if kind is ModuleType else None)) in seen:
            continue
        seen.add(key)
        if value is gates.approval or value is gates.sleep:
            found.add(value.__name__)
        elif definition:
            pending += [(definition.function, names)] if definition.is_pipeline else []
        elif kind is ModuleType and value.__name__ == "refloat":
            found.update(names.intersection(_GATES))
        elif kind is ModuleType:
            pending += ((vars(value)[each], names) for each in names if each in vars(value))
        elif kind is FunctionType and type(inner := inspect.unwrap(value)) is FunctionType:
            own = _names_in(inner.__code__) if is_users(inner.__code__.co_filename) else frozenset()
            pending += ((inner.__globals__[each], own) for each in own if each in inner.__globals__)
            found.update(own.intersection(_GATES) if "refloat" in own else ())
    return found


def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)
