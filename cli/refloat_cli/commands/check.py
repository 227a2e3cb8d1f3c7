"""`refloat check`, which finds a pipeline's problems without running it.

It calls the compiler in this process, so it needs no server. It reaches outside only for
`--cluster`, and for a stored pipeline that the file names.
"""

from functools import partial
from typing import Annotated

import typer

from refloat.client.local_paths import local_paths
from refloat.common.errors import Unreachable
from refloat.common.model import Json
from refloat.common.problems import count
from refloat.common.teams import DEFAULT_PROJECT
from refloat.common.values import is_artifact
from refloat.config.embedded_endpoint import endpoint_file
from refloat.config.operator_file import OperatorFile
from refloat.config.settings import Settings
from refloat.display import reports
from refloat.display.text import console, plain, print_json
from refloat.protocol.commands import check_params_size
from refloat.protocol.internal import Compilation
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, File, Labels, Params, Templates, load_file, parse_params
from refloat_cli.connect import open_session


@command()
async def check(
    settings: Settings,
    file: File,
    params: Params = None,
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Also make a dry run on Kubernetes.")
    ] = False,
    labels: Labels = None,
    templates: Templates = None,
    as_json: AsJson = False,
) -> int:
    """Find every problem in a pipeline without running it. Needs no server."""
    from refloat_compiler.compile import compile_source
    from refloat_compiler.frontends.common.context import CATALOG, CompileEnvironment

    loaded, config = load_file(file, templates), OperatorFile(settings).current
    config = config.of(settings.project or DEFAULT_PROJECT)
    if loaded.version or loaded.named_versions:
        from refloat.client import stored_versions

        async with open_session(settings) as session:
            loaded = await stored_versions.fetch(session.transport, loaded)
    # A deployment's operator's file is not on this machine.
    is_its_config = settings.is_embedded or settings.config is not None
    environment = CompileEnvironment(
        config,
        argo=settings.argo,
        knows_pools=is_its_config,
        has_catalog=True,
        accepts_libraries=True,
        labels=parse_params(labels, "--label"),
    )
    compile_with = partial(
        compile_source,
        loaded.source,
        files=loaded.files,
        environment=environment,
        pipelines=loaded.pipelines,
        codebase=loaded.codebase.codebase
        if loaded.codebase
        else loaded.stored.codebase
        if loaded.stored
        else None,
    )
    values: dict[str, Json] = parse_params(params)
    check_params_size(values)
    values = (loaded.stored.params if loaded.stored else {}) | values
    if candidates := local_paths(values):
        # Only the compiler knows which parameters are paths, so compile once to find out.
        bound = compile_with(params=values | candidates, backend=None).params
        values |= {name: path for name, path in candidates.items() if is_artifact(bound.get(name))}
    compile_for = partial(compile_with, params=values)
    backend = "kubernetes" if cluster else settings.chosen_backend
    # The compiler may have questions for the catalog and the cluster. Answer them until it has no
    # more.
    while True:
        compiled = compile_for(backend=backend)
        if not (
            questions := [each for each in compiled.questions if cluster or each[0] == CATALOG]
        ):
            break
        for each in questions:
            is_stored = each[0] == CATALOG
            environment.answers[each] = await (
                _stored_source(settings, each[1]) if is_stored else _look_up(settings, each)
            )
    problems, plan = compiled.problems, compiled.plan
    if plan is not None and cluster:
        from refloat_retry.judge import certain_problems

        answer = await _dry_run(
            settings, Compilation(run_id="check", plan=plan, params=compiled.params)
        )
        problems = answer.problems + certain_problems(answer.refusals, config)
        for refusal in answer.refusals:
            if refusal.facts.http_status in (None, 401):  # No answer, or no valid credentials.
                raise Unreachable(f"cannot make a dry run: {refusal.facts.message}")
            if not certain_problems([refusal], config):
                note = (
                    f"{file}:{refusal.origin.line}: {refusal.origin.path} would wait at present: "
                )
                console(stderr=True).print(plain(note + refusal.facts.message, "yellow"))
    if plan is None or problems:
        console(stderr=True).print(*reports.problems(str(file), problems), sep="\n")
        if as_json:
            print_json({"valid": False, "problems": problems})
        return 2
    if backend is None and compile_for(backend="process").problems:
        console(stderr=True).print("It cannot run as processes. Use --backend kubernetes.")
    for line in reports.notes(plan.notes):
        console(stderr=True).print(line)
    name, nodes = plan.name, list(plan.graphs[plan.entry].nodes)
    if as_json:
        print_json(
            {"valid": True, "problems": [], "name": name, "params": compiled.params, "nodes": nodes}
        )
    else:
        console().print(plain(f"{file} is valid: {name}, {count(len(nodes), 'task')}."))
    return 0


async def _dry_run(settings: Settings, compilation: Compilation) -> Compilation:
    """Make the dry run through a deployment's executor, or else with the user's kubeconfig."""
    if settings.is_embedded:
        from refloat_executor.backends.kubernetes.backend import dry_run_without_bus

        await dry_run_without_bus(settings, compilation)
        return compilation
    async with open_session(settings) as session:
        return await session.transport.dry_run(compilation)


async def _stored_source(settings: Settings, name: str) -> str | None:
    """A machine on which Refloat has never run has no catalog, and gets no server for asking."""
    if settings.is_embedded and not endpoint_file(settings.home).parent.exists():
        return None
    async with open_session(settings) as session:
        return await session.transport.stored_source(name)


async def _look_up(settings: Settings, question: tuple[str, ...]) -> Json:
    """Answer one of the compiler's questions about the cluster, by the same two routes."""
    if settings.is_embedded:
        from refloat_executor.backends.kubernetes.backend import look_up_without_bus

        return await look_up_without_bus(settings, list(question))
    async with open_session(settings) as session:
        return await session.transport.look_up(question)
