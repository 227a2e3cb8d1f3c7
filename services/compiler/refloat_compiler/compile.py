"""Source text to a plan: finds the format, runs its front end, and checks what is already known."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from refloat import document
from refloat.bundles import Files
from refloat.model import Json
from refloat.plan import Backend, Origin, Plan
from refloat.problems import Invalid, Problem
from refloat.requirements import resolve_requirements
from refloat.terms import addresses, evaluate_all
from refloat_compiler.kfp.pipeline import compile_kfp
from refloat_compiler.native.pipeline import compile_native
from refloat_compiler.reader import MAX_PROBLEMS, Place, Problems, TooManyProblems
from refloat_compiler.submission import Submission


@dataclass
class Compiled:
    """A plan if there are no problems, and otherwise none."""

    problems: list[Problem]
    plan: Plan | None = None
    params: dict[str, Json] = field(default_factory=dict)
    bundles: dict[str, bytes] = field(default_factory=dict)


def compile_source(
    source: str,
    params: Mapping[str, Json] | None = None,
    files: Files | None = None,
    backend: Backend = "process",
) -> Compiled:
    problems = Problems()
    submission = Submission(params or {}, files or {}, backend, document.is_json(source))
    try:
        trees, faults = document.parse(source)
        problems.extend(faults)
        plan = _front_end([Place(tree, "", tree.line, problems) for tree in trees], submission)
        _check_known_values(plan, submission.params, problems)
        if not problems:
            return Compiled([], plan, submission.params, submission.bundles)
    except document.Unreadable as error:
        problems.append(error.problem)
    except TooManyProblems:
        message, fix = f"stopped after {MAX_PROBLEMS} problems", "Correct these, and check again."
        return Compiled([*_in_order(problems), Problem(path="", message=message, fix=fix)])
    return Compiled(_in_order(problems))


def _front_end(documents: list[Place], submission: Submission) -> Plan:
    if not documents or not documents[0].is_mapping:
        line = documents[0].line if documents else 1
        message = "this is not a pipeline" if documents else "the source is empty"
        fix = "A pipeline is YAML or JSON: a mapping with `tasks`, or what kfp's compiler wrote."
        raise document.Unreadable(line, message, fix)
    top = documents[0].entries()
    if top.keys() & {"pipelineInfo", "deploymentSpec", "schemaVersion"}:
        return compile_kfp(documents, submission)
    if "apiVersion" in top and "kind" in top:
        raise document.Unreadable(
            top["kind"].line,
            f"a Kubernetes {top['kind'].text()} is not a pipeline format that Refloat reads",
            "Submit a native pipeline, or one compiled by kfp 2.",
            "kind",
        )
    for extra in documents[1:]:
        extra.problem("a second document begins here", "Keep one pipeline in a file.")
    return compile_native(documents[0], submission)


def _check_known_values(plan: Plan, params: dict[str, Json], problems: Problems) -> None:
    """Refuse now what would be fatal later, wherever it depends only on parameters."""
    for node in plan.graphs[plan.entry].nodes.values():
        known: dict[str, Json] = {}
        for name, term in node.inputs.items():
            if all(address[0] == "params" for address in addresses(term)):
                with suppress(Invalid):  # The front end has reported it, with its place.
                    known |= evaluate_all({name: term}, {"params": params})
        for found in resolve_requirements(node.body, known).problems:
            problems.add(Origin(path=found.path, line=found.line), found.message, found.fix)


def _in_order(problems: list[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda problem: problem.line or 0)
