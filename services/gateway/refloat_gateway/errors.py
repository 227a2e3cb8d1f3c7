"""Turns exceptions into JSON responses.

Refloat's own routes answer with an `Error`. The routes under /apis answer in the shape of a gRPC
status, which is what kfp.Client expects.
"""

from collections.abc import Mapping, Sequence
from typing import Final

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from refloat.bus.connection import BUS_ERRORS, Malformed
from refloat.client.sending import Unanswered
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import Json, Model
from refloat.common.problems import Problem
from refloat.common.values import valid_unicode

_HTTP_STATUS: Final = {
    "invalid": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "key_reused": 422,
    "absent": 424,
    "internal": 500,
    "not_implemented": 501,
    "store": 502,
    "full": 507,
}
"""For each code of `Refused`. Any other code means a conflict with the run's state, 409."""
_GRPC_CODE: Final = {
    "invalid": 3,
    "not_found": 5,
    "conflict": 6,
    "forbidden": 7,
    "too_many": 8,
    "not_implemented": 12,
    "unreachable": 14,
    "unauthorized": 16,
}
"""For each code of an error. Any other is 9, FAILED_PRECONDITION."""

_CODES: Final = {
    401: "unauthorized", 404: "not_found", 413: "too_large", 429: "too_many", 503: "unreachable",
}  # fmt: skip
EXPECTED: Final = (
    Refused, Unreachable, Malformed, RequestValidationError, HTTPException, *BUS_ERRORS,
)  # fmt: skip
"""The errors that a route may raise without being at fault."""


class Reason(Model):
    code: str
    message: str
    may_apply: bool = Field(
        default=False,
        description="With the code `unreachable`: whether the request may have been applied, or "
        "may still be.",
    )


class Error(Model):
    error: Reason
    problems: list[Problem]


def error_body(
    path: str, code: str, message: str, problems: Sequence[Problem] = (), *, may_apply: bool = False
) -> Json:
    """An error's JSON, in the shape that the request's `path` calls for."""
    message = valid_unicode(message)
    if path.startswith("/apis/"):
        message = " ".join([message, *(f"{p.path}: {p.message}. {p.fix}" for p in problems)])
        return {
            "code": _GRPC_CODE.get(code, 9),
            "message": message,
            "error": message,
            "details": [],
        }
    reason = Reason(code=code, message=message, may_apply=may_apply)
    return Error(error=reason, problems=list(problems)).model_dump()


def error_response(request: Request, error: Exception) -> JSONResponse:
    """The response for one of the `EXPECTED` errors."""
    status, code, message = 503, "unreachable", str(error)
    problems: Sequence[Problem] = ()
    headers: Mapping[str, str] | None = None
    match error:
        case Refused():
            status, code, problems = _HTTP_STATUS.get(error.code, 409), error.code, error.problems
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
        case Malformed():  # A stored object can go between two reads, as at an undeploy.
            status, code = 409, "conflict"
        case RequestValidationError():
            status, code = 400, "invalid"
            message = " ".join(map(_describe_invalid_field, error.errors()[:20]))
        case HTTPException():
            code = _CODES.get(error.status_code, "invalid")
            status, message, headers = error.status_code, error.detail, error.headers
        case _ if not isinstance(error, Unreachable):
            message = f"the bus does not answer ({message or 'timeout'})"
    may_apply = isinstance(error, Unanswered)
    # The bus can also fail after the change, while the route reads what to answer with.
    if code == "unreachable" and not may_apply and getattr(request.state, "may_apply", False):
        may_apply, message = True, f"{message.rstrip('.')}. The request may have been applied."
    body = error_body(request.scope["path"], code, message, problems, may_apply=may_apply)
    return JSONResponse(body, status, headers)


def handle_errors(app: FastAPI) -> None:
    async def reply(request: Request, error: Exception) -> JSONResponse:
        return error_response(request, error)

    for kind in EXPECTED:
        app.add_exception_handler(kind, reply)


def _describe_invalid_field(error: Json) -> str:
    if error["type"] == "json_invalid":
        return f"The body is not valid JSON, at character {error['loc'][-1]}."
    if isinstance(error.get("input"), bytes):
        return "Send the body with `Content-Type: application/json`."
    return f"{'.'.join(map(str, error['loc'][1:] or error['loc']))}: {error['msg']}."
