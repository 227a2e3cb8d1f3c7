"""Reads the `onExit` and the `hooks` of a step or of a workflow, as nodes beside it.

Argo runs a hook as soon as its expression holds. Here the expression is tested at the start and at
the end, so a hook may get a node for each.
"""

import re
from collections.abc import Callable
from typing import Final, TypeAlias

from refloat.documents.fields import Place
from refloat.plan.model import NodeSpec
from refloat.plan.terms import Constant, Read, Term, addresses
from refloat_compiler.frontends.argo.fields import read_fields
from refloat_compiler.frontends.argo.functions import choose
from refloat_compiler.frontends.argo.results import equal
from refloat_compiler.frontends.argo.scope import Scope, as_variables
from refloat_compiler.frontends.argo.templates import hooks_in

CALL: Final = ("template", "templateRef", "inline", "arguments")
CallHook: TypeAlias = Callable[[str, Place, dict[str, Place], Scope], NodeSpec | None]
"""Makes the node of this name from a hook and its fields, unless its template cannot be found."""


def read_hooks(
    fields: dict[str, Place], call: CallHook, scope: Scope, status: str, after: list[str]
) -> dict[str, NodeSpec]:
    """`status` names the variable that the hooks watch, and `after` the nodes that they follow."""
    nodes = {}
    for name, place in hooks_in(fields).items():
        own = read_fields(place, (*CALL, "expression"), scope.surroundings.context)
        if not re.fullmatch(r"[\w-]{1,100}", name, re.ASCII) or (
            name != "exit" and "expression" not in own
        ):
            place.problem(
                "a hook needs a plain name and an `expression`", "Only `exit` goes without one."
            )
        test, key = own.get("expression"), f"on_{name}"
        at_start = _holds_at_start(test, scope, status) if test and name != "exit" else None
        known = False if at_start is None else scope.static_value(at_start)
        key_at_start = key if known is True else f"{key}_at_start"
        early = scope.extended(as_variables({status: "Running"}))
        if known is not False and (first := call(key_at_start, place, own, early)):
            first.when = None if known is True else at_start
            first.allow_failure = True
            nodes[key_at_start] = first
        if known is True or (node := call(key, place, own, scope)) is None:
            continue
        nodes[key] = node
        node.allow_failure = name != "exit"
        node.after = list(after)
        node.trigger = "always"
        node.when = test.read(scope.expression) if test else None
        # A hook runs only once, so the node at the end runs only if the first was skipped.
        if known is not False and node.when is not None:
            node.after.append(key_at_start)
            has_not_run = equal(Read(address=("tasks", key_at_start, "state")), "skipped")
            node.when = choose(has_not_run, node.when, Constant(value=False))
    return nodes


def _holds_at_start(test: Place, scope: Scope, status: str) -> Term | None:
    """A term for whether a hook's expression holds before its step or its workflow has ended.

    Returns None if the expression reads the step's results, because then it cannot hold so early.
    """
    phases = ["Running"] if status == "workflow.status" else ["Running", "Pending"]
    owner = ("tasks", status.split(".")[1])
    term: Term = Constant(value=False)
    for phase in phases:
        found = test.read(scope.extended(as_variables({status: phase})).expression)
        if found is None or any(address[:2] == owner for address in addresses(found)):
            return None
        term = choose(found, Constant(value=True), term)
    return term
