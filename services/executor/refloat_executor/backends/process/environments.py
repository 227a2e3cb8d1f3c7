"""Builds the Python virtual environments that stand in for a task's image.

A task sees three layers of packages:

1. Those of the `python3` on the executor's PATH, which takes the place of the image.
2. A shared environment with what the task's setup installs. It is built once for each set of
   packages. What the first layer has is not fetched again, so when that layer changes a new
   environment is built, as it would be for a new image.
3. The attempt's own environment, which receives whatever the task installs while it runs.
"""

import asyncio
import errno
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Final, TypeAlias

from refloat.config.step_python import step_python
from refloat.plan.model import Sdk, Setup
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.process.locks import locked
from refloat_executor.failures import Failed, facts

Install: TypeAlias = Callable[[list[str], dict[str, str], "Python", Path], Awaitable[int]]
"""Runs a command with these variables and this Python, and returns its exit code.

The path is the folder that the command may write to.
"""

_REDIRECTING_VARIABLES: Final = (
    "PIP_USER",
    "PIP_TARGET",
    "PIP_PREFIX",
    "PIP_ROOT",
    "PIP_PYTHON",
    "PYTHONHOME",
)
"""The variables that would make pip or Python use a place outside the environment."""
_DESCRIBE: Final = """
import glob, importlib.util, json, os, site, sys, sysconfig
own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
pip = []
if not importlib.util.find_spec("pip"):
    bundled = os.path.join(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    for folder in filter(None, (bundled, sysconfig.get_config_var("WHEEL_PKG_DIR"))):
        pip += glob.glob(os.path.join(folder, "pip-*.whl"))
print(json.dumps({
    "program": os.path.realpath(sys.executable),
    "version": "%d.%d.%d" % sys.version_info[:3],
    "prefix": sys.prefix,
    "library": sysconfig.get_path("purelib", "posix_prefix", {"base": "."}),
    "sites": own + site.getsitepackages(),
    "bundled_pip": pip[:1],
    "places": [sys.executable, sys.base_prefix] + sys.path,
}))
"""
"""The script that prints the fields of `Python` for the interpreter that runs it."""
_PIP: Final = '#!/bin/sh\nexec "${0%/*}/python3" -m pip "$@"\n'


@dataclass(frozen=True)
class Python:
    """An interpreter and its folders, as it reports them itself."""

    program: str
    version: str
    prefix: str
    library: str
    """Where a virtual environment of this Python has its packages."""
    sites: list[str]
    """Its site-packages folders."""
    bundled_pip: list[str]
    """The pip wheel that comes with Python, if pip is not installed."""
    places: list[str]
    """The paths that it must be able to read in order to run and to import its packages."""

    def installed(self) -> list[str]:
        """The names of its packages' metadata folders, which include their versions."""
        return sorted(path.name for site in self.sites for path in Path(site).glob("*-info"))


async def prepare(
    setup: Setup | None, attempt: AttemptContext, env: Mapping[str, str], install: Install
) -> tuple[Python, Path | None]:
    """Choose the task's Python, and build the shared environment for `setup` if it is new.

    The environment is None if nothing has to be installed. While it is built, the attempt is
    reported as waiting and holds no slot.
    """
    program = shutil.which("python3", path=env.get("PATH")) or sys.executable
    python = await asyncio.to_thread(describe, step_python(env) if attempt.task.step else program)
    if setup is None:
        return python, None
    installed = await asyncio.to_thread(python.installed)
    script = setup.script
    if setup.sdk and not _has_sdk(installed, setup.sdk):
        own = await asyncio.to_thread(describe, sys.executable)
        # Refloat's environment may have the SDK although it is not activated.
        if _has_sdk(own_packages := await asyncio.to_thread(own.installed), setup.sdk):
            python, installed = own, own_packages
        else:
            script = " && ".join(filter(None, (script, setup.sdk.script)))
    if not script:
        return python, None
    # The order of requirements does not matter, but that of package indexes does.
    words = shlex.split(script)
    indexes = [word for word in words if "://" in word]
    identity = repr((python.program, python.sites, installed, sorted(words), indexes))
    name = hashlib.sha256(identity.encode()).hexdigest()[:16]
    folder = attempt.executor.settings.home / "environments" / name
    if not (folder / "ready").exists():
        await attempt.report_waiting(
            facts("prepare", "InstallingPackages", "installing its packages")
        )
        async with locked(folder.with_suffix(".lock")):
            if not (folder / "ready").exists():
                await _build(folder, python, script, attempt, env, install)
        await attempt.report_unblocked()
        await attempt.regain_slot()
    return python, folder


