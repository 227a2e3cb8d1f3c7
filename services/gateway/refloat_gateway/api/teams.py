"""The routes about the caller, a project's API tokens, and its audit trail."""

from typing import Annotated

import structlog
from fastapi import APIRouter, Query
from pydantic import ConfigDict

from refloat.common.model import Model
from refloat.protocol import access, audit_trail
from refloat.protocol.access import ApiToken, CreatedToken, Whoami
from refloat.protocol.audit_trail import AuditPage
from refloat.protocol.events import FORMAT_VERSION
from refloat_gateway.auth.roles import needs
from refloat_gateway.context import Ctx

log = structlog.get_logger()
router = APIRouter()


# FastAPI needs a request's schema built already. The shared models defer that, so that a command's
# start does not pay for it.
class AuditQuery(audit_trail.AuditQuery):
    model_config = ConfigDict(defer_build=False)


class NewToken(access.NewToken):
    model_config = ConfigDict(defer_build=False)


class Tokens(Model):
    tokens: list[ApiToken]


@router.get("/me")
@needs("a token")
async def whoami(context: Ctx) -> Whoami:
    """Who the caller is, and their roles in each project."""
    who, config = context.caller, context.config.current
    return Whoami(
        name=who.name,
        is_admin=who.is_admin(config),
        is_trusted=who.is_trusted,
        projects=who.projects(config),
        project=who.usual_project(config),
        format=FORMAT_VERSION,
    )


@router.get("/audit")
@needs("viewer")
async def read_audit_trail(context: Ctx, query: Annotated[AuditQuery, Query()]) -> AuditPage:
    """Who did what in the project, the newest first."""
    return await context.transport.audit_trail(query)


@router.post("/tokens", status_code=201)
@needs("admin")
async def create_token(context: Ctx, body: NewToken) -> CreatedToken:
    """Create an API token with one role in the project. Only this answer has its secret."""
    return await context.transport.create_token(body)


@router.get("/tokens")
@needs("admin")
async def list_tokens(context: Ctx) -> Tokens:
    """The project's API tokens, without their secrets."""
    return Tokens(tokens=await context.transport.tokens())


@router.delete("/tokens/{name}", status_code=204)
@needs("admin")
async def revoke_token(context: Ctx, name: str) -> None:
    """Revoke an API token at once. That also ends its open streams, and stops its triggers."""
    await context.transport.revoke_token(name)


@router.delete("/people", status_code=204, include_in_schema=False)
@needs("installation admin")
async def sign_somebody_out(context: Ctx, name: str) -> None:
    await context.transport.sign_out(name)
    log.info("signed out by an admin", name=name, by=context.caller.name)
