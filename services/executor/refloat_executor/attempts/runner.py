"""Runs one delivery of an attempt, from its claim to its ack.

The steps are: claim the attempt, look in the cache, prepare the inputs, let the back end run it,
report the outcome, mark the claim as done, and ack the message.

The message stays unacked until the outcome has been reported. So if the executor dies, JetStream
redelivers it, and the next executor finds the claim and adopts whatever was launched.
"""

import asyncio
import random
from contextlib import ExitStack, suppress
from typing import Any, Literal, TypeAlias

import structlog
from nats.aio.msg import Msg
from nats.errors import ConnectionClosedError

from refloat.bus.claims import Claim
from refloat.bus.connection import BUS_ERRORS, Malformed, nak, retry_bus_call
from refloat.common import aio
from refloat.common.model import Json
from refloat.protocol.events import Facts, NodeFailed, NodeSucceeded, Stage
from refloat_executor.attempts import cache
from refloat_executor.attempts.backend import Backend
from refloat_executor.attempts.checkpoints import clear_checkpoints
from refloat_executor.attempts.claims import ClaimManager, ClaimResult
from refloat_executor.attempts.conclusion import conclude
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.attempts.folders import locked_folder
from refloat_executor.attempts.inputs import prepare_inputs
from refloat_executor.attempts.leaks import find_leak
from refloat_executor.attempts.measuring import MetricsReporter
from refloat_executor.attempts.outcome import build_end_event
from refloat_executor.attempts.remotes import fetch_inputs
from refloat_executor.failures import Blocked, ClaimLost, Failed, facts
from refloat_executor.storage import health

AbortReason: TypeAlias = Literal["stop", "interrupt", "leave", "claim_lost"]
"""Why a runner must give up its attempt early.

- stop: the scheduler has asked for it. The attempt fails as `Stopped`.
- interrupt: the executor is shutting down. The attempt fails as `Interrupted`.
- leave: the executor is shutting down, and leaves the work running for another to adopt.
- claim_lost: another executor has taken the claim. This one reports nothing.
"""

log = structlog.get_logger()


