"""Polls a trial's metrics while its attempt runs, and takes the final ones when it has ended.

If the search stops trials early, each new value of the objective is sent to the scheduler as
`NodeMeasured`. The `metrics` package does the parsing.
"""

import asyncio
from contextlib import suppress
from typing import Final

from refloat.common import aio
from refloat.plan.search import Measures
from refloat.protocol.events import Facts
from refloat.protocol.internal import NodeMeasured
from refloat_executor.attempts.backend import Execution
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.failures import facts
from refloat_executor.metrics.meter import Meter

_POLL_INTERVAL: Final = 0.25
"""Seconds between two reads of a running trial's metrics."""


class MetricsReporter:
    def __init__(self, attempt: AttemptContext, meter: Meter, execution: Execution) -> None:
        self._attempt, self._meter, self._execution = attempt, meter, execution
        self._closing = asyncio.Event()
        self._reporting = (
            asyncio.create_task(self._report_while_running()) if meter.collector.live else None
        )

    async def finish(self) -> Measures:
        """Stop polling, read what is left, and return all that the attempt reported."""
        await self.close()
        try:
            await self._execution.measure(final=True)
        except Exception:  # What the last poll read must not pass for the final values.
            self._meter.note_gap()
        self._attempt.cacheable &= not self._meter.readings.has_gap
        return self._meter.finish(self._attempt.mask)

    def missing_objective(self, measures: Measures) -> Facts | None:
        """The failure to report if the objective is required, and was not found."""
        collector = self._meter.collector
        if not collector.required or (name := collector.names[0]) in measures.metrics:
            return None
        if measures.has_diverged:
            message = f"{name} was reported as NaN or as infinite"
            return facts("collect", "MetricNotFinite", message, log_tail=measures.last_lines)
        if measures.has_gap:
            message = f"a part of {collector.path or 'the log'} was lost before it could be read"
            return facts("collect", "MetricsLost", message)
        message = f"found no value for {name}: looked for {collector.describe(name)}"
        if name in self._meter.readings.certain:
            message = f"{name} was reported, but not as one number"
        return facts("collect", "MetricMissing", message, log_tail=measures.last_lines)

    async def close(self) -> None:
        """Stop polling. A running read gets 10 s to finish, as its thread cannot be cancelled."""
        self._closing.set()
        if self._reporting:
            await asyncio.wait([self._reporting], timeout=10)
            await aio.cancel_and_wait(self._reporting)

    async def _report_while_running(self) -> None:
        sent = 0
        while not self._closing.is_set():
            # A pod's file is read with an `exec` call, so it is polled less often.
            is_in_pod_file = self._meter.collector.path and self._attempt.launched
            await aio.wait_for_event(self._closing, _POLL_INTERVAL * (8 if is_in_pod_file else 1))
            if self._attempt.started_at and not self._attempt.finished_at:
                with suppress(Exception):  # The next poll continues from the same offset.
                    await self._execution.measure(final=False)
                if values := self._meter.curve[sent:]:
                    await self._attempt.report(
                        NodeMeasured(**self._attempt.about, offset=sent, values=values)
                    )
                    sent += len(values)
