"""The part of `Client` that is about running unattended: stored pipelines, events and approvals."""

import getpass
import os
import re
import uuid
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Final, TypeVar

from nats.errors import NoRespondersError
from pydantic import ValidationError
from pydantic_core import to_json

from refloat.bus.catalog import Catalog
from refloat.bus.connection import Bus, read_json
from refloat.bus.discovery import not_running_message
from refloat.bus.pipeline_status import every_pipeline, status_of
from refloat.client import flyte_sources, preparing
from refloat.client.bus_errors import call_bus, translating_errors
from refloat.client.preparing import Pipeline
from refloat.client.sending import send_command
from refloat.client.templates import TemplatePaths
from refloat.common import limits
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import Json
from refloat.common.problems import Invalid, describe_errors, quote
from refloat.common.values import check_json
from refloat.config.settings import Settings
from refloat.plan.model import BackendName
from refloat.plan.triggers import EVENT_NAME_PATTERN
from refloat.protocol.catalog import with_params
from refloat.protocol.commands import build_command
from refloat.protocol.events import ApprovalAnswered, RunSubmitted
from refloat.protocol.pipelines import (
    EVENT_BYTES,
    RUN_HEADER,
    BackfillRequest,
    DeployRequest,
    PipelineRequest,
    RequestRefused,
    StoredPipeline,
)

R = TypeVar("R", bound=PipelineRequest)

_TIMEOUT: Final = 180
"""A deploy may compile a large codebase, and list a large bucket."""


class Unattended:
    _bus: Bus
    _settings: Settings

    async def deploy(
        self,
        pipeline: Pipeline,
        params: Mapping[str, Json] | None = None,
        *,
        name: str | None = None,
        cron: str | None = None,
        timezone: str | None = None,
        backend: BackendName | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
        by: str | None = None,
        templates: TemplatePaths | None = None,
    ) -> StoredPipeline:
        """Store a version of a pipeline, unless it is the latest already, and start its triggers.

        `params`, `labels` and `priority` are for each of its runs. `cron` gives a schedule to a
        pipeline that has none. If it does not compile, this raises Refused with the `problems`.
        """
        loaded = await preparing.load(self._bus, pipeline, params, templates)
        flyte_sources.refuse_moving_times(params or {}, loaded.source)
        values, _ = preparing.with_given(loaded, params or {})
        stored = loaded.stored or RunSubmitted()
        submission = build_command(
            RunSubmitted,
            run_id="deploy",
            params=with_params(stored, preparing.paths_as_text(values))
            if loaded.stored
            else preparing.paths_as_text(values),
            **preparing.code_of(loaded),
            backend=backend or stored.backend or self._settings.chosen_backend,
            labels=stored.labels | dict(labels or {}),
            priority=stored.priority if priority is None else priority,
        )
        paths, _ = await preparing.upload(self._bus, self._settings, submission, loaded, values)
        submission.params |= paths
        is_local, folder = (
            self._settings.nats_url is None,
            Path(loaded.file or "./_").absolute().parent,
        )
        request = build_request(
            DeployRequest,
            **{
                n: getattr(submission, n)
                for n in DeployRequest.model_fields.keys()
                & RunSubmitted.model_fields.keys() - {"type", "run_id"}
            },
            name=name or (loaded.name if loaded.stored else ""),
            file_name=loaded.name if loaded.file else "",
            folder=str(folder) if is_local and not loaded.stored else None,
            stored_version=loaded.version,
            cron=cron,
            timezone=timezone,
            by=by or _user(),
        )
        return await ask(self._bus, "deploy", request)

    async def pipelines(self) -> list[StoredPipeline]:
        """The stored pipelines by name, each with only its last version and firing."""
        return await call_bus(self._bus, lambda: every_pipeline(self._bus))

    async def pipeline(self, name: str) -> StoredPipeline:
        """A stored pipeline, with its latest versions and firings."""

        async def read() -> StoredPipeline:
            return await status_of(self._bus, (await Catalog(self._bus).entry(name))[0])

        return await call_bus(self._bus, read)

    async def pause(self, name: str) -> StoredPipeline:
        """Stop a pipeline's triggers and backfills. The runs that are under way go on."""
        return await ask(self._bus, "pause", build_request(PipelineRequest, name=name))

    async def unpause(self, name: str) -> StoredPipeline:
        """Start its triggers again. The times that passed meanwhile are not run."""
        return await ask(self._bus, "unpause", build_request(PipelineRequest, name=name))

    async def backfill(
        self, name: str, start: datetime | str, end: datetime | str
    ) -> StoredPipeline:
        """Run each scheduled time from `start` to `end`, unless this version has done it."""
        request = build_request(BackfillRequest, name=name, start=start, end=end)
        return await ask(self._bus, "backfill", request)

    async def undeploy(self, name: str) -> StoredPipeline:
        """Remove a stored pipeline with all its versions. Its runs stay."""
        return await ask(self._bus, "undeploy", build_request(PipelineRequest, name=name))

    async def publish(self, name: str, data: Json = None, *, event_id: str | None = None) -> None:
        """Publish an event for the triggers that wait for it. One with the same id counts once."""
        await publish_event(self._bus, name, data, event_id, os.environ.get("REFLOAT_RUN_ID"))

    async def approve(
        self,
        run_id: str,
        node_id: str,
        params: Mapping[str, Json] | None = None,
        *,
        by: str | None = None,
        comment: str = "",
        if_epoch: int | None = None,
    ) -> None:
        """Approve a node that waits for that. By default `by` is the user of this process."""
        fields = {"params": dict(params or {}), "comment": comment, "if_epoch": if_epoch}
        await self._answer(
            run_id=run_id, node_id=node_id, approved=True, by=by or _user(), **fields
        )

    async def reject(
        self,
        run_id: str,
        node_id: str,
        *,
        by: str | None = None,
        comment: str = "",
        if_epoch: int | None = None,
    ) -> None:
        """Reject a node that waits for approval, which fails it."""
        fields = {"comment": comment, "if_epoch": if_epoch}
        await self._answer(
            run_id=run_id, node_id=node_id, approved=False, by=by or _user(), **fields
        )

    async def _answer(self, **fields: Any) -> None:
        await send_command(self._bus, build_command(ApprovalAnswered, **fields))


