"""Refloat as a user installs it: in an environment of its own, from a wheel or a git URL."""

import fcntl
import re
import shutil
import subprocess
import sys

from tests.support.cli import REPOSITORY

UV = REPOSITORY / "scripts/lab/uv"


def call(*argv, cwd=None):
    """Runs a program that must succeed, and returns its standard output."""
    done = subprocess.run(
        list(map(str, argv)), cwd=cwd, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_repository(to):
    """Copies the working tree into a new git repository, so that uncommitted changes are tested."""
    listed = call(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY
    )
    for name in filter(None, listed.split("\0")):
        if (REPOSITORY / name).exists():
            (to / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, to / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-C", to)
    call(*git, "init")
    call(*git, "add", ".")
    call(*git, "commit", "--no-gpg-sign", "-m", "Snapshot")
    return to


def _python_of(environment):
    if not environment.exists():
        call(sys.executable, "-m", "venv", "--without-pip", environment)
    return environment / "bin/python"


def pip_install(environment, *arguments):
    """Installs into a virtual environment, which is made if need be. Returns its `refloat` command."""
    python = _python_of(environment)
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *arguments)
    return environment / "bin/refloat"


def uv_install(environment, *arguments):
    """Like `pip_install`, but many times as fast where there are dependencies to resolve."""
    call(UV, "pip", "install", "--python", _python_of(environment), *arguments)
    return environment / "bin/refloat"


def install_wheel(folder):
    """Install a wheel under `folder`, once for all test processes. Gives the command's path.

    Without kfp nothing holds `kubernetes` back, so this is the install that uses `kubernetes.aio`.
    """
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "env/bin/refloat").exists():
            source = copy_repository(folder / "source")
            call(sys.executable, "-m", "build", "--outdir", folder, source)
            pins = (REPOSITORY / "constraints.txt").read_text()
            (folder / "pins").write_text(re.sub(r"(?m)^kubernetes==.*", "kubernetes==37.0.3", pins))
            uv_install(folder / "env", "-c", folder / "pins", *folder.glob("*.whl"))
    return folder / "env/bin/refloat"
