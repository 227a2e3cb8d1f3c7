"""`fail_fast` and `min_successes`, with real processes."""

import pytest

from tests.support.pipelines import is_alive

FAILS = 'until [ -e "$SCRATCH/pids" ]; do sleep 0.05; done; test -e "$SCRATCH/gate"'


async def test_the_first_failure_cancels_the_rest_and_a_retry_goes_on(refloat, tmp_path):
    source = f"""
    fail_fast: true
    tasks:
      group: {{tasks: {{held: {{script: 'HOLD'}}}}, finally: {{tidy: {{command: ["true"]}}}}}}
      loop: {{for_each: [1, 2, 3], parallelism: 1, script: '{FAILS}'}}
      later: {{after: [loop], command: ["true"]}}
    """
    run = await refloat.run(source)
    assert (run.state, run.cause.node_id) == ("failed", "loop[0]")
    assert {node.id: node.state for node in run.nodes} == {
        "group": "cancelled", "group/held": "cancelled", "group/tidy": "succeeded",
        "loop": "failed", "loop[0]": "failed", "later": "skipped",
    }  # fmt: skip
    assert not is_alive((await refloat.held())[0])
    (tmp_path / "gate").touch()
    await refloat.client.retry(run.run_id)
    assert {node.state for node in (await refloat.wait(run.run_id)).nodes} == {"succeeded"}


@pytest.mark.parametrize(
    ("least", "outputs"), [("50%", [1, None, 3]), ("2", [1, None, 3]), ("67%", None), ("4", None)]
)
async def test_a_loop_succeeds_if_enough_of_its_items_do(refloat, least, outputs):
    source = f"""
    tasks:
      odd:
        for_each: [1, 2, 3]
        min_successes: {least}
        env: {{N: "${{{{ item }}}}"}}
        script: test $N != 2; echo $N > "$REFLOAT_OUTPUTS/n"
        outputs: {{n: int}}
    outputs: {{n: "${{{{ tasks.odd.outputs.n }}}}"}}
    """
    run = await refloat.run(source)
    assert (run.state, run.outputs.get("n")) == ("succeeded" if outputs else "failed", outputs)
