"""What a member of one project can and cannot do to another. tests/cluster has the namespaces."""

import pytest

from refloat.client.asynchronous import transport_of
from refloat.protocol.internal import FileRequest
from tests.support.http import ask
from tests.support.pipelines import lines, write
from tests.support.receiver import receiving
from tests.support.teams import refusal
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

MAKES = """
    tasks:
      t:
        script: echo ran >> "$SCRATCH/ran"; echo private > "$REFLOAT_OUTPUTS/o"; echo said
        outputs: {o: path}
        cache: true
"""
READS = """
    params: {data: {type: path}}
    tasks: {t: {command: [cat, "${{ params.data }}"]}}
"""


@pytest.fixture
async def vision(team):
    return await team.member("vision-admin")


@pytest.fixture
async def audio(team):
    return await team.member("audio-admin")


def reason(run):
    assert run.state in ("failed", "rejected"), run
    return run.cause.message if run.cause else run.problems[0].message


async def test_runs_logs_artifacts_and_the_cache_are_a_projects_own(team, vision, audio, tmp_path):
    theirs = await vision.run(MAKES, run_id="theirs")
    assert (await vision.run(MAKES)).node("t").cached_from == "theirs"
    team.give_processes_to("audio")
    own = await audio.run(MAKES, run_id="own")
    assert (own.node("t").cached_from, lines(tmp_path / "ran")) == (None, ["ran", "ran"])
    assert [run.run_id for run in await audio.client.list()] == ["own"]
    for attempt in (
        audio.client.get("theirs"),
        audio.log("theirs", "t"),
        audio.client.download("theirs", "t", "o", tmp_path / "o"),
        audio.client.retry("theirs"),
        audio.client.delete("theirs"),
    ):
        assert (await refusal(attempt))[0] == "not_found"

    # Knowing an artifact's URI does not help, as a parameter or in a request about one's own run.
    artifact, http = (
        theirs.node("t").outputs["o"],
        await team.http(await team.session("audio-admin")),
    )
    mine = own.node("t").outputs["o"]["uri"]
    roundabout = (
        mine.split("/projects/")[0] + "/projects/audio/../" + artifact["uri"].split("/projects/")[1]
    )
    for given in (artifact, artifact["uri"], roundabout):
        started = await ask(
            http,
            "POST",
            "runs",
            201,
            json={"source": write(tmp_path, READS).read_text(), "params": {"data": given}},
        )
        assert "not an artifact of the project audio" in reason(await audio.wait(started["run_id"]))
    for uri in (mine, artifact["uri"], roundabout):
        request = FileRequest(
            run_id="own", run_uid=own.run_uid, node_id="t", attempt=1, uri=uri, member=""
        )
        reading = anext(transport_of(audio.client).read_file(own, request, None))
        if uri == mine:
            assert await reading == b"private\n"
        else:
            await refusal(reading)

    await audio.client.delete("own")
    await vision.client.download("theirs", "t", "o", tmp_path / "o")
    assert (tmp_path / "o").read_text() == "private\n"


async def test_an_id_that_another_project_has_is_refused_even_for_the_same_pipeline(
    team, vision, audio
):
    source = "tasks: {t: {sleep: 0s}}"
    before = await vision.run(write(vision.folder, source), run_id="taken")
    team.give_processes_to("audio")
    code, message = await refusal(audio.submit(write(audio.folder, source), run_id="taken"))
    assert (code, "vision" in message) == ("conflict", False)
    assert await vision.client.get("taken") == before


async def test_only_the_project_that_the_operator_names_may_run_processes(audio, runner):
    for someone in (audio, runner):  # The second is on the bus, in the default project.
        code, message = await refusal(someone.submit(MAKES, backend="process"))
        assert (code, "may not run processes" in message) == ("forbidden", True)


async def test_a_bucket_needs_the_operators_leave(vision, tmp_path):
    source = f"    triggers: [{{files: 's3://raw/audio/*', params: {{data: /x}}}}]{READS}"
    refused = await refusal(vision.client.deploy(write(tmp_path, source)))
    assert "may not go there for the project vision" in refused[1]


async def test_stored_pipelines_and_their_names_are_a_projects_own(team, vision, audio, tmp_path):
    await vision.client.deploy(write(tmp_path, "tasks: {theirs: {sleep: 0s}}", "train.yaml"))
    team.give_processes_to("audio")
    assert await audio.client.pipelines() == []
    for attempt in (
        audio.client.submit("train@1"),
        audio.submit("tasks: {t: {pipeline: train@1}}"),
        audio.client.pause("train"),
        audio.client.undeploy("train"),
    ):
        assert (await refusal(attempt))[0] == "not_found"
    http, calls = (
        await team.http(await team.session("audio-admin")),
        "tasks: {t: {pipeline: train@1}}",
    )
    assert (await ask(http, "POST", "runs", 201, json={"source": calls}))["state"] == "rejected"
    for someone, is_found in ((vision, True), (audio, False)):  # As Argo's templates are looked up.
        assert bool(await transport_of(someone.client).stored_source("train")) == is_found
    own = await audio.client.deploy(write(tmp_path, "tasks: {own: {sleep: 0s}}", "train.yaml"))
    assert own.version == 1
    assert [node.id for node in (await audio.wait(await audio.client.submit("train@1"))).nodes] == [
        "own"
    ]
    await audio.client.undeploy("train")
    assert (await vision.client.pipeline("train")).version == 1


