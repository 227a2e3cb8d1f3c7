"""Stand-ins for the user's home and virtual environment, and for a machine with no sandbox."""

import os
import subprocess
import sys

import pytest


@pytest.fixture(autouse=True)
def user(isolated, monkeypatch, tmp_path):
    """A home that stands for the user's. No folder of the machine's is open to writing."""
    home = tmp_path / "user"
    (home / ".aws").mkdir(parents=True)
    (home / ".aws/credentials").write_text("mine")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("REFLOAT_WRITABLE")
    for name in [name for name in os.environ if name.startswith(("PIP_", "XDG_"))]:
        monkeypatch.delenv(name)
    return home


@pytest.fixture
def venv(user, monkeypatch):
    """An activated virtual environment that stands for the user's. It has no pip."""
    folder = user / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    monkeypatch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return folder


@pytest.fixture
def no_sandbox(monkeypatch, tmp_path):
    """A machine on which bubblewrap fails, as it does in a Docker container."""
    (folder := tmp_path / "failing").mkdir()
    (folder / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1\n")
    (folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture(params=["sandbox", "no_sandbox"])
def mode(request):
    """Runs the test twice: with a sandbox, and on a machine that allows none."""
    if request.param == "no_sandbox":
        request.getfixturevalue("no_sandbox")
    return request.param
