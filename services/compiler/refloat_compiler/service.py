"""The compiler as a service."""

import asyncio

import structlog

from refloat.bus.service import Service
from refloat.config import Config, ConfigFile
from refloat.events import RunSubmitted
from refloat.messages import Compilation
from refloat.problems import Problem
from refloat.settings import Settings
from refloat_compiler.compile import Compiled, compile_source

log = structlog.get_logger()


class Compiler(Service):
    name = "compiler"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._config = ConfigFile(settings)
        self.consume(self.topology.compile, self.on_submission)

    async def on_submission(self, submission: RunSubmitted) -> None:
        compiled = await asyncio.to_thread(_compile, submission, self._config.current)
        for digest, bundle in compiled.bundles.items():
            await self.bus.put_blob(submission.run_id, digest, bundle)
        compilation = Compilation(
            run_id=submission.run_id,
            run_uid=submission.run_uid,
            plan=compiled.plan,
            params=compiled.params,
            problems=compiled.problems,
        )
        if compiled.plan is not None and submission.backend == "kubernetes":
            await self.bus.send(self.topology.dry_runs.subject, compilation)
        else:
            await self.bus.report(compilation)


def _compile(submission: RunSubmitted, config: Config) -> Compiled:
    try:
        backend = submission.backend or "process"
        return compile_source(
            submission.source, submission.params, submission.files, backend, config
        )
    except Exception as error:
        # The same source would fail the same way, and its submitter is waiting for an answer.
        log.exception("the compiler failed", run=submission.run_id)
        message = f"the compiler failed on this source: {error!r}"
        return Compiled([Problem(path="", message=message, fix="Report it as a bug in Refloat.")])
