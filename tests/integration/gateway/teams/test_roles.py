"""Every route with every role, and what a role may not do although it may use the route."""

import re

import pytest
from fastapi.routing import iter_route_contexts

from refloat_gateway.app import create_app
from refloat_gateway.auth import roles
from tests.support.http import ask
from tests.support.teams import ROLES, refusal

WAITS = "tasks: {review: {approval: Go?}}"
V1, KFP = "/api/v1", "/apis/v2beta1"

# A route that only reads needs viewer, and any other needs runner, unless it is listed here.
EXCEPTIONS = {
    "nothing": [
        f"GET {V1}/auth",
        f"POST {V1}/auth/start",
        f"POST {V1}/auth/finish",
        f"POST {V1}/auth/terminal",
        f"GET {KFP}/healthz",
    ],
    "a token": [
        f"GET {V1}/me",
        f"GET {V1}/absences",
        f"GET {V1}/absences/triggers",
        f"POST {V1}/tickets",
        f"POST {V1}/auth/confirm",
        f"POST {V1}/auth/sign-out",
        # These only say that there is no such route.
        f"POST {KFP}/workflows",
        f"POST {KFP}/scheduledworkflows",
        f"POST {KFP}/visualizations/{{namespace}}",
        *(f"{verb} {KFP}/{{rest:path}}" for verb in ("GET", "POST", "PUT", "PATCH", "DELETE")),
    ],
    "viewer": [f"POST {V1}/client/runs/{{run_id}}/file"],
    "runner": [f"GET {V1}/client/executor"],
    "approver": [
        f"POST {V1}/runs/{{run_id}}/approve",
        f"POST {V1}/runs/{{run_id}}/reject",
        f"POST {V1}/client/runs/{{run_id}}/ApprovalAnswered",
    ],
    "admin": [f"GET {V1}/tokens", f"POST {V1}/tokens", f"DELETE {V1}/tokens/{{name}}"],
    "installation admin": [f"GET {V1}/doctor", f"DELETE {V1}/people"],
    "installation token": [f"GET {V1}/token"],
}
# Who gets in, besides the installation's token, for what a route needs.
ADMITTED = {
    "nothing": {"anonymous", "outsider", *ROLES, "platform"},
    "a token": {"outsider", *ROLES, "platform"},
    "viewer": {*ROLES, "platform"},
    "runner": {"runner", "admin", "platform"},
    "approver": {"approver", "admin", "platform"},
    "admin": {"admin", "platform"},
    "installation admin": {"platform"},
    "installation token": set(),
}


def routes():
    """Each route under /api, such as `GET /api/v1/runs`, with what it must need."""
    listed = {route: need for need, routes in EXCEPTIONS.items() for route in routes}
    found = {
        f"{method} {route.path}": "viewer" if method == "GET" else "runner"
        for route in iter_route_contexts(create_app([]).routes)
        if route.path.startswith("/api")
        for method in route.methods
    }
    assert listed.keys() <= found.keys()
    # Signing out comes last, since it ends the session that asks.
    return sorted((found | listed).items(), key=lambda pair: "sign-out" in pair[0])


async def call(http, route, run_id="r"):
    """Returns the status, and the body of a refusal. No route takes a list as its body."""
    method, path = route.split()
    path = re.sub(r"\{.*?\}", "x", path.replace("{run_id}", run_id))
    body = {} if method == "GET" else {"json": [[]]}
    async with http.request(method, path, params={"project": "vision"}, **body) as reply:
        return reply.status, await reply.text() if reply.status >= 400 else ""


