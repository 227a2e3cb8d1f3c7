"""KFP's routes for runs. They turn its requests into commands, and runs into its JSON."""

import asyncio
import json
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated, Final

from fastapi import APIRouter, Query
from pydantic import Field

from refloat.bus.discovery import look_up
from refloat.client import local_files
from refloat.client.asynchronous import submitting_through
from refloat.client.loading import Loaded
from refloat.client.reading import every_run
from refloat.client.sending import send_command
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.common.values import check_json
from refloat.protocol.commands import build_command
from refloat.protocol.events import RunCancelRequested, RunDeleteRequested, RunRetryRequested
from refloat.protocol.node_ids import short_name
from refloat.runs.models import Node, Run, RunSummary
from refloat_gateway.bodies import Body
from refloat_gateway.context import Context, Ctx
from refloat_gateway.idempotency import Once
from refloat_gateway.kfp.experiments import find_experiment
from refloat_gateway.kfp.listing import Listing
from refloat_gateway.kfp.metadata import MetadataStore
from refloat_gateway.long_lists import with_long_list

router = APIRouter(prefix="/runs")

NOT_BUILT: Final = (
    "Refloat has no stored pipelines and no recurring runs. Create a run from "
    "a function or a package."
)
_STATES: Final = {"rejected": "FAILED", "cancelled": "FAILED", "waiting": "PENDING"}
"""KFP's name for each state where that is not just the same word in upper case.

A cancelled run is FAILED, because kfp.Client would wait for a CANCELED run until its timeout.
"""
_JOB_NAME: Final = "{{$.pipeline_job_name}}"


class RuntimeConfig(Body):
    parameters: dict[str, Json] = Field(default_factory=dict)
    pipeline_root: str = ""


class NewRun(Body):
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
    context: Ctx, once: Once, body: NewRun, experiment_id: str = "", namespace: str = ""
) -> Json:
    if body.pipeline_version_reference:
        raise Refused("not_implemented", NOT_BUILT)
    if body.pipeline_spec is None:
        raise Refused("invalid", "pipeline_spec is missing")
    if body.service_account:
        raise Refused(
            "invalid",
            "service_account is not supported: a KFP run's pods use their namespace's default.",
        )
    body.experiment_id = _single_value("experiment_id", body.experiment_id, experiment_id)
    experiment = await find_experiment(context, body.experiment_id) if body.experiment_id else {}
    body.namespace = _single_value(
        "namespace", body.namespace, namespace, experiment.get("namespace", "")
    )
    await _check_namespace(context, body.namespace)
    spec, config = body.pipeline_spec, body.runtime_config
    if config.pipeline_root and isinstance(inner := spec.get("pipeline_spec", spec), dict):
        inner["defaultPipelineRoot"] = config.pipeline_root
    run_id = once.new_run_id(body.display_name)
    source = Loaded(run_id, await asyncio.to_thread(_source_of, spec, body.display_name or run_id))
    await submitting_through(context.client, once.send).submit(
        source, config.parameters, run_id=run_id, backend=context.settings.chosen_backend
    )
    run = await context.wait_until_compiled(run_id)
    if run.state == "rejected":  # In KFP an invalid pipeline is an error, and leaves no run.
        await context.client.delete(run_id)
        raise Refused("invalid", "the pipeline cannot run.", run.problems)
    record = body.model_dump(include={"display_name", "description", "experiment_id", "namespace"})
    return _run_with_details(
        run, await MetadataStore(context.bus).create(f"run.{run.run_uid}", record)
    )


@router.get("")
async def list_runs(context: Ctx, listing: Annotated[Listing, Query()]) -> Json:
    records = await MetadataStore(context.bus).all("run")
    runs = [
        _run_summary(run, records.get(f"run.{run.run_uid}", {}))
        for run in (await every_run(context.reader))[0]
    ]
    wanted = listing.model_dump(include={"experiment_id", "namespace"}, exclude_defaults=True)
    return listing.page("runs", [run for run in runs if wanted.items() <= run.items()])


@router.get("/{run_id}")
async def get_run(context: Ctx, run_id: str) -> Json:
    run = await context.reader.whole(run_id)
    return _run_with_details(run, await MetadataStore(context.bus).get(f"run.{run.run_uid}"))


@router.post("/{run_id}:retry")
async def retry_run(context: Ctx, once: Once, run_id: str) -> Json:
    if not once.is_repeat:
        submission = await context.reader.submission(run_id)
        await asyncio.to_thread(local_files.check_code, run_id, submission)
        await asyncio.to_thread(local_files.check_uploads, run_id, submission.local, set())
    await once.send(build_command(RunRetryRequested, run_id=run_id))
    await context.after_command(run_id)
    return {}


@router.post("/{run_id}:terminate")
async def terminate_run(context: Ctx, once: Once, run_id: str) -> Json:
    await once.make(partial(_terminate, context, run_id))
    return {}


@router.post("/{run_id}:archive")
async def archive_run(context: Ctx, once: Once, run_id: str) -> Json:
    await once.make(partial(_set_storage_state, context, run_id, "ARCHIVED"))
    return {}


@router.post("/{run_id}:unarchive")
async def unarchive_run(context: Ctx, once: Once, run_id: str) -> Json:
    await once.make(partial(_set_storage_state, context, run_id, "AVAILABLE"))
    return {}


