"""The compiler as a service."""

import asyncio

import structlog

from refloat.bus.service import Service
from refloat.events import Event, RunRejected, RunSubmitted
from refloat.messages import RunCompiled
from refloat.problems import Problem
from refloat.settings import Settings
from refloat_compiler.compile import Compiled, compile_source

log = structlog.get_logger()


class Compiler(Service):
    name = "compiler"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.consume(self.topology.compile, self.on_submission)

    async def on_submission(self, submission: RunSubmitted) -> None:
        compiled = await asyncio.to_thread(_compile, submission)
        for digest, bundle in compiled.bundles.items():
            await self.bus.put_blob(submission.run_id, digest, bundle)
        report: Event = RunRejected(problems=compiled.problems)
        if compiled.plan is not None:
            report = RunCompiled(plan=compiled.plan, params=compiled.params)
        report.run_id, report.run_uid = submission.run_id, submission.run_uid
        await self.bus.report(report)


def _compile(submission: RunSubmitted) -> Compiled:
    try:
        backend = submission.backend or "process"
        return compile_source(submission.source, submission.params, submission.files, backend)
    except Exception as error:
        # The same source would fail the same way, and its submitter is waiting for an answer.
        log.exception("the compiler failed", run=submission.run_id)
        message = f"the compiler failed on this source: {error!r}"
        return Compiled([Problem(path="", message=message, fix="Report it as a bug in Refloat.")])
