"""Gathers KFP's routes, and answers those that have no part in Refloat."""

from fastapi import APIRouter

from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import quote
from refloat_gateway.auth.roles import needs
from refloat_gateway.kfp import experiments, pipelines, recurring_runs, runs

router = APIRouter()
for _routes in (runs, experiments, pipelines, recurring_runs):
    router.include_router(_routes.router)


@router.get("/healthz")
@needs("nothing")
async def healthz() -> Json:
    return {"multi_user": False}


@router.get("/auth")
@needs("viewer")
async def authorize() -> Json:
    """KFP's UI asks this before it shows a project's artifacts."""
    return {}


@router.post("/workflows")
@router.post("/scheduledworkflows")
@needs("a token")
async def report_workflow() -> Json:
    message = "only KFP's own agent reports workflows, and Refloat has no use for it. Create a run."
    raise Refused("invalid", message)


@router.post("/visualizations/{namespace}")
@needs("a token")
async def create_visualization() -> Json:
    fix = "Write an HTML or Markdown artifact in a task."
    raise Refused(
        "invalid", f"a visualization runs code on the server, which Refloat never does. {fix}"
    )


@router.api_route("/{rest:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
@needs("a token")
async def unknown_route(rest: str) -> Json:
    raise Refused("not_found", f"KFP's API has no route {quote(rest)} for this method.")