def create(folder: Path, python: Python, base: Path | None = None) -> None:
    """Make an environment that sees the packages of `python`, and of the environment `base`.

    Writing its files directly takes a millisecond, where `python -m venv` takes fifty.
    """
    programs, library = folder / "bin", folder / python.library
    programs.mkdir(parents=True)
    library.mkdir(parents=True)
    (folder / "lib64").symlink_to("lib")
    # Python treats `no` like `false`. But pip refuses `--user` only for `false`, and tasks may use
    # `--user`, since it works in an image.
    (folder / "pyvenv.cfg").write_text(
        f"home = {Path(python.program).parent}\ninclude-system-site-packages = no\n"
        f"version = {python.version}\n"
    )
    for suffix in ("", "3", python.version.rpartition(".")[0]):
        (programs / f"python{suffix}").symlink_to(python.program)
        # Without a `pip` here, a task that calls `pip` would install into the user's Python.
        (programs / f"pip{suffix}").write_text(_PIP)
        (programs / f"pip{suffix}").chmod(0o755)
    if (configuration := Path(python.prefix, "pip.conf")).is_file():
        shutil.copyfile(configuration, folder / "pip.conf")
    sites = [*([str(base / python.library)] if base else []), *python.sites, *python.bundled_pip]
    places = ["site.getusersitepackages()", *map(ascii, sites)]
    added = "".join(f"; site.addsitedir({place})" for place in places)
    (library / "caller.pth").write_text(f"import site{added}\n")


def activated(env: Mapping[str, str], folder: Path) -> dict[str, str]:
    """`env` with the virtual environment in `folder` activated."""
    active = {key: value for key, value in env.items() if key not in _REDIRECTING_VARIABLES}
    active["VIRTUAL_ENV"] = str(folder)
    active["PATH"] = f"{folder / 'bin'}{os.pathsep}{env.get('PATH', os.defpath)}"
    return active


def _has_sdk(installed: list[str], sdk: Sdk) -> bool:
    """Whether the SDK is installed, in the wanted version or a later one."""

    def release(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"[0-9]+", version)[:3]]

    found = (
        re.fullmatch(rf"{re.escape(sdk.name)}-([0-9].*)\.dist-info", name) for name in installed
    )
    return any(each and release(each[1]) >= release(sdk.version) for each in found)


@cache
def describe(program: str) -> Python:
    argv = [program, "-c", _DESCRIBE]
    result = subprocess.run(argv, capture_output=True, check=False)
    if result.returncode != 0:
        message = f"{program} does not work: {result.stderr.decode(errors='replace').strip()}"
        raise Failed(facts("prepare", "SetupFailed", message, fix="Put a Python 3 on PATH."))
    return Python(**json.loads(result.stdout.splitlines()[-1]))


async def _build(
    folder: Path,
    python: Python,
    script: str,
    attempt: AttemptContext,
    env: Mapping[str, str],
    install: Install,
) -> None:
    # An interrupted build may have left files.
    await asyncio.to_thread(shutil.rmtree, folder, True)
    create(folder, python)
    # With PYTHONPATH, pip would take what it finds there as installed.
    env = {**activated(env, folder), "PYTHONPATH": "", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    if (code := await install(["sh", "-ec", script], env, python, folder)) == 0:
        (folder / "ready").touch()
        return
    lines = attempt.log.read_text(errors="replace").strip().splitlines()
    errors = [line for line in lines if line.startswith(("ERROR", "WARNING: Retrying"))] or lines
    message = "cannot install the task's packages: " + " ".join(errors[-3:])
    if os.strerror(errno.ENOSPC) in message:
        await asyncio.to_thread(shutil.rmtree, folder, True)
        raise Failed(facts("prepare", "DiskFull", message, exit_code=code))
    fix = "Install pip for your python3." if "No module named pip" in message else ""
    raise Failed(facts("prepare", "SetupFailed", message, exit_code=code, fix=fix))
