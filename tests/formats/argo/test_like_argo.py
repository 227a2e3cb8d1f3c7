"""Files give what Argo 4.0.10 gives.

The tables of expressions and conditions hold what the versions of expr, sprig, jsonpath and
govaluate in that release returned. The workflows hold results that were measured under Argo, and
their relatives, which follow its source.
"""

import json

import pytest
import yaml

from refloat.plan.terms import NOTHING, evaluate
from refloat_compiler.frontends.argo.scope import Scope, fixed
from tests.support.argo import ECHO, workflow
from tests.support.compiling import compile_text, launch_of

VALUES = {
    "n": "12",
    "T": "True",
    "t": "true",
    "octal": "010",
    "quoted": "'a'",
    "test": "1 > 2",
    "day": "2024-01-02",
    "word": "héllo",
    "json": '{"z": 1.0, "a": [{"b": 0.00001, "c": "<"}, {"b": 3e7}]}',
    "absent": NOTHING,
}
SCOPE = Scope().extended(fixed({f"inputs.parameters.{k}": v for k, v in VALUES.items()}))


def spelled(text):
    return text.replace("P.", "inputs.parameters.")


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("[0.00001, 1.0, 1e-6, 1e-7, 1e20, 1e21]", "[0.00001,1,0.000001,1e-7,100000000000000000000,1e+21]"),
        ("jsonpath(P.json, '$.a[0].b')", "0.00001"),
        ("jsonpath(P.json, '$')", r'{"a":[{"b":0.00001,"c":"\u003c"},{"b":30000000}],"z":1}'),
        ("jsonpath(P.json, '$.a[*].c')", r'["\u003c"]'),
        ("jsonpath('[[1,2],[3]]', '$[*][*]')", "[[1,2],[3]]"),
        ("toJson({b: 1.0, a: 2})", '{"a":2,"b":1}'),
        ("toJSON({b: [1], a: []})", '{\n  "a": [],\n  "b": [\n    1\n  ]\n}'),
        ("sprig.toRawJson({b: 1, a: '<'})", '{"a":"<","b":1}'),
        ("string([1, 2])", "[1 2]"),
        ("string({b: 1, a: [1.0, 'x', nil]})", "map[a:[1 x <nil>] b:1]"),
        ("[string(fromJSON(P.json).a[1].b), string(0.00001), string(30000000)]", '["3e+07","1e-05","30000000"]'),
        ("[P.n == 12, P.T == true, fromJSON('1') in [true], 1 == 1.0, 3 > 2 > 1]", "[false,false,false,true,true]"),
        (r"'\x41\u00e9\101'", "AéA"),
        ("[P.word[1:3], sprig.trunc(3, P.word), indexOf(P.word, 'l')]", '["é","hé",3]'),
        ("[upper('ßé'), sprig.title('aBC d_e')]", '["ßÉ","ABC D_e"]'),
        ("[sprig.int(P.octal), sprig.atoi(P.octal), sprig.int(''), sprig.int('1.5')]", "[8,10,0,0]"),
        ("[sprig.addf(0.1, 0.2), sprig.divf(2, 3), sprig.div(-7, 2), -7 % 4]", "[0.3,0.6666666666666667,-3,-3]"),
        ("[round(-2.5), sprig.round(-2.4, 0), sum([0.1, 0.2, 0.3])]", "[-3,-3,0.6000000000000001]"),
        ("sprig.join(',', [1.0, nil, [1, 2]])", "1,[1 2]"),
        ("sprig.sortAlpha([3, 1, 10])", '["1","10","3"]'),
        ("sprig.quote([1], 'a\\n')", r'"[1]" "a\n"'),
        ("[sprig.dir('s3://b/a/x'), sprig.ext('.rc'), sprig.base(''), sprig.get({a: 1}, 'z')]", '["s3:/b/a",".rc",".",""]'),
        ("sprig.regexReplaceAll('(?P<n>a)|x*', 'ab', '${n}$$')", "a$b$"),
        ("sprig.date('2 Jan 06 3:04:05.000PM -07:00', 1941388200)", "9 Jul 31 6:30:00.000PM +00:00"),
    ],
)  # fmt: skip
def test_expressions(source, text):
    assert evaluate(SCOPE.text("{{=" + spelled(source) + " }}"), {}) == text


