"""The routes that only Refloat's own clients use, where the public ones do not say enough.

They are the other side of `refloat.client.http_transport`, and carry Refloat's own messages. Anyone
with a role can call them, so of each message they take only the fields that a caller may set.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated, Any, Final, TypeAlias, TypeVar

from fastapi import APIRouter, Body, Header, Query, Request
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from refloat.client.unattended import build_request
from refloat.common.errors import Refused
from refloat.common.model import Json, Model
from refloat.common.problems import describe_errors
from refloat.common.teams import Role
from refloat.plan.model import BackendName
from refloat.protocol import events
from refloat.protocol.commands import build_command, check_entries, no_such_run
from refloat.protocol.events import VERSION_PATTERN, Command, CommandAccepted, RunSubmitted
from refloat.protocol.internal import Compilation, FileRequest, Upload
from refloat.protocol.pipelines import (
    REQUESTS,
    RUN_HEADER,
    PipelineRequest,
    StoredPipeline,
)
from refloat_gateway.api.events import read_data
from refloat_gateway.auth.roles import needs
from refloat_gateway.bodies import NEVER_THE_CALLERS
from refloat_gateway.context import Context, Ctx
from refloat_gateway.errors import EXPECTED, error_response
from refloat_gateway.idempotency import Change, Once
from refloat_gateway.slow_answers import UNBUFFERED, patiently

M = TypeVar("M", bound=Model)
_Fields: TypeAlias = Annotated[dict[str, Any], Body()]
_PIECE_BYTES: Final = 4 * 2**20
_EXECUTOR: Final = "^[0-9a-f]{16}$"
_NOT_THE_CALLERS: Final = NEVER_THE_CALLERS | {"trigger", "triggers", "paused", "folder"}
_ABOUT_A_RUN: Final[dict[type[Command], Role]] = {
    events.RunRetryRequested: "runner",
    events.RunCancelRequested: "runner",
    events.RunDeleteRequested: "runner",
    events.ApprovalAnswered: "approver",
}

router = APIRouter(prefix="/client")


@router.post("/RunSubmitted")
@needs("runner")
async def send_submission(context: Ctx, once: Once, request: Request, body: _Fields) -> Response:
    command = await _command(RunSubmitted, body.get("run_id"), body)
    return await patiently(request, _send(context, once, command))


def _add_command(kind: type[Command], role: Role) -> None:
    @router.post(f"/runs/{{run_id}}/{kind.__name__}")
    @needs(role)
    async def send_command(
        context: Ctx, once: Once, request: Request, run_id: str, body: _Fields
    ) -> Response:
        return await patiently(request, _send(context, once, await _command(kind, run_id, body)))


def _add_change(verb: str, kind: type[PipelineRequest]) -> None:
    @router.post(f"/{verb}")
    @needs("runner")
    async def send_change(context: Ctx, once: Once, request: Request, body: _Fields) -> Response:
        wanted = await asyncio.to_thread(lambda: build_request(kind, **_settable(body)))
        changing = once.answer(StoredPipeline, lambda: context.transport.change(verb, wanted))
        return await patiently(request, changing)


for _command_and_role in _ABOUT_A_RUN.items():
    _add_command(*_command_and_role)
for _verb_and_kind in REQUESTS.items():
    _add_change(*_verb_and_kind)


@router.get("/runs/{run_id}")
@needs("viewer")
async def get_summary(context: Ctx, run_id: str) -> Response:
    return _json(await context.reader.summary(run_id))


@router.get("/runs/{run_id}/node")
@needs("viewer")
async def get_node_with_task(context: Ctx, run_id: str, node: str) -> Response:
    return _json(dict(await context.reader.node(run_id, node)))


@router.get("/runs/{run_id}/submission")
@needs("viewer")
async def get_submission(context: Ctx, run_id: str, epoch: int | None = None) -> Response:
    return _json(await context.reader.submission(run_id, epoch))


@router.get("/runs/{run_id}/events")
@needs("viewer")
async def follow_every_event(
    context: Ctx,
    request: Request,
    run_id: str,
    after: Annotated[int, Query(ge=0)] = 0,
    stay: bool = False,
) -> Response:
    async def lines() -> AsyncIterator[bytes]:
        try:
            async with aclosing(context.reader.follow(run_id, after, stay=stay)) as followed:
                async for event in followed:
                    yield (to_json(event) if event else b"") + b"\n"
        except EXPECTED as error:
            yield bytes(error_response(request, error).body) + b"\n"
        else:  # A gateway that shuts down ends the stream too, but the client must then go on.
            yield b"" if context.closing.is_set() else b"end\n"

    return StreamingResponse(lines(), media_type="text/plain", headers=UNBUFFERED)


@router.post("/runs/{run_id}/file")
@needs("viewer")
async def read_file(
    context: Ctx,
    run_id: str,
    body: _Fields,
    executor: Annotated[str | None, Query(pattern=_EXECUTOR)] = None,
) -> Response:
    wanted = _parse(FileRequest, body | {"wanted": "bytes"})
    if (run := await context.reader.summary(run_id)).run_uid != wanted.run_uid:
        raise no_such_run(run_id)
    # Unlike a stream, an answer of a stated length cannot be cut short unseen, behind any proxy.
    piece = bytearray()
    async with aclosing(context.transport.read_file(run, wanted, executor)) as chunks:
        async for chunk in chunks:
            piece += chunk
            if len(piece) >= _PIECE_BYTES:
                break
    return Response(bytes(piece), media_type="application/octet-stream")


@router.post("/declared")
@needs("runner")
async def get_declared(context: Ctx, request: Request, body: _Fields) -> Response:
    submission = await _command(RunSubmitted, "check", body)
    assert isinstance(submission, RunSubmitted)

    async def ask() -> Json:
        return {"declared": await context.transport.declared(submission)}

    return await patiently(request, ask())


@router.get("/executor")
@needs("runner")
async def choose_executor(context: Ctx, backend: BackendName | None = None) -> str:
    return await context.transport.choose_executor(backend)


@router.post("/uploads")
@needs("runner")
async def upload(
    context: Ctx,
    request: Request,
    body: _Fields,
    executor: Annotated[str, Query(pattern=_EXECUTOR)],
    timeout: Annotated[float, Query(gt=0, le=10**8)],
) -> Response:
    return await patiently(
        request, context.transport.upload(executor, _parse(Upload, body), timeout)
    )


@router.get("/pipelines")
@needs("viewer")
async def list_every_pipeline(context: Ctx) -> Response:
    return _json(await context.transport.pipelines())


@router.get("/pipeline")
@needs("viewer")
async def get_named_pipeline(context: Ctx, name: str = "") -> Response:
    return _json(await context.transport.pipeline(name))


@router.get("/version")
@needs("viewer")
async def get_version(
    context: Ctx, reference: Annotated[str, Query(pattern=f"^{VERSION_PATTERN}$")]
) -> Response:
    submission = await context.transport.stored_submission(reference)
    return _json(submission.model_dump(mode="json", exclude={"run_id"}))  # It is no run's yet.


@router.get("/source")
@needs("viewer")
async def get_stored_source(context: Ctx, name: str) -> Response:
    return _json(await context.transport.stored_source(name))


@router.post("/events/{name}")
@needs("runner")
async def publish_event(
    context: Ctx,
    request: Request,
    name: str,
    event_id: Annotated[str, Header(alias="Idempotency-Key")],
    run_id: Annotated[str | None, Header(alias=RUN_HEADER)] = None,
) -> None:
    await context.transport.publish(name, await read_data(request), event_id, run_id)


@router.post("/lookups")
@needs("runner")
async def look_up(context: Ctx, question: Annotated[list[str], Body(max_length=8)]) -> Response:
    return _json([await context.transport.look_up(tuple(question))])


@router.post("/dry-run")
@needs("runner")
async def dry_run(context: Ctx, request: Request, body: _Fields) -> Response:
    if (given := await asyncio.to_thread(_parse, Compilation, body)).plan is None:
        raise Refused("invalid", "plan: Field required.")
    compilation = Compilation(plan=given.plan, params=given.params)
    return await patiently(request, context.transport.dry_run(compilation))


def _parse(kind: type[M], fields: dict[str, Any]) -> M:
    """As a route's parameter, FastAPI would build the model's schema whenever a gateway starts."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise Refused("invalid", describe_errors(error)) from None


def _settable(fields: dict[str, Any]) -> dict[str, Any]:
    check_entries(fields)
    return {name: value for name, value in fields.items() if name not in _NOT_THE_CALLERS}


async def _command(kind: type[Command], run_id: object, fields: dict[str, Any]) -> Command:
    return await asyncio.to_thread(lambda: build_command(kind, run_id=run_id, **_settable(fields)))


async def _send(context: Context, once: Change, command: Command) -> CommandAccepted:
    if isinstance(command, events.RunRetryRequested):
        await context.prepare_resume(command.run_id)
    accepted = await once.send(command)
    with suppress(Refused):  # The run may be gone, and the command stands in any case.
        await context.after_command(command.run_id)
    return accepted


def _json(value: Json) -> Response:
    return Response(to_json(value), media_type="application/json")
