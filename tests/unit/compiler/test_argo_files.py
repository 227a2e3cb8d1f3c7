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


@pytest.mark.parametrize("backend", ["process", "kubernetes", None])
@pytest.mark.parametrize("is_named_by_a_task", [False, True])
def test_a_cron_workflow_is_refused_with_a_fix(backend, is_named_by_a_task):
    cron = "apiVersion: argoproj.io/v1alpha1\nkind: CronWorkflow\nspec: {schedule: '0 2 * * *'}"
    source = "tasks: {t: {pipeline: cron.yaml}}" if is_named_by_a_task else cron
    pipelines = {"cron.yaml": cron} if is_named_by_a_task else {}
    [problem] = compile_text(source, pipelines=pipelines, backend=backend).problems
    assert "run its workflowSpec as a Workflow" in problem.fix
