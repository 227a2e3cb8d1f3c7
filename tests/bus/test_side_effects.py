"""A retry, for steps that depend on each other by what they do and not by their outputs."""

from tests.support.pipelines import lines

TABLE = """
    params: {day: mon}
    tasks:
      load: {env: {DAY: "${{ params.day }}"}, script: echo $DAY > "$SCRATCH/table"}
      never: {after: load, when: "false", command: ["true"]}
      report: {after: never, script: cat "$SCRATCH/table" > "$REFLOAT_OUTPUTS/day", outputs: {day: str}}
    outputs: {day: "${{ tasks.report.outputs.day }}"}
"""


async def test_a_step_runs_again_after_one_that_ran_again_unless_it_is_kept(refloat):
    run = await refloat.run(TABLE)
    await refloat.client.retry(run.run_id, params={"day": "tue"})
    assert (await refloat.wait(run.run_id)).outputs == {"day": "tue"}
    await refloat.client.retry(run.run_id, params={"day": "wed"}, keep_nodes=["report"])
    assert (await refloat.wait(run.run_id)).outputs == {"day": "tue"}


async def test_a_step_whose_work_finally_removed_runs_again(refloat, tmp_path):
    run = await refloat.run("""
        tasks:
          fit: {script: 'echo model > "$REFLOAT_OUTPUTS/model"', outputs: {model: path}}
          stage: {cache: true, script: echo rows > "$SCRATCH/table"}
          name: {script: 'echo "$SCRATCH/named" | tee "$SCRATCH/named" > "$REFLOAT_OUTPUTS/at"', outputs: {at: str}}
          score:
            after: stage
            command: [sh, -c, 'cat "$0" "$1" "$SCRATCH/table" "$SCRATCH/fixed"', "${{ tasks.fit.outputs.model }}", "${{ tasks.name.outputs.at }}"]
        finally:
          clean: {command: [sh, -c, 'rm "$0" "$SCRATCH/table"', "${{ tasks.name.outputs.at }}"]}
    """)
    (tmp_path / "fixed").touch()
    told = {each.node_id: each.reason for each in await refloat.client.forecast(run.run_id)}
    assert told["stage"] == told["name"] == "clean may have removed what it made"
    await refloat.client.retry(run.run_id)
    run = await refloat.wait(run.run_id)
    assert (run.state, [len(node.attempts) for node in run.nodes]) == ("succeeded", [1, 2, 2, 2, 2])


async def test_finally_runs_when_a_retried_run_is_cancelled(refloat, tmp_path):
    run = await refloat.run("""
        tasks:
          train:
            script: test $REFLOAT_ATTEMPT -gt 1; HOLD
        finally: {cleanup: {command: [sh, -c, 'echo done >> "$SCRATCH/cleanups"']}}
    """)
    for times in (2, 3):
        await refloat.client.retry(run.run_id)
        await refloat.held(times - 1)
        await refloat.client.cancel(run.run_id)
        assert (await refloat.wait(run.run_id)).state == "cancelled"
        assert len(lines(tmp_path / "cleanups")) == times


async def test_a_failed_item_keeps_its_place_through_a_chain_of_loops(refloat):
    run = await refloat.run("""
        tasks:
          a: {for_each: [1, 0, 3], allow_failure: true, env: {N: "${{ item }}"}, script: 'expr $N > "$REFLOAT_OUTPUTS/n"', outputs: {n: int}}
          b: {for_each: "${{ tasks.a.outputs.n }}", env: {N: "${{ item }}"}, script: 'echo "<$N>" > "$REFLOAT_OUTPUTS/s"', outputs: {s: str}}
        outputs: {a: "${{ tasks.a.outputs.n }}", b: "${{ tasks.b.outputs.s }}", sum: "${{ sum(tasks.a.outputs.n) }}"}
    """)
    assert run.outputs == {"a": [1, None, 3], "b": ["<1>", None, "<3>"], "sum": 4}
