"""Searches as processes, over a real bus."""

import asyncio
import csv
import json

import pytest

from tests.support import katib
from tests.support.cli import REPOSITORY
from tests.support.compiling import compile_text
from tests.support.pipelines import HOLD, is_alive, lines, verdicts, write


def search(script, space, parallelism=2, **fields):
    """Returns a pipeline with one search, `tune`. The script gets the parameter `x` as `$X`."""
    task = {
        "search": {"space": space, "minimize": "loss", "algorithm": "grid", **fields},
        "parallelism": parallelism,
        "env": {name.upper(): f"${{{{ item.{name} }}}}" for name in space},
        "script": script.replace("HOLD", HOLD),
    }
    return {"tasks": {"tune": task}}


def states(run):
    return [trial["state"] for trial in run.node("tune").outputs["trials"]]


def best(run):
    assert run.state == "succeeded", (run.problems, run.cause)
    return run.node("tune").outputs["best"]


@pytest.mark.slow
async def test_seeded_tpe_beats_seeded_random(refloat):
    script = """awk "BEGIN { print \\"loss=\\" ($X - 2)^2 + ($Y + 1)^2 + ($Z)^2 }" """
    space = {name: {"min": -10.0, "max": 10.0} for name in "xyz"}
    sources = [
        search(script, space, 1, algorithm=name, seed=1, trials=50) for name in ("tpe", "random")
    ]
    tpe, at_random = [
        best(run)["metrics"]["loss"] for run in await asyncio.gather(*map(refloat.run, sources))
    ]
    assert tpe < at_random / 2


async def test_several_objectives_give_a_pareto_front(refloat):
    script = "echo loss=$((X % 3)); test $X = 6 || echo size=$X"
    run = await refloat.run(
        search(script, {"x": [1, 2, 3, 4, 5, 6]}, maximize=["size"], algorithm="tpe")
    )
    outputs = run.node("tune").outputs
    assert [each["params"]["x"] for each in outputs["pareto"]] == [3, 4, 5]
    assert best(run)["params"] == {"x": 3}
    (failed,) = [node for node in run.nodes if node.state == "failed"]
    assert "no value for size" in failed.attempts[-1].failure.message


async def test_halving_stops_a_trial_that_is_not_among_the_best_at_a_rung(refloat):
    # Only the first and the third lead when they come. The others would wait for ever.
    script = "echo loss=$X; case $X in 5|2) ;; *) HOLD;; esac; echo loss=0.$X"
    run = await refloat.run(search(script, {"x": [5, 6, 2, 3]}, 1, early_stopping="halving"))
    assert states(run) == ["succeeded", "stopped", "succeeded", "stopped"]
    assert run.node("tune[3]").reason.endswith("after report 1 its loss was in place 2 of 4")


# Each trial adds its number to the history in its checkpoint.
BREEDS = """
    echo $REFLOAT_NODE_ID | tee -a "$SCRATCH/ran" >> "$REFLOAT_CHECKPOINT/history"
    cat "$REFLOAT_CHECKPOINT/history"; echo loss=$X
"""
PBT = {"algorithm": {"name": "pbt", "population": 3}, "trials": 9, "seed": 1}


async def check_each_has_its_ancestors_history(refloat, run):
    histories = {None: []}
    for trial in run.node("tune").outputs["trials"]:
        name = f"tune[{trial['number']}]"
        histories[trial["number"]] = own = [*histories[trial.get("parent")], name]
        assert (await refloat.log(run, name)).split()[:-1] == own
    assert len(own) == 3


@pytest.mark.slow
async def test_with_pbt_a_trial_goes_on_from_its_parents_checkpoint_also_in_a_resume(
    refloat, tmp_path
):
    source = search(BREEDS, {"x": {"min": 0.0, "max": 1.0}}, 3, **PBT)
    run = await refloat.run(source)
    await check_each_has_its_ancestors_history(refloat, run)
    saved = await refloat.client.download(run.run_id, "tune[8]", "checkpoint", tmp_path / "saved")
    assert lines(saved / "history")[-1] == "tune[8]"

    # A trial that runs again takes its descendants with it, and they wait for it.
    trials = run.node("tune").outputs["trials"]
    family = {first := trials[trials[8]["parent"]]["parent"]}
    for trial in trials:
        family |= {trial["number"]} if trial.get("parent") in family else set()
    await refloat.client.retry(run.run_id, from_nodes=[f"tune[{first}]"])
    await check_each_has_its_ancestors_history(refloat, await refloat.wait(run.run_id))
    assert sorted(lines(tmp_path / "ran")[9:]) == [f"tune[{n}]" for n in sorted(family)]

    source["tasks"]["tune"]["script"] += "true"
    await refloat.client.retry(run.run_id, pipeline=source)
    await check_each_has_its_ancestors_history(refloat, await refloat.wait(run.run_id))
    assert len(lines(tmp_path / "ran")) == 18 + len(family)

    # A change that no trial depends on breeds the same trials again, and keeps them all.
    source["tasks"]["later"] = {"sleep": "0s"}
    await refloat.client.retry(run.run_id, pipeline=source)
    assert (await refloat.wait(run.run_id)).state == "succeeded"
    assert len(lines(tmp_path / "ran")) == 18 + len(family)