@router.delete("/{run_id}")
async def delete_run(context: Ctx, once: Once, run_id: str) -> Json:
    """Delete a run. As in KFP, a run that is under way is ended first."""
    if not once.is_repeat and not (run := await context.reader.summary(run_id)).finished:
        seen = run.seq
        with suppress(Refused):  # The run may have ended in the meantime.
            await _terminate(context, run_id)
        async with aclosing(context.reader.follow(run_id, seen)) as until_its_end:
            async for _ in until_its_end:
                pass
    await once.send(build_command(RunDeleteRequested, run_id=run_id))
    return {}


async def _terminate(context: Context, run_id: str) -> None:
    """Cancel a run, at most once in each epoch.

    In KFP a second request changes nothing, whereas a second cancel in Refloat stops the exit
    tasks. So all requests in one epoch share a command id.
    """
    run = await context.reader.summary(run_id)
    command_id = f"terminate-{run.run_uid}-{run.epoch}"
    await send_command(
        context.bus, build_command(RunCancelRequested, run_id=run_id, command_id=command_id)
    )
    await context.after_command(run_id)


def _single_value(field: str, *given: str) -> str:
    """The value of a field that a request can give in several places, which must agree."""
    if len(values := sorted(set(given) - {""})) > 1:
        message = f"the run's {field} is given as {' and as '.join(map(quote, values))}. Give one."
        raise Refused("invalid", message)
    return values[0] if values else ""


async def _check_namespace(context: Context, namespace: str) -> None:
    """Refuse a run that asks for another namespace than the one in which pods run.

    Ignoring the request would be unsafe, because its pods would get other secrets than it expects.
    """
    backend = context.settings.chosen_backend
    if not namespace or backend == "process":
        return
    try:
        actual = await look_up(context.bus, ("namespace",))
    except Unreachable:
        if backend is None:  # The scheduler chooses, and this installation reaches no cluster.
            return
        raise
    if actual != namespace:
        raise Refused(
            "invalid",
            f"the run asks for the namespace {quote(namespace)}, but this Refloat runs pods in "
            f"{quote(actual)}. Give the run and its experiment that namespace, or none.",
        )


def _source_of(spec: Json, job_name: str) -> str:
    try:
        check_json(spec)
    except Invalid as error:
        raise Refused("invalid", f"pipeline_spec: {error.message}. {error.fix}") from None
    return json.dumps(_with_job_name(spec, job_name), indent=1, ensure_ascii=False)


def _with_job_name(part: Json, name: str) -> Json:
    """A pipeline's spec, with `name` in place of each job name placeholder.

    KFP fills in the run's display name there. The compiler does not know it, and would use the id.
    """
    if isinstance(part, dict):  # A parameter's default is a value, and holds no placeholders.
        return {
            key: v if key == "defaultValue" else _with_job_name(v, name) for key, v in part.items()
        }
    if isinstance(part, list):
        return [_with_job_name(item, name) for item in part]
    if not isinstance(part, str) or _JOB_NAME not in part:
        return part
    # A brace in the name could be read as a placeholder. And an argument that begins with `{"` is
    # JSON, where the name is inside a string, so it must need no escaping.
    if "{" in name or (
        part.startswith('{"') and name != json.dumps(name, ensure_ascii=False)[1:-1]
    ):
        message = f"the pipeline reads the run's name, and {quote(name)} would not arrive as it is."
        raise Refused("invalid", f"{message} Leave out braces, quotes and backslashes.")
    return part.replace(_JOB_NAME, name)


async def _set_storage_state(context: Context, run_id: str, state: str) -> None:
    run = await context.reader.summary(run_id)
    await MetadataStore(context.bus).change(f"run.{run.run_uid}", storage_state=state)


def _run_summary(run: RunSummary, record: dict[str, Json]) -> dict[str, Json]:
    return {
        "run_id": run.run_id,
        "display_name": run.name or run.run_id,
        "storage_state": "AVAILABLE",
        "state": _STATES.get(run.state, run.state.upper()),
        "created_at": run.started_at,
        "scheduled_at": run.started_at,
        "finished_at": run.finished_at,
    } | {key: value for key, value in record.items() if value}


def _run_with_details(run: Run, record: dict[str, Json]) -> Json:
    message = {"cancelled": "the run was terminated", "rejected": "the pipeline cannot run"}.get(
        run.state
    )
    if cause := run.cause:
        message = f"{cause.node_id or 'the run'}: {cause.message}. {cause.advice}"
    document: Json = _run_summary(run, record) | {
        "runtime_config": {"parameters": run.params},
        # The gRPC codes 1 and 2 are CANCELLED and UNKNOWN.
        "error": message and {"code": 1 if run.state == "cancelled" else 2, "message": message},
        "run_details": {"task_details": []},
    }
    return with_long_list(document, (_task_detail(run, node) for node in run.nodes))


def _task_detail(run: Run, node: Node) -> Json:
    last = node.attempts[-1] if node.attempts else None
    state = _STATES.get(node.state, node.state.upper())
    return {
        "run_id": run.run_id,
        "task_id": node.id,
        "display_name": short_name(node.id),
        "parent_task_id": node.parent,
        "state": "CANCELED" if node.state == "cancelled" else state,
        "start_time": last and last.started_at,
        "end_time": last and last.finished_at,
        "error": {"code": 2, "message": node.reason} if node.state == "failed" else None,
    }
