"""KFP's routes for runs. They turn its requests into commands, and runs into its JSON."""

import asyncio
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated, Final

from fastapi import APIRouter, Query

from refloat.client.reading import every_run
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.protocol.commands import build_command
from refloat.protocol.events import (
    RunCancelRequested,
    RunDeleteRequested,
    RunRetryRequested,
    RunSubmitted,
)
from refloat.protocol.node_ids import short_name
from refloat.runs.models import Node, Run, RunSummary
from refloat_gateway.auth.roles import needs
from refloat_gateway.context import Context, Ctx
from refloat_gateway.idempotency import Once
from refloat_gateway.kfp import packages
from refloat_gateway.kfp.listing import Listing
from refloat_gateway.kfp.metadata import LABELS, MetadataStore, with_reference
from refloat_gateway.kfp.run_requests import RunRequest
from refloat_gateway.kfp.uploaded import Record, Uploads
from refloat_gateway.long_lists import with_long_list

router = APIRouter(prefix="/runs")

_STATES: Final = {"rejected": "FAILED", "cancelled": "FAILED", "waiting": "PENDING"}
"""KFP's name for each state where that is not just the same word in upper case.

A cancelled run is FAILED, because kfp.Client would wait for a CANCELED run until its timeout.
"""


@router.post("")
@needs("runner")
async def create_run(
    context: Ctx, once: Once, body: RunRequest, experiment_id: str = "", namespace: str = ""
) -> Json:
    await body.check(context, experiment_id, namespace)
    version, run_id = await body.version(context), once.new_run_id(body.display_name)
    fields = await _to_submit(context, body, version, run_id)
    fields |= {"params": body.runtime_config.parameters, "backend": context.settings.chosen_backend}
    await once.send(await asyncio.to_thread(build_command, RunSubmitted, run_id=run_id, **fields))
    run = await context.wait_until_compiled(run_id)
    if run.state == "rejected":  # In KFP an invalid pipeline is an error, and leaves no run.
        await context.transport.send(RunDeleteRequested(run_id=run_id))
        raise Refused("invalid", "the pipeline cannot run.", run.problems)
    record = body.record()
    if version:
        record |= {name: version[name] for name in ("pipeline_id", "pipeline_version_id")}
    return _run_with_details(run, await MetadataStore(context).create(f"run.{run.run_uid}", record))


@router.get("")
@needs("viewer")
async def list_runs(context: Ctx, listing: Annotated[Listing, Query()]) -> Json:
    records = await MetadataStore(context).all("run")
    runs = [
        _run_summary(run, records.get(f"run.{run.run_uid}", {}))
        for run in (await every_run(context.reader))[0]
    ]
    return listing.page("runs", listing.narrowed(runs))


@router.get("/{run_id}")
@needs("viewer")
async def get_run(context: Ctx, run_id: str) -> Json:
    run = await context.reader.whole(run_id)
    return _run_with_details(run, await MetadataStore(context).get(f"run.{run.run_uid}"))


@router.post("/{run_id}:retry")
@needs("runner")
async def retry_run(context: Ctx, once: Once, run_id: str) -> Json:
    if not once.is_repeat:
        await context.check_local_files(run_id, with_uploads=True)
    await once.send(build_command(RunRetryRequested, run_id=run_id))
    await context.after_command(run_id)
    return {}


@router.post("/{run_id}:terminate")
@needs("runner")
async def terminate_run(context: Ctx, once: Once, run_id: str) -> Json:
    await once.make(partial(_terminate, context, run_id))
    return {}


@router.post("/{run_id}:archive")
@needs("runner")
async def archive_run(context: Ctx, once: Once, run_id: str) -> Json:
    await once.make(partial(_set_storage_state, context, run_id, "ARCHIVED"))
    return {}


@router.post("/{run_id}:unarchive")
@needs("runner")
async def unarchive_run(context: Ctx, once: Once, run_id: str) -> Json:
    await once.make(partial(_set_storage_state, context, run_id, "AVAILABLE"))
    return {}


@router.delete("/{run_id}")
@needs("runner")
async def delete_run(context: Ctx, once: Once, run_id: str) -> Json:
    """Delete a run. As in KFP, a run that is under way is ended first."""
    if not once.is_repeat and not (run := await context.reader.summary(run_id)).finished:
        await context.transport.check_may_delete(run_id)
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
    await context.transport.send(
        build_command(RunCancelRequested, run_id=run_id, command_id=command_id)
    )
    await context.after_command(run_id)


async def _to_submit(
    context: Context, body: RunRequest, version: Record | None, run_id: str
) -> dict[str, Json]:
    """An uploaded version runs as itself, unless the request has something to put into its text."""
    spec, root = body.pipeline_spec, body.runtime_config.pipeline_root
    if version:
        source = await Uploads(context).source(version)
        if not root and packages.JOB_NAME not in source:
            return {"pipeline": version["stored"]}
        spec = await asyncio.to_thread(packages.spec_of, source)
    name = body.display_name or run_id
    return {"source": await asyncio.to_thread(packages.source_of, spec, root=root, job_name=name)}


async def _set_storage_state(context: Context, run_id: str, state: str) -> None:
    run = await context.reader.summary(run_id)
    await MetadataStore(context).change(f"run.{run.run_uid}", storage_state=state)


def _run_summary(run: RunSummary, record: dict[str, Json]) -> dict[str, Json]:
    labelled = {field: run.labels[label] for field, label in LABELS.items() if label in run.labels}
    own = {
        "run_id": run.run_id,
        "display_name": run.run_id if "recurring_run_id" in labelled else run.name or run.run_id,
        "storage_state": "AVAILABLE",
        "state": _STATES.get(run.state, run.state.upper()),
        "created_at": run.started_at,
        "scheduled_at": run.trigger.time if run.trigger else run.started_at,
        "finished_at": run.finished_at,
    }
    return with_reference(own | labelled | {key: value for key, value in record.items() if value})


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
