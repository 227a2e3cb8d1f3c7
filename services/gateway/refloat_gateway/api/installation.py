"""The routes about the installation's health and pools, and those for the dashboard's sign-in."""

from fastapi import APIRouter, Request

from refloat.client.installation import Diagnosis, Installation, Pool
from refloat.common.model import Model
from refloat.plan.model import BackendName
from refloat_gateway.auth import ticket
from refloat_gateway.context import Ctx

router = APIRouter()


class Pools(Model):
    pools: list[Pool]


@router.get("/doctor")
async def doctor(context: Ctx) -> Diagnosis:
    """Check the bus, the services, the store and the cluster."""
    return await Installation(context.bus).diagnose(context.settings)


@router.get("/pools")
async def list_pools(context: Ctx) -> Pools:
    """Who holds and who waits for each pool that is in use."""
    return Pools(pools=await Installation(context.bus).pools())


@router.post("/tickets", include_in_schema=False)
async def make_ticket(request: Request, target: str) -> str:
    """A ticket for a download link. See `auth.ticket`."""
    return ticket(request.app.state.token, target)


@router.get("/token", include_in_schema=False)
async def redeem_ticket(request: Request) -> str:
    """Give the token to a browser that has a ticket for this route.

    `refloat ui` puts such a ticket in the link that it opens, so the token is in no command line.
    """
    return str(request.app.state.token)


@router.get("/absences", include_in_schema=False)
async def list_absences(context: Ctx, backend: BackendName) -> list[str]:
    """A message for each service that every run on this back end needs and that is down."""
    roles = ("scheduler", "compiler", "retry", f"executor.{backend}")
    return await Installation(context.bus).absences(roles)
