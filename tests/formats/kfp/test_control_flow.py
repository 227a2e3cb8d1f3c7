"""Conditions, loops and sub-pipelines."""

import pytest

from tests.support.cli import REPOSITORY
from tests.support.kfp import nodes_of, pipeline, run_kfp, shown
from tests.support.pipelines import lines


@pytest.mark.parametrize(
    ("n", "word", "seen"), [(1, "small", []), (7, "medium", ["m"]), (8, "large 64", ["l"])]
)
async def test_one_of_takes_the_branch_that_ran(refloat, n, word, seen):
    run = await run_kfp(refloat, "branches:choose", {"n": n})
    assert (run.outputs["word"], shown(run)) == (word, seen)
    assert [node.outputs["data"] for node in nodes_of(run, "write")] == [run.outputs["data"]]


async def test_conditions_compare_every_type(refloat):
    assert shown(await run_kfp(refloat, "branches:comparisons")) == [
        "after a skip", "bool", "empty", "float", "int", "int and float", "negative",
        "nested else", "none", "operators", "quotes", "texts",
    ]  # fmt: skip


async def test_loops_take_their_items_from_anywhere(refloat):
    assert shown(await run_kfp(refloat, "loops:sources")) == [
        "1", "2", "after the loop", "b", "json text", "literal 4", "literal 9", "parameter x",
        "parameter y", "three", "two", '{"id": "json text"}', '{"id": 1}', '{"id": 2}',
    ]  # fmt: skip


async def test_an_items_fields_go_into_f_strings(refloat):
    assert shown(await run_kfp(refloat, "loops:fields_in_text")) == ["1-x", "2-y", "xi", "yi"]


async def test_collected_keeps_order_and_shape(refloat):
    assert (await run_kfp(refloat, "loops:collected")).outputs == {
        "table": [[3, 30], [1, 10], [2, 20]],
        "sums": [33, 11, 22],
        "large": [3, 2],
        "either": ["many", "one", "many"],
        "none": [],
        "twice": [12, 4, 8],
        "skipped": 0,
    }


async def test_artifacts_are_collected_flat_and_looped_over(refloat):
    run = await run_kfp(refloat, "loops:over_artifacts")
    assert run.outputs == {"whole": "b1+b2", "each": ["b1", "b2"], "none": ""}


async def test_a_bounded_loop_fails_with_an_item_and_a_retry_reruns_only_that(refloat, tmp_path):
    run = await run_kfp(refloat, "loops:one_at_a_time", state="failed", cache=False)
    events = await refloat.events(run.run_id)
    steps = [e.type for e in events if e.type in ("NodeScheduled", "NodeSucceeded", "NodeFailed")]
    assert steps[::2] == ["NodeScheduled"] * 3
    (tmp_path / "fixed").touch()
    await refloat.client.retry(run.run_id)
    assert (await refloat.wait(run.run_id)).outputs == {"Output": ["1", "2", "3"]}
    assert lines(tmp_path / "ran") == ["1", "2", "3", "2"]


async def test_what_is_missing_takes_the_nearest_default(refloat):
    assert shown(await run_kfp(refloat, "nesting:defaults")) == [
        repr(["deep!", 7, True, "inner", 2.0, None]),
        repr(["falsy", 0, False, "", 0.0, "data"]),
        repr(["given!", 7, True, "outer", 2.0, None]),
    ]


async def test_text_stays_text_and_f_strings_are_filled_at_any_depth(refloat):
    assert (await run_kfp(refloat, "nesting:spellings")).outputs == {
        "constants": repr([pipeline("nesting:LOOKALIKES"), [("m", -3), ("n", 1e21)], "089"]),
        "mixed": repr(
            [
                ["n=2", {"deep": ["089"]}, 4],
                [("k", "true")],
                "2 1e-07 true {braces} {{$.unknown}}",
            ]
        ),
    }


async def test_pydantic_models_are_parameters(start, runner, monkeypatch, tmp_path):
    # The component imports its model. It gets a copy of that one file, because the executor
    # would search every module of `tests` for dependencies if the repository were on its path.
    model = "tests/fixtures/kfp_pipelines/models.py"
    copy = tmp_path / "modules" / model
    copy.parent.mkdir(parents=True)
    copy.write_text((REPOSITORY / model).read_text())
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "modules"))
    await start()
    run = await run_kfp(runner, "nesting:models", {"settings": {"depth": 1, "tags": []}})
    assert run.outputs == {"Output": {"depth": 3, "tags": ["Settings", "Settings"]}}
    run = await run_kfp(runner, "nesting:models", {"settings": {"depth": -1, "tags": []}})
    assert run.outputs == {"Output": None}


@pytest.mark.slow
async def test_values_reach_the_bottom_of_any_nest_of_groups(refloat):
    for seed in range(10):
        generated, expected = pipeline("generated:generate")(seed)
        run = await refloat.wait(await refloat.client.submit(generated, cache=False))
        assert (seed, run.problems, run.cause) == (seed, [], None)
        assert shown(run) == sorted(expected), seed
