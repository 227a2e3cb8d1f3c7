"""Runs, as KFP shows them."""

import json
from contextlib import suppress
from typing import Annotated, Final

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from refloat.bus.cluster_queries import look_up
from refloat.bus.run_index import RunIndex
from refloat.client.loading import Loaded
from refloat.client.sending import send_command
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import Json, utc_now
from refloat.common.problems import Invalid, quote
from refloat.common.values import check_json
from refloat.protocol.commands import build_command, new_run_id
from refloat.protocol.events import RunCancelRequested
from refloat.protocol.node_ids import short_name
from refloat.runs.models import Node, Run, RunSummary
from refloat_gateway.context import Context, Ctx
from refloat_gateway.kfp.experiments import find_experiment
from refloat_gateway.kfp.listing import Listing
from refloat_gateway.kfp.metadata import Notes

router = APIRouter(prefix="/runs")

NOT_BUILT: Final = (
    "Refloat has no stored pipelines and no recurring runs. Create a run from "
    "a function or a package."
)
# The client would wait for a CANCELED run until its timeout.
_STATES: Final = {"rejected": "FAILED", "cancelled": "FAILED", "waiting": "PENDING"}
_JOB_NAME: Final = "{{$.pipeline_job_name}}"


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
async def create_run(
    context: Ctx, body: NewRun, experiment_id: str = "", namespace: str = ""
) -> Json:
    if body.pipeline_version_reference or body.pipeline_spec is None:
        raise (
            Refused("not_implemented", NOT_BUILT)
            if body.pipeline_version_reference
            else Refused("invalid", "pipeline_spec is missing")
        )
    if body.service_account:
        raise Refused(
            "invalid",
            "service_account is not supported: a KFP run's pods use their namespace's default.",
        )
    body.experiment_id = _agreed("experiment_id", body.experiment_id, experiment_id)
    experiment = await find_experiment(context, body.experiment_id) if body.experiment_id else {}
    body.namespace = _agreed(
        "namespace", body.namespace, namespace, experiment.get("namespace", "")
    )
    await _check_namespace(context, body.namespace)
    spec, config = body.pipeline_spec, body.runtime_config
    if config.pipeline_root and isinstance(inner := spec.get("pipeline_spec", spec), dict):
        inner["defaultPipelineRoot"] = config.pipeline_root
    try:
        check_json(spec)
    except Invalid as error:
        raise Refused("invalid", f"pipeline_spec: {error.message}. {error.fix}") from None
    run_id = new_run_id(body.display_name, utc_now())
    source = Loaded(
        run_id, json.dumps(_named(spec, body.display_name or run_id), indent=1, ensure_ascii=False)
    )
    await context.client.submit(
        source, config.parameters, run_id=run_id, backend=context.settings.chosen_backend
    )
    run = (await context.compiled(run_id)).run
    if run.state == "rejected":
        await context.client.delete(run_id)
        raise Refused("invalid", "the pipeline cannot run.", run.problems)
    note = body.model_dump(include={"display_name", "description", "experiment_id", "namespace"})
    return _in_full(run, await Notes(context.bus).create(f"run.{run.run_uid}", note))


@router.get("")
async def list_runs(context: Ctx, listing: Annotated[Listing, Query()]) -> Json:
    notes = await Notes(context.bus).all("run")
    runs = [
        _in_brief(run, notes.get(f"run.{run.run_uid}", {}))
        async for _, run in RunIndex(context.bus).latest()
    ]
    wanted = listing.model_dump(include={"experiment_id", "namespace"}, exclude_defaults=True)
    return listing.page("runs", [run for run in runs if wanted.items() <= run.items()])


@router.get("/{run_id}")
async def get_run(context: Ctx, run_id: str) -> Json:
    run = (await context.run_cache.details(run_id)).run
    return _in_full(run, await Notes(context.bus).get(f"run.{run.run_uid}"))


@router.post("/{run_id}:retry")
async def retry_run(context: Ctx, run_id: str) -> Json:
    await context.client.retry(run_id)
    await context.commanded(run_id)
    return {}


@router.post("/{run_id}:terminate")
async def terminate_run(context: Ctx, run_id: str) -> Json:
    """In KFP a second request changes nothing, so here it must not stop the exit tasks."""
    epoch = (await context.run_cache.details(run_id)).run.epoch
    once = f"terminate-{run_id}-{epoch}"
    await send_command(
        context.bus, build_command(RunCancelRequested, run_id=run_id, command_id=once)
    )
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
    if not (await context.run_cache.details(run_id)).run.finished:
        with suppress(Refused):  # It has ended meanwhile.
            await terminate_run(context, run_id)
        await context.client.wait(run_id)
    await context.client.delete(run_id)
    return {}


def _agreed(field: str, *given: str) -> str:
    """The value of a field that a request can give in several places."""
    if len(values := sorted(set(given) - {""})) > 1:
        message = f"the run's {field} is given as {' and as '.join(map(quote, values))}. Give one."
        raise Refused("invalid", message)
    return values[0] if values else ""


async def _check_namespace(context: Context, namespace: str) -> None:
    """Pods in another namespace than the one that was asked for would get other secrets."""
    backend = context.settings.chosen_backend
    if not namespace or backend == "process":
        return
    try:
        own = await look_up(context.bus, ("namespace",))
    except Unreachable:
        if backend is None:  # The scheduler chooses, and this installation reaches no cluster.
            return
        raise
    if own != namespace:
        raise Refused(
            "invalid",
            f"the run asks for the namespace {quote(namespace)}, but this Refloat runs pods in "
            f"{quote(own)}. Give the run and its experiment that namespace, or none.",
        )


def _named(part: Json, name: str) -> Json:
    """KFP fills in the run's display name where the compiler would fill in its id."""
    if isinstance(part, dict):  # A parameter's default is a value, and holds no placeholders.
        return {key: v if key == "defaultValue" else _named(v, name) for key, v in part.items()}
    if isinstance(part, list):
        return [_named(item, name) for item in part]
    if not isinstance(part, str) or _JOB_NAME not in part:
        return part
    # An argument that begins with a brace is JSON, in which the name is inside a string.
    if "{" in name or (
        part.startswith('{"') and name != json.dumps(name, ensure_ascii=False)[1:-1]
    ):
        message = f"the pipeline reads the run's name, and {quote(name)} would not arrive as it is."
        raise Refused("invalid", f"{message} Leave out braces, quotes and backslashes.")
    return part.replace(_JOB_NAME, name)


async def _store(context: Context, run_id: str, state: str) -> Json:
    run = (await context.run_cache.details(run_id)).run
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
        "display_name": short_name(node.id),
        "parent_task_id": node.parent,
        "state": "CANCELED"
        if node.state == "cancelled"
        else _STATES.get(node.state, node.state.upper()),
        "start_time": last and last.started_at,
        "end_time": last and last.finished_at,
        "error": {"code": 2, "message": node.reason} if node.state == "failed" else None,
    }
