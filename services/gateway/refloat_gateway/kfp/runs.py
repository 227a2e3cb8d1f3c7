"""Runs, as KFP shows them."""

import json
from contextlib import suppress
from typing import Annotated, Final

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from refloat.bus.index import Index
from refloat.commands import new_run_id
from refloat.errors import Refused
from refloat.loading import Loaded
from refloat.model import Json, utc_now
from refloat.results import Node, Run, RunSummary
from refloat_gateway.context import Context, Ctx
from refloat_gateway.kfp.experiments import find_experiment
from refloat_gateway.kfp.listing import Listing
from refloat_gateway.kfp.notes import Notes

router = APIRouter(prefix="/runs")

NOT_BUILT: Final = (
    "Refloat has no stored pipelines and no recurring runs. Create a run from "
    "a function or a package."
)
# The client would wait for a CANCELED run until its timeout.
_STATES: Final = {"rejected": "FAILED", "cancelled": "FAILED", "waiting": "PENDING"}


class RuntimeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    parameters: dict[str, Json] = Field(default_factory=dict)
    pipeline_root: str = ""


class NewRun(BaseModel):
    model_config = ConfigDict(extra="forbid")

    display_name: str = Field(default="", max_length=1000)
    description: str = Field(default="", max_length=10_000)
    experiment_id: str = ""
    namespace: str = Field(default="", max_length=63)
    pipeline_spec: dict[str, Json] | None = None
    pipeline_version_reference: Json = None
    runtime_config: RuntimeConfig = Field(default_factory=RuntimeConfig)
    service_account: str = ""


@router.post("")
async def create_run(context: Ctx, body: NewRun) -> Json:
    if body.pipeline_version_reference or body.pipeline_spec is None:
        raise (
            Refused("not_implemented", NOT_BUILT)
            if body.pipeline_version_reference
            else Refused("invalid", "pipeline_spec is missing")
        )
    if body.service_account not in ("", "default"):
        raise Refused(
            "invalid",
            "service_account is not supported: a KFP run's pods use their namespace's default.",
        )
    experiment = await find_experiment(context, body.experiment_id) if body.experiment_id else {}
    spec, config = body.pipeline_spec, body.runtime_config
    if config.pipeline_root and isinstance(inner := spec.get("pipeline_spec", spec), dict):
        inner["defaultPipelineRoot"] = config.pipeline_root  # The run then has a note about it.
    run_id = new_run_id(body.display_name, utc_now())
    source = Loaded(run_id, json.dumps(spec, indent=1, ensure_ascii=False))
    await context.client.submit(
        source, config.parameters, run_id=run_id, backend=context.settings.chosen_backend
    )
    run = (await context.compiled(run_id)).run
    if run.state == "rejected":
        await context.client.delete(run_id)
        raise Refused("invalid", "the pipeline cannot run.", run.problems)
    note = body.model_dump(include={"display_name", "description", "experiment_id"})
    note["namespace"] = body.namespace or experiment.get("namespace", "")
    return _in_full(run, await Notes(context.bus).create(f"run.{run.run_uid}", note))


@router.get("")
async def list_runs(context: Ctx, listing: Annotated[Listing, Query()]) -> Json:
    notes = await Notes(context.bus).all("run")
    runs = [
        _in_brief(run, notes.get(f"run.{run.run_uid}", {}))
        async for _, run in Index(context.bus).latest()
    ]
    wanted = listing.model_dump(include={"experiment_id", "namespace"}, exclude_defaults=True)
    return listing.page("runs", [run for run in runs if wanted.items() <= run.items()])


@router.get("/{run_id}")
async def get_run(context: Ctx, run_id: str) -> Json:
    run = (await context.shelf.story(run_id)).run
    return _in_full(run, await Notes(context.bus).get(f"run.{run.run_uid}"))


@router.post("/{run_id}:retry")
async def retry_run(context: Ctx, run_id: str) -> Json:
    await context.client.retry(run_id)
    await context.commanded(run_id)
    return {}


@router.post("/{run_id}:terminate")
async def terminate_run(context: Ctx, run_id: str) -> Json:
    await context.client.cancel(run_id)
    await context.commanded(run_id)
    return {}


@router.post("/{run_id}:archive")
async def archive_run(context: Ctx, run_id: str) -> Json:
    return await _store(context, run_id, "ARCHIVED")


@router.post("/{run_id}:unarchive")
async def unarchive_run(context: Ctx, run_id: str) -> Json:
    return await _store(context, run_id, "AVAILABLE")


@router.delete("/{run_id}")
async def delete_run(context: Ctx, run_id: str) -> Json:
    """In KFP this also ends a run that is under way."""
    if not (await context.shelf.story(run_id)).run.finished:
        with suppress(Refused):  # It has ended meanwhile.
            await terminate_run(context, run_id)
        await context.client.wait(run_id)
    await context.client.delete(run_id)
    return {}


async def _store(context: Context, run_id: str, state: str) -> Json:
    run = (await context.shelf.story(run_id)).run
    await Notes(context.bus).change(f"run.{run.run_uid}", storage_state=state)
    return {}


def _in_brief(run: RunSummary, note: dict[str, Json]) -> dict[str, Json]:
    return {
        "run_id": run.run_id,
        "display_name": run.name or run.run_id,
        "storage_state": "AVAILABLE",
        "state": _STATES.get(run.state, run.state.upper()),
        "created_at": run.started_at,
        "scheduled_at": run.started_at,
        "finished_at": run.finished_at,
    } | {key: value for key, value in note.items() if value}


def _in_full(run: Run, note: dict[str, Json]) -> Json:
    message = {"cancelled": "the run was terminated", "rejected": "the pipeline cannot run"}.get(
        run.state
    )
    if cause := run.cause:
        message = f"{cause.node_id or 'the run'}: {cause.message}. {cause.advice}"
    return _in_brief(run, note) | {
        "runtime_config": {"parameters": run.params},
        "error": message and {"code": 1 if run.state == "cancelled" else 2, "message": message},
        "run_details": {"task_details": [_task(run, node) for node in run.nodes]},
    }


def _task(run: Run, node: Node) -> Json:
    last = node.attempts[-1] if node.attempts else None
    return {
        "run_id": run.run_id,
        "task_id": node.id,
        "display_name": node.id.rpartition("/")[2],
        "parent_task_id": node.parent,
        "state": "CANCELED"
        if node.state == "cancelled"
        else _STATES.get(node.state, node.state.upper()),
        "start_time": last and last.started_at,
        "end_time": last and last.finished_at,
        "error": {"code": 2, "message": node.reason} if node.state == "failed" else None,
    }
