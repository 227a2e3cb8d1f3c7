"""Installs and runs programs for Node.js."""

import os
import shutil
import subprocess

from tests.support.cli import REPOSITORY


def npm_project(name, parent):
    """Copies a folder of the repository into `parent`, and installs its packages there."""
    folder = shutil.copytree(
        REPOSITORY / name, parent / name, ignore=shutil.ignore_patterns("node_modules")
    )
    output(folder, "npm", "install", "--prefer-offline", "--no-audit", "--no-fund")
    return folder


def output(folder, *argv, given=None, **variables):
    env = os.environ | variables
    done = subprocess.run(argv, cwd=folder, env=env, input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
