"""KFP's routes for experiments. Here an experiment is only a name to group runs under."""

import uuid
from datetime import datetime
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from refloat.client.reading import every_run
from refloat.common.model import Json, utc_now
from refloat_gateway.auth.roles import needs
from refloat_gateway.bodies import Body
from refloat_gateway.context import Context, Ctx
from refloat_gateway.idempotency import Once
from refloat_gateway.kfp.listing import Listing
from refloat_gateway.kfp.metadata import LABELS, MetadataStore, find_experiment
from refloat_gateway.kfp.recurring import Recurring

router = APIRouter(prefix="/experiments")


class NewExperiment(Body):
    display_name: str = Field(min_length=1, max_length=1000)
    description: str = Field(default="", max_length=10_000)
    namespace: str = Field(default="", max_length=63)


@router.post("")
@needs("runner")
async def create_experiment(context: Ctx, once: Once, body: NewExperiment) -> Json:
    # The id is derived from the name, so two scripts that create it at once get one experiment.
    experiment_id = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{body.namespace}/{body.display_name}"))
    record = dict(body) | {
        "experiment_id": experiment_id,
        "created_at": utc_now(),
        "storage_state": "AVAILABLE",
    }
    store = MetadataStore(context)
    await once.make(partial(store.create, f"experiment.{experiment_id}", record))
    return await find_experiment(context, experiment_id)


@router.get("")
@needs("viewer")
async def list_experiments(context: Ctx, listing: Annotated[Listing, Query()]) -> Json:
    records = (await MetadataStore(context).all("experiment")).values()
    found = [
        n | {"created_at": datetime.fromisoformat(n["created_at"])}
        for n in records
        if n["namespace"] == listing.namespace
    ]
    return listing.page("experiments", found)


@router.get("/{experiment_id}")
@needs("viewer")
async def get_experiment(context: Ctx, experiment_id: str) -> Json:
    return await find_experiment(context, experiment_id)


@router.post("/{experiment_id}:archive")
@needs("runner")
async def archive_experiment(context: Ctx, once: Once, experiment_id: str) -> Json:
    """Archive an experiment and its runs, and disable its recurring runs.

    Unarchiving it later leaves both as they are.
    """

    async def archive() -> None:
        store = MetadataStore(context)
        await store.change(await _existing_key(context, experiment_id), storage_state="ARCHIVED")
        for record, _ in await Recurring(context).all(experiment_id=experiment_id):
            await Recurring(context).disable(record["recurring_run_id"])
        label = f"{LABELS['experiment_id']}={experiment_id}"
        for run in (await every_run(context.reader, label=[label]))[0]:
            await store.change(f"run.{run.run_uid}", storage_state="ARCHIVED")
        for key, record in (await store.all("run")).items():
            if record.get("experiment_id") == experiment_id:
                await store.change(key, storage_state="ARCHIVED")

    await once.make(archive)
    return {}


@router.post("/{experiment_id}:unarchive")
@needs("runner")
async def unarchive_experiment(context: Ctx, once: Once, experiment_id: str) -> Json:
    async def unarchive() -> None:
        key = await _existing_key(context, experiment_id)
        await MetadataStore(context).change(key, storage_state="AVAILABLE")

    await once.make(unarchive)
    return {}


@router.delete("/{experiment_id}")
@needs("runner")
async def delete_experiment(context: Ctx, once: Once, experiment_id: str) -> Json:
    async def delete() -> None:
        await MetadataStore(context).remove(await _existing_key(context, experiment_id))

    await once.make(delete)
    return {}


async def _existing_key(context: Context, experiment_id: str) -> str:
    await find_experiment(context, experiment_id)
    return f"experiment.{experiment_id}"
