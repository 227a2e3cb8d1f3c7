"""Argo Workflows, compiled but not run: parameters, defaults, notes and refusals."""

import pytest

from tests.support.argo import ECHO, workflow
from tests.support.compiling import compile_text, launch_of

BOX = "container: {image: busybox, command: [echo]}"


@pytest.mark.parametrize(
    ("template", "path", "words"),
    [
        (f"daemon: true, {BOX}", "daemon", "'daemon' is not supported"),
        ("plugin: {a: {}}", "plugin", "'plugin' is not supported"),
        ("suspend: {duration: soon}", "duration", "is not a duration"),
        ("suspend: {}, outputs: {parameters: [{name: a, valueFrom: {default: x}}]}", "parameters[0]", "supplied"),
        ("http: {method: GET}", "http", "has no URL"),
        ("http: {url: x, successCondition: 'response.code == 1'}", "successCondition", "not defined"),
        ("containerSet: {containers: [{name: a, command: [a], dependencies: [b]}]}", "dependencies[0]", "no container 'b'"),
        ("containerSet: {containers: [{name: a, command: [a], dependencies: [a]}]}", "dependencies", "a cycle"),
        ("containerSet: {containers: [{name: a, command: [a]}, {name: b, command: [b]}]}", "containerSet", "needs a pod"),
        (f"memoize: {{key: a}}, {BOX}", "memoize", "a key and a cache"),
        ("memoize: {key: a, cache: {configMap: {name: c}}}, steps: []", "memoize", "can be memoized"),
        (f"synchronization: {{semaphores: [{{configMapKeyRef: {{name: a, key: b}}}}]}}, {BOX}", "configMapKeyRef", "the pool a.b"),
        (f"inputs: {{parameters: [{{name: a, valueFrom: {{configMapKeyRef: {{name: a, key: b}}}}}}]}}, {BOX}", "configMapKeyRef", "no ConfigMap 'a'"),
        ("container: {image: busybox, command: [a], source: b}", "source", "unknown field 'source'"),
        ("container: {image: busybox, command: [a], podGC: b}", "podGC", "unknown field 'podGC'"),
        ("container: {image: busybox, command: [\"{{=jsonpath('[]', '$[0:2]')}}\"]}", "command[0]", "from '[0:2]' on"),
        ("container: {image: busybox, command: [\"{{=jsonpath('[]', '$[?(@.a == 1 && @.b == 2)]')}}\"]}", "command[0]", "one comparison"),
        ("container: {image: busybox, command: ['{{workflow.outputs.parameters.x}}']}", "command[0]", "globalName"),
        ("container: {image: busybox, command: ['{{workflow.parameters.x}}']}", "command[0]", "pass it with -p"),
        ("dag: {tasks: [{name: a, template: main}, {name: b, template: main, depends: a, when: '{{tasks.a.exitCode}} == 1'}]}", "when", "a single container"),
        ("steps: [[{name: a, withItems: [1], inline: {container: {command: [a]}}}], [{name: b, template: main, when: '{{steps.a.exitCode}} == 1'}]]", "when", "a single container"),
        (f"retryStrategi: {{}}, {BOX}", "retryStrategi", "Did you mean 'retryStrategy'"),
        (f"outputs: {{artifacts: [{{name: a, path: a, oss: {{key: a}}}}]}}, {BOX}", "oss", "not supported"),
        (f"inputs: {{artifacts: [{{name: a, path: a, hdfs: {{path: a}}}}]}}, {BOX}", "hdfs", "not supported"),
        (f"archiveLocation: {{s3: {{endpoint: e, bucket: a, key: k, roleARN: b}}}}, {BOX}", "roleARN", "not supported"),
        ("container: {image: busybox, command: [\"{{=sprig.date('2006', '1999')}}\"]}", "command[0]", "the current time"),
        (f"sidecars: [{{name: db, image: redis}}], {BOX}", "initContainers", "--backend kubernetes"),
        ("container: {image: busybox}", "container", "has no command"),
        ("container: {image: busybox, command: [a], resources: {limits: {memory: 4GB}}}", "memory", "4G"),
        ("container: {image: busybox, command: ['{{inputs.parameters.x}}']}", "command[0]", "not defined"),
        ("container: {image: busybox, command: ['{{workflow.name.x}}']}", "command[0]", "not defined"),
        ("steps: [[{name: a, template: main, when: '{{workflow.duration}} > 1'}]]", "when", "Only a container's"),
        ("steps: [[{name: a, template: echo}]]", "steps[0][0]", "needs inputs.parameters.text"),
        ("steps: [[{name: a, template: ech}]]", "template", "Did you mean 'echo'"),
        ("steps: [[{name: a, templateRef: {name: far, template: x}}]]", "templateRef", "--templates"),
        ("steps: [[{name: a, template: main}, {name: b, template: main, when: '{{steps.a.status}} == x'}]]", "when", "has not run by then"),
        ("dag: {tasks: [{name: a, template: main, depends: b}, {name: b, template: main, depends: a.Failed}]}", "tasks[0]", "a cycle"),
        ("dag: {tasks: [{name: a, template: main}, {name: b, template: main, depends: a.Done}]}", "depends", "no result 'Done'"),
        ("resource: {action: patch, manifest: '{apiVersion: v1, kind: Pod}'}", "action", "'patch' is not supported"),
    ],
)  # fmt: skip
def test_what_cannot_be_followed_is_refused_by_name(template, path, words):
    problem = compile_text(workflow(f"templates:\n- {{name: main, {template}}}", ECHO)).problems[0]
    assert problem.path.endswith(path), problem
    assert (problem.line, words in f"{problem.message} {problem.fix}") == (7, True), problem


