"""What later steps can read of a step: its phase and its outputs."""

from typing import Final

from refloat.terms import Constant, FirstOf, IfPresent, Read, Term, apply, loosely
from refloat_compiler.argo.functions import choose
from refloat_compiler.argo.scope import Scope
from refloat_compiler.argo.templates import Template
from refloat_compiler.places import child

EXIT_CODE: Final = "$exitCode"
"""The output in which the group of a step and its hooks passes on the step's exit code."""
_PHASES: Final = Constant(
    value={
        "succeeded": "Succeeded",
        "failed": "Failed",
        "cancelled": "Failed",
        "skipped": "Skipped",
    }
)


def equal(left: Term, right: Term) -> Term:
    return apply("compare", left, "==", right)


def phase(*address: str) -> Term:
    """Of a task, or of the run. Argo's `Error` is a failure that is not the step's own."""
    state, verdict = (
        Read(address=(*address, "state")),
        Read(address=(*address, "failure", "verdict")),
    )
    plain = choose(equal(FirstOf(options=[verdict, ""]), "system"), "Error", "Failed")
    ended = choose(equal(state, "failed"), plain, apply("field", _PHASES, state))
    omitted = FirstOf(options=[Read(address=(*address, "omitted")), Constant(value=False)])
    return IfPresent(test=state, then=choose(omitted, "Omitted", ended), otherwise="Running")


def failures() -> Term:
    cause = {"displayName": "node_id", "message": "message"}
    entries = [
        t for key, name in cause.items() for t in (key, Read(address=("run", "failure", name)))
    ]
    listed = apply("list", apply("map", *entries, "phase", phase("run")))
    return loosely("quote", FirstOf(options=[listed, "null"]))


def results(
    name: str, template: Template, scope: Scope, *, is_loop: bool, in_group: bool = False
) -> dict[str, Term]:
    """By what follows `steps.<name>.`."""
    read: dict[str, Term] = {
        output: Read(address=("tasks", name, "outputs", key))
        for output, key in template.keys.items()
    }
    if template.body not in ("container", "script"):
        del read["result"]
    parameters = {output: term for output, term in read.items() if output.startswith("parameters.")}
    if is_loop:
        names = Constant(value=[output.removeprefix("parameters.") for output in parameters])
        lists = {output: loosely("structures", term) for output, term in parameters.items()}
        lists["parameters"] = loosely("zip", names, *parameters.values())
        lists |= {"result": loosely("values", read["result"])} if "result" in read else {}
        read = {output: loosely("text", term) for output, term in lists.items()}
    for output in () if is_loop else parameters:  # A skipped step has its default.
        default = child(template.outputs[output], "valueFrom", "default")
        if default and "inputs." not in (default.text() or ""):
            read[output] = FirstOf(options=[read[output], scope.template(default)])
    found = {f"outputs.{output}": term for output, term in read.items()}
    place = ("outputs", EXIT_CODE) if in_group else ("exit_code",)
    exit_code = FirstOf(options=[Read(address=("tasks", name, *place))])
    return found | {"status": phase("tasks", name), "exitCode": loosely("text", exit_code)}
