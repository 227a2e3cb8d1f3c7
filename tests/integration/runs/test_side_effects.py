"""Resumes and the cache, for nodes that depend on each other through side effects."""

from tests.support.pipelines import lines

TABLE = """
    params: {day: mon}
    tasks:
      load: {env: {DAY: "${{ params.day }}"}, script: echo $DAY > "$SCRATCH/table"}
      never: {after: load, when: "false", command: ["true"]}
      report: {after: never, script: cat "$SCRATCH/table" > "$REFLOAT_OUTPUTS/day", outputs: {day: str}}
    outputs: {day: "${{ tasks.report.outputs.day }}"}
"""


async def test_a_node_runs_again_after_one_that_ran_again_unless_it_is_kept(refloat):
    run = await refloat.run(TABLE)
    await refloat.client.retry(run.run_id, params={"day": "tue"})
    assert (await refloat.wait(run.run_id)).outputs == {"day": "tue"}
    await refloat.client.retry(run.run_id, params={"day": "wed"}, keep_nodes=["report"])
    assert (await refloat.wait(run.run_id)).outputs == {"day": "tue"}


async def test_a_node_whose_work_finally_removed_runs_again(refloat, tmp_path):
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
    forecast = {each.node_id: each.reason for each in await refloat.client.forecast(run.run_id)}
    assert (
        forecast["stage"]
        == forecast["name"]
        == "clean may have removed what it made; --keep keeps it"
    )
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


async def test_a_result_is_not_kept_once_a_later_attempt_has_begun_to_overwrite_it(refloat):
    source = TABLE.replace(
        """load: {env: {DAY: "${{ params.day }}"}, script: echo $DAY > "$SCRATCH/table"}""",
        """load: {env: {DAY: "${{ params.day }}"}, script: 'echo $DAY | tee "$SCRATCH/table"; test $DAY = mon || sleep 600'}""",
    )
    run_id = (await refloat.run(source)).run_id
    await refloat.client.retry(run_id, params={"day": "tue"})
    await refloat.printed(run_id, "load", "tue")
    await refloat.client.cancel(run_id)
    await refloat.wait(run_id)
    await refloat.client.retry(run_id, params={"day": "mon"})
    assert (await refloat.wait(run_id)).outputs == {"day": "mon"}


async def test_the_cache_serves_side_effects_only_while_they_are_the_latest(refloat):
    source = TABLE.replace("tasks:", "defaults: {cache: true}\n    tasks:", 1).replace(
        "after: never,", "after: never, cache: false,"
    )
    runs = [await refloat.run(source, {"day": day}) for day in ("mon", "mon", "tue", "mon")]
    assert [run.outputs["day"] for run in runs] == ["mon", "mon", "tue", "mon"]
    assert [run.node("load").cached_from for run in runs] == [None, runs[0].run_id, None, None]


async def test_a_fix_to_the_last_node_spares_the_others_although_finally_has_run(refloat):
    run = await refloat.run("""
        params: {ok: "no", rate: 1}
        tasks:
          load: {command: ["true"]}
          train: {after: load, command: [sh, -c, 'echo $0 > "$REFLOAT_OUTPUTS/m"', "${{ params.rate }}"], outputs: {m: path}}
          report: {command: [test, "${{ params.ok }}", =, "yes", -a, -e, "${{ tasks.train.outputs.m }}"]}
        finally: {notify: {command: ["true"]}}
    """)
    for params, actions in (({"ok": "yes"}, ["keep", "keep"]), ({"rate": 2}, ["run", "run"])):
        forecast = await refloat.client.forecast(run.run_id, params=params)
        assert [each.action for each in forecast[:2]] == actions
