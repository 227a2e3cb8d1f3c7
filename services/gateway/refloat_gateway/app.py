"""Builds the FastAPI application from the routes, the guard and the dashboard's files."""

from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

from refloat_gateway.api import (
    approvals,
    client,
    commands,
    events,
    files,
    form,
    installation,
    pages,
    pipelines,
    runs,
    sign_in,
    teams,
)
from refloat_gateway.auth.guard import Guard
from refloat_gateway.auth.roles import authorise
from refloat_gateway.errors import Error, handle_errors
from refloat_gateway.kfp import routes as kfp

_ERRORS: dict[int | str, dict[str, Any]] = {"default": {"model": Error, "description": "Refused"}}


def create_app(names: list[str], public_url: str | None = None) -> FastAPI:
    """The application, which answers requests for the loopback address and the host `names`.

    The caller must put `shared`, `callers` and `people` in `app.state` before serving it.
    """
    # FastAPI's Swagger and ReDoc pages are turned off, because they load scripts from a CDN.
    app = FastAPI(
        title="Refloat",
        version="1",
        dependencies=[Depends(authorise)],
        redirect_slashes=False,  # Behind a proxy it would send callers to the wrong address.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(Guard, names=names, public_url=public_url)
    handle_errors(app)
    # This only declares the token in the OpenAPI document. `Guard` is what checks it.
    bearer_scheme = [Depends(HTTPBearer(auto_error=False))]
    for routes in (runs, commands, approvals, files, pipelines, events, installation, teams):
        app.include_router(
            routes.router, prefix="/api/v1", dependencies=bearer_scheme, responses=_ERRORS
        )
    for routes in (form, pages, sign_in, client):
        app.include_router(routes.router, prefix="/api/v1", include_in_schema=False)
    app.include_router(kfp.router, prefix="/apis/v2beta1", include_in_schema=False)
    dashboard = Path(__file__).with_name("dashboard")
    app.mount("/dashboard", StaticFiles(directory=dashboard))
    app.add_route("/", lambda _: FileResponse(dashboard / "index.html"), include_in_schema=False)
    app.add_route(sign_in.CALLBACK, sign_in.return_to_dashboard, include_in_schema=False)
    return app
