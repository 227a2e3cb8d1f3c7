"""The routes by which the dashboard and `refloat login` sign in. They are not public API."""

from typing import Annotated, Final

import structlog
from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import RedirectResponse

from refloat.bus.access import Access
from refloat.common.errors import Refused
from refloat.protocol.access import terminal_code
from refloat_gateway.auth.callers import Caller, Callers, address_of
from refloat_gateway.auth.people import People
from refloat_gateway.auth.roles import needs
from refloat_gateway.bodies import Body
from refloat_gateway.context import Shared

CALLBACK: Final = "/auth/callback"

log = structlog.get_logger()
router = APIRouter()


class Start(Body):
    afresh: bool = False
    """After a sign-out, the provider must ask who is there although it remembers the last one."""


class Finish(Body):
    attempt: str
    answer: dict[str, str]


class Confirmation(Body):
    code: Annotated[str, Field(pattern="^[A-Z2-7]{4}(-[A-Z2-7]{4}){3}$")]


class Terminal(Body):
    secret: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


@router.get("/auth")
@needs("nothing")
async def describe_sign_in(request: Request) -> dict[str, bool]:
    return {"oidc": _shared(request).config.current.auth.oidc is not None}


@router.post("/auth/start")
@needs("nothing")
async def start_sign_in(request: Request, body: Start) -> dict[str, str]:
    # The guard has checked the origin, and the provider checks the whole against its own list.
    base = _shared(request).settings.dashboard_url or request.headers.get("origin")
    redirect_uri = str(base or request.base_url).rstrip("/") + CALLBACK
    url, attempt = await _people(request).start_sign_in(redirect_uri, afresh=body.afresh)
    return {"url": url, "attempt": attempt}


async def return_to_dashboard(request: Request) -> RedirectResponse:
    """Only the tab that began the sign-in can finish it, because only that has the attempt."""
    return RedirectResponse(f"../#/signed-in?{request.url.query}", 303)


@router.post("/auth/finish")
@needs("nothing")
async def finish_sign_in(request: Request, body: Finish) -> str:
    return await _people(request).finish_sign_in(body.attempt, body.answer, address_of(request))


@router.post("/auth/sign-out", status_code=204)
@needs("a token")
async def sign_out(request: Request) -> None:
    await Access(_shared(request).bus).end_session(request.state.caller.holder)


@router.post("/auth/confirm", status_code=204)
@needs("a token")
async def confirm_terminal(request: Request, body: Confirmation) -> None:
    caller: Caller = request.state.caller
    if caller.identity.is_trusted or caller.identity.grant:
        fix = "Sign out, and sign in through your provider."
        raise Refused("forbidden", f"only a person can sign a terminal in, and not a token. {fix}")
    await Access(_shared(request).bus).let_terminal_in(body.code, caller.holder)
    log.info("signed a terminal in", name=caller.identity.name, address=address_of(request))


@router.post("/auth/terminal")
@needs("nothing")
async def fetch_terminals_token(request: Request, body: Terminal) -> str | None:
    return await Access(_shared(request).bus).take_offer(terminal_code(body.secret))


@router.post("/tickets")
@needs("a token")
async def make_ticket(request: Request, target: str) -> str:
    """A ticket for a download link, which gives no more than the caller may have."""
    callers: Callers = request.app.state.callers
    return callers.ticket_for(request.state.caller, target)


@router.get("/token")
@needs("a token")
async def redeem_ticket(request: Request) -> str:
    """Give the installation's token to a browser that has a ticket which was signed with it.

    `refloat ui` puts such a ticket in the link that it opens, so the token is in no command line.
    """
    if not request.state.caller.identity.is_trusted:
        raise Refused("forbidden", "this needs the installation's own token.")
    return str(request.app.state.callers.token)


def _shared(request: Request) -> Shared:
    shared: Shared = request.app.state.shared
    return shared


def _people(request: Request) -> People:
    people: People = request.app.state.people
    return people
