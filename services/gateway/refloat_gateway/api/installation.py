"""The routes about the installation's health and pools."""

from typing import Annotated, cast

from fastapi import APIRouter, Query, Request

from refloat.bus.discovery import ROLES, Finding
from refloat.client.installation import Diagnosis, Pool
from refloat.common.errors import RefloatError
from refloat.common.model import Model
from refloat_gateway.auth.people import People
from refloat_gateway.auth.roles import needs
from refloat_gateway.context import Ctx

router = APIRouter()


class Pools(Model):
    pools: list[Pool]


@router.get("/doctor")
@needs("installation admin")
async def doctor(context: Ctx, request: Request) -> Diagnosis:
    """Check the bus, the services, the store, the cluster, the operator's file and sign-in."""
    diagnosis, people = await context.transport.diagnose(), cast(People, request.app.state.people)
    if oidc := context.config.current.auth.oidc:
        try:
            await people.check_provider()
            finding = Finding(part="sign-in", ok=True, message=f"{oidc.issuer} answers")
        except RefloatError as error:
            finding = Finding(part="sign-in", ok=False, message=str(error))
        diagnosis.findings.append(finding)
    if fault := context.config.fault:
        fix = "Its last good version is in force until you mend it."
        diagnosis.findings.append(Finding(part="config", ok=False, message=fault, fix=fix))
    diagnosis.ok = all(each.ok for each in diagnosis.findings)
    return diagnosis


@router.get("/pools")
@needs("viewer")
async def list_pools(context: Ctx) -> Pools:
    """Who holds and who waits for each pool that is in use."""
    return Pools(pools=await context.transport.pools())


@router.get("/absences", include_in_schema=False)
@needs("a token")
async def list_absences(context: Ctx, role: Annotated[list[str], Query()]) -> list[str]:
    """A message for each of these services that is down."""
    return await context.transport.absences(each for each in ROLES if each in role)
