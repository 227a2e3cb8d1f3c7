"""Source text to a plan: finds the format, runs its front end, and checks what is already known."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from refloat import document
from refloat.bundles import Files
from refloat.config import Config
from refloat.foresight import foresee
from refloat.inspection import Inspector
from refloat.model import Json
from refloat.plan import Backend, Origin, Plan
from refloat.problems import Problem
from refloat.reader import MAX_PROBLEMS, Place, Problems, TooManyProblems
from refloat_compiler.kfp.pipeline import compile_kfp
from refloat_compiler.native.pipeline import compile_native
from refloat_compiler.processes import fit_to_processes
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
    backend: Backend | None = "process",
    config: Config | None = None,
) -> Compiled:
    """With no `backend`, only what would be wrong on both is a problem."""
    problems = Problems()
    submission = Submission(params or {}, files or {}, backend, document.is_json(source))
    try:
        trees, faults = document.parse(source)
        problems.extend(faults)
        plan = _front_end([Place(tree, "", tree.line, problems) for tree in trees], submission)
        _inspect(plan, submission, config or Config(), problems)
        if backend == "process":
            fit_to_processes(plan, problems)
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


def _inspect(plan: Plan, submission: Submission, config: Config, problems: Problems) -> None:
    """Refuse now what would be fatal later, wherever it depends only on parameters."""
    on_cluster = submission.backend != "process"
    for body, known in foresee(plan, submission.params):
        findings = Inspector(config).inspect(body, known)
        for found in findings.invalid + (findings.forbidden if on_cluster else []):
            problems.add(Origin(path=found.path, line=found.line), found.message, found.fix)


def _in_order(problems: list[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda problem: problem.line or 0)
