"""Resuming a run (`refloat retry`): as it is, with a fix, from a node, and while it is running."""

import asyncio

import pytest

from refloat import Refused
from tests.support.pipelines import lines, write

NOTE = 'echo $REFLOAT_NODE_ID >> "$SCRATCH/ran"'
CHAIN = """
params: {word: bad, memory: 1Gi}
defaults: {resources: {memory: "${{ params.memory }}"}}
tasks:
  a: {script: 'NOTE; echo 1 > "$REFLOAT_OUTPUTS/n"', outputs: {n: int}}
  b: {script: 'NOTE; echo $N > "$REFLOAT_OUTPUTS/n"', env: {N: "${{ tasks.a.outputs.n }}"}, outputs: {n: int}}
  c: {script: 'NOTE; test $WORD = good', env: {WORD: "${{ params.word }}", N: "${{ tasks.b.outputs.n }}"}}
""".replace("NOTE", NOTE)


@pytest.fixture
def ran(tmp_path):
    """A function that returns the nodes that have run since it was last called, sorted."""

    def ran():
        names = sorted(lines(tmp_path / "ran"))
        (tmp_path / "ran").write_text("")
        return names

    return ran


async def retried(refloat, run_id, **options):
    await refloat.client.retry(run_id, **options)
    return await refloat.wait(run_id)


async def test_a_run_keeps_the_operators_defaults_until_it_is_revised(refloat, ran):
    refloat.configure(defaults={"env": {"SEED": 1}})
    run = await refloat.run(CHAIN)
    ran()
    refloat.configure(defaults={"env": {"SEED": 2}})
    await retried(refloat, run.run_id)
    assert ran() == ["c"]
    await retried(refloat, run.run_id, params={"word": "good"})
    assert ran() == ["a", "b", "c"]


async def test_loops_conditions_and_handlers_after_everything_was_restarted(
    start, runner, nats, ran, tmp_path
):
    await start()
    run = await runner.run(
        """
        tasks:
          items: {script: 'NOTE; echo "[$$, 2, 3]" > "$REFLOAT_OUTPUTS/all"', outputs: {all: list}}
          each:
            for_each: ${{ tasks.items.outputs.all }}
            command: [sh, -c, 'NOTE; echo $0 > "$REFLOAT_OUTPUTS/n"; [ $0 != 2 ] || [ $REFLOAT_ATTEMPT = 4 ]', "${{ item }}"]
            retry: {limit: 1, backoff: 0}
            outputs: {n: int}
          never: {script: 'NOTE', when: false}
          tolerated: {script: 'NOTE; exit 1', allow_failure: true}
          later: {script: 'NOTE', after: [each, never, tolerated]}
        finally:
          tell: {command: [sh, -c, 'NOTE; echo $0', "${{ run.state }}"]}
        outputs: {all: "${{ tasks.each.outputs.n }}"}
        """.replace("NOTE", NOTE)
    )
    assert ran() == ["each[0]", "each[1]", "each[1]", "each[2]", "items", "tell", "tolerated"]
    await start.stop()
    nats.kill()
    nats.start()
    await start()
    again = await retried(runner, run.run_id)
    assert ran() == ["each[1]", "each[1]", "later", "tell"]
    assert again.outputs["all"] == run.node("items").outputs["all"]
    assert [await runner.log(again, "tell", number) for number in (1, 2)] == [
        "failed\n",
        "succeeded\n",
    ]


@pytest.fixture
async def run_id(refloat, ran):
    """A run of CHAIN that has failed at its last node."""
    run_id = (await refloat.run(CHAIN)).run_id
    assert ran() == ["a", "b", "c"]

    return run_id


async def test_an_invalid_fix_is_refused_and_changes_nothing(refloat, run_id):
    with pytest.raises(Refused, match="as it was") as refusal:
        await refloat.client.retry(run_id, params={"memory": "4GB"})
    assert "4Gi" in refusal.value.problems[0].fix
    assert (await refloat.client.get(run_id)).epoch == 1


