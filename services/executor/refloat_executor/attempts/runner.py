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
from refloat_executor.attempts.measuring import Measuring
from refloat_executor.attempts.outcome import build_end_event
from refloat_executor.failures import Blocked, Failed, facts

Order: TypeAlias = Literal["stop", "interrupt", "leave", "forget"]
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
        self._measuring: Measuring | None = None
        self._execution = backend.execution(attempt)
        self._order: asyncio.Future[Order] = asyncio.get_running_loop().create_future()

    def order(self, order: Order) -> None:
        if not self._order.done():
            self._order.set_result(order)

    async def check_claim(self) -> None:
        """Look for what may have been missed while this executor was cut off or paused."""
        if self.claim and (current := await self._claim_manager.claims.get(self._key)):
            if current.token != self.claim.token:
                self.order("forget")
            elif current.stop:
                self.order("stop")

    async def run(self) -> None:
        grant = await self._claim_manager.acquire(self._key)
        if grant.action == "later":
            await nak(self.message, 1)
            return
        if grant.action != "drop":
            self.claim = grant.claim
            self.attempt.scheduled_at = self.message.metadata.timestamp
            self.attempt.launched = grant.action == "adopt" or grant.claim.launched
            try:
                if not await self._see_through(grant):
                    return
            finally:
                if self._measuring:
                    await self._measuring.close()
                await self._execution.close()
            await retry_bus_call(lambda: self._claim_manager.claims.finish(self._key))
        with suppress(*BUS_ERRORS):
            await self.message.ack()

    async def _see_through(self, grant: ClaimResult) -> bool:
        """True if the attempt has ended and its outcome is reported."""
        attempt = self.attempt
        self._measuring = (
            Measuring(attempt, attempt.meter, self._execution) if attempt.meter else None
        )
        outcome: dict[str, Json] | Facts
        try:
            if (result := await self._execute(grant)) is not None:
                outcome = result
            elif self._order.result() in ("leave", "forget"):
                await self._walk_away(grant.claim)
                return False
            else:
                reason = "Interrupted" if self._order.result() == "interrupt" else "Stopped"
                outcome = facts(self._stage, reason)
        except Blocked as blocked:
            await self._park(grant.claim, blocked)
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
        if self._measuring and not attempt.cached_from:
            attempt.measures = await self._measuring.finish()
            if not isinstance(outcome, Facts) and (
                complaint := self._measuring.complaint(attempt.measures)
            ):
                attempt.salvaged, outcome = attempt.salvaged | outcome, complaint
        if not isinstance(outcome, Facts) and (
            leak := leak_in(outcome, attempt.mask, attempt.innocent)
        ):
            attempt.salvaged, outcome = attempt.salvaged | outcome, leak
        if not ended:
            await self._execution.remove()
        await attempt.report(
            end := await build_end_event(attempt, self._backend, outcome), "outcome"
        )
        reason = end.facts.reason if isinstance(end, NodeFailed) else "Succeeded"
        log.info("attempt ended", attempt=attempt.request.attempt, reason=reason)
        if ended:
            await self._execution.remove()
        if isinstance(end, NodeSucceeded):
            await clear_checkpoints(attempt)
        await self._backend.discard(self.attempt.folder)
        return True

    async def _execute(self, grant: ClaimResult) -> dict[str, Json] | None:
        """The attempt's outputs, or None if an order came first."""
        if grant.claim.stop:
            self.order("stop")
        if self._order.done() and self._order.result() != "leave":
            return None
        if grant.action != "run":  # An earlier holder may have said that it is waiting.
            self.attempt.waiting_for = facts("create", "Unknown")
        self.attempt.folder.mkdir(parents=True, exist_ok=True)
        running = asyncio.create_task(self._work(grant))
        try:
            either: list[asyncio.Future[Any]] = [running, self._order]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if running.done() or self.attempt.finished_at is not None:
                return await running
        finally:
            await aio.cancel_and_wait(running)
        return None

    async def _work(self, grant: ClaimResult) -> dict[str, Json]:
        if grant.action == "run" and self.attempt.request.use_cache:
            outputs = await cache.look_up(self.attempt, self._backend)
            if outputs is not None:
                return outputs
        await cache.note_execution(self.attempt, self._backend)
        await prepare_inputs(self.attempt)
        if grant.action == "adopt":  # Which versions the first executor gave it is not known.
            self.attempt.dependencies = [
                each.model_copy(update={"digest": None}) for each in self.attempt.dependencies
            ]
        return await (self._execution.adopt() if grant.action == "adopt" else self._execution.run())

    async def _park(self, claim: Claim, blocked: Blocked) -> None:
        launched = self.attempt.launched
        parked = await self._claim_manager.let_go(
            self._key, claim, state="parked", launched=launched
        )
        await self.attempt.wait(blocked.facts)
        await self._backend.discard(self.attempt.folder)
        delay = min(0.5 * self.message.metadata.num_delivered, 5) * random.uniform(0.8, 1.2)
        await nak(self.message, 0 if parked and parked.stop else max(delay, blocked.retry_after))

    async def _walk_away(self, claim: Claim) -> None:
        if not self._backend.outlives_executor:
            await self._execution.remove()
        await self._claim_manager.let_go(self._key, claim)
        await nak(self.message)

    @property
    def _stage(self) -> Stage:
        if self.attempt.finished_at:
            return "collect"
        return "run" if self.attempt.started_at else "prepare"
