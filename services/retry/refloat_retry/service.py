"""The retry service. It keeps nothing in memory: a waiting retry is a message in a stream."""

from typing import Final

import structlog

from refloat.common import telemetry
from refloat.common.model import utc_now
from refloat.config.operator_file import ConfigFile
from refloat.config.settings import Settings
from refloat.protocol.events import FailureJudged
from refloat.protocol.internal import Compilation, Timer, VerdictRequest
from refloat.service.base import RedeliverLater, Service
from refloat_retry.judge import certain_problems, check_config, judge

_LONGEST_DELAY: Final = 300

log = structlog.get_logger()


class Retry(Service):
    name = "retry"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._config = ConfigFile(settings)
        check_config(self._config.current)
        self.consume(self.topology.verdicts, self.on_failure)
        self.consume(self.topology.refusals, self.on_refusals)
        self.consume(self.topology.timers, self.on_timer)
        subscribe = self.broker.subscriber
        subscribe(self.topology.refusal_requests, queue="retry", decoder=self.decode)(self.on_check)

    async def on_check(self, compilation: Compilation) -> bytes:
        compilation.problems += certain_problems(compilation.refusals, self._config.current)
        return await self.bus.encode(compilation)

    async def on_failure(self, request: VerdictRequest) -> None:
        verdict = judge(request, self._config.current)
        await self.bus.report(verdict, f"{request.event.run_uid}.{request.event.seq}.verdict")
        if isinstance(verdict, FailureJudged):
            if metrics := telemetry.metrics:
                metrics.verdicts.labels(verdict.verdict, verdict.rule).inc()
            log.info("verdict", attempt=verdict.attempt, verdict=verdict.verdict, rule=verdict.rule)

    async def on_refusals(self, compilation: Compilation) -> None:
        compilation.problems += certain_problems(compilation.refusals, self._config.current)
        await self.bus.report(compilation)

    async def on_timer(self, timer: Timer) -> None:
        # The server may redeliver early after a restart, so the time in the message is what counts.
        remaining = (timer.not_before - utc_now()).total_seconds()
        if remaining > 0:
            raise RedeliverLater(min(remaining, _LONGEST_DELAY))
        await self.bus.report(timer.event)
