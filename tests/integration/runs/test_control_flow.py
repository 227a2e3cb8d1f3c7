"""Conditions, loops, groups, other pipelines and `finally`, on the process back end."""

import json

from tests.support.pipelines import HOLD, write

SAY = {
    "command": ["sh", "-c", 'printf %s "$*" > "$REFLOAT_OUTPUTS/v"', "-"],
    "outputs": {"v": "str"},
}


def say(*words, **fields):
    """Returns a task whose output `v` is its words."""
    return SAY | {"command": [*SAY["command"], *words]} | fields


def states(run):
    return {node.id: node.state for node in run.nodes}


async def test_conditions_loops_and_groups(refloat):
    grid = {
        "for_each": [{"lr": 0.1}, {"lr": "${{ params.n }}"}],
        "params": {"lr": "${{ item.lr }}"},
        "env": {"INHERITED": "yes"},
        "tasks": {
            "seeds": say(
                "${{ params.lr }}",
                "${{ item }}",
                "${{ tasks.first.outputs.v }}",
                for_each=["a", "b"],
            ),
            "env": {"script": 'printf $INHERITED > "$REFLOAT_OUTPUTS/v"', "outputs": {"v": "str"}},
        },
        "outputs": {"all": "${{ tasks.seeds.outputs.v }}", "env": "${{ tasks.env.outputs.v }}"},
    }
    tasks = {
        "first": say("1"),
        "no": say("never", when="${{ params.n > 5 }}"),
        "after-no": say("ran", after="no"),
        "reads-no": say("${{ tasks.no.outputs.v }}"),
        "guarded": say("${{ has(tasks.no.outputs.v) ? tasks.no.outputs.v : tasks.no.state }}"),
        "odd": say("${{ index }}", for_each="${{ range(params.n + 1) }}", when="item % 2 == 1"),
        "empty": say("never", for_each=[]),
        "tolerated": say(for_each=[0, 1], allow_failure=True)
        | {"command": ["sh", "-c", 'echo ok > "$REFLOAT_OUTPUTS/v"; exit $0', "${{ item }}"]},
        "then": say("${{ tasks.tolerated.state }}", "${{ tasks.tolerated.outputs.v }}"),
        "grid": grid,
    }
    outputs = {name: f"${{{{ tasks.{name}.outputs.v }}}}" for name in tasks if name != "grid"}
    run = await refloat.run(
        {
            "params": {"n": 3},
            "tasks": tasks,
            "outputs": outputs | {"grid": "${{ tasks.grid.outputs }}"},
        }
    )
    assert run.outputs == {
        "first": "1", "no": None, "after-no": "ran", "reads-no": None, "guarded": "skipped",
        "odd": ["1", "3"], "empty": [], "tolerated": ["ok", None], "then": "failed ok null",
        "grid": {"all": [["0.1 a 1", "0.1 b 1"], ["3 a 1", "3 b 1"]], "env": ["yes", "yes"]},
    }  # fmt: skip
    assert [node.id for node in run.nodes][-11:-5] == [
        "grid", "grid[0]", "grid[0]/seeds", "grid[0]/seeds[0]", "grid[0]/seeds[1]", "grid[0]/env",
    ]  # fmt: skip
    assert run.node("reads-no").reason == "there is no value for tasks.no.outputs.v"


async def test_parallelism_bounds_a_loop_a_group_and_a_run(start, runner):
    await start(slots=8)

    def most_at_once(run, prefix):
        attempts = [
            node.attempts[0] for node in run.nodes if node.id.startswith(prefix) and node.attempts
        ]
        return max(
            sum(o.started_at <= a.started_at < o.finished_at for o in attempts) for a in attempts
        )

    held = {"script": "HOLD"}
    tasks = {
        "loop": held | {"for_each": [1, 2, 3, 4], "parallelism": 2},
        "group": {"parallelism": 1, "tasks": {"a": held, "b": held}},
    }
    run_id = await runner.submit(json.dumps({"tasks": tasks}).replace('"HOLD"', json.dumps(HOLD)))
    await runner.held(3)
    (runner.folder / "gate").touch()
    run = await runner.wait(run_id)
    assert (most_at_once(run, "loop"), most_at_once(run, "group")) == (2, 1)
    assert (
        most_at_once(
            await runner.run(
                {"parallelism": 1, "tasks": {"a": say(for_each=[1, 2, 3]), "b": say()}}
            ),
            "",
        )
        == 1
    )


