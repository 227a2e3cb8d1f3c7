"""Terms for what later steps can read of a step: its phase, its exit code and its outputs.

A phase is Argo's word for a state, such as `Succeeded`, `Failed` or `Error`.
"""

from typing import Final

from refloat.plan.terms import (
    NOTHING,
    Constant,
    Each,
    FirstOf,
    IfPresent,
    Read,
    Term,
    apply,
    text_operator,
)
from refloat_compiler.frontends.argo.arguments import read_value
from refloat_compiler.frontends.argo.functions import choose, with_empty_fallback
from refloat_compiler.frontends.argo.scope import Scope
from refloat_compiler.frontends.argo.templates import CONTAINER_BODIES, Template
from refloat_compiler.frontends.common.fields import child

EXIT_CODE: Final = "$exitCode"
"""A step with hooks is compiled to a group. This output of the group holds the step's exit code."""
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


def phase(*address: str, may_err: bool = True) -> Term:
    """The phase of a node, as in `phase("tasks", name)`, or of the run, as in `phase("run")`.

    Argo's `Error` is a failure that is not the command's own. A `steps` template never ends in it,
    and passes `may_err=False`.
    """
    state = Read(address=(*address, "state"))
    verdict, rule = (
        FirstOf(options=[Read(address=(*address, "failure", key)), ""])
        for key in ("verdict", "rule")
    )
    errs = equal(rule, "bad-output")
    failed = choose(equal(verdict, "system"), "Error", choose(errs, "Error", "Failed"))
    ended: Term = apply("field", _PHASES, state)
    ended = choose(equal(state, "failed"), failed, ended) if may_err else ended
    omitted = FirstOf(options=[Read(address=(*address, "omitted")), Constant(value=False)])
    return IfPresent(test=state, then=choose(omitted, "Omitted", ended), otherwise="Running")


def loop_phase(name: str, *, in_steps: bool = False) -> Term:
    """The phase of a loop, which is `Skipped` if it had no items.

    In `steps`, Argo gives the phase of the loop's group, which has succeeded when a later step
    runs.
    """
    return choose(_has_no_items(name), "Skipped", "Succeeded" if in_steps else phase("tasks", name))


def _has_no_items(name: str) -> Term:
    counts = FirstOf(options=[Read(address=("tasks", name, "items")), "not expanded"])
    return equal(counts, Constant(value={}))


def failures() -> Term:
    """The term for `workflow.failures`, which lists every step that failed.

    A deadline stops steps without any of them failing, and then the run's cause is listed.
    """
    cause = Read(address=("run", "failure"))
    listed = FirstOf(
        options=[
            apply("or_null", Read(address=("run", "failures"))),
            IfPresent(test=cause, then=apply("list", cause), otherwise=NOTHING),
        ]
    )
    node, message, verdict = (
        FirstOf(options=[Read(address=("each", key)), ""])
        for key in ("node_id", "message", "verdict")
    )
    status = choose(equal(verdict, "system"), "Error", "Failed")
    entry = apply(
        "map", "displayName", apply("basename", node), "message", message, "phase", status
    )
    text = text_operator("go.json", Each(items=listed, term=entry))
    return text_operator("sprig.quote", FirstOf(options=[text, "null"]))


def results(
    name: str, template: Template, scope: Scope, *, loop_in: str | None, in_group: bool = False
) -> dict[str, Term]:
    """The variables that describe the step `name`, without their prefix `steps.<name>.`.

    If the step is a loop, `loop_in` is `steps` or `dag`, whichever holds it. `in_group` says that
    the step's node is a group of the step and its hooks.
    """
    read: dict[str, Term] = {
        output: Read(address=("tasks", name, "outputs", key))
        for output, key in template.keys.items()
    }
    if template.body not in (*CONTAINER_BODIES, "http"):
        del read["result"]
    if loop_in:
        read = _gathered(name, read)
    # The output of a skipped step is its default.
    for output, term in read.items():
        default = child(template.outputs.get(output), "valueFrom", "default")
        if default and "inputs." not in str(default.value()):
            read[output] = FirstOf(options=[term, read_value(default, scope)])
        elif loop_in:
            read[output] = with_empty_fallback(term)
    found = {f"outputs.{output}": term for output, term in read.items()}
    if loop_in:
        return found | {"status": loop_phase(name, in_steps=loop_in == "steps")}
    place = ("outputs", EXIT_CODE) if in_group else ("exit_code",)
    exit_code = FirstOf(options=[Read(address=("tasks", name, *place))])
    status = phase("tasks", name, may_err=template.body != "steps")
    if template.body not in (*CONTAINER_BODIES, "resource"):
        return found | {"status": status}
    return found | {"status": status, "exitCode": text_operator("text", exit_code)}


def _gathered(name: str, lists: dict[str, Term]) -> dict[str, Term]:
    """A loop's outputs, as Argo's JSON lists. A loop with no items is skipped, and has none."""
    parameters = {key: term for key, term in lists.items() if key.startswith("parameters.")}
    names = Constant(value=[key.removeprefix("parameters.") for key in parameters])
    found = {key: text_operator("loop.values", term) for key, term in parameters.items()}
    found["parameters"] = text_operator("loop.records", names, *parameters.values())
    if "result" in lists:
        found["result"] = text_operator("loop.results", lists["result"])
    return {key: choose(_has_no_items(name), NOTHING, term) for key, term in found.items()}
