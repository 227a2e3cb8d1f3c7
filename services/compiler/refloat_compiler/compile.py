"""Compiles a source to a plan: runs its front end, and validates what is already known.

Compiling does no I/O. When it needs a fact about the cluster, it lists the question in its result,
and the caller finds the answer and compiles again. Problems are collected and not raised, so that a
user sees all of them at once.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

from refloat.common import buckets, limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, Problem, quote
from refloat.common.values import artifacts_in
from refloat.documents import yaml_tree
from refloat.documents.fields import MAX_PROBLEMS, Place, Problems, TooManyProblems
from refloat.expressions.budget import Budget
from refloat.plan.codebase import Codebase
from refloat.plan.model import UNNAMED, BackendName, Call, Generated, Origin, Plan, Task
from refloat.plan.nesting import every_node
from refloat.plan.static_inputs import static_nodes
from refloat.protocol.bundles import Files
from refloat.protocol.internal import Declared
from refloat.validation.tasks import Validator
from refloat_compiler.capabilities import CAPABILITIES
from refloat_compiler.champions import mark_champions
from refloat_compiler.defaults import apply_defaults
from refloat_compiler.frontends.common.context import (
    CompileContext,
    CompileEnvironment,
    Inherited,
    Interface,
)
from refloat_compiler.frontends.common.missing_capabilities import fit_to_capabilities
from refloat_compiler.frontends.common.params import bind
from refloat_compiler.frontends.native.python_notes import with_code
from refloat_compiler.sources import Sources

_OPERATIONS: Final = limits.OPERATIONS * 3 // 2
"""What one compilation spends on looking ahead. After that, costly expressions are left to the run.
"""


@dataclass
class Compiled:
    """The result of compiling. It has a plan only if it has no problems."""

    problems: list[Problem]
    name: str = ""
    plan: Plan | None = None
    params: dict[str, Json] = field(default_factory=dict)
    """The value of each parameter, converted to its type and with defaults applied."""
    declared: dict[str, Declared] = field(default_factory=dict)
    given: dict[str, Json] = field(default_factory=dict)
    """The parameters as they were given, the inherited ones included."""
    bundles: dict[str, bytes] = field(default_factory=dict)
    """The packed `files` of the tasks, by digest. The caller stores them for the executors."""
    questions: list[tuple[str, ...]] = field(default_factory=list)
    """Unanswered questions for the cluster. If there are any, the result is provisional: put their
    answers in `CompileEnvironment.answers` and compile again."""


def compile_source(
    source: str,
    params: Mapping[str, Json] | None = None,
    files: Files | None = None,
    backend: BackendName | None = "process",
    environment: CompileEnvironment | None = None,
    pipelines: Mapping[str, str] | None = None,
    inherited: Mapping[str, Json] | None = None,
    codebase: Codebase | None = None,
    generated: Generated | None = None,
) -> Compiled:
    """Compile `source`, which may be in any format.

    `pipelines` holds the other pipeline files that tasks name, by path. With no `backend`, a
    pipeline is accepted if some back end could run it, within the operator's restrictions.

    `inherited` holds a run's earlier parameters when a resume revises it. Those that the revised
    source does not declare are dropped, whereas an undeclared name in `params` is a problem.

    `generated` is given for a source that a task has made. `files`, `pipelines` and `codebase` are
    then those of its run, and it need not use them all.
    """
    problems = Problems()
    context = CompileContext(
        files or {},
        CAPABILITIES[backend],
        environment or CompileEnvironment(),
        codebase,
        generated is not None,
        pipelines or {},
    )
    compiled = Compiled([], bundles=context.bundles, questions=context.questions)

    def declare(main: Interface) -> dict[str, Json]:
        compiled.name = main.name[:200] or UNNAMED
        for name, param in main.params.items():
            compiled.declared[name] = Declared(
                type=param.type,
                required=param.required,
                description=param.description,
                choices=param.choices or [],
            )
        compiled.given = {n: value for n, value in (inherited or {}).items() if n in main.params}
        compiled.given |= params or {}
        deferred = {
            name
            for name, param in main.params.items()
            if context.environment.deploying and param.required and compiled.given.get(name) is None
        }
        bindable = {name: param for name, param in main.params.items() if name not in deferred}
        compiled.params = bind(bindable, compiled.given, problems)
        if codebase:
            compiled.params = with_code(compiled.params, context)
        return compiled.params

    try:
        with Budget(_OPERATIONS, is_lenient=True):
            sources = Sources(context, pipelines or {}, problems)
            main = sources.read(
                source, "main", None, declare, _inherited(generated, context, problems)
            )
            if generated is None:
                _check_all_is_used(sources, context, problems)
            elif main.deadline or main.parallelism:
                message = "only a whole run can have a deadline or a parallelism"
                problems.add(Origin(path=""), message, "Move it to the main pipeline.")
            plan = Plan(
                name=compiled.name,
                graphs=context.graphs,
                deadline=main.deadline,
                parallelism=main.parallelism,
                path_params=[name for name, param in main.params.items() if param.type == "path"],
                bundles=context.bundle_listings,
                codebase=context.codebase.files if context.codebase and not generated else {},
                notes=context.notes,
                labels=main.labels,
                previous=main.previous,
                triggers=main.triggers,
                notify=main.notify,
                paused=main.paused,
                priority=main.priority,
            )
            _validate(plan, compiled.params, context, problems)
            _check_imports(plan, compiled.params, problems)
            fit_to_capabilities(plan, context.capabilities, problems)
            problems.extend(mark_champions(plan))
        if not problems:
            apply_defaults(plan, context.environment.config, context.capabilities)
            compiled.plan = plan
    except yaml_tree.Unreadable as error:
        problems.append(error.problem)
    except TooManyProblems:
        message, fix = f"stopped after {MAX_PROBLEMS} problems", "Correct these, and check again."
        return Compiled(
            [*_sorted_by_position(problems), Problem(path="", message=message, fix=fix)]
        )
    compiled.problems = _sorted_by_position(problems)
    return compiled


def _inherited(
    generated: Generated | None, context: CompileContext, problems: Problems
) -> Inherited:
    if generated is None:
        return Inherited()
    (tree,), _ = yaml_tree.parse(json.dumps({"defaults": generated.settings}))
    settings = Place(tree, "", 1, problems).entries()["defaults"].entries()
    return Inherited(settings, {name: context.files[name] for name in generated.files})


def _check_all_is_used(sources: Sources, context: CompileContext, problems: Problems) -> None:
    """Report what was sent in vain, unless a graph that is made at run time may yet use it."""
    plan = Plan(name="", graphs=context.graphs)
    if any(isinstance(node.body, Call) and node.body.generated for node in every_node(plan)):
        return
    for name in sorted(context.files.keys() - context.listed_files):
        message = f"the file {quote(name)} was sent but not listed"
        problems.add(Origin(path="files"), message, "Add it to `files`.")
    for name in sorted(sources.unused if not problems else ()):
        if "WorkflowTemplate" not in context.pipelines[name]:  # Those are not named by path.
            problems.add(Origin(path="pipelines"), f"no task names {quote(name)}", "Leave it out.")
    if context.environment.trials and not context.searches and not problems:
        problems.add(Origin(path="trials"), "the pipeline has no search", "Leave it out.")


def _validate(
    plan: Plan, params: dict[str, Json], context: CompileContext, problems: Problems
) -> None:
    """Report what an executor would refuse later, as far as it depends only on parameters."""
    validator = Validator(context.environment.config)
    for body, known, _ in static_nodes(plan, params):
        findings = validator.validate(body, known)
        forbidden = findings.forbidden if context.capabilities.enforces_restrictions else []
        for found in findings.invalid + forbidden:
            problems.add(Origin(**dict(found)), found.message, found.fix)


def _check_imports(plan: Plan, params: dict[str, Json], problems: Problems) -> None:
    """Report the artifacts that a task will open, and that no executor could fetch."""
    if not any(isinstance(node.body, Task) and node.body.imports for node in every_node(plan)):
        return
    for body, known, may_run in static_nodes(plan, params, with_imports=True):
        if not (may_run and isinstance(body, Task)):
            continue
        for artifact in artifacts_in([known.get(name) for name in body.imports]):
            try:
                if artifact["uri"] or not body.step:  # A small pickle holds its own data.
                    buckets.check_importable(str(artifact["uri"]))
            except Invalid as error:
                message = f"cannot fetch {artifact['uri']}: {error.message}"
                problems.add(body.origins[""], message, error.fix)


def _sorted_by_position(problems: list[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda problem: (problem.file or "", problem.line or 0))
