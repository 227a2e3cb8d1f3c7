"""What earlier versions stored still opens, and still resumes."""

import gzip
import json
from pathlib import Path

import pytest

from refloat.events import FORMAT_VERSION
from tests.journals.record import HOME, RUNS

FOLDER = Path(__file__).parent


async def restore(refloat, path):
    home = refloat.folder / "home"
    recording = json.loads(
        gzip.decompress(path.read_bytes()).decode().replace(f"{HOME}/", f"{home}/")
    )
    for subject, data in recording["messages"]:
        await refloat.client._bus.js.publish(subject, data.encode())
    for name, text in recording["files"].items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    return recording["run"]


def within(old, new):
    """`new`, less the fields that `old` did not have yet."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: within(value, new.get(key)) for key, value in old.items()}
    return (
        list(map(within, old, new)) if isinstance(old, list) and len(old) == len(new or ()) else new
    )


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
async def test_recorded_runs(refloat, version):
    client = refloat.client
    for name in RUNS:
        then = await restore(refloat, FOLDER / f"v{version}" / f"{name}.json.gz")
        assert within(then, (await client.get(name)).model_dump(mode="json")) == then
    assert {run.run_id for run in await client.list()} == RUNS.keys()
    assert await refloat.log("mixed", "make") == "made\n"

    # Compiled anew, each step must still be known as the one that has a result.
    for name in ("katib", "mixed"):
        forecast = await client.forecast(name, trials=5 if name == "katib" else 3)
        assert {each.node_id for each in forecast if each.action == "run"} == (
            {"gate", "last"} if name == "mixed" else set()
        )
    await client.retry("mixed", params={"code": 0})
    run = await refloat.wait("mixed")
    assert (run.state, run.epoch, run.outputs) == ("succeeded", 3, {"ns": [0, 1]})
    assert await refloat.log(run, "gate") == "data\n"
    assert [node.id for node in run.nodes if node.attempts and not node.kept] == ["gate", "last"]
