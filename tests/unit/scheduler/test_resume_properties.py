"""Random pipelines with loops, groups, conditions and `finally`: failing and retrying changes nothing."""

import itertools
import json
import zlib
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from refloat.protocol import events, internal
from refloat.runs.projection import RunProjection
from refloat_compiler.compile import compile_source
from refloat_scheduler.core.forecast import forecast
from refloat_scheduler.core.resume import compile_request
from tests.support.examples import examples
from tests.support.simulation import Simulation, deliver_at_random, replay, snapshot

BUS = ["deliver"] * 12 + ["repeat"] * 3 + ["timer", "crash"]


@st.composite
def graphs(draw, names, readable, orders, depth=0, final=False):
    """The fields of a pipeline or a group. A name tells what kind of task it is."""
    tasks, readable = {}, list(readable)

    def value():
        return draw(st.sampled_from(readable))

    for _ in range(draw(st.integers(1, 3 if depth else 5))):
        task, name, inner = {}, f"{'final' if final else 't'}{next(names)}", readable
        if draw(st.integers(0, 3)) == 0:
            task |= {
                "for_each": f"${{{{ range({value()} % 4) }}}}",
                "parallelism": draw(st.integers(1, 3)),
            }
            inner = [*readable, "item"]
        if draw(st.integers(0, 3)) == 0:
            task["when"] = f"{draw(st.sampled_from(inner))} % 3 != 0"
        if orders and tasks and draw(st.booleans()):
            task["after"] = draw(st.sampled_from(list(tasks)))
        if depth < 2 and draw(st.integers(0, 3)) == 0:
            task |= draw(graphs(names, inner, orders, depth + 1, final))
            task.setdefault("parallelism", draw(st.integers(1, 3)))
        else:
            words = [
                f"${{{{ {each} }}}}" for each in draw(st.lists(st.sampled_from(inner), max_size=2))
            ]
            task |= {"command": [name, *words], "outputs": {"v": "int"}}
            if draw(st.integers(0, 5)) == 0:
                task["allow_failure"], name = True, f"tolerated{name}"
        tasks[name] = task
        readable.append(
            f"size(tasks.{name}.outputs.v)" if "for_each" in task else f"tasks.{name}.outputs.v"
        )
    graph = {"tasks": tasks, "outputs": {"v": f"${{{{ {readable[-1]} }}}}"}}
    if draw(st.integers(0, 2)) == 0:
        graph["finally"] = {
            f"final{next(names)}": {
                "command": ["final", "${{ run.state }}"],
                "outputs": {"v": "int"},
            }
        }
    return graph


pipelines = st.tuples(st.builds(itertools.count), st.booleans()).flatmap(
    lambda drawn: graphs(drawn[0], ["params.a", "params.b"], orders=drawn[1])
)


def only_passes_values(pipeline):
    """With `after`, a step may have to run again although its inputs are the same."""
    return '"after"' not in json.dumps(pipeline)


def coin(*facts):
    return zlib.crc32(repr(facts).encode())


