"""Finding, comparing and tracing runs stays inside a project."""

import pytest

from tests.support.http import ask
from tests.support.teams import refusal

pytestmark = pytest.mark.slow

SOURCE = """
    name: train
    previous: {last: {labels: {secret: kept}}}
    labels: {secret: kept}
    tasks: {t: {script: 'echo private > "$REFLOAT_OUTPUTS/o"', outputs: {o: path}}}
    outputs: {o: "${{ tasks.t.outputs.o }}", found: "${{ previous.last.run_id }}"}
"""


async def test_no_result_of_another_project_is_found(team):
    vision, audio = await team.member("vision-admin"), await team.member("audio-admin")
    theirs = await vision.run(SOURCE, run_id="theirs")
    await vision.run("name: secret\ntasks: {t: {}}")
    team.give_processes_to("audio")
    assert (await audio.run(SOURCE, run_id="ours")).outputs["found"] is None
    assert (await audio.run(SOURCE, run_id="next")).outputs["found"] == "ours"

    client = audio.client
    found = await client.list(name="train", by="audio-admin@example.com", sort="started")
    assert [run.run_id for run in found] == ["ours", "next"]
    compared = await client._transport.compare(["ours", "next"])
    assert [row.values for row in compared.data if row.differs] == [[None, "ours"]]
    assert [each.node_id for each in (await client._reader.lineage("ours", None, "o")).makers] == [
        "t"
    ]
    assert (await refusal(client._transport.compare(["ours", "theirs"])))[0] == "not_found"
    assert (await refusal(client._reader.lineage("theirs", "t", "o")))[0] == "not_found"

    http = await team.http(await team.session("audio-runner"))
    assert (await ask(http, "GET", "attention"))["failures"] == []
    assert (await ask(http, "GET", "choices"))["names"] == ["train"]
    await ask(http, "POST", "runs/theirs/continue", 404)
    for route in ("files", "reports?node=t", "media?node=t", "output?name=o"):
        await ask(http, "GET", f"runs/theirs/{route}", 404)
    for run_id in ("theirs", "ours"):
        uri = {"uri": theirs.outputs["o"]["uri"]}
        await ask(http, "GET", f"runs/{run_id}/artifact", 404, params=uri)