async def test_each_item_fetches_only_its_own_path(refloat, tmp_path):
    run = await refloat.run("""
        tasks:
          split:
            script: mkdir "$REFLOAT_OUTPUTS/parts"; for n in 9 10; do echo $n > "$REFLOAT_OUTPUTS/parts/p$n"; done
            outputs: {parts: [path]}
          each:
            for_each: ${{ tasks.split.outputs.parts }}
            command: [sh, -c, 'find ../inputs -type f | wc -l; cp "$0" "$REFLOAT_OUTPUTS/copy"', "${{ item }}"]
            outputs: {copy: path}
          join: {command: [cat, "${{ tasks.each.outputs.copy }}"]}
        """)
    assert [await refloat.log(run, node) for node in ("each[0]", "each[1]", "join")] == [
        "1\n",
        "1\n",
        "9\n10\n",
    ]
    saved = await refloat.client.download(run.run_id, "each", "copy", tmp_path / "saved")
    assert (saved / "1").read_text() == "10\n"


async def test_another_pipeline_with_its_own_files_and_recursion(refloat, tmp_path):
    (tmp_path / "lib").mkdir()
    write(tmp_path, 'echo "$1$(cat "$2")" > "$REFLOAT_OUTPUTS/v"', "lib/say.sh")
    countdown = """
        params: {n: {type: int}, data: {type: path}, version: "1"}
        files: [say.sh]
        tasks:
          say: {command: [sh, say.sh, "${{ params.n }}@${{ params.version }}", "${{ params.data }}"], outputs: {v: str}}
          rest:
            when: ${{ params.n > 1 }}
            pipeline: countdown.yaml
            params: {n: "${{ params.n - 1 }}", data: "${{ params.data }}"}
        outputs:
          all: "${{ [tasks.say.outputs.v] + (has(tasks.rest.outputs.all) ? tasks.rest.outputs.all : []) }}"
        """
    write(tmp_path, countdown, "lib/countdown.yaml")
    run = await refloat.run("""
        tasks:
          make: {script: echo ! > "$REFLOAT_OUTPUTS/data", outputs: {data: path}}
          count: {pipeline: lib/countdown.yaml, params: {n: 3, version: 1.10, data: "${{ tasks.make.outputs.data }}"}}
        outputs: {all: "${{ tasks.count.outputs.all }}"}
        """)
    assert run.outputs == {"all": ["3@1.10!", "2@1!", "1@1!"]}
    write(tmp_path, "tasks: {again: {pipeline: endless.yaml}}", "endless.yaml")
    endless = await refloat.run(tmp_path / "endless.yaml")
    assert (endless.cause.verdict, endless.cause.message) == ("fatal", "calls are nested 100 deep")


async def test_finally_sees_each_ending_and_hides_no_cause(refloat):
    source = """
        params: {main: exit 0, last: 0, deadline: 1h}
        deadline: ${{ params.deadline }}
        tasks:
          main: {command: [sh, -c, "${{ params.main }}"]}
          next: {command: ["true"], after: main}
        finally:
          tell: {command: [sh, -c, 'echo "$@"; exit $0', "${{ params.last }}", "${{ run.state }}", "${{ run.failure.rule }}"]}
        """

    async def ending(run_id):
        run = await refloat.wait(run_id)
        return (
            run.state,
            run.cause and (run.cause.node_id, run.cause.rule),
            await refloat.log(run, "tell"),
        )

    cases = [
        {},
        {"last": 1},
        {"main": "exit 127", "last": 1},
        {"main": "sleep 600", "deadline": "1s"},
        {"main": "sleep 600"},
    ]
    ids = [await refloat.submit(source, params) for params in cases]
    await refloat.until(ids[-1], "NodeStarted")
    await refloat.client.cancel(ids[-1])
    assert [await ending(run_id) for run_id in ids] == [
        ("succeeded", None, "succeeded null\n"),
        ("failed", ("tell", "exit-code"), "succeeded null\n"),
        ("failed", ("main", "command-not-found"), "failed command-not-found\n"),
        ("failed", (None, "run-deadline"), "failed run-deadline\n"),
        ("cancelled", None, "cancelled null\n"),
    ]


async def test_a_second_cancel_stops_finally_too(refloat):
    run_id = await refloat.submit("tasks: {a: {script: 'HOLD'}}\nfinally: {z: {script: 'HOLD'}}")
    for count in (1, 2):
        await refloat.held(count)
        await refloat.client.cancel(run_id)
    assert states(await refloat.wait(run_id)) == {"a": "cancelled", "z": "cancelled"}
