"""A release's examples, README and tutorial work unchanged on today's code."""

import json
import re
import shlex
import shutil
import sys

import pytest

from tests.compatibility.old_home import differences, expect
from tests.compatibility.releases import blocks
from tests.support.install import call

pytestmark = pytest.mark.slow

PIPELINES = {
    "flaky.yaml": (0, {"outputs": {"slope": 3.0}}),
    "katib_argo.yaml": (0, {"outputs": {"best": {"params": {"width": 4}}}}),
    "kfp_training.py": (
        0,
        {"outputs": {"prediction": 302.0, "model": {"metadata": {"features": ["x"]}}}},
    ),
    "mistake.yaml": (2, {"state": "rejected", "problems": [{"line": 5}]}),
    "tune.yaml": (0, {"state": "succeeded"}),
}
"""For each example, the exit code of `refloat run` and a part of the run."""
PROGRAMS = {"client.py", "raw_events.py"}
USED_BY_OTHERS = {"digits.py", "fit.py"}


@pytest.fixture
def examples(release, cli):
    return shutil.copytree(release.source / "examples", cli.folder / "examples")


def test_the_pipelines(cli, examples):
    names = {path.name for path in examples.iterdir()} - PROGRAMS - USED_BY_OTHERS
    steps = [(PIPELINES[name][0], "run", examples / name, "--json") for name in sorted(names)]
    runs = dict(zip(sorted(names), map(json.loads, expect(cli, *steps)), strict=True))
    assert list(differences({name: PIPELINES[name][1] for name in names}, runs)) == []
    assert runs["tune.yaml"]["outputs"]["test_accuracy"] > 0.9


def test_the_programs(release, cli, examples, nats, monkeypatch):
    monkeypatch.setenv("REFLOAT_NATS_URL", nats.url)
    cli.start("up").ready()
    [snippet] = blocks(release.text("README.md"), "python")
    assert call(sys.executable, "-c", snippet, cwd=cli.folder) == "succeeded {'slope': 3.0}\n"
    judged, ended = call(sys.executable, examples / "client.py").splitlines()
    assert re.fullmatch(r"train: .+ \(user\)", judged)
    assert ended == "succeeded {'slope': 3.0}"
    received = call(sys.executable, examples / "raw_events.py", nats.url).splitlines()
    *_, end, conflict, needless = map(json.loads, received)
    assert end["outputs"] == {"square": 9}
    assert (conflict["code"], needless["code"]) == ("conflict", "not_retryable")


def commands(page):
    """The `refloat` commands of a page, but for those that need a cluster."""
    text = "".join(blocks(page, "(?:sh|console)"))
    lines = re.findall(r"(?m)^(?:\$ )?refloat (.*)", text)
    return [shlex.split(line, comments=True) for line in lines if "kubernetes" not in line]


def test_the_readme_and_the_tutorial(release, cli, examples):
    """The wording of what a command prints may change, so only codes and results are compared."""
    readme = commands(release.text("README.md"))
    printed = expect(cli, *((2 if "mistake" in words[1] else 0, *words) for words in readme))
    assert any("fitted 200 rows" in out for out in printed)

    cli("delete", "first")  # The tutorial uses this id too.
    tutorial = release.text("docs/tutorial.md")
    for text in blocks(tutorial, "yaml"):
        (cli.folder / text.split()[1]).write_text(text)
    expect(cli, *((int("least=500" in words), *words) for words in commands(tutorial)))
    printed = expect(cli, *((0, "get", run, "--json") for run in ("first", "second", "tuned")))
    first, second, tuned = map(json.loads, printed)
    assert first["outputs"] == second["outputs"] == {"words": 144}
    assert [node["id"] for node in second["nodes"] if len(node["attempts"]) > 1] == ["check"]
    assert tuned["outputs"] == {"best": {"depth": 4, "rate": 0.1}}
    assert "Beautiful is better than ugly" in (cli.folder / "zen.txt").read_text()
