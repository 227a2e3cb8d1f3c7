"""Clones a git repository, with the `git` of the executor's machine."""

import base64
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Final

from refloat.common.problems import Invalid, quote
from refloat_executor.storage.remotes.access import Access
from refloat_executor.storage.remotes.packing import replace_links

_TIMEOUT: Final = 3600
_PASSING: Final = re.compile(
    r"timed out|Could not resolve|Failed to connect|early EOF|error: 5\d\d"
)


def clone(access: Access, to: Path) -> str:
    """Returns the commit that is checked out."""
    remote = access.remote
    if access.hosts is not None:
        access.check_host(access.uri)
    if not shutil.which("git"):
        raise Invalid("the executor has no git", "Install it there, or clone in a container.")
    for word in (remote.revision, *remote.fetch):
        if word.startswith("-"):
            raise Invalid(f"{quote(word)} names no revision", "Write a branch, a tag or a commit.")
    depth = [f"--depth={remote.depth}"] if remote.depth else []
    branches = ["--single-branch", f"--branch={remote.branch}"] if remote.branch else []
    to.mkdir()
    _git(access, to, "clone", *depth, *(branches or ["--no-single-branch"]), "--", access.uri, ".")
    if remote.fetch:
        _git(access, to, "fetch", "--update-head-ok", *depth, "origin", *remote.fetch)
    if remote.revision:
        heads = f"refs/heads/{remote.branch or '*'}"
        _git(access, to, "fetch", "--update-head-ok", "origin", f"{heads}:{heads}")
        _git(access, to, "checkout", "--force", "--detach", remote.revision, "--")
    if remote.submodules and (to / ".gitmodules").exists():
        if access.hosts is not None:
            fix = "Set `disableSubmodules`, or clone in a container."
            raise Invalid("its submodules may be on any server", fix)
        _git(access, to, "submodule", "update", "--init", "--recursive")
    commit = _git(access, to, "rev-list", "--max-count=1", "--ignore-missing", "HEAD", "--")
    replace_links(to)
    return commit


def _git(access: Access, folder: Path, *arguments: str) -> str:
    # Settings go in variables, so that a password is neither in a command line nor in the clone.
    settings = {"http.lowSpeedLimit": "1", "http.lowSpeedTime": "300"}
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    if access.hosts is not None:
        settings |= {"http.followRedirects": "false", "credential.helper": ""}
    if access.secrets:
        pair = f"{access.secrets.get('user', '')}:{access.secrets.get('password', '')}"
        server = "/".join(access.uri.split("/")[:3])
        header = f"Authorization: Basic {base64.b64encode(pair.encode()).decode()}"
        settings[f"http.{server}/.extraHeader"] = header
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_CONFIG_COUNT": str(len(settings))}
    for index, (key, value) in enumerate(settings.items()):
        env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    done = subprocess.run(
        ["git", *arguments],
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_TIMEOUT,
        start_new_session=True,  # With a terminal, ssh could stop to ask a question.
        check=False,
    )
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").split())[-500:]
        if _PASSING.search(said):
            raise OSError(f"git {arguments[0]}: {said}")
        raise Invalid(f"git {arguments[0]}: {said}", "Check its address, revision and secrets.")
    return done.stdout.decode().strip()