@pytest.mark.parametrize(
    ("source", "holds"),
    [
        ("True == true", False),
        ("{{P.T}} == true", False),
        ("{{P.T}} == True && {{P.t}} == true", True),
        ("'{{P.t}}' == true || {{P.n}} == '12' || 1 == true", False),
        ("{{P.n}} in ('12', '13')", False),
        ("{{P.quoted}} == a", True),
        ("{{P.test}}", False),
        ("{{P.n}} + a == '12a'", True),
        ("{{P.day}} == 2021", True),
        ("'{{P.day}}' == '2024-01-02 00:00'", True),
        ("-2 ** 2 == 4 && 2 ** 3 ** 2 == 64 && 0x10 == 16", True),
        (r"'a1' =~ '^a\d'", False),
        ("[a b] == 'a b' ? a == a : false", True),
    ],
)
def test_conditions(source, holds):
    assert evaluate(SCOPE.condition(spelled(source)), {}) is holds


def test_a_condition_needs_only_the_values_that_decide_it():
    assert evaluate(SCOPE.condition(spelled("{{P.t}} || {{P.absent}} == 1")), {}) is True


def say(name, text, **fields):
    arguments = {"parameters": [{"name": "text", "value": text}]}
    return {"name": name, "template": "echo", "arguments": arguments, **fields}


def main(**body):
    return {"name": "main", **body}


async def said(refloat, source, params=None):
    run = await refloat.run(source, params)
    assert run.state == "succeeded", (run.problems, run.cause)
    return {node.id: node.outputs.get("said") for node in run.nodes}


async def test_items_and_gathered_outputs_keep_their_text(refloat):
    numbers = '[1.0, 0.10, 3e4, {"z": 1.50, "a": {"y": 1, "x": 2.0}}]'
    steps = [
        [
            say("param", "{{item}}", withParam=numbers),
            say("key", "{{item.lr}} {{=item.lr + item.s}}", withParam=r'[{"lr": 1e-3, "s": "\""}]'),
            say("file", "{{item}}", withItems="ITEMS"),
            say("twice", "{{=item + item}}", withItems=[2]),
            say("maps", "{{item}}", withParam='[{"b": 1.50}, [2.0]]'),
        ],
        [
            say("results", "{{steps.param.outputs.result}}"),
            say("mixed", "{{steps.param.outputs.parameters.said}}"),
            say("parsed", "{{steps.maps.outputs.parameters.said}}"),
        ],
    ]
    source = workflow("templates:", main(steps=steps), ECHO)
    items = "[0.00001, 1.0, 1e-7, 1e21, 010, y, '1.0', {b: 1.0, a: 0.00001}]"
    found = await said(refloat, source.replace("ITEMS", items))
    whole = '{"a":{"y":1,"x":2.0},"z":1.50}'
    assert [found[f"param[{n}]"] for n in range(4)] == ["1.0", "0.10", "3e4", whole]
    assert [found[f"file[{n}]"] for n in range(8)] == [
        "0.00001", "1", "1e-7", "1e+21", "8", "true", "1.0", '{"a":0.00001,"b":1}',
    ]  # fmt: skip
    assert (found["key[0]"], found["twice[0]"]) == (r"1e-3 1e-3\"", "22")
    assert found["results"] == f"[1.0,0.10,3e4,{whole}]"
    assert json.loads(found["mixed"]) == ["1.0", "0.10", "3e4", whole]
    assert found["parsed"] == '[{"b":1.5},[2]]'


async def test_a_loop_with_no_items_is_skipped(refloat):
    gathered = "{{tasks.none.outputs.parameters.said}}"
    careful = ECHO | {"name": "careful"}
    careful["inputs"] = {"parameters": [{"name": "text", "default": "nothing"}]}
    tasks = [
        say("none", "{{item}}", withParam="[]"),
        say("status", "{{tasks.none.status}} " + gathered, depends="none.Skipped"),
        say("never", "x", depends="none.Succeeded"),
        say("default", gathered, depends="none", template="careful"),
    ]
    found = await said(refloat, workflow("templates:", main(dag={"tasks": tasks}), ECHO, careful))
    assert found == {"none": [], "status": "Skipped []", "never": None, "default": "nothing"}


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


