"""The examples and the tutorial as pods, from a clean install of the wheel."""

import os
import re

import pytest

from tests.support.cli import REPOSITORY
from tests.support.pipelines import write

pytestmark = pytest.mark.cluster

EXAMPLES = REPOSITORY / "examples"


def test_they_all_succeed(cli, installed, tmp_path, monkeypatch):
    cli.program = installed
    # Other tests give this cluster Argo's CRD, but no Argo to run what is applied.
    monkeypatch.setenv("REFLOAT_ARGO", "compiled")
    blocks = re.findall(
        r"(?s)```yaml\n# (\S+)\n(.*?)```",
        (REPOSITORY / "docs/getting-started/tutorial.md").read_text(),
    )
    tutorial = [
        write(tmp_path, f'defaults: {{image: "python:3.11"}}\n{text}', name)
        for name, text in blocks
    ]
    image = f"image={os.environ['TRAINING_IMAGE']}"
    # The lab has no GPU, and the one that another test pretends to have is that test's alone.
    katib = (EXAMPLES / "katib_argo.yaml").read_text().replace("nvidia.com/gpu: 1", "cpu: 500m")
    runs = [
        cli.start("run", *words, "--json")
        for words in (
            (EXAMPLES / "tune.yaml", "-p", "trials=2", "-p", image),
            (write(tmp_path, katib, "katib.yaml"),),
            (EXAMPLES / "kfp_training.py",),
            *((path,) for path in tutorial),
        )
    ]
    assert len(runs) == 5
    for run in runs:
        run.process.wait(300)
        assert (run.finish().json["state"], run.json["backend"]) == ("succeeded", "kubernetes")
    assert runs[0].json["outputs"]["test_accuracy"] > 0.5
    assert runs[3].json["outputs"] == {"words": 144}
    assert runs[4].json["outputs"] == {"best": {"depth": 4, "rate": 0.1}}
    assert "4G" in cli("run", EXAMPLES / "mistake.yaml", code=2).err
