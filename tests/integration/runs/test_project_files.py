"""Which of a project's files reach which task, and what a retry does when they have changed."""

import subprocess

import pytest

from refloat import Refused
from refloat.client.loading import load
from tests.support.pipelines import write

PROJECT = [
    "fit.py",
    "pkg/a.py",
    "pkg/.env",
    "pkg/deep/b.py",
    "pkg/deep/big.csv",
    "pkg/__pycache__/a.pyc",
    "build/out.bin",
    "build/.env",
    "[id].py",
]


def project(folder, *, is_repository=True):
    for name in PROJECT:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / ".gitignore").write_text(".env\nbuild/\n*.yaml\nhome\nnats\n")
    if is_repository:
        subprocess.run(["git", "init", "--quiet", folder], check=True)


@pytest.mark.parametrize("is_repository", [True, False])
@pytest.mark.parametrize(
    ("patterns", "taken"),
    [
        (["pkg"], "pkg/a.py pkg/deep/b.py pkg/deep/big.csv"),
        (["pkg/", "pkg/.env", "!deep"], "pkg/.env pkg/a.py"),
        (["*.py"], "[id].py fit.py"),
        (["[id].py"], "[id].py"),
        (["**/*.py", "!pkg/a.py"], "[id].py fit.py pkg/deep/b.py"),
        ([".", "!*.py", "!.gitignore", "pkg/a.py"], "pkg/a.py pkg/deep/big.csv"),
        (["pkg/a.py", "b*", "build/.env"], "build/.env pkg/a.py"),
        (["./build"], "build/out.bin"),
        (["pkg/*"], "pkg/a.py pkg/deep/b.py pkg/deep/big.csv"),
    ],
)
def test_patterns_and_what_git_ignores(tmp_path, is_repository, patterns, taken):
    project(tmp_path, is_repository=is_repository)
    loaded = load(write(tmp_path, f"files: {patterns}\ntasks: {{t: {{command: [a]}}}}"))
    assert " ".join(sorted(loaded.files)) == taken


def test_a_link_to_a_folder_around_it_is_refused(tmp_path):
    project(tmp_path)
    (tmp_path / "pkg/again").symlink_to(".")
    with pytest.raises(Refused, match="Exclude it with '!pkg/again'"):
        load(write(tmp_path, "files: [pkg]\ntasks: {t: {command: [a]}}"))


async def test_an_edit_reruns_only_the_tasks_that_list_the_file(refloat, tmp_path):
    project(tmp_path)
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
    told = await refloat.client.forecast(run.run_id, pipeline=path)
    assert [(each.action, each.reason) for each in told] == [
        ("keep", "it is unchanged"),
        ("run", "its files have changed: pkg/new.py"),
        ("run", "it comes after prepare, which runs"),
    ]


async def test_files_and_defaults_reach_a_pipeline_that_a_task_names(refloat, tmp_path):
    project(tmp_path)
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


async def test_the_client_takes_text_and_mappings_and_does_not_wait_for_ever(refloat, tmp_path):
    client = refloat.client
    code = "def f():\n    raise ValueError('no rows')\nf()"
    run = await refloat.wait(
        await client.submit({"tasks": {"t": {"command": ["python3", "-c", code]}}})
    )
    assert run.cause.message == "exited with code 1: ValueError: no rows"
    assert (
        repr(run)
        == f"Run({run.run_id!r}, state='failed', nodes=<1 failed>, cause={run.cause.message!r})"
    )
    run_id = await client.submit("tasks: {t: {command: [sleep, '600']}}")
    with pytest.raises(TimeoutError, match=f"run {run_id} is still"):
        await client.wait(run_id, timeout=0.2)
