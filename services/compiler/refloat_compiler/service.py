"""The compiler as a service on the bus.

It takes `CompileRequest`s from two places: the scheduler's queue, for runs and resumes, and a
request-reply subject, for checks that start no run. That queue also has a `GraphRequest` for each
source that a run makes. It keeps no state between requests. Compiling
runs in a thread for each request, so that a large pipeline delays no other.
"""

from contextlib import suppress
from functools import cached_property, partial

import structlog

from refloat.bus.catalog import Catalog
from refloat.bus.connection import Malformed
from refloat.bus.discovery import look_up
from refloat.client.previous_runs import PreviousRuns
from refloat.common.errors import Unreachable
from refloat.common.problems import Problem
from refloat.config.operator_file import OperatorFile
from refloat.config.settings import Settings
from refloat.protocol.attempt_names import given_content, run_folder
from refloat.protocol.events import Message, RunSubmitted
from refloat.protocol.internal import (
    Compilation,
    CompileRequest,
    GraphCompiled,
    GraphRequest,
    ResultsToCheck,
)
from refloat.protocol.projects import store_of
from refloat.service.base import Decoded, Service
from refloat.service.computing import compute
from refloat.service.delivery import RedeliverLater
from refloat.service.slow_messages import MAX_CONCURRENT
from refloat_compiler.capabilities import CAPABILITIES
from refloat_compiler.compile import Compiled, compile_source
from refloat_compiler.frontends.common.context import CATALOG, CompileEnvironment

log = structlog.get_logger()


class Compiler(Service):
    name = "compiler"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._config = OperatorFile(settings)
        self.consume_slow(self.topology.compile, Message, self.on_request)
        self.broker.subscriber(
            self.topology.check_requests,
            queue="compilers",
            decoder=self.decode,
            max_workers=MAX_CONCURRENT,
        )(self.on_check)

    async def on_check(self, request: Decoded[CompileRequest]) -> bytes:
        """Compile without starting a run, and reply with the result.

        If the request names no back end, the pipeline only has to suit one of them.
        """
        environment = self._environment(request.submission)
        environment.deploying = request.deploying
        environment.is_stored |= request.deploying
        compiled = Compiled([])
        # If no executor answers for the cluster, the reply is the provisional result.
        with suppress(Unreachable):
            while (compiled := await compute(partial(_compile, request, environment))).questions:
                await self._answer_questions(request.submission, compiled, environment)
        reply = Compilation(
            run_id=request.run_id,
            project=request.submission.chosen_project,
            plan=compiled.plan,
            params=compiled.params,
            declared=compiled.declared,
            problems=compiled.problems,
        )
        return await self.bus.encode(reply)

    async def on_request(self, request: Message) -> None:
        if isinstance(request, CompileRequest):
            await self._compile_run(request)
        elif isinstance(request, GraphRequest):
            compiled = await self._compile_and_store(request)
            about = request.model_dump(include={"run_id", "run_uid", "node_id", "attempt"})
            answer = {name: getattr(compiled, name) for name in ("plan", "params", "problems")}
            await self.bus.report(GraphCompiled(**about, wanted_seq=request.seq, **answer))
        else:
            raise Malformed("not a request to compile")

    async def _compile_and_store(self, request: CompileRequest | GraphRequest) -> Compiled:
        submission = request.submission
        environment = self._environment(submission)
        while (compiled := await compute(partial(_compile, request, environment))).questions:
            try:
                await self._answer_questions(submission, compiled, environment)
            except Unreachable as error:
                log.warning("waiting for the cluster", run=submission.run_id, error=str(error))
                raise RedeliverLater(2) from None
        if compiled.plan:
            for digest, bundle in compiled.bundles.items():
                await self.bus.blobs.put(submission.run_id, digest, bundle)
        log.info("compiled", problems=len(compiled.problems))
        return compiled

    async def _compile_run(self, request: CompileRequest) -> None:
        """Compile for a run or a resume, and pass the result on.

        The result goes to an executor if one has to check or store something first, and otherwise
        straight to the scheduler.
        """
        submission, compiled = request.submission, await self._compile_and_store(request)
        if compiled.plan and compiled.plan.previous:
            try:
                compiled.problems = await self._previous_runs.fill(compiled.plan, request)
            except Unreachable:
                raise RedeliverLater(2) from None
            compiled.plan = None if compiled.problems else compiled.plan
        compilation = Compilation(
            name=compiled.name,
            run_id=submission.run_id,
            run_uid=submission.run_uid,
            project=submission.chosen_project,
            plan=compiled.plan,
            params=compiled.params,
            problems=compiled.problems,
        )
        if request.retry:
            submission.params, compilation.revising = compiled.given, request
        if compiled.plan is not None and submission.backend and _needs_executor(request, compiled):
            await self.bus.send(self.topology.checks(submission.backend).subject, compilation)
        else:
            await self.bus.report(compilation)

    @cached_property
    def _previous_runs(self) -> PreviousRuns:
        return PreviousRuns(self.bus)

    async def _answer_questions(
        self, submission: RunSubmitted, compiled: Compiled, environment: CompileEnvironment
    ) -> None:
        project = submission.chosen_project
        for question in compiled.questions:
            if question[0] == CATALOG:
                environment.answers[question] = await Catalog(self.bus, project).source(question[1])
            else:
                environment.answers[question] = await look_up(self.bus, project, question)

    def _environment(self, submission: RunSubmitted) -> CompileEnvironment:
        settings, folder = self.settings, run_folder(submission)
        project = submission.chosen_project
        store = store_of(settings.store or str(settings.home / "store"), project)
        shared = settings.home / "shared" / folder
        return CompileEnvironment(
            config=self._config.current.of(project),
            shared_folder=str(shared),
            store_url=f"{store}/{folder}",
            argo=settings.argo,
            trials=submission.trials,
            has_catalog=True,
            labels=submission.labels,
            is_stored=bool(submission.pipeline),
        )


def _needs_executor(request: CompileRequest, compiled: Compiled) -> bool:
    """Whether the compilation must pass an executor before the scheduler gets it.

    An executor makes the dry run, checks the results that a resume would keep, stores the data of
    `path` parameters, and makes the run an owner of stored artifacts that it is given, and of its
    codebase.
    """
    return bool(
        CAPABILITIES[request.submission.backend].has_cluster
        or request.premises != ResultsToCheck()
        or (compiled.plan and compiled.plan.path_params)
        or (request.submission.codebase and request.submission.codebase.parts)
        or (compiled.plan and given_content(compiled.plan, compiled.params))
        or (compiled.plan and any(each.artifact_uris for each in compiled.plan.previous.values()))
    )


def _compile(request: CompileRequest | GraphRequest, environment: CompileEnvironment) -> Compiled:
    submission = request.submission
    compile_with = partial(
        compile_source,
        files=submission.files,
        backend=submission.backend,
        environment=environment,
        pipelines=submission.pipelines,
        codebase=submission.codebase,
    )
    try:
        if isinstance(request, GraphRequest):
            inputs = request.inputs
            return compile_with(inputs["source"], inputs["params"], generated=request.inherited)
        inherited = submission.params if request.retry else None
        params = (request.retry or submission).params
        return compile_with(submission.source, params, inherited=inherited)
    except Exception as error:
        # A redelivery would fail in the same way, and the submitter is waiting for an answer, so
        # the crash is reported as a problem.
        log.exception("the compiler failed", run=submission.run_id)
        message = f"the compiler failed on this source: {error!r}"
        return Compiled([Problem(path="", message=message, fix="Report it as a bug in Refloat.")])
