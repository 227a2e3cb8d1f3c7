"""`refloat list`, `compare`, `lineage` and `get --files`, on runs that come from a repository."""

import asyncio
import json

import pytest

from refloat.client.git import state_of
from tests.compatibility.batch import run_all
from tests.support.install import call
from tests.support.pipelines import write
from tests.support.waiting import eventually

MAIN = """
    name: train
    params: {rate: 1}
    tasks:
      fit:
        files: [fit.sh]
        command: [./fit.sh, "${{ params.rate }}"]
        outputs: {loss: float}
      check: {pipeline: ../common/check.yaml}
    outputs: {loss: "${{ tasks.fit.outputs.loss }}"}
"""
FIT = '#!/bin/sh\necho "0.$1" > "$REFLOAT_OUTPUTS/loss"\n'


def commit(folder):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-C", folder)
    call(*git, "init")
    call(*git, "add", ".")
    call(*git, "commit", "--no-gpg-sign", "-m", "Train")
    return call(*git, "rev-parse", "HEAD").strip()


def test_a_tree_is_clean_only_if_the_commit_has_all_of_it(tmp_path):
    (folder := tmp_path / "repository").mkdir()
    file = write(folder, MAIN)
    assert state_of(folder, file) is None
    write(folder, "ignored.yaml", ".gitignore")
    head, ignored = commit(folder), write(folder, MAIN, "ignored.yaml")
    assert dict(state_of(folder, file)) == {"commit": head, "clean": True}
    assert not state_of(folder, ignored).clean
    untracked = write(folder, "", "new.py")
    assert not state_of(folder, file).clean
    untracked.unlink()
    file.write_text("edited")
    assert dict(state_of(folder, file)) == {"commit": head, "clean": False}


@pytest.mark.slow
async def test_runs_are_found_compared_traced_and_run_again(refloat, cli, nats, monkeypatch):
    repository = cli.folder / "repository"
    for name in ("train", "common"):
        (repository / name).mkdir(parents=True)
    write(repository / "common", "tasks: {t: {command: ['true']}}", "check.yaml")
    main, script = write(repository / "train", MAIN), write(repository / "train", FIT, "fit.sh")
    script.chmod(0o755)
    head = commit(repository)
    await refloat.run(main, {"rate": 5}, run_id="a", labels={"team": "x"})
    await refloat.run(main, {"rate": 7}, run_id="b")
    await refloat.client.deploy(main)
    script.write_text(FIT.replace("0.", "0.0"))
    await refloat.client.retry("b", pipeline=main)
    await refloat.wait("b")
    stored = await refloat.wait(await refloat.client.submit("train@1", {"rate": 9}, run_id="c"))
    assert dict(stored.git) == {"commit": head, "clean": True}
    await eventually(lambda: refloat.client.list(state="succeeded", since=stored.started_at))

    monkeypatch.setenv("REFLOAT_NATS_URL", nats.url)
    commands = {
        "list --name train --state succeeded --since 1h --sort -metrics.loss -n 2 --json": 0,
        "list --label team=x": 0,
        "list --until 2020-01-01": 0,
        "list --sort metrics.los": 2,
        "list --state done": 2,
        "list --since 2020": 2,
        "compare a b": 0,
        "compare a a": 2,
        "lineage b loss": 0,
        "get b --files first --epoch 1": 0,
        "get b --files last": 0,
        "get a --files repository": 2,
        "get b": 0,
    }
    results = await asyncio.to_thread(run_all, cli.program, map(str.split, commands), cli.folder)
    assert [code for code, _, _ in results] == list(commands.values()), results
    best, labelled, old, typo, _, _, compared, _, traced, *_, shown = (
        " ".join((out + err).split()) for _, out, err in results
    )
    assert [run["run_id"] for run in json.loads(best)["runs"]] == ["c", "a"]
    assert labelled.count("succeeded") == 1 and "team=x" in labelled
    assert old == "No run passes these filters." and "'loss'" in typo
    short = head[:12]
    for row in ("loss 0.5 0.07 (-0.43)", "rate 5 7", f"{short} {short} with changes", '+echo "0.0'):
        assert row in compared
    assert "check.yaml" not in compared
    assert f"commit {short}, with uncommitted changes" in traced and "the parameter rate" in traced
    assert "Metrics: fit.loss=0.07" in shown

    for folder, loss in (("first", 0.7), ("last", 0.07)):
        [file] = (cli.folder / folder).rglob("pipeline.yaml")
        assert (await refloat.run(file, {"rate": 7})).outputs == {"loss": loss}
