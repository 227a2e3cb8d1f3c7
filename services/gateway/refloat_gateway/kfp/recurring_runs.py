"""KFP's routes for recurring runs."""

import asyncio
from datetime import datetime
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import Field

from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import quote
from refloat.protocol.catalog import Entry
from refloat_gateway.auth.roles import needs
from refloat_gateway.context import Ctx
from refloat_gateway.idempotency import Once
from refloat_gateway.kfp import packages
from refloat_gateway.kfp.listing import Listing
from refloat_gateway.kfp.metadata import with_reference
from refloat_gateway.kfp.recurring import Recurring
from refloat_gateway.kfp.run_requests import RunRequest
from refloat_gateway.kfp.schedules import Schedule
from refloat_gateway.kfp.uploaded import Record

router = APIRouter(prefix="/recurringruns")


class NewRecurringRun(RunRequest):
    trigger: Schedule
    mode: Literal["MODE_UNSPECIFIED", "ENABLE", "DISABLE"] = "MODE_UNSPECIFIED"
    max_concurrency: int = Field(default=1, ge=1, le=10)
    no_catchup: bool = False


@router.post("")
@needs("runner")
async def create_recurring_run(
    context: Ctx, once: Once, body: NewRecurringRun, namespace: str = ""
) -> Json:
    name = once.new_run_id(body.display_name)

    async def create() -> None:
        await body.check(context, "", namespace)
        version, named = await body.version(context), body.pipeline_version_reference
        is_pinned = named and (named.pipeline_version_id or named.pipeline_version_name)
        fields = body.record() | {
            **body.model_dump(mode="json", include={"trigger", "max_concurrency", "no_catchup"}),
            "recurring_run_id": name,
            "pipeline_id": version["pipeline_id"] if version else "",
            "pipeline_version_id": version["pipeline_version_id"] if version and is_pinned else "",
            "pipeline_root": body.runtime_config.pipeline_root,
        }
        params, is_off = body.runtime_config.parameters, body.mode != "ENABLE"
        await Recurring(context).add(fields, body.pipeline_spec, version, params, paused=is_off)

    await once.make(create)
    return await get_recurring_run(context, name)


@router.get("")
@needs("viewer")
async def list_recurring_runs(context: Ctx, listing: Annotated[Listing, Query()]) -> Json:
    found = await Recurring(context).all()
    shown = (_shown(record, entry, entry.latest.params) for record, entry in found)
    # This is the one key that KFP writes in camel case.
    return listing.page("recurringRuns", listing.narrowed(shown))


@router.get("/{name}")
@needs("viewer")
async def get_recurring_run(context: Ctx, name: str) -> Json:
    record, entry = await Recurring(context).get(name)
    stored = await context.transport.catalog.submission(entry.reference)
    shown = _shown(record, entry, stored.params)
    if not record["pipeline_id"]:
        shown["pipeline_spec"] = await asyncio.to_thread(packages.spec_of, stored.source)
    return shown


@router.post("/{name}:enable")
@needs("runner")
async def enable_recurring_run(context: Ctx, once: Once, name: str) -> Json:
    await once.make(partial(Recurring(context).enable, name))
    return {}


@router.post("/{name}:disable")
@needs("runner")
async def disable_recurring_run(context: Ctx, once: Once, name: str) -> Json:
    await once.make(partial(Recurring(context).disable, name))
    return {}


@router.delete("/{name}")
@needs("runner")
async def delete_recurring_run(
    context: Ctx, once: Once, name: str, propagation_policy: str = ""
) -> Json:
    if propagation_policy not in ("", "DELETE_PROPAGATION_POLICY_UNSPECIFIED", "ORPHAN"):
        message = f"propagation_policy: {quote(propagation_policy)} is not supported."
        raise Refused("invalid", f"{message} Use ORPHAN, and terminate or delete the runs.")
    await once.make(partial(Recurring(context).remove, name))
    return {}


def _shown(record: Record, entry: Entry, params: Record) -> Record:
    shown = with_reference(record) | {
        "mode": "DISABLE" if entry.paused else "ENABLE",
        "status": "DISABLED" if entry.paused else "ENABLED",
        **{name: datetime.fromisoformat(record[name]) for name in ("created_at", "updated_at")},
    }
    shown["runtime_config"] = {"parameters": params, "pipeline_root": shown.pop("pipeline_root")}
    return shown
