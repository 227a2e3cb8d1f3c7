"""Argo files that are not compiled step by step: those applied for Argo, and those refused."""

import pytest

from refloat.plan.terms import evaluate, evaluate_all
from refloat_compiler.frontends.common.context import CompileEnvironment
from tests.support.compiling import compile_text

WORKFLOW = """
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {generateName: w-}
spec:
  entrypoint: main
  arguments: {parameters: [{name: late, value: own}, {name: early, value: own}, {name: rest, value: own}]}
  templates: [{name: main, container: {image: busybox, command: [echo]}}]
"""
CALLER = """
tasks:
  a: {image: busybox, command: [a], outputs: {o: str}}
  b: {pipeline: w.yaml, params: {late: "${{ tasks.a.outputs.o }}", early: written}}
"""


def test_an_applied_workflow_gets_a_parameter_from_another_task():
    environment = CompileEnvironment(argo="resource")
    compiled = compile_text(
        CALLER, pipelines={"w.yaml": WORKFLOW}, backend="kubernetes", environment=environment
    )
    assert compiled.problems == []
    call = compiled.plan.graphs["main"].nodes["b"]
    params = evaluate_all(call.inputs, {"tasks": {"a": {"outputs": {"o": "made"}}}})
    node = compiled.plan.graphs[call.body.graph].nodes["workflow"]
    manifest = evaluate(
        node.body.manifest.term, {"inputs": evaluate_all(node.inputs, {"params": params})}
    )
    assert manifest["spec"]["arguments"]["parameters"] == [
        {"name": "late", "value": "made"},
        {"name": "early", "value": "written"},
        {"name": "rest", "value": "own"},
    ]


CRON = """
apiVersion: argoproj.io/v1alpha1
kind: CronWorkflow
metadata: {name: nightly}
spec:
  workflowSpec:
    entrypoint: main
    templates: [{name: main, container: {image: busybox, command: [echo, "{{workflow.scheduledTime}}"]}}]
"""


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("schedule: '@daily'", {"cron": ["0 0 * * *"], "overlap": "allow", "catch_up": 0}),
        ("schedules: ['0 2 * * *', '0 3 * * *']", {"cron": ["0 2 * * *", "0 3 * * *"]}),
        ("schedule: '0 2 */2 * 1/2'", {"cron": ["0 2 1-31/2 * 1-6/2"]}),
        ("schedule: '@every 1h30m'", {"kind": "every", "every": 5400}),
        ("schedule: 'CRON_TZ=Asia/Tokyo 0 2 * * *'", {"timezone": "Asia/Tokyo"}),
        ("schedule: '@daily'\n  concurrencyPolicy: Forbid\n  startingDeadlineSeconds: 90", {"overlap": "skip", "catch_up": 90}),
    ],
)  # fmt: skip
def test_a_cron_workflow_has_a_trigger(fields, expected):
    plan = compile_text(f"{CRON}  suspend: true\n  {fields}").plan
    (trigger,) = plan.triggers
    assert trigger.model_dump(include=set(expected)) == expected
    assert (plan.name, plan.paused) == ("nightly", True)
    assert "it runs once, now" in plan.notes[0].message


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ("timezone: UTC", "spec"),
        ("schedule: '61 * * * *'", "spec.schedule"),
        ("schedule: '@daily'\n  when: 'false'", "spec.when"),
        ("schedule: '@daily'\n  stopStrategy: {expression: 'true'}", "spec.stopStrategy"),
    ],
)
def test_a_schedule_that_cannot_be_kept_is_refused(fields, path):
    assert [each.path for each in compile_text(f"{CRON}  {fields}").problems] == [path]
