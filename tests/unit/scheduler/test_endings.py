"""The metrics and the labels with which a run ends, and what a resume does to them."""

import pytest

from refloat.protocol import events, internal
from refloat.runs.projection import RunProjection
from refloat_scheduler.core.resume import compile_request
from refloat_scheduler.core.revisions import changed_nodes
from tests.support.compiling import compile_text
from tests.support.simulation import Simulation, replay

TASK = "command: [x], outputs: {auc: float, rows: int}"


class Measured(Simulation):
    """Each attempt reports its own number as `loss`. Those in `fates` do not succeed."""

    def __init__(self, source, fates=None):
        super().__init__(None, lambda *attempt: (fates or {}).get(attempt, "ok"))
        self.source = source
        self.drain()

    def compile(self, request):
        compiled = compile_text(self.source)
        assert not compiled.problems
        revising = request if request.retry else None
        return internal.Compilation(
            run_id="r", run_uid="u", plan=compiled.plan, params=compiled.params, revising=revising
        )

    def outputs(self, request):
        return {"auc": 0.5, "rows": 7}

    def deliver(self, message):
        if isinstance(message, events.NodeSucceeded):
            message.metrics = {"loss": float(message.attempt)}
        super().deliver(message)

    @property
    def summary(self):
        assert replay(self.journal).summary == self.run.summary
        return self.run.summary


def both(*nodes):
    return {f"{node}.{name}": v for node in nodes for name, v in (("loss", 1), ("auc", 0.5))}


@pytest.mark.parametrize(
    ("source", "metrics"),
    [
        (
            "tasks: {t: {TASK}}\noutputs: {n: '${{ tasks.t.outputs.rows }}', ok: '${{ true }}'}",
            {"n": 7} | both("t"),
        ),
        ("tasks: {g: {tasks: {t: {for_each: [a, b], TASK}}}}", both("g/t[0]", "g/t[1]")),
        ("tasks: {many: {for_each: '${{ range(11) }}', TASK}, t: {TASK}}", both("t")),
        ("tasks: {t: {TASK}, bad: {after: [t], TASK}, no: {after: [bad], TASK}}", both("t")),
    ],
)
def test_a_run_has_the_metrics_of_the_nodes_that_succeeded(source, metrics):
    assert Measured(source.replace("TASK", TASK), {("bad", 1): "fatal"}).summary.metrics == metrics


def test_of_too_many_metrics_the_outputs_and_the_reported_ones_stay():
    tasks = ", ".join(f"t{n}: {{{TASK}}}" for n in range(60))
    metrics = Measured(f"tasks: {{{tasks}}}\noutputs: {{n: '${{{{ 1 }}}}'}}").summary.metrics
    assert len(metrics) == 100
    assert metrics.keys() >= {"n", *(f"t{n}.loss" for n in range(60))}


@pytest.mark.parametrize(
    ("label", "fate", "state", "value"),
    [
        ("tasks.t.state == 'succeeded'", "ok", "succeeded", "true"),
        ("tasks.t.state == 'succeeded'", "fatal", "failed", "false"),
        ("tasks.t.outputs.auc", "ok", "succeeded", "0.5"),
        ("tasks.t.outputs.auc", "fatal", "failed", None),
        ("tasks.no.outputs.auc > 0.1", "ok", "succeeded", None),
        ("tasks.t.state == 'failed' ? 1 : null", "ok", "failed", None),
        ("[tasks.t.state]", "ok", "failed", None),
    ],
)
def test_a_label_is_worked_out_at_the_end(label, fate, state, value):
    source = f"""
        tasks: {{t: {{{TASK}}}, no: {{when: '${{{{ false }}}}', {TASK}}}}}
        labels: {{early: '${{{{ run.id }}}}', late: "${{{{ {label} }}}}"}}
    """
    simulation = Measured(source, {("t", 1): fate})
    run = simulation.summary
    assert (run.state, run.labels.get("late"), run.labels["early"]) == (state, value, "r")
    assert next(e.labels for e in simulation.journal if e.type == "RunStarted") == {"early": "r"}
    if (fate, state) == ("ok", "failed"):
        assert run.cause.message.startswith("labels.late: it gives")


def test_a_resume_measures_again_and_keeps_what_a_kept_node_reported():
    source = f"""
        tasks: {{a: {{{TASK}}}, b: {{after: [a], {TASK}}}, c: {{after: [b], {TASK}}}}}
        labels: {{done: '${{{{ tasks.b.state }}}}'}}
    """
    simulation = Measured(source, {("b", 1): "fatal", ("c", 1): "fatal"})
    times = []
    for _ in range(2):
        simulation.command(events.RunRetryRequested)
        simulation.drain()
        times.append(simulation.summary.labelled_at)
    run = simulation.summary
    assert [run.metrics[f"{node}.loss"] for node in "abc"] == [1, 2, 2]
    assert run.labels == {"done": "succeeded"} and times[0] == times[1] < run.finished_at


def test_a_result_keeps_its_metrics_past_an_attempt_that_never_started():
    source = "tasks: {t: {command: [first]}}\nlabels: {kind: first}"
    simulation = Measured(source, {("t", 2): "stuck"})

    def revise(text):
        simulation.source = text
        epoch = simulation.summary.epoch
        command = events.RunRetryRequested(run_id="r", command_id=f"fix-{epoch}", source=text)
        simulation.in_flight.append(simulation.compile(compile_request(simulation.run, command)))
        while simulation.in_flight:
            simulation.deliver(simulation.in_flight.pop(0))

    revise(source.replace("first", "second"))
    assert (simulation.summary.state, simulation.summary.labels) == ("running", {"kind": "first"})
    simulation.command(events.RunCancelRequested)
    simulation.drain()
    revise(source)
    projection = RunProjection("r")
    for event in simulation.journal:
        projection.apply(event)
    node = projection.run.node("t")
    assert (node.kept, node.metrics, simulation.summary.metrics) == (True, {"loss": 1}, both("t"))


def test_a_revision_that_finds_another_run_changes_the_nodes_that_read_it():
    source = """
        name: n
        previous: {last: {}}
        tasks: {a: {command: [x]}, b: {command: [x, '${{ previous.last == null }}']}}
    """
    run, plan = Measured(source).run, compile_text(source).plan
    revision = events.Revision(submission=run.submission, plan=plan, params={})
    assert not list(changed_nodes(run, revision))
    plan.previous["last"].found = {"run_id": "other", "outputs": {}}
    assert [node.id for node in changed_nodes(run, revision)] == ["b"]
