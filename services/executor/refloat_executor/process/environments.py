"""Virtual environments for tasks that install packages: one for each set, made once.

The `python3` on the caller's PATH stands in for the task's image. An environment can import what
that Python has, so what is there already is not fetched again; the rest is installed into the
environment alone. As with an image, other packages below mean another environment.
"""

import asyncio
import fcntl
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Final

from refloat.plan import Sdk, Setup
from refloat_executor.attempt import Attempt
from refloat_executor.failures import Failed, facts
from refloat_executor.process.groups import Groups

RECORD: Final = "setup-group"
_REDIRECTS: Final = ("PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON", "PYTHONHOME")
_SITE_FOLDERS: Final = """
import json, site
own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
print(json.dumps(own + site.getsitepackages()))
"""
# $1 is the caller's Python, and $2 the line that makes its packages visible. The environment gets
# a `pip` of its own, or a task that calls it would install into the caller's.
_PREPARE: Final = """
"$1" -m venv --clear --without-pip "$VIRTUAL_ENV"
site=$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
printf '%s\\n' "$2" > "$site/caller.pth"
python3 -c 'import pip' 2>/dev/null || python3 -m ensurepip
for name in pip pip3; do
    printf '#!/bin/sh\\nexec "${0%%/*}/python3" -m pip "$@"\\n' > "$VIRTUAL_ENV/bin/$name"
    chmod +x "$VIRTUAL_ENV/bin/$name"
done
"""


async def activate(
    setup: Setup, attempt: Attempt, env: Mapping[str, str], groups: Groups
) -> dict[str, str]:
    """`env` for running in the environment that `setup` asks for, which is built if it is new."""
    python = shutil.which("python3", path=env.get("PATH")) or sys.executable
    sites, installed = await asyncio.to_thread(_survey, python)
    script = setup.script
    if setup.sdk and not _has(installed, setup.sdk):
        own_sites, own = await asyncio.to_thread(_survey, sys.executable)
        if _has(own, setup.sdk):  # As when Refloat's environment, with the SDK, is not activated.
            python, sites, installed = sys.executable, own_sites, own
        else:
            script = " && ".join(filter(None, (script, setup.sdk.script)))
    # The words are sorted, because the order of requirements does not matter.
    identity = repr((python, sites, installed, sorted(shlex.split(script))))
    name = hashlib.sha256(identity.encode()).hexdigest()[:16]
    folder = attempt.workplace.settings.home / "environments" / name
    active = {key: value for key, value in env.items() if key not in _REDIRECTS}
    active["VIRTUAL_ENV"] = str(folder)
    active["PATH"] = f"{folder / 'bin'}{os.pathsep}{env.get('PATH', os.defpath)}"
    if not (folder / "ready").exists():
        link = "import site;" + "".join(f" site.addsitedir({site!r});" for site in sites)
        argv = ["sh", "-ec", _PREPARE + script, "sh", python, link]
        if script:
            await attempt.wait(facts("prepare", "InstallingPackages", "installing its packages"))
        await _build_once(folder, argv, active, attempt, groups)
        await attempt.unblocked()
        await attempt.regain_slot()
    return active


def _survey(python: str) -> tuple[list[str], list[str]]:
    """Where a Python's packages are, and which it has."""
    sites = _site_folders(python)
    return sites, sorted(path.name for site in sites for path in Path(site).glob("*-info"))


def _has(installed: list[str], sdk: Sdk) -> bool:
    def release(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"[0-9]+", version)[:3]]

    found = (
        re.fullmatch(rf"{re.escape(sdk.name)}-([0-9].*)\.dist-info", name) for name in installed
    )
    return any(each and release(each[1]) >= release(sdk.version) for each in found)


@cache
def _site_folders(python: str) -> list[str]:
    asked = subprocess.run([python, "-c", _SITE_FOLDERS], capture_output=True, check=False)
    if asked.returncode != 0:
        message = f"{python} does not work: {asked.stderr.decode(errors='replace').strip()}"
        raise Failed(facts("prepare", "SetupFailed", message, fix="Put a Python 3 on PATH."))
    return list(json.loads(asked.stdout.splitlines()[-1]))


async def _build_once(
    folder: Path, argv: list[str], env: dict[str, str], attempt: Attempt, groups: Groups
) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await asyncio.sleep(0.1)
        if (folder / "ready").exists():
            return
        # With PYTHONPATH, pip would take what it finds there as installed.
        env = {**env, "PYTHONPATH": "", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        group = groups.start(argv, env, attempt.folder, attempt.log, str(attempt.folder / RECORD))
        try:
            code = await group.wait()
        finally:
            await group.stop()
        if code == 0:
            (folder / "ready").touch()
            return
    lines = attempt.log.read_text(errors="replace").strip().splitlines()
    telling = [line for line in lines if line.startswith(("ERROR", "WARNING: Retrying"))] or lines
    message = "cannot install the component's packages: " + " ".join(telling[-3:])
    fix = "Install pip for your python3." if any("ensurepip" in line for line in lines) else ""
    raise Failed(facts("prepare", "SetupFailed", message, exit_code=code, fix=fix))
