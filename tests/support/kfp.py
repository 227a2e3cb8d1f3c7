import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.cli import REPOSITORY
from tests.support.pipelines import verdicts

PIPELINES = Path(__file__).parents[1] / "kfp_pipelines"
_COMPILE = """
import importlib, sys
from kfp import compiler
pipeline = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
compiler.Compiler().compile(pipeline, sys.argv[3])
"""


@functools.cache
def compiled(name, suffix=".yaml"):
    """What the real SDK makes of `module:pipeline` in tests/kfp_pipelines."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"pipeline{suffix}"
        argv = [sys.executable, "-W", "ignore", "-c", _COMPILE, *name.split(":"), path]
        subprocess.run(argv, cwd=PIPELINES, check=True)
        return path.read_text()


def compile_to(folder, name, suffix=".yaml"):
    path = folder / f"{name.replace(':', '-')}{suffix}"
    path.write_text(compiled(name, suffix))
    return path


def compile_training(folder):
    path = folder / "training.yaml"
    subprocess.run([sys.executable, REPOSITORY / "examples/kfp_training.py", path], check=True)
    return path


async def check_training(runner, run):
    assert run.state == "succeeded", run
    assert run.outputs["prediction"] == pytest.approx(3 * 50 + 2)
    assert run.outputs["model"]["metadata"] == {"features": ["x"]}
    assert [verdicts(node) for node in run.nodes] == [[None], [None], [("user", "exit-code"), None]]
    assert run.node("evaluate").outputs["metrics"]["metadata"]["error"] == pytest.approx(0)
    assert "dropped the connection" in await runner.log(run, "train", 1)
    model = await runner.client.download(run.run_id, "train", "model", runner.folder / "model")
    assert json.loads((model / "weights.json").read_text())["slope"] == pytest.approx(3)


def check_values(run):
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
