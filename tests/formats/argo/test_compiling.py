import pytest

from refloat.common.problems import Invalid
from refloat.plan.resource_kinds import holds
from refloat.plan.terms import NOTHING, evaluate
from refloat_compiler.frontends.argo.resource import selector
from refloat_compiler.frontends.argo.scope import Scope, fixed, required
from tests.support.argo import ECHO, workflow
from tests.support.compiling import compile_text

VALUES = {
    "n": "12",
    "word": "a b || true",
    "json": '{"a": [{"b": 1}, {"b": "x"}]}',
    "with-dash": "Yes",
    "empty": "",
}
SCOPE = Scope().extended(
    fixed({f"inputs.parameters.{name}": value for name, value in VALUES.items()})
)


def spelled(text):
    return text.replace("P.", "inputs.parameters.").replace("P[", "inputs.parameters[")


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("asInt(P.n) * 2 + 1", "25"),
        ("asFloat(P.n) / 8", "1.5"),
        ("-2 ** 2 + 7 % 4", "-1"),
        ("P['with-dash'] == 'Yes' ? 'on' : 'off'", "on"),
        ("P.n in ['11', '12'] && not (1 > 2)", "true"),
        ("3 not in [1, 2]", "true"),
        ("jsonpath(P.json, '$.a[1].b')", "x"),
        ("toJson(jsonpath(P.json, '$.a[*].b'))", '[1,"x"]'),
        ("sprig.fromJson(P.json).a[0]", '{"b":1}'),
        ("sprig.replace(' ', '_', sprig.upper(sprig.trunc(3, P.word)))", "A_B"),
        ("sprig.default('none', P.empty)", "none"),
        ("sprig.add(P.n, 1)", "13"),
        ("fromBase64(sprig.b64enc(P.n)) + string(3)", "123"),
        ("len(split(P.word, ' '))", "4"),
        ("P.word[2:3]", "b"),
        ("P.word matches '^a.b' and P.word startsWith 'a'", "true"),
        ("nil ?? 'fallback'", "fallback"),
        ("fromJSON(P.json).z.y ?? 'fallback'", "fallback"),
        ("P.nope ?? 'fallback'", "fallback"),
        ("toJson(filter([1, 3, 5], {# > 1}))", "[3,5]"),
        ("1..3 | map(# * asInt(P.n)) | toJson()", "[12,24,36]"),
        ("map(fromJSON(P.json).a, {{c: .b} })[1]", '{"c":"x"}'),
        ("map([1], {c: #})", '[{"c":1}]'),
        ("[all([1, 2], # > 1), any([1, 2], # > 1), none([1], # > 1)]", "[false,true,true]"),
        ("""jsonpath(P.json, '$.a[?(@.b == "x")].b')""", '["x"]'),
        ("P.word not contains 'z'", "true"),
        ("sprig.max(P.n, '9') + sprig.add(1, 2, 3) + sprig.mulf('0.5', 3)", "19.5"),
        ("sprig.round('2.345', 1) + sprig.floor('1.5')", "3.3"),
        ("sprig.printf('%03d-%s', asInt(P.n), sprig.substr(0, 1, P.word))", "012-a"),
        ("sprig.regexReplaceAll('([a-z]) ', P.word, '${1}_')", "a_b_|| true"),
        ("sprig.coalesce(P.empty, sprig.base('a/b.txt'))", "b.txt"),
        ("sprig.date('2006-01-02 15:04', asInt('1941388200'))", "2031-07-09 18:30"),
    ],
)
def test_expr(source, value):
    assert evaluate(SCOPE.text("{{=" + spelled(source) + "}}"), {}) == value


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("{{P.n}} > 9", True),
        ("{{P.n}} == 12.0 && {{P.with-dash}} == Yes", True),
        ("'{{P.word}}' == 'a b || true'", True),
        ("{{P.word}} == heads", False),
        ("'{{P.empty}}' != '' || !({{P.n}} % 2 == 0)", False),
        ("{{P.with-dash}} =~ '^Y' && run-{{P.n}} == 'run-12'", True),
        ("{{P.n}} in (11, 12)", True),
        ("{{=asInt(P.n) < 3}}", False),
        ("{{P.n}} > 1e-3", True),
    ],
)
def test_when(source, value):
    assert evaluate(SCOPE.condition(spelled(source)), {}) is value


