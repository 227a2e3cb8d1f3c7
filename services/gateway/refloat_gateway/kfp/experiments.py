"""Experiments, which are only names to group runs under."""

import re
import uuid
from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from refloat.common.errors import Refused
from refloat.common.model import Json, utc_now
from refloat.common.problems import quote
from refloat_gateway.context import Context, Ctx
from refloat_gateway.kfp.listing import Listing
from refloat_gateway.kfp.metadata import Notes

router = APIRouter(prefix="/experiments")


class NewExperiment(BaseModel):
    model_config = ConfigDict(extra="forbid")

    display_name: str = Field(min_length=1, max_length=1000)
    description: str = Field(default="", max_length=10_000)
    namespace: str = Field(default="", max_length=63)


@router.post("")
async def create_experiment(context: Ctx, body: NewExperiment) -> Json:
    # The id follows from the name, so two scripts that start at once make one experiment.
    own = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{body.namespace}/{body.display_name}"))
    note = dict(body) | {
        "experiment_id": own,
        "created_at": utc_now(),
        "storage_state": "AVAILABLE",
    }
    return await Notes(context.bus).create(f"experiment.{own}", note)


@router.get("")
async def list_experiments(context: Ctx, listing: Annotated[Listing, Query()]) -> Json:
    notes = (await Notes(context.bus).all("experiment")).values()
    found = [
        n | {"created_at": datetime.fromisoformat(n["created_at"])}
        for n in notes
        if n["namespace"] == listing.namespace
    ]
    return listing.page("experiments", found)


@router.get("/{experiment_id}")
async def get_experiment(context: Ctx, experiment_id: str) -> Json:
    return await find_experiment(context, experiment_id)


@router.post("/{experiment_id}:archive")
async def archive_experiment(context: Ctx, experiment_id: str) -> Json:
    """Its runs are archived with it, and stay so."""
    notes = Notes(context.bus)
    await notes.change(await _key(context, experiment_id), storage_state="ARCHIVED")
    for key, note in (await notes.all("run")).items():
        if note.get("experiment_id") == experiment_id:
            await notes.change(key, storage_state="ARCHIVED")
    return {}


@router.post("/{experiment_id}:unarchive")
async def unarchive_experiment(context: Ctx, experiment_id: str) -> Json:
    await Notes(context.bus).change(await _key(context, experiment_id), storage_state="AVAILABLE")
    return {}


@router.delete("/{experiment_id}")
async def delete_experiment(context: Ctx, experiment_id: str) -> Json:
    await Notes(context.bus).remove(await _key(context, experiment_id))
    return {}


async def find_experiment(context: Context, experiment_id: str) -> dict[str, Json]:
    is_id = re.fullmatch(r"[0-9a-f-]{36}", experiment_id)
    if not is_id or not (note := await Notes(context.bus).get(f"experiment.{experiment_id}")):
        raise Refused("not_found", f"there is no experiment {quote(experiment_id)}")
    return note


async def _key(context: Context, experiment_id: str) -> str:
    await find_experiment(context, experiment_id)
    return f"experiment.{experiment_id}"
