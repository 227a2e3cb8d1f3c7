"""The retry service on the bus. It answers requests for verdicts, and delivers timers.

It keeps nothing in memory. A run's timer is a message in a stream, which is nakked with a delay
until it is due, so it survives the loss of this service and of the server.
"""

from typing import Final

import structlog

from refloat.common import telemetry
from refloat.common.model import utc_now
from refloat.config.operator_file import OperatorFile
from refloat.config.settings import Settings
from refloat.protocol.events import FailureJudged
from refloat.protocol.internal import Compilation, Timer, VerdictRequest
from refloat.service.base import Decoded, Service
from refloat.service.delivery import RedeliverLater
from refloat_retry.judge import certain_problems, check_config, judge

_LONGEST_DELAY: Final = 3600
"""A timer that is further off than this many seconds is looked at again after that long."""

log = structlog.get_logger()


class Retry(Service):
    name = "retry"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._config = OperatorFile(settings)
        check_config(self._config.current)
        self.consume(self.topology.verdicts, self.on_failure)
        self.consume(self.topology.refusals, self.on_refusals)
        self.consume(self.topology.timers, self.on_timer)
        subscribe = self.broker.subscriber
        subscribe(self.topology.refusal_requests, queue="retry", decoder=self.decode)(self.on_check)

    async def on_check(self, compilation: Decoded[Compilation]) -> bytes:
        """Judge the dry run of a `check`, which has no run, and reply to whoever asked."""
        compilation.problems += certain_problems(compilation.refusals, self._config.current)
        return await self.bus.encode(compilation)

    async def on_failure(self, request: Decoded[VerdictRequest]) -> None:
        verdict = judge(request, self._config.current)
        await self.bus.report(verdict)
        if isinstance(verdict, FailureJudged):
            if metrics := telemetry.metrics:
                metrics.verdicts.labels(verdict.verdict, verdict.rule).inc()
            log.info("verdict", attempt=verdict.attempt, verdict=verdict.verdict, rule=verdict.rule)

    async def on_refusals(self, compilation: Decoded[Compilation]) -> None:
        """Judge the dry run of a submission, and pass the result on to the scheduler."""
        compilation.problems += certain_problems(compilation.refusals, self._config.current)
        await self.bus.report(compilation)

    async def on_timer(self, timer: Decoded[Timer]) -> None:
        # The server may redeliver early after a restart, so the time in the message is what counts.
        remaining = (timer.not_before - utc_now()).total_seconds()
        if remaining > 0:
            raise RedeliverLater(min(remaining, _LONGEST_DELAY))
        await self.bus.report(timer.event)
