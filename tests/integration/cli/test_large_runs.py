"""What the commands and the gateway show of a run that is too large to show whole."""

import json

import aiohttp
import pytest

from refloat.bus.streams import provision
from refloat.config.settings import load_settings
from refloat_cli.commands import get, why
from tests.support.http import ask
from tests.support.journals import Compiled, loop, store


@pytest.fixture
async def settings(client, nats, monkeypatch):
    """Of an installation with no services, whose run `r` has 12 items that failed and 12 that wait."""
    monkeypatch.setattr(get, "_ALL_SHOWN", 10)
    monkeypatch.setattr(get, "_SOME_SHOWN", 2)
    monkeypatch.setattr("refloat.client.bus_reader.EXPLAINED", 5)
    fates = {f"each[{n}]": fate for n, fate in enumerate(["ok", "user", "stuck"] * 12)}
    simulation = Compiled(loop(36, retry={"limit": 0}), lambda node, _: fates[node])
    while simulation.in_flight:
        simulation.deliver(simulation.in_flight.pop(0))
    await provision(client._bus)
    await store(client._bus, simulation.commits)
    return load_settings(nats_url=nats.url)


async def test_get_shows_the_nodes_that_tell_most(settings, capsys):
    await get.get(settings, "r")
    *_, top, failed, _, waiting, _, note = capsys.readouterr().out.splitlines()
    assert [row.split()[:2] for row in (top, failed, waiting)] == [
        ["each", "running"],
        ["each[1]", "failed"],
        ["each[2]", "waiting"],
    ]
    assert note.startswith("5 of 37 nodes are shown")


async def test_why_counts_what_it_does_not_list_and_says_what_is_down(settings, capsys, start):
    await why.why(settings, "r")
    text = capsys.readouterr().out
    for phrase in (
        "9 more nodes failed",
        "7 more nodes waiting",
        "Stuck: ",
        "no scheduler service",
    ):
        assert phrase in text
    await why.why(settings, "r", as_json=True)
    document = json.loads(capsys.readouterr().out)
    assert (len(document["nodes"]), document["counts"]["failed"]) == (24, 12)
    assert document["findings"][0]["part"] == "scheduler"

    gateway = await start("gateway")
    headers = {"Authorization": f"Bearer {gateway.token}"}
    async with aiohttp.ClientSession(f"{gateway.url}/api/v1/", headers=headers) as http:
        explained = await ask(http, "GET", "runs/r/why")
        assert len(explained["nodes"]) == 10
        assert explained | {"nodes": []} == document | {"nodes": []}
        whole = await ask(http, "GET", "runs/r")
        assert await ask(http, "GET", "runs/r?nodes=false") == whole | {"nodes": []}