@pytest.mark.slow
async def test_every_route_admits_exactly_the_roles_that_it_should(team):
    groups = {role: f"vision-{role}" for role in ROLES}
    groups |= {"outsider": "audio-admin", "platform": "platform"}
    callers = {who: await team.http(await team.session(group)) for who, group in groups.items()}
    callers["anonymous"] = await team.http(None)
    owner = await team.member("vision-runner")
    await owner.until(await owner.submit(WAITS, run_id="r"), "GateReached")
    before, everything = await owner.client.get("r"), routes()
    assert len(everything) > 100

    for route, need in everything:
        for who in callers.keys() - ADMITTED[need]:
            status, said = answer = await call(callers[who], route)
            if who == "anonymous":
                assert status == 401, (route, said)
            elif who == "outsider" and "{run_id}" in route:
                # Another project's run gets the very answer that a missing one does.
                missing = await call(callers[who], route, "q")
                assert status >= 400, route
                assert re.sub(r"\bq\b", "r", str(missing)) == str(answer), route
            else:
                assert status == 403, (route, who, said)
                assert need not in ROLES or f"needs the role {need} in" in said, (route, said)
    assert await owner.client.get("r") == before
    assert len((await ask(callers["viewer"], "GET", "audit"))["entries"]) == 1

    for route, need in everything:
        for who in sorted(ADMITTED[need]):
            status, said = await call(callers[who], route)
            assert status not in (401, 403, 500), (route, who, said)


async def test_a_route_that_names_no_role_is_refused_even_to_the_installations_token(
    team, monkeypatch
):
    http = await team.http(team.gateway.token)
    await ask(http, "GET", "runs")
    monkeypatch.setattr(roles, "_NEEDS", {})
    assert "names no role" in (await ask(http, "GET", "runs", 403))["error"]["message"]


async def test_only_those_whom_an_approval_names_may_answer_it_and_under_their_own_name(team):
    owner = await team.member("vision-runner")
    source = "tasks: {review: {approval: {message: Go?, approvers: ['group:leads']}}}"
    await owner.until(await owner.submit(source, run_id="r"), "GateReached")
    for groups, expected in (
        (["vision-approver"], "only group:leads may answer"),
        (["vision-admin"], "only group:leads may answer"),
        (["vision-runner", "leads"], "needs the role approver"),
    ):
        someone = await team.member(*groups, name="someone@example.com")
        code, message = await refusal(someone.client.approve("r", "review"))
        assert (code, expected in message) == ("forbidden", True), message

    # Nobody can bring their own groups, nor answer under another's name.
    http = await team.http(await team.session("vision-approver"))
    forged = {"node_id": "review", "approved": True, "principals": ["group:leads"]}
    await ask(http, "POST", "client/runs/r/ApprovalAnswered", 403, json=forged)
    lead = await team.member("vision-approver", "leads", name="lead@example.com")
    assert (await refusal(lead.client.approve("r", "review", by="another")))[0] == "invalid"
    await lead.client.approve("r", "review")
    assert (await owner.wait("r")).node("review").outputs == {"by": "lead@example.com"}


async def test_a_runner_deletes_only_their_own_runs_and_an_admin_anybodys(team):
    first, second = [await team.member("vision-runner", name=name) for name in ("one", "two")]
    for run_id in ("a", "b"):
        run = await first.run("tasks: {t: {sleep: 0s}}", run_id=run_id)
        assert (run.project, run.submitted_by) == ("vision", "one")
    code, message = await refusal(second.client.delete("a"))
    assert (code, "needs the role admin" in message) == ("forbidden", True)
    await first.client.delete("a")
    await (await team.member("vision-admin")).client.delete("b")


async def test_a_change_of_roles_counts_at_once(team):
    someone = await team.member("vision-runner", project="vision")
    assert await someone.client.list() == []
    team.config["projects"]["vision"]["roles"] = {}
    team.save()
    assert (await refusal(someone.client.list()))[0] == "forbidden"


@pytest.mark.parametrize("project", ["audio", "no-such-project"])
async def test_a_refusal_does_not_say_whether_a_project_exists(team, project):
    someone = await team.member("vision-admin", name="one", project=project)
    assert await refusal(someone.client.list()) == (
        "forbidden",
        f"this needs the role viewer in the project '{project}', and one has no role there. "
        "Ask an admin for it, or choose one of your projects: vision.",
    )


async def test_doctor_says_that_a_change_is_not_in_force_and_that_the_provider_is_down(team):
    admin = await team.http(await team.session("platform"))
    team.config["projects"]["vision"]["roles"] = {"runners": []}
    team.save()
    findings = (await ask(admin, "GET", "doctor"))["findings"]
    faults = {each["part"]: each["message"] for each in findings if not each["ok"]}
    assert "runners" in faults["config"] and "auth.oidc.issuer" in faults["sign-in"]
