"""The commands of the README and the tutorial do what those say."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import REPOSITORY
from tests.support.waiting import wait_until

README = (REPOSITORY / "README.md").read_text()


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page)


def follow_transcripts(cli, page):
    """Gives the exit code of each command."""
    codes = []
    for step in re.split(r"(?m)^\$ refloat ", "".join(blocks(page, "console")))[1:]:
        words, _, shown = step.partition("\n")
        command = cli.start(*shlex.split(words))
        codes.append(command.process.wait())
        said = re.sub(r"(?m) +$", "", command.out + command.err)
        assert re.fullmatch(".*".join(map(re.escape, shown.split("…"))), said, re.DOTALL), said
    return codes


@pytest.mark.slow
def test_the_tutorial(cli):
    page = (REPOSITORY / "docs/getting-started/tutorial.md").read_text()
    for text in blocks(page, "yaml"):
        (cli.folder / text.split()[1]).write_text(text)
    assert follow_transcripts(cli, page) == [0, 0, 0, 1, 0, 0, 0, 0]


def test_the_readmes_commands(cli):
    shutil.copytree(REPOSITORY / "examples", cli.folder / "examples")
    lines = [
        shlex.split(line, comments=True) for line in "".join(blocks(README, "sh")).splitlines()
    ]
    # The cluster's tests run the one that needs it.
    said = [
        cli(*words[1:]).out
        for words in lines
        if words[0] == "refloat" and "kubernetes" not in words
    ]
    assert "Run first succeeded" in said[0]
    assert "fitted 200 rows" in said[1]
    assert follow_transcripts(cli, README) == [2]


@pytest.mark.slow
def test_the_readmes_program(cli):
    [program] = blocks(README, "python")
    up = cli.start("up")
    wait_until(lambda: '"ready"' in up.err)
    said = subprocess.check_output([sys.executable, "-c", program], cwd=REPOSITORY, text=True)
    assert said == "succeeded {'slope': 3.0}\n"
