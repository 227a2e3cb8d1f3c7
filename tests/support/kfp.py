"""Compiles the pipelines of tests/fixtures/kfp_pipelines with the real KFP SDK, and runs them.

A pipeline is named as `module:function`, such as `loops:collected`.
"""

import functools
import importlib
import json
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest

from tests.support.cli import REPOSITORY
from tests.support.pipelines import verdicts

PIPELINES = Path(__file__).parents[1] / "fixtures/kfp_pipelines"


def pipeline(name):
    """Imports the object `module:function` from tests/fixtures/kfp_pipelines."""
    module, _, function = name.partition(":")
    with warnings.catch_warnings(action="ignore"):
        return getattr(importlib.import_module(f"tests.fixtures.kfp_pipelines.{module}"), function)


@functools.cache
def compiled(name, suffix=".yaml"):
    """Returns the text to which the KFP SDK compiles a pipeline."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder) / f"pipeline{suffix}"
        importlib.import_module("kfp.compiler").Compiler().compile(pipeline(name), str(path))
        return path.read_text()


async def run_kfp(runner, name, params=None, state="succeeded", **options):
    """Runs a pipeline to its end, checks that it ends in `state`, and returns the run."""
    run = await runner.run(compile_to(runner.folder, name), params, **options)
    assert run.state == state, (run.cause, run.problems)
    return run


def nodes_of(run, component):
    """Returns the nodes of a component at any depth. The SDK names them `show`, `show-2` and so on."""
    return [node for node in run.nodes if re.fullmatch(rf"(.*/)?{component}(-\d+)?", node.id)]


def shown(run):
    """Returns the texts that the run's `show` tasks were given, sorted."""
    return sorted(node.outputs["said"] for node in nodes_of(run, "show") if node.outputs)


def notes(run):
    return " ".join(note.message for note in run.notes)


def compile_to(folder, name, suffix=".yaml"):
    path = folder / f"{name.replace(':', '-')}{suffix}"
    path.write_text(compiled(name, suffix))
    return path


def compile_training(folder):
    """Compiles examples/kfp_training.py, and returns the path of the result."""
    path = folder / "training.yaml"
    subprocess.run([sys.executable, REPOSITORY / "examples/kfp_training.py", path], check=True)
    return path


async def check_training(runner, run):
    """Checks a run of examples/kfp_training.py with 50 rows, on either back end."""
    assert run.state == "succeeded", run
    assert run.outputs["prediction"] == pytest.approx(3 * 50 + 2)
    assert run.outputs["model"]["metadata"] == {"features": ["x"]}
    assert [verdicts(node) for node in run.nodes] == [[None], [None], [("user", "exit-code"), None]]
    assert run.node("evaluate").outputs["metrics"]["metadata"]["error"] == pytest.approx(0)
    assert "dropped the connection" in await runner.log(run, "train", 1)
    model = await runner.client.download(run.run_id, "train", "model", runner.folder / "model")
    assert json.loads((model / "weights.json").read_text())["slope"] == pytest.approx(3)


def check_values(run):
    """Checks a run of `flat:values` with `whole` set to 5, on either back end."""
    outputs = {node.id: node.outputs for node in run.nodes}
    assert run.state == "succeeded", run.cause
    assert outputs["describe"]["Output"] == repr(
        [5, 1.0, False, "1e-3", [1, 2.5, {"a": 3}], {"no": "no"}, None]
    )
    placeholder = "5 and {{$.inputs.parameters['whole']}} in describe-2"
    assert outputs["describe-2"]["Output"] == repr([14, 2.0, True, placeholder, [7, 0.5], {}, None])
    assert outputs["with-default"] == {"Output": "fallback"}
    assert outputs["returned"]["Output"]["metadata"] == {"loss": "NaN", "n": 1}
    assert outputs["by-path"] == {"length": 4}
    assert outputs["shell"]["said"] == "<--word=a b$$><--given><3><--none><1>"
