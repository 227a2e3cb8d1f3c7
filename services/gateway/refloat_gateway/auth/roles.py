"""Checks the caller's role for each request, and gives the route a `Context` for one project.

A route says what it needs with `@needs`. One that does not is refused to everybody. A route about a
run is in that run's project, and any other in the one that the query's `project` names.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any, Final, Literal, TypeAlias, TypeVar

from fastapi import Query, Request

from refloat.common.errors import Refused
from refloat.common.problems import quote
from refloat.common.teams import DEFAULT_PROJECT, PROJECT_PATTERN, Role
from refloat.config.identities import Identity
from refloat.config.operator_file import OperatorConfig
from refloat.protocol.commands import no_such_run
from refloat_gateway.auth.callers import Caller, Callers
from refloat_gateway.auth.guard import OPEN_PATHS
from refloat_gateway.context import Shared

Need: TypeAlias = Role | Literal["nothing", "a token", "installation admin"]
F = TypeVar("F", bound=Callable[..., Any])

_NEEDS: Final[dict[object, Need]] = {}
_PROJECT: Final = "The project. By default it is `default`, or the caller's only one."


def needs(need: Need) -> Callable[[F], F]:
    def note(endpoint: F) -> F:
        _NEEDS[endpoint] = need
        return endpoint

    return note


async def authorise(
    request: Request, project: Annotated[str | None, Query(description=_PROJECT)] = None
) -> None:
    need = _NEEDS.get(request.scope["endpoint"])
    if need == "nothing" and request.scope["path"] in OPEN_PATHS:
        return
    if need is None or need == "nothing":
        raise Refused("forbidden", "this route names no role, so nobody may use it. Report it.")
    shared: Shared = request.app.state.shared
    callers: Callers = request.app.state.callers
    caller: Caller = request.state.caller
    if need in ("a token", "installation admin"):
        chosen = DEFAULT_PROJECT
    else:
        chosen = await _project_of(request, project, caller.identity, shared)

    def check(identity: Identity) -> None:
        config = shared.config.current
        if need == "installation admin":
            if not identity.is_admin(config):
                who = "an admin of the installation, as `auth.admins` names them"
                raise Refused("forbidden", f"this needs {who}, and {identity.name} is not one.")
        elif need != "a token":
            identity.require(need, chosen, config)

    async def check_again() -> None:
        if (identity := await callers.identity_of(caller.holder)) is None:
            raise Refused("unauthorized", "the token has expired or was revoked")
        check(identity)

    check(caller.identity)
    request.state.context = shared.context_for(caller.identity, chosen)
    if caller.holder and need != "a token":  # Signing out must be able to answer.
        request.state.check_again = check_again


async def _project_of(request: Request, named: str | None, who: Identity, shared: Shared) -> str:
    config = shared.config.current
    if named is not None and not re.fullmatch(PROJECT_PATTERN, named):
        raise Refused("invalid", f"project: {quote(named)} is not a project's name.")
    if (run_id := request.path_params.get("run_id")) is None:
        return _chosen(named, who, config)
    found = await shared.reader.project_of(run_id)
    if found and who.roles_in(found, config):
        return found
    # Another project's run gets the answer that a missing one does. A delete goes on to the
    # scheduler, which knows whether it repeats one that was applied.
    is_delete = request.method == "DELETE" or request.scope["path"].endswith("/RunDeleteRequested")
    runs_in = [name for name, roles in who.projects(config).items() if "runner" in roles]
    if is_delete and runs_in:
        return runs_in[0]
    raise no_such_run(run_id)


def _chosen(named: str | None, who: Identity, config: OperatorConfig) -> str:
    if named and who.is_admin(config):
        config.check_project(named)
    if (project := named or who.usual_project(config)) is None and (own := who.projects(config)):
        fix = "Choose one with --project or REFLOAT_PROJECT, or in the address with ?project=."
        raise Refused("invalid", f"{who.name} has the projects {', '.join(own)}. {fix}")
    return project or DEFAULT_PROJECT
