"""A global output is refused where Argo's one shared variable could give another value."""

import pytest

from tests.support.argo import workflow
from tests.support.compiling import compile_text

TEMPLATES = """
- name: set
  container: {command: [touch, x]}
  outputs: {parameters: [{name: x, globalName: x, valueFrom: {path: x}}]}
- name: add
  container: {command: [touch, "{{workflow.outputs.parameters.x}}"]}
  outputs: {parameters: [{name: x, globalName: x, valueFrom: {path: x}}]}
- {name: get, container: {command: [echo, "{{=workflow['outputs'].parameters['x']}}"]}}
- {name: idle, container: {command: ["true"]}}
- {name: gets, steps: [[{name: a, template: idle}], [{name: b, template: get}]]}
- {name: sets, steps: [[{name: a, template: set}]]}
"""
FIRST = "{name: a, template: set}"
RACE = "c reads workflow.outputs.parameters.x, which b may set meanwhile"
RESET = "when the dag ends, Argo sets workflow.outputs.parameters.x back to a's value"


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (f"steps: [[{FIRST}], [{{name: b, template: set}}, {{name: c, template: get}}]]", None),
        (f"steps: [[{FIRST}], [{{name: b, template: set}}, {{name: c, template: gets}}]]", RACE),
        (f"parallelism: 1, steps: [[{FIRST}], [{{name: b, template: set}}, {{name: c, template: get}}]]", RACE),
        ("dag: {tasks: [{name: a, template: idle}, {name: b, template: sets}, {name: c, template: get, depends: a}]}", RACE),
        (f"steps: [[{FIRST}], [{{name: b, template: add, withItems: [1, 2]}}]]", None),
        (f"parallelism: 1, steps: [[{FIRST}], [{{name: b, template: add, withItems: [1, 2]}}]]", "another of its items"),
        (f"dag: {{tasks: [{FIRST}, {{name: b, template: add, depends: a}}]}}", None),
        (f"dag: {{tasks: [{{name: b, template: add, depends: a}}, {FIRST}]}}", RESET),
        (f"dag: {{tasks: [{FIRST}, {{name: b, template: sets, depends: a}}]}}", RESET),
        ("steps: [[{name: a, template: set, withItems: [1], continueOn: {failed: true}}]]", "item that fails"),
        (f"steps: [[{FIRST}]], outputs: {{parameters: [{{name: o, value: v, globalName: '{{{{workflow.name}}}}'}}]}}", "is computed"),
        (f"steps: [[{FIRST}]], outputs: {{parameters: [{{name: o, value: v, globalName: 'of-{{{{workflow.name}}}}'}}]}}", None),
    ],
)  # fmt: skip
def test_only_a_value_that_argo_is_sure_to_give_is_accepted(body, problem):
    compiled = compile_text(workflow(f"templates:\n- {{name: main, {body}}}{TEMPLATES}"))
    messages = [each.message for each in compiled.problems]
    assert len(messages) == bool(problem), messages
    assert all(problem in each for each in messages)
