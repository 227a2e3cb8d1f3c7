"""The triggers service on the bus."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Final

import structlog
from nats.aio.msg import Msg
from pydantic import ValidationError
from pydantic_core import to_json

from refloat.bus import audit_trail
from refloat.bus.catalog_copy import CatalogCopy
from refloat.bus.connection import BUS_ERRORS, Malformed, read_json, retry_bus_call
from refloat.bus.discovery import Replica
from refloat.bus.publisher import SequenceConflict
from refloat.client.bus_errors import translating_errors
from refloat.client.bus_reader import BusReader
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import utc_now
from refloat.common.problems import describe_errors, quote, suggest
from refloat.config.operator_file import OperatorFile
from refloat.config.settings import Settings
from refloat.plan.triggers import NotifyRule
from refloat.protocol.audit_trail import Action, AuditEntry
from refloat.protocol.commands import check_entries, check_params_size
from refloat.protocol.pipelines import (
    REQUESTS,
    BackfillRequest,
    PipelineRequest,
    RequestRefused,
    StoredPipeline,
)
from refloat.service.base import Service
from refloat_triggers.clock import Clock
from refloat_triggers.delivering import Deliverer
from refloat_triggers.deploying import Deployer
from refloat_triggers.firing import Firer
from refloat_triggers.messages import MessageTriggers
from refloat_triggers.new_files import NewFiles
from refloat_triggers.notifier import Notifier
from refloat_triggers.stuck_runs import StuckRuns

_ACTIONS: Final[dict[str, Action]] = {
    "deploy": "deployed",
    "backfill": "backfilled",
    "pause": "paused",
    "unpause": "unpaused",
    "undeploy": "undeployed",
}
"""The audit trail's word for each verb. A verb is also the name of the `Deployer`'s method."""

log = structlog.get_logger()


class Triggers(Service):
    """Without `fires` it only answers requests, for a command that ends too soon to run any."""

    name = "triggers"

    def __init__(self, settings: Settings, *, fires: bool = True) -> None:
        super().__init__(settings)
        self._fires, self._config = fires, OperatorFile(settings)
        self._answering: set[asyncio.Task[None]] = set()

    def describe(self) -> Replica:
        return (
            super()
            .describe()
            .model_copy(update={"findings": list(self._deliverer.faults.values())})
        )

    async def started(self) -> None:
        bus, topology, settings = self.bus, self.topology, self.settings
        reader, self._known = BusReader(bus), CatalogCopy(bus)
        dashboard = settings.dashboard_url or f"http://127.0.0.1:{settings.http_port}"
        notifier = Notifier(bus, reader, lambda: self._config.current.notify, dashboard)
        firer = Firer(bus, self._config, notifier.on_failed_firing)
        self._deliverer = Deliverer(bus, notifier, settings.home)
        self._clock = Clock(self._known, firer, NewFiles().look)
        self._requests = await bus.nc.subscribe(topology.pipelines("*"), "triggers", self._receive)
        if not self._fires:
            return
        messages = MessageTriggers(bus, reader, self._known, firer)
        await self.start_consuming(topology.run_triggers, messages.on_ending)
        await self.start_consuming(topology.event_triggers, messages.on_event)
        await self.start_consuming(topology.ending_news, notifier.on_ending)
        await self.start_consuming(topology.approval_news, notifier.on_approval)
        await self.start_consuming(topology.notifications, self._deliverer.on_request)
        self.supervise("the clock of the triggers", self._clock.run)
        self.supervise(
            "the search for stuck runs", StuckRuns(bus, reader, notifier, self._every_rule).run
        )

    async def stopping(self) -> None:
        """Answer the requests in hand, which may be those of another command."""
        with suppress(*BUS_ERRORS):
            await self._requests.unsubscribe()
        if self._answering:
            await asyncio.wait(self._answering, timeout=10)

    def _every_rule(self) -> list[NotifyRule]:
        of_pipelines = [
            rule for entry in self._known.entries.values() for rule in entry.latest.notify
        ]
        return self._config.current.notify + of_pipelines

    async def _receive(self, message: Msg) -> None:
        self._answering.add(task := self.spawn(self._answer(message)))
        task.add_done_callback(self._answering.discard)

    async def _answer(self, message: Msg) -> None:
        answer: StoredPipeline | RequestRefused
        try:
            with translating_errors(self.bus):
                answer = await self._handle(message.subject.rpartition(".")[2], message.data)
            self._clock.woken.set()
        except Refused as error:
            answer = RequestRefused(code=error.code, message=error.message, problems=error.problems)
        except Malformed as error:
            answer = RequestRefused(code="invalid", message=str(error))
        except Unreachable as error:
            answer = RequestRefused(code="unreachable", message=str(error))
        except Exception as error:  # Its sender is waiting for an answer.
            log.exception("the triggers service failed on a request")
            answer = RequestRefused(
                code="internal", message=f"it failed: {error!r}. Report it as a bug."
            )
        if message.reply:
            with suppress(*BUS_ERRORS):
                await self.bus.nc.publish(message.reply, to_json(answer))

    async def _handle(self, verb: str, data: bytes) -> StoredPipeline:
        if verb not in REQUESTS:
            raise Malformed(
                f"{quote(verb)} is not a request. {suggest(verb, REQUESTS, 'requests')}"
            )
        if not isinstance(fields := await self.bus.fetch_stored(read_json(data)), dict):
            raise Malformed("a request is a JSON object")
        check_entries(fields)
        check_params_size(fields.get("params"))
        try:
            request = REQUESTS[verb].model_validate(fields)
        except ValidationError as error:
            raise Malformed(describe_errors(error)) from None
        config, backend = self._config.current, self.settings.backend
        deployer = Deployer(self.bus, self._known, config, request.project, backend)
        carry_out: Callable[[Any], Awaitable[StoredPipeline]] = getattr(deployer, verb)
        while True:
            with suppress(SequenceConflict):
                stored = await carry_out(request)
                break
        if stored.changed:
            await self._record(_ACTIONS[verb], request, stored)
        return stored

    async def _record(
        self, action: Action, request: PipelineRequest, stored: StoredPipeline
    ) -> None:
        detail = f"version {stored.version}"
        if isinstance(request, BackfillRequest):
            detail += f", from {request.start.isoformat()} to {request.end.isoformat()}"
        about = {"project": stored.project, "by": request.by, "name": stored.name, "detail": detail}
        entry = AuditEntry(time=utc_now(), action=action, kind="pipeline", **about)
        await retry_bus_call(partial(audit_trail.record, self.bus, entry, secrets.token_hex(8)))
