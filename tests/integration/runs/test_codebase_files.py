"""Which of a codebase's files reach which task, and what a retry does when they have changed."""

import pytest

from refloat import Refused
from tests.support.codebases import codebase
from tests.support.pipelines import write


async def test_an_edit_reruns_only_the_tasks_that_list_the_file(refloat, tmp_path):
    codebase(tmp_path)
    path = write(
        tmp_path,
        """
        tasks:
          hi: {command: [echo, hi]}
          prepare: {files: [pkg, "!*.csv"], script: find . -name '*.*' -type f | sort}
          fit: {files: fit.py, after: prepare, command: [grep, fixed, fit.py]}
        """,
    )
    run = await refloat.run(path)
    assert (await refloat.log(run, "prepare")).split() == [
        "./.refloat-script",
        "./pkg/a.py",
        "./pkg/deep/b.py",
    ]
    (tmp_path / "fit.py").write_text("fixed")
    with pytest.raises(
        Refused, match=r"changed since run \S+ was submitted: fit\.py\. To use the new"
    ):
        await refloat.client.retry(run.run_id)
    await refloat.client.retry(run.run_id, as_submitted=True)
    assert (await refloat.wait(run.run_id)).state == "failed"
    await refloat.client.retry(run.run_id, pipeline=path)
    run = await refloat.wait(run.run_id)
    assert (run.state, [len(node.attempts) for node in run.nodes]) == ("succeeded", [1, 1, 3])

    (tmp_path / "pkg/new.py").touch()
    with pytest.raises(Refused, match=r"pkg/new\.py"):
        await refloat.client.retry(run.run_id, from_nodes=["hi"])
    forecast = await refloat.client.forecast(run.run_id, pipeline=path)
    assert [(each.action, each.reason) for each in forecast] == [
        ("keep", "it is unchanged"),
        ("run", "its files have changed: pkg/new.py"),
        ("run", "it comes after prepare, which runs"),
    ]


async def test_files_and_defaults_reach_a_pipeline_that_a_task_names(refloat, tmp_path):
    codebase(tmp_path)
    inner = """
        params: {word: inner}
        defaults: {env: {B: own}}
        tasks: {say: {script: 'echo "$(cat fit.py) $A $B $C" > "$REFLOAT_OUTPUTS/o"', outputs: {o: str}}}
        outputs: {o: "${{ tasks.say.outputs.o }}"}
    """
    write(tmp_path, inner, "inner.yaml")
    outer = """
        params: {word: ""}
        files: [fit.py]
        defaults: {env: {A: "<${{ params.word }}>", B: outer, C: "${{ run.id }}"}}
        tasks: {sub: {pipeline: inner.yaml}}
        outputs: {o: "${{ tasks.sub.outputs.o }}"}
    """
    run = await refloat.run(outer, {"word": "${{ 1 }}"}, run_id="r")
    assert run.outputs == {"o": "fit.py <${{ 1 }}> own r"}
    unknown = (
        "tasks: {g: {for_each: [1], env: {A: '${{ item }}'}, tasks: {sub: {pipeline: inner.yaml}}}}"
    )
    assert "cannot read its value" in (await refloat.run(unknown)).problems[0].message