async def test_outputs_of_templates_phases_retries_and_hooks(refloat):
    source = workflow(
        """
        arguments: {parameters: [{name: text, value: "$(A)"}]}
        templates:
        - name: main
          dag:
            tasks:
            - {name: silent, template: silent}
            - {name: missing, template: missing}
            - name: list
              template: list
              depends: silent.Errored && missing
              hooks:
                watch:
                  expression: tasks.list.status != "Failed" && tasks.missing.outputs.result == "set"
                  template: echo
                  arguments: {parameters: [{name: text, value: "{{tasks.list.status}}"}]}
            - {name: tell, template: echo, depends: list, arguments: {parameters: [{name: text, value: "{{tasks.list.outputs.parameters.value}}"}]}}
        - name: silent
          container: {image: busybox, command: ["true"]}
          outputs: {parameters: [{name: x, valueFrom: {path: unwritten}}]}
        - name: missing
          retryStrategy: {limit: 1}
          container:
            image: busybox
            env: [{name: A, value: set}]
            command: [sh, -c, "echo {{workflow.parameters.text}}; [ {{retries}} = 1 ] || exit 127"]
        - name: list
          steps: [[{name: a, inline: {container: {image: busybox, command: ["true"]}}}]]
          outputs: {parameters: [{name: value, valueFrom: {expression: "[1, 2e7]"}}]}
        """,
        ECHO,
    )
    found = await said(refloat, source)
    assert found["tell"] == "[1 2e+07]"
    assert (found["list/on_watch_at_start"], found["list/on_watch"]) == ("Running", None)


async def test_absolute_paths_are_each_steps_own(refloat):
    source = workflow("""
        templates:
        - name: main
          steps:
          - - {name: make, template: make}
          - - name: edit
              template: edit
              withItems: [a, b]
              arguments:
                parameters: [{name: tag, value: "{{item}}"}]
                artifacts:
                - {name: data, from: "{{steps.make.outputs.artifacts.data}}"}
                - {name: again, from: "{{steps.make.outputs.artifacts.data}}"}
          outputs: {parameters: [{name: all, valueFrom: {parameter: "{{steps.edit.outputs.parameters.text}}"}}]}
        - name: make
          container: {image: busybox, command: [sh, -c, "mkdir -p /work/data; printf 0 > /work/data/f"]}
          outputs: {artifacts: [{name: data, path: /work/data}]}
        - name: edit
          inputs:
            parameters: [{name: tag}]
            artifacts:
            - {name: data, path: /mnt/in}
            - {name: again, path: "/opt/{{inputs.parameters.tag}}"}
            - {name: note, path: /etc/refloat-note, raw: {data: "!"}}
          container:
            image: busybox
            command: [sh, -c, 'printf $0 >> /mnt/in/f; cat /mnt/in/f /etc/refloat-note >> /tmp/result; ls /opt/$0 >> /tmp/result', "{{inputs.parameters.tag}}"]
          outputs: {parameters: [{name: text, valueFrom: {path: /tmp/result}}]}
    """)
    run = await refloat.run(source)
    assert run.outputs == {"all": '["0a!f","0b!f"]'}, (run.problems, run.cause)


LOOP = say("each", "{{item}}", withItems=[1, 2, 3])


@pytest.mark.parametrize(
    ("limit", "steps", "refused"),
    [
        ("parallelism: 2", [[LOOP], [say("a", "x"), say("b", "x"), say("c", "x")]], False),
        ("parallelism: 1", [[LOOP, say("a", "x")]], False),
        ("parallelism: 2", [[LOOP, say("a", "x")]], True),
        ("activeDeadlineSeconds: 9", [[say("a", "x")]], False),
        ("activeDeadlineSeconds: 9", [[say("a", "x")], [say("b", "x")]], True),
    ],
)
def test_inside_another_pipeline_a_workflows_limit_holds_or_is_refused(limit, steps, refused):
    inner = yaml.safe_load(workflow(f"{limit}\ntemplates:", main(steps=steps), ECHO))
    problems = compile_text(json.dumps({"tasks": {"t": {"resource": inner}}})).problems
    field = f"tasks.t.resource.spec.{limit.partition(':')[0]}"
    assert [problem.path for problem in problems] == [field] * refused


@pytest.mark.slow
async def test_max_duration_ends_the_retry_that_is_running(refloat):
    source = workflow("""
        templates:
        - name: main
          retryStrategy: {limit: 5, backoff: {duration: 10ms, maxDuration: 10s}}
          container: {image: busybox, command: [sh, -c, "[ {{retries}} != 0 ] && sleep 600"]}
    """)
    run = await refloat.run(source)
    assert (run.state, len(run.node("main").attempts)) == ("failed", 2)
    assert "10s after its first attempt" in run.cause.message