class AttemptRunner:
    """Drives one attempt. The service calls `run` once, and may call `abort` at any time."""

    def __init__(
        self, message: Msg, attempt: AttemptContext, backend: Backend, claim_manager: ClaimManager
    ) -> None:
        self.message, self.attempt = message, attempt
        self.claim: Claim | None = None
        """Set once this executor holds the claim."""
        self._backend, self._claim_manager = backend, claim_manager
        self._key = attempt.names.key
        self._metrics: MetricsReporter | None = None
        self._execution = backend.execution(attempt)
        self._folder_lock = ExitStack()
        self._abort: asyncio.Future[AbortReason] = asyncio.get_running_loop().create_future()

    def abort(self, reason: AbortReason) -> None:
        """Make `run` end early. Only the first reason counts."""
        if not self._abort.done():
            self._abort.set_result(reason)

    async def check_claim(self) -> None:
        """Read the claim again, to find a stop or a takeover that this executor has missed.

        That can happen while the executor is disconnected or paused.
        """
        if self.claim and (current := await self._claim_manager.claims.get(self._key)):
            if current.token != self.claim.token:
                self.abort("claim_lost")
            elif current.stop:
                self.abort("stop")

    async def run(self) -> None:
        """Handle the message. It is acked if the attempt is over, and nak'd if it is not."""
        acquired = await self._claim_manager.acquire(self._key)
        if acquired.action != "drop":
            self.attempt.executor.slots.count_turn(self.attempt.need.share)
        if acquired.action == "later":
            await nak(self.message, 1)
            return
        if acquired.action != "drop":
            self.claim = self.attempt.claim = acquired.claim
            self.attempt.scheduled_at = self.message.metadata.timestamp
            self.attempt.launched = acquired.action == "adopt" or acquired.claim.launched
            try:
                if not await self._run_and_report(acquired):
                    return
            finally:
                self._folder_lock.close()
                if self._metrics:
                    await self._metrics.close()
                await self._execution.close()
                await self.attempt.resumable_log.close()
            await retry_bus_call(lambda: self._claim_manager.claims.finish(self._key))
        with suppress(*BUS_ERRORS):
            await self.message.ack()

    async def _run_and_report(self, acquired: ClaimResult) -> bool:
        """Return True if the outcome was reported, and False if the message was nak'd."""
        attempt = self.attempt
        if attempt.launched and self._backend.outlives_executor:
            await attempt.resumable_log.restore()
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
        except ClaimLost:
            self.abort("claim_lost")
            await self._hand_over(acquired.claim)
            return False
        except Blocked as blocked:
            await self._park(acquired.claim, blocked)
            return False
        except Failed as failure:
            outcome = failure.facts
        except Malformed as error:  # The task's files are no longer on the bus.
            outcome = facts(self._stage, "DeadLetter", str(error))
        except OSError as error:
            outcome = facts(self._stage, "StorageError", str(error))
        except Exception as error:
            # When the connection closes for good, the executor exits and logs the reason itself.
            if not isinstance(error, ConnectionClosedError):
                log.exception("an attempt failed unexpectedly", attempt=attempt.names.label)
            outcome = facts(self._stage, "ExecutorError", repr(error))
        # The scheduler may start a replacement as soon as it has the report, so a task that is
        # still running is removed first. One that has ended is removed afterwards, so that the
        # report is not delayed.
        ended = attempt.finished_at is not None
        attempt.resumable_log.mark_unread_sources()
        outcome = await self._check_outcome(outcome)
        if not ended:
            await self._execution.remove()
        await attempt.resumable_log.stop_saving()
        end = await build_end_event(attempt, self._backend, outcome)
        await attempt.report(end, "outcome")
        reason = end.facts.reason if isinstance(end, NodeFailed) else "Succeeded"
        log.info("attempt ended", attempt=attempt.request.attempt, reason=reason)
        if ended:
            await self._execution.remove()
        await attempt.resumable_log.discard_snapshots()
        if isinstance(end, NodeSucceeded):
            await clear_checkpoints(attempt)
        await self._backend.remove_folder(attempt.folder)
        return True

    async def _check_outcome(self, outcome: dict[str, Json] | Facts) -> dict[str, Json] | Facts:
        """Take the final metrics, and fail a success that lacks its objective or leaks a secret."""
        attempt, failure = self.attempt, None
        if self._metrics and not attempt.cached_from:
            attempt.measures = await self._metrics.finish()
            if not isinstance(outcome, Facts):
                failure = self._metrics.missing_objective(attempt.measures)
        if isinstance(outcome, Facts):
            return outcome
        failure = failure or find_leak(outcome, attempt.mask, attempt.weak_credentials)
        if failure is None:
            return outcome
        attempt.extra_outputs = attempt.extra_outputs | outcome
        return failure

    async def _run_until_aborted(self, acquired: ClaimResult) -> dict[str, Json] | None:
        """The attempt's outputs, or None if it was aborted before its task ended."""
        if acquired.claim.stop:
            self.abort("stop")
        if self._abort.done() and self._abort.result() != "leave":
            return None
        # An earlier holder may have reported a wait, which this one must then report as over.
        if acquired.action != "run":
            self.attempt.waiting_for = facts("create", "Unknown")
        try:
            self.attempt.folder.mkdir(parents=True, exist_ok=True)
            self._folder_lock.enter_context(locked_folder(self.attempt.folder))
        except OSError:
            self._check_room()
            raise
        running = asyncio.create_task(self._produce_outputs(acquired))
        try:
            either: list[asyncio.Future[Any]] = [running, self._abort]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if running.done() or self.attempt.finished_at is not None:
                return await running
        finally:
            await aio.cancel_and_wait(running)
        return None

    def _check_room(self) -> None:
        """Raise Blocked on a full disk, where starting the attempt would only spend its budget."""
        if self.attempt.launched:
            return
        settings, store = self.attempt.executor.settings, self.attempt.executor.store
        for folder in filter(None, (settings.home, store.local_path(""))):
            if health.is_full(folder, settings):
                raise Blocked(facts("prepare", "AwaitingRoom", health.full_message(folder)))

    async def _produce_outputs(self, acquired: ClaimResult) -> dict[str, Json]:
        if self.attempt.refusal and acquired.action != "adopt":
            message, _, fix = self.attempt.refusal.partition(". ")
            raise Failed(facts("prepare", "NotAllowed", message, fix=fix))
        if acquired.action == "run" and self.attempt.request.use_cache:
            outputs = await cache.look_up(self.attempt, self._backend)
            if outputs is not None:
                return outputs
        if acquired.action != "adopt":
            await self.attempt.regain_slot()
        self._check_room()
        await cache.record_execution(self.attempt, self._backend)
        await fetch_inputs(self.attempt, self._backend)
        await prepare_inputs(self.attempt)
        if acquired.action == "adopt":
            # Nobody knows which versions of the inputs the first executor gave the task.
            self.attempt.dependencies = [
                each.model_copy(update={"digest": None}) for each in self.attempt.dependencies
            ]
        follow = self._execution.adopt if acquired.action == "adopt" else self._execution.run
        return await conclude(self.attempt, self._backend, follow())

    async def _park(self, claim: Claim, blocked: Blocked) -> None:
        """Give up the claim and the slot, and have the message redelivered after a delay."""
        launched, parks = self.attempt.launched, claim.parks + 1
        parked = await self._claim_manager.release(
            self._key, claim, state="parked", launched=launched, parks=parks
        )
        await self.attempt.report_waiting(blocked.facts)
        await self._backend.remove_folder(self.attempt.folder)
        # The delay grows with each park, up to about 5 s. The jitter spreads out attempts that were
        # blocked together. An attempt that was stopped meanwhile comes back at once, to be ended.
        delay = min(0.5 * parks, 5) * random.uniform(0.8, 1.2)
        await nak(self.message, 0 if parked and parked.stop else max(delay, blocked.retry_after))

    async def _hand_over(self, claim: Claim) -> None:
        """Leave the attempt to another executor, without reporting an outcome."""
        if not self._backend.outlives_executor:
            await self._execution.remove()
        elif self._abort.result() == "leave":
            await self.attempt.resumable_log.stop_saving()
            await self.attempt.resumable_log.save()
        await self._claim_manager.release(self._key, claim)
        await nak(self.message)

    @property
    def _stage(self) -> Stage:
        if self.attempt.finished_at:
            return "collect"
        return "run" if self.attempt.started_at else "prepare"
