"""Runs Flyte workflows, and compares their outputs with those of flytekit's local execution."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[2] / "fixtures/flyte"
LOCALLY = """
import json, pkgutil, sys
results = [pkgutil.resolve_name(target)(**params) for target, params in json.loads(sys.argv[1])]
print(json.dumps([list(each) if isinstance(each, tuple) else [each] for each in results]))
"""
CASES = [
    ("graphs:calls", {}),
    ("graphs:fixed", {"a": 5}),
    ("graphs:imperative", {"n": 1}),
    ("graphs:branches", {"n": 3}),
    ("graphs:branches", {"n": 30}),
    ("graphs:maps", {"numbers": [1, -2]}),
    ("graphs:recursion", {}),
    ("values:scalars", {}),
    ("values:stored", {}),
    ("values:into_unions", {}),
]

pytestmark = pytest.mark.slow


def copied(module, folder):
    (folder / "codebase").mkdir(exist_ok=True)
    (path := folder / f"codebase/{module}.py").write_text((FIXTURES / f"{module}.py").read_text())
    return path


@pytest.fixture(scope="module")
def by_flytekit(tmp_path_factory):
    """The outputs for each of CASES. One process gives them all, as flytekit is slow to import."""
    folder = tmp_path_factory.mktemp("flytekit")
    copied("graphs", folder)
    argv, env = (
        [sys.executable, "-c", LOCALLY, json.dumps(CASES)],
        os.environ | {"TMPDIR": str(folder)},
    )
    printed = subprocess.check_output(argv, cwd=copied("values", folder).parent, env=env)
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize(("target", "params"), CASES)
async def test_a_workflow_gives_what_flytekit_gives(refloat, tmp_path, by_flytekit, target, params):
    module, name = target.split(":")
    file = copied(module, tmp_path)
    # Importing flytekit for each task would double the time. The other tests here do without.
    run = await refloat.run(Path(f"{file}:{name}"), params, reuse=True)
    assert run.state == "succeeded", run.cause or run.problems
    assert list(run.outputs.values()) == by_flytekit[CASES.index((target, params))]
    assert next(iter(run.outputs)) == ("total" if name == "imperative" else "o0")


async def test_a_conditional_fails_with_the_users_words(refloat, tmp_path):
    run = await refloat.run(Path(f"{copied('graphs', tmp_path)}:branches"), {"n": 0})
    assert (run.cause.node_id, run.cause.message) == ("size/size_fail", "n must be positive")


async def test_a_condition_reads_two_attributes_of_one_value(refloat, tmp_path):
    run = await refloat.run(Path(f"{copied('graphs', tmp_path)}:by_attributes"))
    assert run.outputs == {"o0": 11}


async def test_a_task_does_not_see_what_another_has_done_to_its_input(refloat, tmp_path):
    run = await refloat.run(Path(f"{copied('values', tmp_path)}:unspoilt"))
    assert run.outputs == {"o0": "as written"}, run.cause


async def test_a_file_is_given_as_a_path_or_comes_from_the_default(refloat, tmp_path):
    file = copied("values", tmp_path)
    (data := tmp_path / "data.txt").write_text("given")
    runs = [refloat.run(Path(f"{file}:one_text"), each) for each in ({}, {"file": str(data)})]
    assert [(await each).outputs["o0"] for each in runs] == [file.read_text(), "given"]


async def test_parameters_are_written_as_for_pyflyte_run(refloat, tmp_path):
    (options := tmp_path / "options.yaml").write_text("depth: 3")
    texts = {"at": "2026-03-01", "span": "1:24", "colour": "red", "size": "5"}
    file = Path(f"{copied('values', tmp_path)}:given")
    run = await refloat.run(file, texts | {"options": str(options)})
    expected = "('2026-03-01T00:00:00+00:00', 84.0, 'RED', Options(depth=3, name='x'), 5)"
    assert run.outputs == {"o0": expected}, run.cause or run.problems
    wrong = {"at": "soon", "span": "long", "colour": "rod", "options": '{"dept": 3}', "size": "5"}
    problems = (await refloat.run(file, wrong)).problems
    assert {each.path for each in problems} == {f"params.{name}" for name in wrong} - {
        "params.size"
    }