def test_braces_that_are_not_argos_are_left_alone():
    assert SCOPE.text("{{ user }} {{.Values.x}} {{items}}") == "{{ user }} {{.Values.x}} {{items}}"
    assert evaluate(SCOPE.text("{{{inputs.parameters.n}}}"), {}) == "{12}"


@pytest.mark.parametrize(
    ("source", "joiner", "value"),
    [
        ("status.succeeded > 0", "&&", True),
        ("status.succeeded > 0, status.failed > 0", "&&", False),
        ("status.failed > 0,status.phase in (Failed, Done)", "||", True),
        ("status.phase notin (Done)", "&&", False),
        ("status.phase=Done,status.ready == true,status.succeeded=2", "&&", True),
        ("status.conditions.0.type == Ready, status.gone != x", "&&", True),
        ("status.phase, !status.gone", "&&", True),
    ],
)
def test_selectors(source, joiner, value):
    status = {"succeeded": 2, "phase": "Done", "ready": True, "conditions": [{"type": "Ready"}]}
    assert holds(selector(source, joiner), {"status": status}) is value


@pytest.mark.parametrize(
    "source", ["map([1], map([1], #))", "#", "1 +", "sprig.now()", "P.nope", "(" * 500]
)
def test_an_expression_that_cannot_be_read(source):
    with pytest.raises(Invalid):
        SCOPE.expression(spelled(source))


def test_an_operator_that_fails_keeps_its_own_message():
    with pytest.raises(Invalid) as caught:
        evaluate(required(NOTHING, "inputs.parameters.x"), {})
    assert caught.value.message == "there is no value for inputs.parameters.x"


BOX = "container: {image: busybox, command: [echo]}"


@pytest.mark.parametrize(
    ("template", "path", "words"),
    [
        (f"daemon: true, {BOX}", "daemon", "'daemon' is not supported"),
        ("suspend: {}", "suspend", "'suspend' is not supported"),
        ("http: {url: x}", "http", "'http' is not supported"),
        ("containerSet: {containers: [{name: a}]}", "containerSet", "not supported"),
        (f"memoize: {{key: a}}, {BOX}", "memoize", "not supported"),
        (f"synchronization: {{mutexes: [a]}}, {BOX}", "synchronization", "not supported"),
        (f"retryStrategi: {{}}, {BOX}", "retryStrategi", "Did you mean 'retryStrategy'"),
        (f"outputs: {{artifacts: [{{name: a, path: a, s3: {{key: a}}}}]}}, {BOX}", "s3", "not supported"),
        (f"archiveLocation: {{s3: {{bucket: a}}}}, {BOX}", "s3", "not supported"),
        ("container: {image: busybox, command: [\"{{=sprig.date('2006', '1999')}}\"]}", "command[0]", "the current time"),
        (f"sidecars: [{{name: db, image: redis}}], {BOX}", "initContainers", "--backend kubernetes"),
        ("container: {image: busybox}", "container", "has no command"),
        ("container: {image: busybox, command: [a], resources: {limits: {memory: 4GB}}}", "memory", "4G"),
        ("container: {image: busybox, command: ['{{inputs.parameters.x}}']}", "command[0]", "not defined"),
        ("container: {image: busybox, command: ['{{workflow.name.x}}']}", "command[0]", "not defined"),
        ("steps: [[{name: a, template: main, when: '{{workflow.duration}} > 1'}]]", "when", "Only a container's"),
        ("steps: [[{name: a, template: echo}]]", "steps[0][0]", "needs inputs.parameters.text"),
        ("steps: [[{name: a, template: ech}]]", "template", "Did you mean 'echo'"),
        ("steps: [[{name: a, templateRef: {name: far, template: x}}]]", "templateRef", "not in this file"),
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