async def test_with_pbt_a_trial_that_saves_nothing_fails(refloat):
    run = await refloat.run(search("echo loss=1", {"x": [1, 2]}, max_failures=0, **PBT))
    assert "it wrote no checkpoint" in run.cause.message


async def test_with_pbt_a_child_that_leaves_its_parents_checkpoint_as_it_is_fails(refloat):
    # The first child writes as much as its parent did, and the second only reads.
    script = """
        case $REFLOAT_NODE_ID in *3*) HOLD;; *) echo $REFLOAT_NODE_ID > "$REFLOAT_CHECKPOINT/model";; esac
        cat "$REFLOAT_CHECKPOINT/model"; echo loss=$X
    """
    fields = {"algorithm": {"name": "pbt", "population": 2}, "trials": 4}
    run_id = await refloat.submit(search(script, {"x": {"min": 0.0, "max": 1.0}}, **fields))
    await refloat.held()
    running = (await refloat.client.get(run_id)).node("tune[3]").trial
    (refloat.folder / "gate").touch()
    run = await refloat.wait(run_id)
    assert states(run) == ["succeeded"] * 3 + ["failed"]
    assert "still its parent's" in run.node("tune[3]").attempts[-1].failure.message
    assert running.state == "running"
    assert running.parent == run.node("tune[3]").trial.parent is not None


async def test_katibs_pbt_finds_the_checkpoint_in_its_trial_dir(refloat):
    await katib.check_pbt(refloat)


async def test_a_trial_of_several_tasks_feeds_the_tasks_after_it(refloat):
    run = await refloat.run("""
        tasks:
          data: {script: 'echo 3 > "$REFLOAT_OUTPUTS/target"', outputs: {target: int}}
          tune:
            search: {space: {x: {min: 1, max: 4}}, maximize: score, algorithm: random}
            parallelism: 3
            tasks:
              train: {command: [sh, -c, 'echo "model $0" > "$REFLOAT_OUTPUTS/model"', "${{ item.x }}"], outputs: {model: path}}
              test: {command: [echo, "score=${{ -(item.x - tasks.data.outputs.target) * (item.x - tasks.data.outputs.target) }}"], after: [train]}
            outputs: {model: "${{ tasks.train.outputs.model }}"}
          use: {command: [cat, "${{ tasks.tune.outputs.best.outputs.model }}"]}
    """)
    assert (best(run)["params"], states(run)) == ({"x": 3}, ["succeeded"] * 4)
    assert await refloat.log(run, "use") == "model 3\n"


async def test_a_kfp_pipeline_as_the_trial(refloat):
    source = """
        from kfp import dsl

        @dsl.component(base_image="python:3.11", install_kfp_package=False)
        def fit(x: int, metrics: dsl.Output[dsl.Metrics]):
            metrics.log_metric("loss", abs(x - 2))

        @dsl.pipeline
        def trial(x: int):
            fit(x=x)
    """
    write(refloat.folder, source, "trial.py")
    task = {
        "search": {"space": {"x": [1, 2]}, "minimize": "loss"},
        "pipeline": "trial.py",
        "params": {"x": "${{ item.x }}"},
        "parallelism": 2,
    }
    assert best(await refloat.run({"tasks": {"tune": task}}))["params"] == {"x": 2}


async def test_the_goal_ends_the_search_and_the_trials_that_are_running(refloat):
    script = 'if [ $X = 1 ]; then HOLD; fi; until [ -s "$SCRATCH/pids" ]; do sleep 0.02; done; echo loss=0'
    run = await refloat.run(search(script, {"x": [1, 2, 3]}, goal=0))
    assert (best(run)["params"], states(run)) == ({"x": 2}, ["cancelled", "succeeded"])
    assert not is_alive((await refloat.held())[0])


async def test_early_stopping_ends_the_process_and_keeps_its_metrics(refloat):
    script = "for n in 1 2 3; do echo loss=$X; done; if [ $X = 9 ]; then HOLD; fi"
    run = await refloat.run(
        search(script, {"x": [2, 3, 9, 1]}, 1, early_stopping={"min_trials": 2, "start_step": 3})
    )
    assert states(run) == ["succeeded", "succeeded", "stopped", "succeeded"]
    assert run.node("tune[2]").trial.metrics == {"loss": 9}
    assert "against a median of 2.5" in run.node("tune[2]").reason
    assert not is_alive((await refloat.held())[0])


async def test_a_silent_trial_says_what_was_looked_for_and_what_was_seen(refloat):
    run = await refloat.run(search("echo final los 0.3", {"x": [1]}))
    assert (run.state, verdicts(run.node("tune[0]"))) == ("failed", [("user", "metric-missing")])
    assert "loss=<number> in the log" in run.cause.message
    assert "final los 0.3" in run.node("tune[0]").attempts[0].facts.log_tail


async def test_a_fault_that_all_would_share_stops_it_at_once(refloat):
    source = search("no-such-trainer", {"x": list(range(50))}, 1)
    run = await refloat.run(source)
    assert (run.cause.rule, run.node("tune").items) == ("command-not-found", 1)


