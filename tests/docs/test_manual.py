"""Follows the README, the tutorial and the events page with the real `refloat` command."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import nats
import pytest

from tests.support.cli import REPOSITORY
from tests.support.waiting import TIMEOUT

README = (REPOSITORY / "README.md").read_text()
EVENTS_PAGE = (REPOSITORY / "docs/reference/events.md").read_text()


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page)


def follow_transcripts(cli, page):
    """Run each command in the page's console blocks, check its output, and return the exit codes.

    In the output that the page shows, `…` matches any text.
    """
    codes = []
    for step in re.split(r"(?m)^\$ refloat ", "".join(blocks(page, "console")))[1:]:
        words, _, shown = step.partition("\n")
        command = cli.start(*shlex.split(words))
        codes.append(command.process.wait())
        printed = re.sub(r"(?m) +$", "", command.out + command.err)
        assert re.fullmatch(".*".join(map(re.escape, shown.split("…"))), printed, re.DOTALL), (
            printed
        )
    return codes


@pytest.mark.slow
def test_the_tutorial(cli):
    page = (REPOSITORY / "docs/getting-started/tutorial.md").read_text()
    for text in blocks(page, "yaml"):
        (cli.folder / text.split()[1]).write_text(text)
    assert follow_transcripts(cli, page) == [0, 0, 0, 1, 0, 0, 0, 0]


@pytest.mark.slow
def test_the_readmes_commands(cli):
    shutil.copytree(REPOSITORY / "examples", cli.folder / "examples")
    lines = [
        shlex.split(line, comments=True) for line in "".join(blocks(README, "sh")).splitlines()
    ]
    # The command that needs Kubernetes is left to tests/cluster.
    printed = [
        cli(*words[1:]).out
        for words in lines
        if words[0] == "refloat" and "kubernetes" not in words
    ]
    assert "Run first succeeded" in printed[0]
    assert "fitted 200 rows" in printed[1]
    assert follow_transcripts(cli, README) == [2, 2]


@pytest.mark.slow
def test_the_readmes_first_example(cli):
    (cli.folder / "train.py").write_text(blocks(README, "python")[0])
    printed = subprocess.check_output([sys.executable, "train.py"], cwd=cli.folder, text=True)
    assert printed == "{'losses': [0.5, 0.25, 0.125]}\n"


@pytest.mark.slow
def test_the_python_tutorial(cli):
    page = (REPOSITORY / "docs/getting-started/python.md").read_text()
    shutil.copytree(REPOSITORY / "examples/churn", cli.folder, dirs_exist_ok=True)
    shown, program = blocks(page, "python")
    assert shown in (cli.folder / "train.py").read_text()
    model, codes = cli.folder / "src/churn/model.py", []
    for part in re.split(r"(?=```diff)", page):
        for edit in blocks(part, "diff"):
            old, new = (line[1:] for line in edit.splitlines())
            model.write_text(model.read_text().replace(old, new))
        codes += follow_transcripts(cli, part)
    assert codes == [0, 1, 0, 0]
    variables = os.environ | {"PYTHONPATH": "src"}
    argv = [sys.executable, "-c", program]
    assert subprocess.check_output(argv, cwd=cli.folder, env=variables, text=True) == "8 8\n"


@pytest.mark.slow
def test_the_guide_to_results_and_its_example(cli):
    page = (REPOSITORY / "docs/guides/results.md").read_text()
    shutil.copytree(REPOSITORY / "examples/champion", cli.folder, dirs_exist_ok=True)
    assert follow_transcripts(cli, page) == [0] * 7
    assert (cli.folder / "second-code/train.py").read_text() == (
        cli.folder / "train.py"
    ).read_text()
    run = json.loads(cli("get", "second", "--json").out)
    assert set(run["metrics"]) == {"error", "train.error", "train.loss"}
    assert {"fit.svg", "predictions.csv", "report.md"} <= set(run["nodes"][0]["outputs"])


@pytest.mark.slow
def test_the_readmes_program(cli):
    _, program = blocks(README, "python")
    cli.start("up").ready()
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=REPOSITORY, text=True)
    assert printed == "succeeded {'slope': 3.0}\n"


def start_as_the_events_page_says(cli):
    """Start Refloat with the page's first command, and return the command's `ready` log line."""
    program, *arguments = shlex.split(blocks(EVENTS_PAGE, "sh")[0])
    assert program == "refloat"
    log = cli.start(*arguments).ready().err
    return next(json.loads(line) for line in log.splitlines() if '"ready"' in line)


def assert_the_events_example_works(**variables):
    """Run the page's second command in a shell, and check the messages that it prints."""
    printed = subprocess.check_output(
        ["sh", "-c", blocks(EVENTS_PAGE, "sh")[1]],
        cwd=REPOSITORY,
        env=os.environ | variables,
        text=True,
        timeout=TIMEOUT,
    )
    accepted, *_, end, conflict, needless = map(json.loads, printed.splitlines())
    assert accepted["type"] == "CommandAccepted"
    assert (end["type"], end["outputs"]) == ("RunSucceeded", {"square": 9})
    assert (conflict["code"], needless["code"]) == ("conflict", "not_retryable")


def test_the_events_example_finds_refloat_up_in_the_default_home(cli, monkeypatch):
    monkeypatch.delenv("REFLOAT_HOME")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setenv("HOME", str(cli.folder))
    start_as_the_events_page_says(cli)
    assert_the_events_example_works()


async def test_a_program_connects_and_submits_as_the_events_page_says(cli):
    ready = start_as_the_events_page_says(cli)
    endpoint_file = cli.folder / "home/server/endpoint.json"
    assert str(endpoint_file) in ready.values()
    endpoint = json.loads(endpoint_file.read_text())
    token, address = endpoint["token"], f"127.0.0.1:{endpoint['port']}"

    command = blocks(EVENTS_PAGE, "json")[0]
    async with await nats.connect(f"nats://{token}@{address}") as connection:
        replies = await connection.subscribe("refloat.replies.a1")
        successes = await connection.subscribe("refloat.status.nightly-42.RunSucceeded")
        await connection.jetstream().publish("refloat.commands.RunSubmitted", command.encode())
        assert json.loads((await replies.next_msg(TIMEOUT)).data)["type"] == "CommandAccepted"
        success = json.loads((await successes.next_msg(TIMEOUT)).data)
    varying = {"time": success["time"], "seq": success["seq"]}
    shown = json.loads(blocks(EVENTS_PAGE, "json")[2]) | varying
    assert {field: success[field] for field in shown} == shown

    assert_the_events_example_works()
    # With an empty home, the example can reach the server only through the variables.
    assert_the_events_example_works(
        REFLOAT_HOME=str(cli.folder / "empty"),
        REFLOAT_NATS_URL=f"nats://{address}",
        REFLOAT_NATS_TOKEN=token,
    )
