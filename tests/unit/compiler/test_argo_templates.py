"""Where a Workflow finds its templates, its ConfigMaps and its buckets."""

import pytest

from refloat import Refused
from refloat.client import loading
from refloat.config.operator_file import OperatorConfig, read_config
from refloat.plan.remotes import remote_of
from refloat_compiler.frontends.common.context import CompileEnvironment
from tests.support.argo import workflow
from tests.support.compiling import compile_text, launch_of, request_for

BOX = "container: {image: busybox, command: [echo]}"
CALLER = workflow("""
    templates:
    - name: main
      steps:
      - - {name: a, templateRef: {name: lib, template: say}, arguments: {parameters: [{name: v, value: given}]}}
      - - {name: b, template: main, when: "{{steps.a.outputs.result}} == again"}
""")


def library(word, name="lib"):
    return f"""apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata: {{name: {name}}}
spec:
  templates:
  - name: say
    inputs: {{parameters: [{{name: v, value: "{{{{workflow.parameters.target}}}}"}}]}}
    container: {{image: busybox, command: [{word}], args: ["{{{{inputs.parameters.v}}}}"]}}
"""


def test_the_nearest_template_serves_and_a_missing_one_is_one_problem():
    spec = {
        "templates": [{"name": "say", "container": {"image": "busybox", "command": ["cluster"]}}]
    }
    answers = {("WorkflowTemplate", "", "lib"): spec, ("catalog", "lib"): library("catalog")}
    sent, own = {"any.yaml": library("sent")}, [f"---\n{library('own')}"]
    found = []
    # The nearest source is taken away each time.
    for forget in (own.clear, sent.clear, answers.popitem, answers.popitem, own.clear):
        environment = CompileEnvironment(answers=answers)
        compiled = compile_text(
            "".join([CALLER, *own]), pipelines=sent, backend="kubernetes", environment=environment
        )
        found.append(compiled.plan and launch_of(compiled, "a").command[-1])
        forget()
    assert found == ["own", "sent", "catalog", "cluster", None]
    assert [each.message for each in compiled.problems] == [
        "the WorkflowTemplate 'lib' was not found"
    ]


def test_only_the_documents_that_are_used_travel_and_they_keep_their_lines(tmp_path):
    (tmp_path / "all").mkdir()
    broken = library("echo").replace("image:", "imagine:")
    (tmp_path / "all/a.yaml").write_text(
        f"kind: Secret\n---\n{library('x', 'unused')}---\n{broken}"
    )
    (tmp_path / "all/chart.yaml").write_text("{{ if }}: [")
    (tmp_path / "w.yaml").write_text(CALLER)
    loading.add_templates(loaded := loading.load(tmp_path / "w.yaml"), [str(tmp_path)])
    assert loaded.pipelines == {"all/a.yaml": "\n" * 10 + f"---\n{broken}"}
    (problem,) = compile_text(loaded.source, pipelines=loaded.pipelines).problems
    assert (problem.file, problem.line) == ("all/a.yaml", 19)

    (tmp_path / "b.yaml").write_text(library("other"))
    with pytest.raises(Refused, match="they differ"):
        loading.add_templates(loading.load(tmp_path / "w.yaml"), [str(tmp_path)])
    with pytest.raises(Refused, match="cannot read"):
        loading.add_templates(loading.load(tmp_path / "w.yaml"), [str(tmp_path / "none")])


def test_a_library_can_be_checked_but_not_run():
    source = library("echo").replace(
        "args:", "volumeMounts: [{name: theirs, mountPath: /a}], args:"
    )
    checking = {"backend": None, "environment": CompileEnvironment(deploying=True)}
    assert "cannot run alone" in compile_text(source, **checking).plan.notes[-1].message
    assert "no entrypoint" in compile_text(source).problems[0].message
    (problem,) = compile_text(source.replace("parameters.v}", "parameters.w}"), **checking).problems
    assert problem.path.endswith("args[0]")


