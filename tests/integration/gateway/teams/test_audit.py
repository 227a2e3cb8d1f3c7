"""Who did what is recorded, and a trigger acts only while its deployer may."""

import pytest

from tests.support.http import ask
from tests.support.pipelines import write
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

LISTENS = "triggers: [{event: go}]\ntasks: {t: {sleep: 0s}}"


async def test_the_trail_says_who_did_what_and_outlives_it(team, tmp_path):
    runner, lead = (
        await team.member("vision-runner", name="r"),
        await team.member("vision-approver", name="a"),
    )
    await runner.until(
        await runner.submit("tasks: {t: {approval: Go?}}", run_id="x"), "GateReached"
    )
    await runner.client.cancel("x")
    await runner.wait("x")
    await runner.client.retry("x")
    await runner.until("x", "GateReached", epoch=2)
    await lead.client.approve("x", "t", comment="fine")
    await runner.wait("x")
    await runner.client.delete("x")
    http = await team.http(await team.session("vision-viewer"))

    async def trail(query=""):
        entries = (await ask(http, "GET", f"audit?{query}"))["entries"]
        return [f"{each['by']} {each['action']} {each['name']}" for each in reversed(entries)]

    async def has_the_delete():
        return "r deleted x" in await trail()

    await eventually(has_the_delete)
    await runner.client.deploy(write(tmp_path, LISTENS, "p.yaml"))
    await runner.client.pause("p")
    await runner.client.undeploy("p")
    assert await trail() == [
        "r submitted x", "r cancelled x", "r retried x", "a approved x", "r deleted x",
        "r deployed p", "r paused p", "r undeployed p",
    ]  # fmt: skip
    assert await trail("by=a") == ["a approved x"]
    cursor = (await ask(http, "GET", "audit?name=p&limit=2"))["next"]
    assert await trail(f"name=p&cursor={cursor}") == ["r deployed p"]
    outsider = await team.http(await team.session("audio-admin"))
    assert (await ask(outsider, "GET", "audit"))["entries"] == []


async def fire(someone):
    """Publishes the event, and returns the firing once it has been carried out."""
    known = len((await someone.client.pipeline("p")).firings)
    await someone.client.publish("go")

    async def latest():
        firings = (await someone.client.pipeline("p")).firings
        return len(firings) > known and firings[0].state != "starting" and firings[0]

    return await eventually(latest)


@pytest.mark.parametrize("deployer", ["leaver", "token:ci"])
async def test_a_trigger_runs_as_its_deployer_and_stops_when_they_may_not(team, tmp_path, deployer):
    stays = await team.member("vision-runner", name="stayer")
    if deployer == "leaver":
        leaves = await team.member("vision-runner", name=deployer)
    else:
        leaves = await team.runner(await team.token("ci", "runner"))
    await leaves.client.deploy(write(tmp_path, LISTENS, "p.yaml"))
    assert (await stays.wait((await fire(stays)).run_id)).submitted_by == deployer

    if deployer == "leaver":
        await team.session("vision-viewer", name=deployer)
    else:
        await team.access.revoke_token("vision", "ci", "the test")
    stopped = await fire(stays)
    assert stopped.state == "failed"
    assert stopped.reason.startswith(f"{deployer}, who deployed it")
    assert stopped.reason.endswith("refloat deploy p@latest")
    assert len(await stays.client.list()) == 1

    await stays.client.deploy("p@latest")
    assert (await stays.wait((await fire(stays)).run_id)).submitted_by == "stayer"
