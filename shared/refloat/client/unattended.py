"""The part of `Client` that is about running unattended: stored pipelines, events and approvals."""

import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_json

from refloat.client import flyte_sources, preparing
from refloat.client.preparing import Pipeline
from refloat.client.templates import TemplatePaths
from refloat.client.transport import Transport
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import describe_errors
from refloat.config.settings import Settings
from refloat.plan.model import BackendName
from refloat.protocol.catalog import with_params
from refloat.protocol.commands import build_command
from refloat.protocol.events import ApprovalAnswered, RunSubmitted
from refloat.protocol.pipelines import (
    BackfillRequest,
    DeployRequest,
    PipelineRequest,
    StoredPipeline,
)

R = TypeVar("R", bound=PipelineRequest)


class Unattended:
    _transport: Transport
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
        loaded = await preparing.load(self._transport, pipeline, params, templates)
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
        paths, _ = await preparing.upload(
            self._transport, self._settings, submission, loaded, values
        )
        submission.params |= paths
        is_local, folder = (
            self._settings.is_embedded,
            Path(loaded.file or "./_").absolute().parent,
        )
        request = build_request(
            DeployRequest,
            **{
                n: getattr(submission, n)
                for n in DeployRequest.model_fields.keys()
                & RunSubmitted.model_fields.keys() - {"type", "run_id", "project", "by"}
            },
            name=name or (loaded.name if loaded.stored else ""),
            file_name=loaded.name if loaded.file else "",
            folder=str(folder) if is_local and not loaded.stored else None,
            stored_version=loaded.version,
            cron=cron,
            timezone=timezone,
            by=by or "",
        )
        return await self._transport.change("deploy", request)

    async def pipelines(self) -> list[StoredPipeline]:
        """The stored pipelines by name, each with only its last version and firing."""
        return await self._transport.pipelines()

    async def pipeline(self, name: str) -> StoredPipeline:
        """A stored pipeline, with its latest versions and firings."""
        return await self._transport.pipeline(name)

    async def pause(self, name: str) -> StoredPipeline:
        """Stop a pipeline's triggers and backfills. The runs that are under way go on."""
        return await self._transport.change("pause", build_request(PipelineRequest, name=name))

    async def unpause(self, name: str) -> StoredPipeline:
        """Start its triggers again. The times that passed meanwhile are not run."""
        return await self._transport.change("unpause", build_request(PipelineRequest, name=name))

    async def backfill(
        self, name: str, start: datetime | str, end: datetime | str
    ) -> StoredPipeline:
        """Run each scheduled time from `start` to `end`, unless this version has done it."""
        request = build_request(BackfillRequest, name=name, start=start, end=end)
        return await self._transport.change("backfill", request)

    async def undeploy(self, name: str) -> StoredPipeline:
        """Remove a stored pipeline with all its versions. Its runs stay."""
        return await self._transport.change("undeploy", build_request(PipelineRequest, name=name))

    async def publish(self, name: str, data: Json = None, *, event_id: str | None = None) -> None:
        """Publish an event for the triggers that wait for it. One with the same id counts once."""
        await self._transport.publish(name, data, event_id, os.environ.get("REFLOAT_RUN_ID"))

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
        """Approve a node that waits for that. Only a trusted caller can name another, in `by`."""
        fields = {"params": dict(params or {}), "comment": comment, "if_epoch": if_epoch}
        await self._answer(run_id=run_id, node_id=node_id, approved=True, by=by or "", **fields)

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
        await self._answer(run_id=run_id, node_id=node_id, approved=False, by=by or "", **fields)

    async def _answer(self, **fields: Any) -> None:
        await self._transport.send(build_command(ApprovalAnswered, **fields))


def build_request(kind: type[R], /, **fields: Any) -> R:
    """Raises Refused, naming the fields that are wrong."""
    try:
        to_json(request := kind.model_validate(fields))
    except ValidationError as error:
        raise Refused("invalid", describe_errors(error)) from None
    except PydanticSerializationError:
        raise Refused("invalid", "a value is not valid Unicode text.") from None
    return request