def test_a_field_with_no_effect_here_is_noted():
    source = workflow(
        f"ttlStrategy: {{secondsAfterCompletion: 5}}\ntemplates:\n- {{name: main, daemon: false, {BOX}}}"
    )
    assert [note.path for note in compile_text(source).plan.notes] == ["spec.ttlStrategy"]


def test_a_limit_may_be_passed_down_through_templates():
    source = workflow(f"""
        arguments: {{parameters: [{{name: n, value: 2}}]}}
        templates:
        - name: main
          steps:
          - - {{name: a, template: inner, arguments: {{parameters: [{{name: n, value: "{{{{workflow.parameters.n}}}}"}}]}}}}
            - {{name: b, template: inner, arguments: {{parameters: [{{name: n, value: 7}}]}}}}
        - name: inner
          inputs: {{parameters: [{{name: n}}]}}
          steps:
          - - {{name: t, template: leaf, arguments: {{parameters: [{{name: n, value: "{{{{inputs.parameters.n}}}}"}}]}}}}
        - name: leaf
          inputs: {{parameters: [{{name: n}}]}}
          retryStrategy: {{limit: "{{{{inputs.parameters.n}}}}"}}
          {BOX}
    """)
    graphs = compile_text(source, {"n": "3"}).plan.graphs
    called = [graphs[node.body.graph].nodes["t"] for node in graphs["main"].nodes.values()]
    assert [node.retry.limit for node in called] == [3, 7]


def test_template_defaults_merge_variables_by_name():
    source = workflow("""
        templateDefaults: {container: {env: [{name: A, value: default}, {name: B, value: default}]}}
        templates:
        - {name: main, container: {image: busybox, command: [env], env: [{name: B, value: own}]}}
    """)
    env = compile_text(source).plan.graphs["main"].nodes["main"].body.env
    assert env == {"A": "default", "B": "own"}


PARAMETERS = """
    arguments:
      parameters:
      - {name: c, value: "{{workflow.parameters.b}}/z"}
      - {name: b, value: "{{workflow.parameters.a}}/y"}
      - {name: a, value: x}
      - {name: one, value: 1.0, enum: [1.0, 2.0]}
      - {name: small, value: 1e-5}
      - {name: flag, value: True}
    templates:
    - name: main
      container:
        image: busybox
        env: [{name: A, value: set}]
        command: ["{{workflow.parameters.c}}", "{{workflow.parameters.one}}", "{{workflow.parameters.small}}", "{{workflow.parameters.flag}}"]
"""


@pytest.mark.parametrize(
    ("params", "path"),
    [
        ({}, "x/y/z"),
        ({"a": "1.0"}, "1.0/y/z"),
        ({"b": "{{workflow.name}}-{{workflow.parameters.a}}"}, "fixed-x/z"),
        ({"a": "$$ $(B) {{item}}"}, "$ $(B) {{item}}/y/z"),
    ],
)
def test_the_values_of_parameters(params, path):
    source = workflow(PARAMETERS).replace("generateName: test-", "name: fixed")
    launch = launch_of(compile_text(source, params), "main")
    assert launch.command == [path, "1", "0.00001", "true"]


def test_parameters_that_name_each_other_in_a_circle_are_refused():
    source = workflow(PARAMETERS.replace("value: x", 'value: "{{workflow.parameters.c}}"'))
    assert "depends on itself" in compile_text(source).problems[0].message