async def test_events_and_the_ends_of_runs_fire_only_their_own_projects_triggers(
    team, vision, audio, tmp_path
):
    listens = "triggers: [{event: go}, {run: first}]\ntasks: {t: {sleep: 0s}}"
    first = write(tmp_path, "tasks: {t: {sleep: 0s}}", "first.yaml")
    await vision.client.deploy(first)
    await vision.client.deploy(write(tmp_path, listens, "listens.yaml"))
    team.give_processes_to("audio")
    await audio.client.deploy(first)
    await audio.wait(await audio.client.submit("first@1"))
    await audio.client.publish("go", event_id="same")

    # What comes later is handled later. So once these have fired, the others would have.
    team.give_processes_to("vision")
    await vision.client.publish("go", event_id="same")
    await vision.wait(await vision.client.submit("first@1", run_id="own"))

    async def fired():
        found = {each.source for each in (await vision.client.pipeline("listens")).firings}
        return "own" in found and "go" in found

    await eventually(fired)
    assert len((await vision.client.pipeline("listens")).firings) == 2


async def test_each_project_has_pools_of_its_own(team, vision, audio):
    for project in team.config["projects"].values():
        project["pools"] = {"gpu": 1}
    team.save()
    await vision.submit("tasks: {t: {script: 'HOLD', pool: gpu}}")
    await vision.held()
    team.give_processes_to("audio")
    assert await transport_of(audio.client).pools() == []
    assert (await audio.run("tasks: {t: {script: 'true', pool: gpu}}")).state == "succeeded"
    assert [pool.name for pool in await transport_of(vision.client).pools()] == ["gpu"]


@pytest.mark.parametrize("team", [{"slots": 1}], indirect=True)
async def test_a_project_holds_no_more_slots_than_its_limit(vision):
    alone = {"script": 'mkdir "$SCRATCH/lock" && sleep 0.1 && rmdir "$SCRATCH/lock"', "retry": 0}
    assert (await vision.run({"tasks": dict.fromkeys("abcd", alone)})).state == "succeeded"


async def test_a_retry_loads_no_file_that_somebody_elses_record_names(team, vision, tmp_path):
    private = write(tmp_path, "tasks: {private: {sleep: 0s}}", "private.yaml")
    await vision.run(private, run_id="genuine")
    genuine = (await transport_of(vision.client).reader.submission("genuine")).local
    http, source = (
        await team.http(await team.session("vision-runner")),
        "tasks: {t: {command: ['false'], retry: 0}}",
    )
    for run_id, more in (("copied", {}), ("forged", {"reloads": True})):
        body = {"run_id": run_id, "source": source, "local": genuine.model_dump() | more}
        await ask(http, "POST", "client/RunSubmitted", json=body)
        await vision.wait(run_id)
        private.write_text("tasks: {edited: {sleep: 0s}}")
        await vision.client.retry(run_id)
        assert await vision.client.source(run_id) == source
    assert (await refusal(vision.client.retry("genuine")))[0] == "changed"


async def test_a_secret_address_is_a_projects_own_although_the_operator_has_its_name(
    team, vision, tmp_path
):
    rule = {"webhook": {"secret": "chat", "key": "url"}}
    team.config["notify"] = [rule]
    team.save()
    async with receiving() as receiver:
        for name, folder in (("operator", "home"), ("vision", "home/projects/vision")):
            (secret := tmp_path / folder / "secrets/chat").mkdir(parents=True)
            (secret / "url").write_text(f"http://{receiver.address}/{name}")
        fails = {"t": {"command": ["false"], "retry": 0}}
        await vision.client.deploy({"name": "p", "notify": [rule], "tasks": fails})
        await vision.client.submit("p@1")
        await eventually(lambda: len(receiver.taken) == 2)
    assert {path for path, _ in receiver.taken} == {"/operator", "/vision"}


async def test_kfps_experiments_are_a_projects_own(team):
    vision, audio = [
        await team.http(await team.session(f"{p}-runner")) for p in ("vision", "audio")
    ]
    path = "/apis/v2beta1/experiments"
    made = await ask(vision, "POST", path, json={"display_name": "secret plan"})
    assert "secret plan" not in str(await ask(audio, "GET", path))
    await ask(audio, "GET", f"{path}/{made['experiment_id']}", 404)
    await ask(audio, "POST", path, json={"display_name": "secret plan"})
