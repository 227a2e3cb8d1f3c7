"""The gateway's HTTP API does all that the command line does."""

import asyncio
import io
import json
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.http import ask
from tests.support.pipelines import HOLD
from tests.support.waiting import TIMEOUT

MAKE = """
params: {code: 1}
tasks:
  make:
    script: cd "$REFLOAT_OUTPUTS"; mkdir -p folder/in; echo a > folder/in/a; echo "<b>" > file; echo made
    outputs: {folder: path, file: path}
  each: {for_each: [0, "${{ params.code }}"], command: [sh, -c, "exit $0", "${{ item }}"], after: [make]}
"""


def events_in(stream):
    """Returns the id and the type of each event in a stream of server-sent events."""
    fields = [
        dict(line.split(": ", 1) for line in block.splitlines())
        for block in stream.decode().split("\n\n")
        if block.startswith("id")
    ]
    assert all(int(each["id"]) == json.loads(each["data"])["seq"] for each in fields)
    return [(int(each["id"]), each["event"]) for each in fields]


async def test_check_reports_a_mistake_with_its_line(http):
    checked = await ask(http, "POST", "check", json={"source": MAKE.replace("after", "aftr")})
    assert (checked["valid"], checked["problems"][0]["line"]) == (False, 7)


@pytest.fixture
async def failed_run(http, refloat):
    """Submits MAKE as the run `r`, and waits until it has failed at the node `each[1]`."""
    await ask(http, "POST", "runs", 201, json={"source": MAKE, "run_id": "r"})
    await refloat.wait("r")


async def test_a_submitted_run_is_followed_to_its_end(http):
    submitted = await ask(http, "POST", "runs", 201, json={"source": MAKE, "run_id": "r"})
    assert submitted["params"] == {"code": 1}
    first = events_in(await ask(http, "GET", "runs/r/events"))
    assert (first[0], first[-1][1]) == ((1, "RunSubmitted"), "RunFailed")


async def test_a_run_is_served_with_its_cause_and_its_source(http, failed_run):
    assert (await ask(http, "GET", "runs/r"))["cause"]["node_id"] == "each[1]"
    assert await ask(http, "GET", "runs/r/source") == MAKE.encode()


async def test_a_log_is_served_from_an_offset(http, failed_run):
    assert await ask(http, "GET", "runs/r/logs?node=make&offset=1") == b"ade\n"


async def test_a_file_is_served_as_it_is_and_a_folder_as_a_tar_archive(http, failed_run):
    assert await ask(http, "GET", "runs/r/output?node=make&name=file") == b"<b>\n"
    with tarfile.open(
        fileobj=io.BytesIO(await ask(http, "GET", "runs/r/output?node=make&name=folder"))
    ) as archive:
        assert archive.extractfile("folder/in/a").read() == b"a\n"


async def test_nodes_are_served_with_their_edges_inputs_and_timeline(http, failed_run):
    top = (await ask(http, "GET", "runs/r/nodes"))["nodes"]
    assert [(n["kind"], n["after"], n["counts"]) for n in top] == [
        ("task", [], {}),
        ("loop", ["make"], {"succeeded": 1, "failed": 1}),
    ]
    item = await ask(http, "GET", "runs/r/node", params={"node": "each[1]"})
    assert (item["inputs"], [span["kind"] for span in item["spans"]]) == (
        {"item": 1},
        ["queued", "running"],
    )


async def test_a_resume_is_forecast_and_then_followed(http, failed_run):
    first = events_in(await ask(http, "GET", "runs/r/events"))
    fix = {"params": {"code": 0}}
    forecast = (await ask(http, "POST", "runs/r/retry", json=fix | {"dry_run": True}))["forecast"]
    assert [each["node_id"] for each in forecast if each["action"] == "run"] == ["each[1]"]
    assert (await ask(http, "POST", "runs/r/retry", json=fix))["epoch"] == 2
    second = events_in(
        await ask(http, "GET", "runs/r/events", headers={"Last-Event-ID": str(first[-2][0])})
    )
    assert (second[0], second[1][1], second[-1][1]) == (first[-1], "RunResumed", "RunSucceeded")
    await ask(http, "GET", f"runs/r/events?after={second[-1][0]}", 204)
    assert (await ask(http, "POST", "runs/r/retry", 409))["error"]["code"] == "not_retryable"