async def test_retry_goes_on_from_the_same_trials_and_can_add_more(refloat):
    script = 'echo $X >> "$SCRATCH/tried"; [ $REFLOAT_NODE_ID != "tune[1]" ] || [ -e "$SCRATCH/mended" ]; echo loss=$X'
    run = await refloat.run(
        search(
            script, {"x": {"min": 0.0, "max": 1.0}}, 1, algorithm="tpe", trials=3, max_failures=0
        )
    )
    assert run.state == "failed"
    (refloat.folder / "mended").touch()
    await refloat.client.retry(run.run_id)
    assert states(await refloat.wait(run.run_id)) == ["succeeded"] * 3
    await refloat.client.retry(run.run_id, trials=5)
    assert states(await refloat.wait(run.run_id)) == ["succeeded"] * 5
    tried = lines(refloat.folder / "tried")
    assert (len(tried), len(set(tried)), tried[1]) == (6, 5, tried[2])


async def test_killing_the_tuner_loses_and_repeats_nothing(start, runner, cli, nats):
    await start("compiler", "scheduler", "executor", "retry")
    script = 'if [ $REFLOAT_NODE_ID = "tune[2]" ]; then HOLD; fi; echo loss=$X'
    source = search(script, {"x": {"min": 0.0, "max": 1.0}}, 1, algorithm="tpe", seed=5, trials=5)
    tuner = cli.start("serve", "tuner", REFLOAT_NATS_URL=nats.url)
    run_id = await runner.submit(source)
    await runner.held()
    tuner.kill()
    (runner.folder / "gate").touch()
    await runner.until(run_id, "NodeFinished", node_id="tune[2]")
    await start("tuner")
    killed, undisturbed = await runner.wait(run_id), await runner.run(source)
    assert killed.node("tune").outputs == undisturbed.node("tune").outputs
    assert states(killed) == ["succeeded"] * 5


async def test_trials_prints_the_leaderboard_as_a_table_csv_or_json(refloat, cli, nats):
    source = search(
        'echo "loss=${#X}" > "$REFLOAT_OUTPUTS/m.log"',
        {"x": ['=1+1,"a"', "[b]"]},
        collect={"file": "m.log"},
    )
    run = await refloat.run(source)
    commands = [
        cli.start("trials", run.run_id, *flags, REFLOAT_NATS_URL=nats.url)
        for flags in ([], ["--csv"], ["--json"])
    ]
    table, text, document = [(await asyncio.to_thread(command.finish)).out for command in commands]
    assert table.index("[b]") < table.index("=1+1")
    assert list(csv.reader(text.splitlines())) == [
        ["trial", "state", "metrics.loss", "params.x"],
        ["1", "succeeded", "3.0", "[b]"],
        ["0", "succeeded", "8.0", '\'=1+1,"a"'],
    ]
    assert [trial["number"] for trial in json.loads(document)["trials"]] == [1, 0]


@pytest.mark.parametrize(
    ("space", "fields", "words"),
    [
        ({"x": {"min": 0, "max": 1.0}}, {}, "without a step"),
        ({"x": {"min": 0, "max": 1.0}}, {"algorithm": "tpe"}, "would never end"),
        ({"x": {"min": 0, "max": 1, "log": True}}, {}, "above 0"),
        ({"x": {"min": 3, "max": 1}}, {}, "Swap them"),
        ({"x": []}, {}, "nothing to choose"),
        ({"x": [1]}, {"algorithm": "pbt"}, "would never end"),
        ({"x": [1]}, {"algorithm": "pbt", "trials": 8}, "one generation of 8"),
        ({"x": [1]}, {"algorithm": "halving"}, "early_stopping: halving"),
        ({"x": [1]}, {"early_stopping": {"eta": 2}}, "Add name: halving"),
        ({"x": [1]}, {"algorithm": "hyperband"}, "needs its budget"),
        ({"x": [1]}, {"maximize": "loss"}, "an objective twice"),
        ({"x": [1]}, {"maximize": "a", "goal": 1}, "with one objective"),
        ({"x": [1]}, {"maximize": "a", "algorithm": "bayesian"}, "only one objective"),
        ({"x": [1]}, {"early_stopping": {"name": "halving", "min_trials": 2}}, "min_trials"),
    ],
)
def test_an_invalid_search_is_refused_with_the_reason(space, fields, words):
    (problem,) = compile_text(json.dumps(search("true", space, **fields))).problems
    assert words in f"{problem.message} {problem.fix}"


@pytest.mark.slow
async def test_the_search_examples_find_their_best_trials(refloat):
    tuned, katib = await asyncio.gather(
        refloat.run(REPOSITORY / "examples/tune.yaml", {"trials": 2}),
        refloat.run(REPOSITORY / "examples/katib_argo.yaml"),
    )
    assert katib.outputs["best"]["params"] == {"width": 4}
    assert tuned.outputs["best"] == best(tuned)["params"]
    assert tuned.outputs["test_accuracy"] > 0.9
