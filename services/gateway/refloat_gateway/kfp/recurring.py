"""Keeps each of KFP's recurring runs as a stored pipeline of its own, with one trigger.

The recurring run's id is that pipeline's name, and it is disabled if that is paused. Its runs
inherit the pipeline's labels, which say what they belong to. Its record has only what the catalog
lacks, and counts only while the pipeline is deployed.
"""

import asyncio
import re
from contextlib import suppress
from datetime import datetime

from refloat.client.unattended import build_request
from refloat.common.errors import Refused
from refloat.common.model import Json, utc_now
from refloat.common.problems import quote
from refloat.plan.triggers import PIPELINE_NAME_PATTERN
from refloat.protocol.catalog import Entry
from refloat.protocol.pipelines import DeployRequest
from refloat_gateway.context import Context
from refloat_gateway.kfp import packages
from refloat_gateway.kfp.metadata import LABELS, MetadataStore
from refloat_gateway.kfp.schedules import Schedule
from refloat_gateway.kfp.uploaded import Record, Uploads


class Recurring:
    """Its methods raise Refused."""

    def __init__(self, context: Context) -> None:
        self._context, self._store = context, MetadataStore(context)
        self._catalog, self._uploads = context.transport.catalog, Uploads(context)

    async def all(self, **wanted: str) -> list[tuple[Record, Entry]]:
        """Those whose records have the `wanted` values."""
        found = []
        for record in (await self._store.all("recurring")).values():
            if wanted.items() <= record.items():
                entry, _ = await self._catalog.find(record["recurring_run_id"])
                found += [(record, entry)] if entry and not entry.deleted else []
        return found

    async def get(self, name: str) -> tuple[Record, Entry]:
        is_name = re.fullmatch(PIPELINE_NAME_PATTERN, name)
        record = await self._store.get(_key(name)) if is_name else {}
        entry, _ = await self._catalog.find(name)
        if not record or entry is None or entry.deleted:
            raise Refused("not_found", f"there is no recurring run {quote(name)}.")
        return record, entry

    async def add(
        self,
        fields: Record,
        pipeline: Json,
        version: Record | None,
        params: Record,
        *,
        paused: bool,
    ) -> None:
        """Its runs are of the uploaded `version`, or else of the spec `pipeline`."""
        key, now = _key(fields["recurring_run_id"]), utc_now()
        # The record comes first, so that no schedule ever fires which KFP's client cannot see.
        record = await self._store.create(key, fields | {"created_at": now, "updated_at": now})
        try:
            await self._deploy(record, pipeline, version, params, paused=paused)
        except Refused:
            await self._store.remove(key)
            raise
        await self._bring_up_to_date(record)

    async def enable(self, name: str) -> None:
        await self._bring_up_to_date((await self.get(name))[0])
        await self._context.change_pipeline("unpause", name)
        await self._store.change(_key(name), updated_at=utc_now(), error=None)

    async def disable(self, name: str, **fields: Json) -> None:
        await self.get(name)
        await self._context.change_pipeline("pause", name)
        await self._store.change(_key(name), updated_at=utc_now(), **fields)

    async def remove(self, name: str) -> None:
        await self.get(name)
        await self._context.change_pipeline("undeploy", name)
        await self._store.remove(_key(name))
        entry, _ = await self._catalog.find(name)
        if entry and not entry.deleted:  # An upload has deployed it again meanwhile.
            await self._context.change_pipeline("undeploy", name)

    async def follow(self, pipeline_id: str) -> None:
        """Give the pipeline's latest version to the recurring runs that named no version.

        One that cannot run it is disabled with the reason, and so never runs an older one.
        """
        for record, _ in await self.all(pipeline_id=pipeline_id, pipeline_version_id=""):
            try:
                await self._bring_up_to_date(record)
            except Refused as error:
                problems = (f"{each.path}: {each.message}." for each in error.problems[:10])
                why = " ".join([f"it cannot run the latest version: {error.message}", *problems])
                with suppress(Refused):  # It has been deleted meanwhile.
                    await self.disable(
                        record["recurring_run_id"], error={"code": 9, "message": why}
                    )

    async def _bring_up_to_date(self, record: Record) -> None:
        """It looks again after each deploy, since another upload may have overtaken this one."""
        name = record["recurring_run_id"]
        while record["pipeline_id"] and not record["pipeline_version_id"]:
            latest = await self._uploads.version(
                await self._uploads.pipeline(record["pipeline_id"])
            )
            stored = await self._catalog.submission(f"{name}@latest")
            if stored.labels.get(LABELS["pipeline_version_id"]) == latest["pipeline_version_id"]:
                return
            await self._deploy(record, None, latest, stored.params, paused=None)
            if not await self._store.get(_key(name)):  # It has been deleted meanwhile.
                await self._context.change_pipeline("undeploy", name)
                return

    async def _deploy(
        self,
        record: Record,
        spec: Json,
        version: Record | None,
        params: Record,
        *,
        paused: bool | None,
    ) -> None:
        trigger = Schedule.model_validate(record["trigger"]).as_trigger(
            datetime.fromisoformat(record["created_at"]),
            record["max_concurrency"],
            catches_up=not record["no_catchup"],
        )
        if version:
            spec = await asyncio.to_thread(packages.spec_of, await self._uploads.source(version))
        ids = record | ({"pipeline_version_id": version["pipeline_version_id"]} if version else {})
        request = build_request(
            DeployRequest,
            name=record["recurring_run_id"],
            source=await asyncio.to_thread(packages.source_of, spec, root=record["pipeline_root"]),
            params=params,
            backend=self._context.settings.chosen_backend,
            labels={label: ids[field] for field, label in LABELS.items() if ids[field]},
            triggers=[trigger],
            paused=paused,
        )
        await self._context.transport.change("deploy", request)


def _key(name: str) -> str:
    return f"recurring.{name}"
