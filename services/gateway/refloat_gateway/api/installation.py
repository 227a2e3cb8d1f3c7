"""The routes about the installation's health and pools."""

from typing import Annotated

from fastapi import APIRouter, Query

from refloat.bus.discovery import ROLES
from refloat.client.installation import Diagnosis, Pool
from refloat.common.model import Model
from refloat_gateway.auth.roles import needs
from refloat_gateway.context import Ctx

router = APIRouter()


class Pools(Model):
    pools: list[Pool]


@router.get("/doctor")
@needs("installation admin")
async def doctor(context: Ctx) -> Diagnosis:
    """Check the bus, the services, the store and the cluster."""
    return await context.transport.diagnose()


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
