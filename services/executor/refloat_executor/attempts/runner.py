"""One delivery of an attempt, from its claim to its ack.

The message stays unacked until the outcome has been reported. So if the executor dies, the attempt
is delivered again, and whoever gets it finds the claim and adopts what is there.
"""

import asyncio
import random
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import structlog
from nats.aio.msg import Msg
from nats.errors import ConnectionClosedError

from refloat.bus.claims import Claim
from refloat.bus.connection import BUS_ERRORS, nak, retry_bus_call
from refloat.common import aio
from refloat.common.model import Json
from refloat.protocol.events import Facts, NodeFailed, NodeSucceeded, Stage
from refloat_executor.attempts import cache
from refloat_executor.attempts.backend import Backend
from refloat_executor.attempts.checkpoints import clear_checkpoints
from refloat_executor.attempts.claims import ClaimManager, ClaimResult
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.attempts.inputs import prepare_inputs
from refloat_executor.attempts.leaks import leak_in
from refloat_executor.attempts.measuring import MetricsReporter
from refloat_executor.attempts.outcome import build_end_event
from refloat_executor.failures import Blocked, Failed, facts

AbortReason: TypeAlias = Literal["stop", "interrupt", "leave", "claim_lost"]
"""Stop it for the scheduler, or for a shutdown; leave it to be adopted; or it is another's."""

log = structlog.get_logger()


class AttemptRunner:
    def __init__(
        self, message: Msg, attempt: AttemptContext, backend: Backend, claim_manager: ClaimManager
    ) -> None:
        self.message, self.attempt = message, attempt
        self.claim: Claim | None = None
        self._backend, self._claim_manager = backend, claim_manager
        self._key = attempt.names.key
        self._metrics: MetricsReporter | None = None
        self._execution = backend.execution(attempt)
        self._abort: asyncio.Future[AbortReason] = asyncio.get_running_loop().create_future()

    def order(self, reason: AbortReason) -> None:
        if not self._abort.done():
            self._abort.set_result(reason)

    async def check_claim(self) -> None:
        """Look for what may have been missed while this executor was cut off or paused."""
        if self.claim and (current := await self._claim_manager.claims.get(self._key)):
            if current.token != self.claim.token:
                self.order("claim_lost")
            elif current.stop:
                self.order("stop")

    async def run(self) -> None:
        acquired = await self._claim_manager.acquire(self._key)
        if acquired.action == "later":
            await nak(self.message, 1)
            return
        if acquired.action != "drop":
            self.claim = acquired.claim
            self.attempt.scheduled_at = self.message.metadata.timestamp
            self.attempt.launched = acquired.action == "adopt" or acquired.claim.launched
            try:
                if not await self._run_and_report(acquired):
                    return
            finally:
                if self._metrics:
                    await self._metrics.close()
                await self._execution.close()
            await retry_bus_call(lambda: self._claim_manager.claims.finish(self._key))
        with suppress(*BUS_ERRORS):
            await self.message.ack()

    async def _run_and_report(self, acquired: ClaimResult) -> bool:
        """True if the attempt has ended and its outcome is reported."""
        attempt = self.attempt
        if attempt.meter:
            self._metrics = MetricsReporter(attempt, attempt.meter, self._execution)
        outcome: dict[str, Json] | Facts
        try:
            if (result := await self._run_until_aborted(acquired)) is not None:
                outcome = result
            elif self._abort.result() in ("leave", "claim_lost"):
                await self._hand_over(acquired.claim)
                return False
            else:
                reason = "Interrupted" if self._abort.result() == "interrupt" else "Stopped"
                outcome = facts(self._stage, reason)
        except Blocked as blocked:
            await self._park(acquired.claim, blocked)
            return False
        except Failed as failure:
            outcome = failure.facts
        except OSError as error:
            outcome = facts(self._stage, "StorageError", str(error))
        except Exception as error:
            if not isinstance(error, ConnectionClosedError):  # The executor exits, and says why.
                log.exception("an attempt failed unexpectedly", attempt=attempt.names.label)
            outcome = facts(self._stage, "ExecutorError", repr(error))
        # A replacement may follow the report at once, so by then the task must have ended.
        ended = attempt.finished_at is not None
        outcome = await self._check_outcome(outcome)
        if not ended:
            await self._execution.remove()
        end = await build_end_event(attempt, self._backend, outcome)
        await attempt.report(end, "outcome")
        reason = end.facts.reason if isinstance(end, NodeFailed) else "Succeeded"
        log.info("attempt ended", attempt=attempt.request.attempt, reason=reason)
        if ended:
            await self._execution.remove()
        if isinstance(end, NodeSucceeded):
            await clear_checkpoints(attempt)
        await self._backend.discard(attempt.folder)
        return True

    async def _check_outcome(self, outcome: dict[str, Json] | Facts) -> dict[str, Json] | Facts:
        attempt, failure = self.attempt, None
        if self._metrics and not attempt.cached_from:
            attempt.measures = await self._metrics.finish()
            if not isinstance(outcome, Facts):
                failure = self._metrics.missing_objective(attempt.measures)
        if isinstance(outcome, Facts):
            return outcome
        failure = failure or leak_in(outcome, attempt.mask, attempt.weak_credentials)
        if failure is None:
            return outcome
        attempt.salvaged = attempt.salvaged | outcome
        return failure

    async def _run_until_aborted(self, acquired: ClaimResult) -> dict[str, Json] | None:
        """The attempt's outputs, or None if an order came first."""
        if acquired.claim.stop:
            self.order("stop")
        if self._abort.done() and self._abort.result() != "leave":
            return None
        if acquired.action != "run":  # An earlier holder may have said that it is waiting.
            self.attempt.waiting_for = facts("create", "Unknown")
        self.attempt.folder.mkdir(parents=True, exist_ok=True)
        running = asyncio.create_task(self._produce_outputs(acquired))
        try:
            either: list[asyncio.Future[Any]] = [running, self._abort]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if running.done() or self.attempt.finished_at is not None:
                return await running
        finally:
            await aio.cancel_and_wait(running)
        return None

    async def _produce_outputs(self, acquired: ClaimResult) -> dict[str, Json]:
        if acquired.action == "run" and self.attempt.request.use_cache:
            outputs = await cache.look_up(self.attempt, self._backend)
            if outputs is not None:
                return outputs
        await cache.record_execution(self.attempt, self._backend)
        await prepare_inputs(self.attempt)
        if acquired.action == "adopt":  # Which versions the first executor gave it is not known.
            self.attempt.dependencies = [
                each.model_copy(update={"digest": None}) for each in self.attempt.dependencies
            ]
            return await self._execution.adopt()
        return await self._execution.run()

    async def _park(self, claim: Claim, blocked: Blocked) -> None:
        launched = self.attempt.launched
        parked = await self._claim_manager.release(
            self._key, claim, state="parked", launched=launched
        )
        await self.attempt.wait(blocked.facts)
        await self._backend.discard(self.attempt.folder)
        delay = min(0.5 * self.message.metadata.num_delivered, 5) * random.uniform(0.8, 1.2)
        await nak(self.message, 0 if parked and parked.stop else max(delay, blocked.retry_after))

    async def _hand_over(self, claim: Claim) -> None:
        if not self._backend.outlives_executor:
            await self._execution.remove()
        await self._claim_manager.release(self._key, claim)
        await nak(self.message)

    @property
    def _stage(self) -> Stage:
        if self.attempt.finished_at:
            return "collect"
        return "run" if self.attempt.started_at else "prepare"