async def test_new_parameters_rerun_only_the_nodes_that_they_change(refloat, run_id, ran):
    run = await retried(refloat, run_id, params={"word": "good", "memory": "2Gi"})
    assert (run.state, ran(), [node.kept for node in run.nodes]) == (
        "succeeded",
        ["c"],
        [True, True, False],
    )


@pytest.fixture
async def fixed(refloat, run_id, ran):
    """Resumes the failed run with parameters that let it succeed, in its second epoch."""
    await retried(refloat, run_id, params={"word": "good", "memory": "2Gi"})
    ran()


async def test_an_edit_that_gives_the_same_output_reruns_only_its_node(
    refloat, run_id, fixed, ran, tmp_path
):
    same_output = write(tmp_path, CHAIN.replace("echo 1 >", "printf 1 >"), "same.yaml")
    forecast = await refloat.client.forecast(run_id, pipeline=same_output)
    assert [(each.action, each.reason) for each in forecast] == [
        ("run", "its definition has changed"),
        ("undecided", "it is kept if what it gets from a is the same"),
        ("undecided", "it is kept if what it gets from b is the same"),
    ]
    run = await retried(refloat, run_id, pipeline=same_output)
    assert (ran(), run.epoch, run.params["word"]) == (["a"], 3, "good")
    assert await refloat.client.source(run_id) == same_output.read_text()


async def test_a_node_can_be_kept_although_its_input_changes_and_be_rerun_later(
    refloat, run_id, fixed, ran, tmp_path
):
    other_output = write(tmp_path, CHAIN.replace("echo 1 >", "echo 2 >"), "other.yaml")
    await retried(refloat, run_id, pipeline=other_output, keep_nodes=["b"])
    assert ran() == ["a"]
    run = await retried(refloat, run_id, from_nodes=["b"])
    assert (ran(), run.node("b").outputs) == (["b", "c"], {"n": 2})


async def test_a_file_fixes_a_rejected_run(refloat, tmp_path):
    run = await refloat.run("tasks: {t: {comand: [x]}}", {"typo": 1})
    with pytest.raises(Refused, match="corrected file"):
        await refloat.client.retry(run.run_id)
    run = await retried(
        refloat, run.run_id, pipeline=write(tmp_path, "name: n\ntasks: {t: {command: ['true']}}")
    )
    assert (run.state, run.name, run.problems) == ("succeeded", "n", [])


@pytest.mark.parametrize("options", [{}, {"params": {"word": "b"}}])
async def test_of_two_requests_at_once_one_wins(refloat, options):
    run = await refloat.run(
        "params: {word: a}\ntasks: {t: {script: 'test $REFLOAT_ATTEMPT = 2; HOLD'}}"
    )
    answers = await asyncio.gather(
        *(refloat.client.retry(run.run_id, **options) for _ in range(2)), return_exceptions=True
    )
    assert sorted(type(answer).__name__ for answer in answers) == ["Refused", "int"]
    assert (await refloat.client.get(run.run_id)).epoch == 2


async def test_one_node_is_retried_while_others_run(refloat, tmp_path):
    run_id = await refloat.submit("""
        tasks:
          slow: {script: 'HOLD'}
          group: {tasks: {flaky: {script: test $REFLOAT_ATTEMPT = 2}}}
          next: {command: ["true"], after: group}
        """)
    await refloat.until(run_id, "NodeFinished", node_id="next", state="skipped")
    for name, phrase in (("slow", "has not failed"), ("group/flky", "Did you mean 'group/flaky'")):
        with pytest.raises(Refused, match=phrase):
            await refloat.client.retry(run_id, only_nodes=[name])
    assert await refloat.client.retry(run_id, only_nodes=["group/flaky"]) == 1
    await refloat.until(run_id, "NodeFinished", node_id="next", state="succeeded")
    (tmp_path / "gate").touch()
    assert (await refloat.wait(run_id)).state == "succeeded"