async def test_a_deleted_run_frees_its_id_for_a_run_that_is_then_cancelled(http, failed_run):
    await ask(http, "DELETE", "runs/r", 204)
    await ask(http, "GET", "runs/r", 404)
    await ask(
        http,
        "POST",
        "runs",
        201,
        json={"source": json.dumps({"tasks": {"t": {"script": HOLD}}}), "run_id": "r"},
    )
    await ask(http, "POST", "runs/r/cancel", 409, json={"if_epoch": 7})
    await ask(http, "POST", "runs/r/cancel", 204)
    assert events_in(await ask(http, "GET", "runs/r/events"))[-1][1] == "RunCancelled"


async def test_the_doctor_finds_a_working_installation_ok(http):
    assert (await ask(http, "GET", "doctor"))["ok"]


async def test_listing_is_paged_and_filtered(http, refloat):
    for number in range(5):
        await refloat.run(
            f"name: n{number}\ntasks: {{t: {{script: exit {number % 2}}}}}", run_id=f"r{number}"
        )
    first = await ask(http, "GET", "runs?state=succeeded&limit=2")
    second = await ask(http, "GET", f"runs?state=succeeded&limit=2&cursor={first['next']}")
    assert ([run["run_id"] for run in first["runs"] + second["runs"]], second["next"]) == (
        ["r4", "r2", "r0"],
        None,
    )
    assert [run["run_id"] for run in (await ask(http, "GET", "runs?search=N3"))["runs"]] == ["r3"]


@pytest.mark.slow
async def test_schemathesis_finds_no_server_error(gateway, refloat, tmp_path):
    for name in ("known", "other"):
        await refloat.run(MAKE, run_id=name)
        await refloat.client.deploy("tasks: {t: {sleep: 0s}}\n", name=name, cron="0 0 1 1 *")
    config = '[dictionaries.runs]\nvalues = ["known", "other"]\n[dictionaries.nodes]\nvalues = ["make", "each", "each[1]"]\n[parameters]\n'
    config += "".join(
        f'"{name}" = {{ dictionary = "{words}", probability = 0.7 }}\n'
        for name, words in (
            ("path.run_id", "runs"),
            ("path.name", "runs"),
            ("query.node", "nodes"),
            ("query.parent", "nodes"),
        )
    )
    (tmp_path / "schemathesis.toml").write_text(config)
    argv = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{gateway.url}/openapi.json",
        "--header",
        f"Authorization: Bearer {gateway.token}",
    ]
    argv += [
        "--checks=not_a_server_error",
        "--max-examples=8",
        "--seed=1",
        "--phases=coverage,fuzzing",
        "--generation-database=none",
    ]
    # `doctor` has no input to fuzz and is slow. `follow_events` never ends if it is given `stay`.
    argv += ["--exclude-operation-id=doctor", "--exclude-operation-id=follow_events"]
    process = await asyncio.create_subprocess_exec(
        *argv, cwd=tmp_path, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
    )
    report = (await process.communicate())[0].decode()
    assert process.returncode == 0, report


async def test_events_resume_from_every_seq_of_a_run_that_has_ended(http, refloat):
    run = await refloat.run("tasks: {a: {command: [echo]}, b: {command: [echo], after: [a]}}")
    for seq in range(run.seq):
        path, headers = f"runs/{run.run_id}/events", {"Last-Event-ID": str(seq)}
        async with asyncio.timeout(TIMEOUT), http.get(path, headers=headers) as reply:
            lines = (await reply.text()).splitlines()
        ids = [int(line.removeprefix("id: ")) for line in lines if line.startswith("id: ")]
        assert ids[0] > seq
        assert ids[-1] == run.seq
