"""The route that publishes an event for triggers."""

from typing import Annotated, Final

from fastapi import APIRouter, Header, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response

from refloat.bus.connection import Malformed, read_json
from refloat.common import limits
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.protocol.pipelines import EVENT_BYTES, RUN_HEADER
from refloat_gateway.auth.roles import needs
from refloat_gateway.context import Ctx
from refloat_gateway.idempotency import Change

router = APIRouter()

# The route reads its body itself, because the programs that send webhooks differ in Content-Type.
_ANY_JSON: Final[dict[str, object]] = {
    "requestBody": {"content": {"application/json": {"schema": {}}}}
}
_ID: Final = "The event's id. An event that is sent again with the same name and id counts once."
_RUN: Final = "The id of the run that sends it, by which a circle of triggers is recognised."


@router.post("/events/{name}", status_code=202, response_class=Response, openapi_extra=_ANY_JSON)
@needs("runner")
async def publish(
    context: Ctx,
    request: Request,
    name: str,
    event_id: Annotated[
        str | None, Header(alias="Idempotency-Key", min_length=1, description=_ID)
    ] = None,
    run_id: Annotated[str | None, Header(alias=RUN_HEADER, description=_RUN)] = None,
) -> None:
    """Publish an event, which fires the triggers that wait for it. The body is its data."""
    data = await read_data(request)
    once = Change(context, request)
    if event_id is not None:  # Events of different names may have the same id.
        await once.use_key(f"event {context.project} {name} {event_id}")
    await once.make(lambda: context.transport.publish(name, data, event_id, run_id))


async def read_data(request: Request) -> Json:
    if len(body := await request.body()) > EVENT_BYTES:
        fix = "Send the URI of large data."
        raise HTTPException(413, f"an event may have {EVENT_BYTES // limits.KIB} KiB. {fix}")
    try:
        return read_json(body or b"{}")
    except Malformed as error:
        raise Refused("invalid", f"the body is {error}.") from None
