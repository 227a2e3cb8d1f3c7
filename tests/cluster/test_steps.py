"""Python steps as pods of a stock image, which has no Refloat."""

import os
import shutil

import pytest

from tests.support.cli import REPOSITORY
from tests.support.pipelines import verdicts
from tests.support.steps import Codebase

pytestmark = pytest.mark.cluster


def test_a_codebase_fails_as_pods_is_debugged_here_and_resumes(cli, tmp_path):
    codebase = Codebase(tmp_path)
    codebase.put("data/rows.txt", "abc")
    file = codebase.write(
        """
        from churn import model
        from refloat import BlockingClient

        @refloat.task
        def fit():
            Path("notes.txt").write_text("KUBERNETES_PORT" in os.environ and "pod")
            return model.Model(len(Path("data/rows.txt").read_text())), Path("notes.txt")

        @refloat.task
        def score(fitted, notes):
            return [fitted.sise, notes.read_text()]

        @refloat.pipeline(dynamic=True)
        def evaluate(pair):
            return score(*pair)

        @refloat.pipeline
        def train():
            return evaluate(fit())
        """,
        src__churn__model="class Model:\n    def __init__(self, size):\n        self.size = size",
    )
    failed = cli("run", file, "--id", "r", code=1).out
    assert "AttributeError: 'Model' object has no attribute 'sise'" in failed
    assert f'File "train.py", line {codebase.line_of("sise")}, in score' in failed
    codebase.edit("train.py", "sise", "size")
    assert 'It returned [3, "pod"]' in cli("debug", "r", "evaluate/graph/score").err
    run = cli("retry", "r", "--json").json
    assert (run["outputs"], run["nodes"][0]["kept"]) == ({"result": [3, "pod"]}, True)


async def test_a_pod_installs_its_packages(refloat, tmp_path):
    codebase = Codebase(tmp_path)
    codebase.put_wheel("wheels")
    file = codebase.write("""
        @refloat.task(env={"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/refloat/work/codebase/wheels"})
        def step(folder):
            import tiny
            return tiny.SIZE

        @refloat.pipeline
        def train():
            step.options(packages=["tiny"], pod={"securityContext": {"runAsUser": 1234}})("wheels")
            step.options(packages=["absent"])("wheels")
    """)
    run = await refloat.run(file)
    assert run.node("step").outputs == {"result": 7}, run.node("step")
    assert verdicts(run.node("step-2")) == [("fatal", "package-install-failed")]


async def test_the_tutorials_codebase(refloat, tmp_path):
    shutil.copytree(REPOSITORY / "examples/churn", tmp_path / "churn")
    refloat.configure(defaults={"image": os.environ["TRAINING_IMAGE"]})
    run = await refloat.run(tmp_path / "churn/train.py")
    assert run.outputs["depth"] == 8, run