class Machine(Simulation):
    """Tasks are pure functions. The tolerated ones always go the same way; the rest may be unlucky."""

    def __init__(self, pipeline, luck=None, **params):
        super().__init__(None, self._fate)
        self.luck, self.ran = luck, []
        source = json.dumps({"params": {"a": 3, "b": 2}, **pipeline})
        self.in_flight[0] = self.in_flight[0].model_copy(
            update={"source": source, "params": params}
        )

    def _fate(self, node, attempt):
        if "tolerated" in node:
            return "user" if coin(node) % 2 else "ok"
        return "user" if self.luck is not None and coin(self.luck, node, attempt) % 4 == 0 else "ok"

    def compile(self, request):
        params = request.submission.params | (request.retry.params if request.retry else {})
        compiled = compile_source(request.submission.source, params)
        assert not compiled.problems
        revising = request if request.retry else None
        return internal.Compilation(
            run_id="r", run_uid="u", plan=compiled.plan, params=compiled.params, revising=revising
        )

    def outputs(self, request):
        self.ran.append((request.node_id, request.identity))
        return {"v": coin(request.body.command[0], request.inputs) % 1000}

    def revision(self, **fields):
        command = events.RunRetryRequested(
            run_id="r", command_id=f"fix-{len(self.journal)}", **fields
        )
        return self.compile(compile_request(self.run, command))

    def settled(self):
        self.drain()
        assert self.run.summary.finished, "no run hangs"
        assert snapshot(replay(self.journal)) == snapshot(self.run)
        projection = RunProjection("r")
        for event in self.journal:
            projection.apply(event)
        seen = projection.sorted_run()
        return (
            seen.state,
            seen.outputs,
            [(node.id, node.state, node.outputs) for node in seen.nodes],
        )

    def retry_a_failed_node(self):
        failed = (
            [n.id for n in self.run.root.walk() if n.outcome == "failed"] if self.run.root else []
        )
        if failed:
            self.command(events.RunRetryRequested, only_nodes=failed[-1:])


def scheduled(journal):
    return {event.node_id for event in journal if event.type == "NodeScheduled"}


@examples(125)
@given(pipelines, st.integers(), st.data())
def test_failing_and_retrying_comes_to_what_a_clean_run_does(pipeline, luck, data):
    machine = Machine(pipeline, luck)
    deliver_at_random(machine, data, [*BUS * 3, "cancel", "retry", machine.retry_a_failed_node])
    for machine.luck in (luck, None):
        if machine.settled()[0] != "succeeded":
            machine.command(events.RunRetryRequested)
    assert machine.settled() == Machine(pipeline).settled()
    twice = [node for (node, _), times in Counter(machine.ran).items() if times > 1]
    if only_passes_values(pipeline):
        assert [node for node in twice if "final" not in node] == [], "a kept node is never rerun"


@examples(100)
@given(pipelines, st.none() | st.integers(), st.integers(0, 5))
def test_a_fix_reruns_what_changed_and_no_more_as_forecast(pipeline, luck, a):
    machine = Machine(pipeline, luck)
    machine.settled()
    machine.luck, before, results = None, len(machine.journal), set(machine.ran)
    machine.ran, fix = [], machine.revision(params={"a": a})
    told = forecast(replay(machine.journal), fix, machine.now)
    machine.deliver(fix)
    assert machine.settled() == Machine(pipeline, a=a).settled()
    if only_passes_values(pipeline):
        assert [node for node, _ in results & set(machine.ran) if "final" not in node] == []
    reran = scheduled(machine.journal[before:])
    assert not {each.node_id for each in told if each.action in ("keep", "skip")} & reran
    for each in told:
        if each.action == "run" and each.node_id not in reran:
            node = machine.run.nodes[each.node_id]
            assert node.inner or node.outcome == "skipped", each


@examples(50)
@given(pipelines, st.data())
def test_from_reruns_a_good_node_and_what_depends_on_it(pipeline, data):
    machine = Machine(pipeline)
    clean, before = machine.settled(), len(machine.journal)
    start = data.draw(st.sampled_from(sorted(pipeline["tasks"])))
    machine.command(events.RunRetryRequested, from_nodes=[start])
    assert machine.settled() == clean
    reached, graph = {start}, machine.run.plan.graphs["main"].nodes
    for name, node in graph.items():
        reached |= {name} if reached & set(node.after) else set()
    expected = {
        node
        for node in scheduled(machine.journal[:before])
        if node.split("/")[0].split("[")[0] in reached
    }
    reran = scheduled(machine.journal[before:])
    assert reran == expected if only_passes_values(pipeline) else reran >= expected


def test_a_loop_keeps_only_a_window_of_its_items_in_hand():
    machine = Machine(
        {"tasks": {"t": {"for_each": "${{ range(100000) }}", "command": ["t", "${{ item }}"]}}}
    )
    while not machine.claimed:
        machine.deliver(machine.in_flight.pop(0))
    assert len(machine.run.nodes) <= 130