def build_request(kind: type[R], /, **fields: Any) -> R:
    """Raises Refused, naming the fields that are wrong."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise Refused("invalid", describe_errors(error)) from None


async def ask(bus: Bus, verb: str, request: PipelineRequest) -> StoredPipeline:
    """Have the triggers service carry out a request. Each is safe to repeat."""
    with translating_errors(bus):
        async with bus.blobs.for_check() as check_id:
            data = await bus.encode(request.model_copy(update={"run_id": check_id}), share=False)
            try:
                reply = await bus.nc.request(bus.topology.pipelines(verb), data, _TIMEOUT)
            except NoRespondersError:
                raise Unreachable(not_running_message("triggers")) from None
    if "code" not in (fields := read_json(reply.data)):
        return StoredPipeline.model_validate(fields)
    refused = RequestRefused.model_validate(fields)
    if refused.code == "unreachable":
        raise Unreachable(refused.message)
    raise Refused(refused.code, refused.message, refused.problems)


async def publish_event(
    bus: Bus, name: str, data: Json, event_id: str | None, run_id: str | None
) -> None:
    """`run_id` is that of the run whose task publishes it."""
    if not re.fullmatch(EVENT_NAME_PATTERN, name):
        fix = "Use words of letters, digits, _ and -, with dots between them."
        raise Refused("invalid", f"{quote(name)} is not an event's name. {fix}")
    for each in filter(None, (event_id, run_id)):
        if not re.fullmatch(r"[!-~]{1,200}", each):
            fix = "Use up to 200 ASCII characters, without spaces."
            raise Refused("invalid", f"{quote(each)} is not an id. {fix}")
    try:
        payload = to_json(check_json({} if data is None else data))
    except Invalid as error:
        raise Refused("invalid", f"data: {error.message}. {error.fix}") from None
    if len(payload) > EVENT_BYTES:
        fix = "Send the URI of large data."
        raise Refused("invalid", f"an event may have {EVENT_BYTES // limits.KIB} KiB. {fix}")
    # The stream drops a repeat of an id whatever its subject, so the id has the name in it.
    headers = {"Nats-Msg-Id": f"{name}:{event_id or uuid.uuid4().hex}"}
    headers |= {RUN_HEADER: run_id} if run_id else {}
    await call_bus(bus, lambda: bus.js.publish(bus.topology.event(name), payload, headers=headers))


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user need not have a name.
        return f"user {os.getuid()}"
