"""Stored pipelines: their versions, and each place in which one stands for a file."""

import json
import shutil

import pytest

from refloat import Refused, Unreachable
from tests.support.pipelines import stored_files, write
from tests.support.waiting import eventually

SOURCE = """
    name: greet
    params: {word: hi, who: {type: str}}
    files: [mark.txt]
    tasks:
      say:
        env: {TEXT: "${{ params.word }} ${{ params.who }}"}
        script: echo "$TEXT$(cat mark.txt)" > "$REFLOAT_OUTPUTS/text"
        outputs: {text: str}
    outputs: {text: "${{ tasks.say.outputs.text }}"}
"""


async def test_a_version_is_what_was_deployed_and_its_number_is_never_used_again(
    refloat, client, tmp_path
):
    path, mark = write(tmp_path, SOURCE), tmp_path / "mark.txt"
    versions = []
    for text, params in (("!", {}), ("!", {}), ("?", {}), ("?", {"word": "yo"})):
        mark.write_text(text)
        stored = await client.deploy(path, params, labels={"team": "a"})
        versions.append((stored.version, stored.changed))
    assert versions == [(1, True), (1, False), (2, True), (3, True)]
    mark.unlink()

    for reference, pinned, text in (
        ("greet@1", "greet@1", "hi x!"),
        ("greet@latest", "greet@3", "yo x?"),
    ):
        run = await refloat.wait(await client.submit(reference, {"who": "x"}))
        assert (run.pipeline, run.outputs, run.labels) == (pinned, {"text": text}, {"team": "a"})
    await client.retry(run.run_id, pipeline="greet@1")
    run = await refloat.wait(run.run_id)
    assert (run.pipeline, run.outputs) == ("greet@1", {"text": "yo x!"})
    caller = {
        "tasks": {"c": {"pipeline": "greet@2", "params": {"who": "y"}}},
        "outputs": {"t": "${{ tasks.c.outputs.text }}"},
    }
    assert (await refloat.run(caller)).outputs == {"t": "hi y?"}
    with pytest.raises(Refused, match="greet has no version 9"):
        await client.submit("greet@9")

    await client.undeploy("greet")
    assert await client.pipelines() == []
    with pytest.raises(Refused, match="no stored pipeline 'greet'"):
        await client.submit("greet@1")
    await client.retry(run.run_id, from_nodes=["say"])
    assert (await refloat.wait(run.run_id)).outputs == {"text": "yo x!"}
    mark.write_text("!")
    assert [each.number for each in (await client.deploy(path)).versions] == [4]


async def test_a_stored_pipeline_keeps_its_data_until_it_is_undeployed(refloat, client, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "rows").write_text("needle")
    source = "{name: d, params: {d: {type: path}}, tasks: {a: {command: [grep, -r, needle, '${{ params.d }}']}}}"
    await client.deploy(source, {"d": data})
    shutil.rmtree(data)
    for _ in range(2):  # The first run's delete must not take the data with it.
        run = await refloat.wait(await client.submit("d@1"))
        assert run.state == "succeeded"
        await client.delete(run.run_id)
        await eventually(
            lambda run=run: not any(run.run_uid in str(each) for each in stored_files(tmp_path))
        )
    await client.undeploy("d")
    assert not [each for each in stored_files(tmp_path) if each.name == "rows"]


async def test_what_could_never_run_is_not_stored(start, client):
    task = "tasks: {a: {command: [x]}}"
    await start("scheduler", "compiler", "executor")
    with pytest.raises(Unreachable, match="refloat serve triggers"):
        await client.deploy(f"{{name: a, {task}}}")
    await start("triggers")
    await client.deploy(f"{{name: b, triggers: [{{run: a}}], {task}}}")
    for fields, options, words in [
        ("name: a b", {}, "--name"),
        ("name: a", {"cron": "0 24 * * *"}, "bad hour"),
        ("name: a", {"timezone": "UTC"}, "goes with `cron`"),
        ("name: a, triggers: [{every: 1h}]", {"cron": "@daily"}, "has a schedule already"),
        ("name: a, triggers: [{run: b}]", {}, "a -> b -> a"),
        ("name: a, triggers: [{files: '/no/such/*.csv'}]", {}, "No such file"),
        ("name: a, triggers: [{files: 'in/*.csv'}]", {}, "relative path"),
        ("name: a, params: {n: {type: int}}", {"cron": "@daily"}, "gives it no value"),
    ]:
        with pytest.raises(Refused) as raised:
            await client.deploy(f"{{{fields}, {task}}}", **options)
        assert words in f"{raised.value} {raised.value.problems}"
    assert [each.name for each in await client.pipelines()] == ["b"]


async def test_a_program_with_only_nats_deploys_and_submits(refloat, client):
    nc = client._bus.nc

    async def ask(verb, fields):
        return json.loads(
            (await nc.request(f"refloat.pipelines.{verb}", json.dumps(fields).encode(), 60)).data
        )

    source = "tasks: {a: {command: ['true']}}"
    stored = await ask("deploy", {"name": "raw", "source": source, "cron": "0 2 29 2 *"})
    assert (stored["version"], len(stored["triggers"][0]["next_times"])) == (1, 3)
    assert "corn: Extra inputs" in (await ask("deploy", {"source": source, "corn": ""}))["message"]
    assert (await ask("pause", {"name": "ra.>"}))["code"] == "not_found"
    replies = await nc.subscribe("refloat.replies.c")
    command = {"type": "RunSubmitted", "run_id": "r", "command_id": "c", "pipeline": "raw@latest"}
    await nc.publish("refloat.commands.RunSubmitted", json.dumps(command).encode())
    assert json.loads((await replies.next_msg(60)).data)["type"] == "CommandAccepted"
    assert (await refloat.wait("r")).pipeline == "raw@1"


@pytest.mark.slow
async def test_a_rollback_brings_back_its_schedule_and_a_new_schedule_knows_the_old_ones_run(
    refloat, client
):
    source = "{name: p, tasks: {ask: {approval: Go?}}}"
    await client.deploy(source, cron="0 2 29 2 *", timezone="Asia/Tokyo")
    await client.deploy(source.replace("name: p", "name: p, triggers: [{every: 1s}]"))

    async def has_fired(pipeline, state):
        return any(
            (f.pipeline, f.state) == (pipeline, state) for f in (await client.pipeline("p")).firings
        )

    await eventually(lambda: has_fired("p@2", "started"))
    await client.deploy(source.replace("name: p", "name: p, triggers: [{every: 2s}]"))
    await eventually(lambda: has_fired("p@3", "skipped"))
    assert len(await client.list()) == 1
    [trigger] = (await client.deploy("p@1")).triggers
    assert trigger.description == "cron 0 2 29 2 * in Asia/Tokyo"
