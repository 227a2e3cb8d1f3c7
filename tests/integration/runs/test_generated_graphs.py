"""Graphs that a run makes: `pipeline_from`, and dynamic pipelines."""

import json

import pytest

from refloat.common import limits
from refloat.runs.views import NodeQuery
from tests.support.pipelines import verdicts
from tests.support.steps import Codebase, ran

FROM_PARAM = """
    params: {source: {type: str}}
    defaults: {env: {WHO: caller}}
    tasks:
      more: {pipeline_from: "${{ params.source }}", params: {n: 2}}
    outputs: {out: "${{ tasks.more.outputs.out }}"}
"""
INNER = """
params: {n: 1}
tasks:
  a: {env: {N: "${{ params.n }}"}, script: 'echo $WHO$N > "$REFLOAT_OUTPUTS/x"', outputs: {x: str}}
  b: {after: [a], script: 'test -e "$SCRATCH/gate"'}
outputs: {out: "${{ tasks.a.outputs.x }}"}
"""


async def test_it_inherits_and_a_resume_keeps_what_holds_even_in_a_new_source(refloat, tmp_path):
    run = await refloat.run(FROM_PARAM, {"source": INNER})
    assert run.cause.node_id == "more/b"
    await refloat.client.retry(run.run_id)
    assert [len(n.attempts) for n in (await refloat.wait(run.run_id)).nodes] == [0, 1, 2]
    await refloat.client.retry(run.run_id, params={"source": INNER.replace("test -e", "echo")})
    run = await refloat.wait(run.run_id)
    assert (run.outputs, ran(run)) == ({"out": "caller2"}, {"more/b"})
    page = await refloat.client._reader.nodes(run.run_id, NodeQuery(parent="more"))
    assert [node.after for node in page.nodes] == [[], ["more/a"]]


async def test_a_graph_that_does_not_compile_fails_its_node_with_all_the_problems(refloat):
    source = (
        "params: {n: 1}\ntasks:\n  a: {command: [x], resources: {memory: 4GB}}\n  b: {comand: [x]}"
    )
    run = await refloat.run(FROM_PARAM, {"source": source})
    assert verdicts(run.node("more")) == [("fatal", "invalid-pipeline")]
    assert "line 3: tasks.a.resources.memory: '4GB' is not" in run.cause.message
    assert (
        "line 4: tasks.b.comand: unknown field 'comand'. Did you mean 'command'?"
        in run.cause.message
    )


async def test_a_loop_runs_graphs_in_other_formats_and_gathers_their_outputs(refloat):
    template = {"name": "main", "container": {"image": "busybox", "command": ["true"]}}
    argo = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": {"name": "w"}, "spec": {"entrypoint": "main", "templates": [template]}}  # fmt: skip
    native = {"tasks": {"t": {"command": ["true"]}}, "outputs": {"n": 5}}
    pipeline = {
        "params": {"sources": {"type": "list"}},
        "tasks": {"each": {"for_each": "${{ params.sources }}", "pipeline_from": "${{ item }}"}},
        "outputs": {"n": "${{ tasks.each.outputs.n }}"},
    }
    run = await refloat.run(pipeline, {"sources": [json.dumps(argo), json.dumps(native)]})
    assert run.outputs == {"n": [5]}, run


async def test_a_source_that_runs_itself_for_ever_meets_the_limit(refloat, monkeypatch):
    monkeypatch.setattr(limits, "DEPTH", 6)
    source = "params: {s: {type: str}}\ntasks: {again: {pipeline_from: '${{ params.s }}', params: {s: '${{ params.s }}'}}}"
    run = await refloat.run(source, {"s": source})
    assert (run.cause.verdict, run.cause.message) == ("fatal", "calls are nested 6 deep")


@pytest.mark.slow
@pytest.mark.parametrize("then", ["restart", "lose the request", "cancel"])
async def test_a_node_that_waits_for_the_compiler(start, runner, tmp_path, then):
    await start()
    run_id = await runner.submit(
        """
        tasks:
          plan: {script: 'HOLD; echo "tasks: {t: {script: exit}}" > "$REFLOAT_OUTPUTS/s"', outputs: {s: str}}
          more: {pipeline_from: "${{ tasks.plan.outputs.s }}"}
        """
    )
    await runner.held()
    await start.stop()
    (tmp_path / "gate").touch()
    await start("scheduler", "retry", "executor")
    await runner.until(run_id, "GraphWanted")
    bus = runner.client._bus
    if then == "cancel":
        await runner.client.cancel(run_id)
        assert (await runner.wait(run_id)).node("more").state == "cancelled"
        await runner.client.retry(run_id)
    await start.stop()
    if then == "lose the request":
        await bus.js.purge_stream(bus.topology.compile.stream, subject=bus.topology.compile.subject)
    await start()
    assert (await runner.wait(run_id)).node("more/t").state == "succeeded"


@pytest.mark.slow
async def test_a_dynamic_pipeline_recurses_on_real_values_and_resumes_after_an_edit(
    refloat, tmp_path
):
    codebase = Codebase(tmp_path)
    file = codebase.write("""
        @refloat.task
        def grow(items: set, folder):
            return {*items, len(items) + len(os.listdir(folder)) - 1}

        @refloat.task
        def finish(items):
            return sorted(itmes)

        @refloat.pipeline(dynamic=True, env={"A": "1"})
        def train(folder: Path, items=frozenset()):
            if len(items) == 2:
                return {"items": finish(items), "first": min(items)}
            return train(folder, grow(items, folder))
    """)
    run = await refloat.run(file, {"folder": codebase.put("data/a", "").parent})
    assert run.cause.node_id == "graph/train/graph/train/graph/finish", run
    codebase.edit("train.py", "itmes", "items")
    await refloat.client.retry(run.run_id)
    run = await refloat.wait(run.run_id)
    assert run.outputs == {"items": [0, 1], "first": 0}
    assert [node.kept for node in run.nodes if node.id.endswith("grow")] == [True, True]


async def test_a_mistake_in_a_dynamic_pipeline_names_its_python_line(refloat, tmp_path):
    codebase = Codebase(tmp_path)
    file = codebase.write("""
        @refloat.task
        def fit(): ...

        @refloat.pipeline(dynamic=True)
        def train(size="4GB"):
            fit.options(resources={"memory": size})()
    """)
    run = await refloat.run(file)
    assert (
        f"train.py:{codebase.line_of('memory')}: tasks.fit.resources.memory: '4GB'"
        in run.cause.message
    )