def test_a_parameter_need_not_be_declared_if_something_reads_it():
    source = workflow("""
        templates:
        - name: main
          inputs: {parameters: [{name: day}, {name: mood, default: fine}]}
          container: {command: ["{{inputs.parameters.day}} {{inputs.parameters.mood}} {{workflow.parameters.n}} {{workflow.labels.team}}"]}
    """)
    environment = CompileEnvironment(labels={"team": "red"})
    compiled = compile_text(source, {"day": "monday", "n": "1"}, environment=environment)
    assert launch_of(compiled, "main").command == ["monday fine 1 red"]
    problems = compile_text(source, {"dya": "monday", "n": "1"}, environment=environment).problems
    assert [each.path for each in problems] == ["params.dya", "params.day"]


def test_a_target_a_parameter_and_a_semaphore_come_from_outside():
    source = workflow(f"""
        priority: 7
        arguments: {{parameters: [{{name: goal, valueFrom: {{configMapKeyRef: {{name: own, key: goal}}}}}}]}}
        templates:
        - name: main
          dag: {{target: "{{{{workflow.parameters.goal}}}}", tasks: [{{name: a, template: t}}, {{name: b, template: t}}]}}
        - name: t
          synchronization:
            mutex: {{name: m, namespace: team}}
            semaphores: [{{configMapKeyRef: {{name: own, key: size}}}}, {{database: {{key: gpu}}}}]
          {BOX}
    """)
    source += "---\n{kind: ConfigMap, metadata: {name: own}, data: {goal: b, size: '3'}}"
    environment = CompileEnvironment(OperatorConfig(pools={"gpu": 2}))
    plan = compile_text(source, environment=environment).plan
    assert (list(plan.graphs["main"].nodes), plan.priority) == (["b"], 7)
    assert [(each.name, each.size) for each in plan.graphs["main"].nodes["b"].pools] == [
        ("argo/team/mutex/m", 1),
        ("argo/default/semaphore/own/size", 3),
        ("gpu", None),
    ]


@pytest.mark.parametrize(
    ("written", "more", "has_repository", "uri", "endpoint"),
    [
        ("s3: {endpoint: 'm:9', insecure: true, bucket: b, key: k}", "", True, "s3://b/k", "http://m:9"),
        ("s3: {bucket: b, key: k}", "", False, "s3://b/k", None),
        ("s3: {bucket: b, key: k}", "", True, "s3://usual/k", "https://usual.example"),
        ("gcs: {key: k}", "", True, "s3://usual/k", "https://usual.example"),
        ("s3: {key: k}", "", False, "store://keyed/k", None),
        ("s3: {key: k}", "archiveLocation: {gcs: {bucket: own, key: p}},", True, "gs://own/k", None),
    ],
)  # fmt: skip
def test_where_an_artifact_is(tmp_path, written, more, has_repository, uri, endpoint):
    repository = "{s3: {endpoint: usual.example, bucket: usual}}"
    (tmp_path / "c").write_text(f"argo: {{artifact_repository: {repository}}}" * has_repository)
    inputs = f"inputs: {{artifacts: [{{name: a, path: a, {written}}}]}}"
    source = workflow(f"templates: [{{name: main, {more} {inputs}, {BOX}}}]")
    compiled = compile_text(source, environment=CompileEnvironment(read_config(tmp_path / "c")))
    found = request_for(compiled, "main").inputs["artifacts.a"]
    assert (found["uri"], remote_of(found).get("endpoint")) == (uri, endpoint)


@pytest.mark.parametrize(
    ("other", "retry"), [("{name: b, command: [b]}", ""), ("", "retryStrategy: {retries: 2}")]
)
def test_a_set_that_needs_a_pod_is_one_problem_for_a_process(other, retry):
    containers = f"containers: [{{name: main, command: [a]}}, {other}], {retry}"
    source = workflow(f"templates: [{{name: main, containerSet: {{{containers}}}}}]")
    (problem,) = compile_text(source).problems
    assert (problem.path, "needs a pod" in problem.message) == (
        "spec.templates[0].containerSet",
        True,
    )


def test_a_sub_path_of_a_remote_artifact_gets_a_note():
    inputs = "inputs: {artifacts: [{name: a, path: a, subPath: b, s3: {key: k}}]}"
    notes = compile_text(workflow(f"templates: [{{name: main, {inputs}, {BOX}}}]")).plan.notes
    assert any("`subPath` has no effect" in each.message for each in notes)
