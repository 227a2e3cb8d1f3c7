"""The order in which deploy/up calls Compose. A script stands in for Docker, so nothing is built."""

import os
import shutil
import subprocess

import pytest

from tests.support.cli import REPOSITORY


@pytest.mark.parametrize(
    ("options", "failing", "expected"),
    [
        (["--quiet-pull"], "", ["up --detach --wait --quiet-pull"]),
        (["--build", "--quiet-pull"], "", ["build", "stop", "up --detach --wait --quiet-pull"]),
        (["--build"], "build", ["build"]),
    ],
)
def test_old_services_stop_after_the_build_and_before_the_start(
    tmp_path, options, failing, expected
):
    docker = tmp_path / "docker"
    docker.write_text(f'#!/bin/sh\nshift; echo "$*" >>"$SCRATCH/calls"; test "$1" != "{failing}"')
    docker.chmod(0o755)
    up = shutil.copy(REPOSITORY / "deploy/up", tmp_path)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.run([up, *options], env=env).returncode == bool(failing)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert [call for call in calls if not call.startswith("port")] == expected
