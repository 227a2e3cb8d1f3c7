"""The releases that today's code must stay compatible with, taken from the repository's history."""

import fcntl
import json
import re
import subprocess
import sysconfig
import tomllib
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pytest

from tests.support.cli import REPOSITORY
from tests.support.install import call, pip_install

RELEASES = [
    "95dec73f5f6b2a36e15f36f1b4ff5f15286c79bb",
]


@contextmanager
def locked(path):
    """Keeps out the other test processes, which share a release's folder."""
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class Release:
    """One released commit, unpacked under `folder`."""

    def __init__(self, commit, folder):
        self.commit, self.folder, self.source = commit, folder, folder / "source"
        folder.mkdir(exist_ok=True)
        with locked(folder / "source.lock"):
            if not self.source.exists():
                self._unpack()

    def text(self, path):
        return (self.source / path).read_text()

    def json(self, path):
        return json.loads(self.text(path))

    @cached_property
    def manual(self):
        """All the pages for users. The architecture page is for those who work on Refloat."""
        pages = [self.source / "README.md", *sorted(self.source.glob("docs/*.md"))]
        return "\n".join(page.read_text() for page in pages if page.name != "architecture.md")

    def rows(self, page, heading):
        """The cells of each row of those tables whose first column has this heading."""
        pattern = rf"(?m)^\| {re.escape(heading)} \|.*\n\|---.*\n((?:\|.*\n)+)"
        lines = "".join(re.findall(pattern, self.text(f"docs/{page}"))).splitlines()
        assert lines, f"{page} of {self.commit} has no table headed {heading}"
        return [[cell.strip() for cell in line[1:-1].split("|")] for line in lines]

    def names(self, page, heading):
        """Returns the names in backticks in the first column of the tables that `rows` finds."""
        return [name for row in self.rows(page, heading) for name in quoted(row[0])]

    @cached_property
    def program(self):
        """The release's own `refloat` command, in an environment of its own."""
        with locked(self.folder / "install.lock"):
            if not (self.folder / "installed").exists():
                self._install(self.folder / "env")
                (self.folder / "installed").touch()
        return self.folder / "env/bin/refloat"

    def _unpack(self):
        archive = self.folder / "source.tar"
        argv = ["git", "-C", REPOSITORY, "archive", "--prefix=source/", "-o", archive, self.commit]
        done = subprocess.run(argv, capture_output=True, text=True, check=False)
        if done.returncode:
            pytest.fail(
                f"The released commit {self.commit} cannot be read from this clone's history "
                f"({done.stderr.strip()}). These tests need a full clone: `git fetch --unshallow`.",
                pytrace=False,
            )
        call("tar", "-xf", archive, "-C", self.folder)

    def _install(self, environment):
        pip_install(environment, "--no-deps", self.source)
        # The release borrows this environment's libraries. Python does not read the .pth files of
        # a folder that is added in this way, so an editable install of today's code stays unseen.
        [site] = environment.glob("lib/python*/site-packages")
        (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))

        def packages(tree):
            build = tomllib.loads((tree / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
            return {Path(path).name for path in build["targets"]["wheel"]["packages"]}

        script = "import sys, importlib.util as u; print(*(s.origin for s in map(u.find_spec, sys.argv[1:]) if s), sep='\\n')"
        names = packages(self.source) | packages(REPOSITORY)
        found = call(environment / "bin/python", "-c", script, *names, cwd=self.folder)
        own = {str(site / name / "__init__.py") for name in packages(self.source)}
        assert set(found.splitlines()) == own, "the release's environment sees today's code"


def quoted(text):
    """Returns the words that Markdown text has in backticks."""
    return re.findall(r"`([^`]+)`", text)


def blocks(page, language):
    """Returns a Markdown page's code blocks in one language."""
    return re.findall(rf"(?s)```{language}\n(.*?)```", page)
