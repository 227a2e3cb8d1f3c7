"""Workflows give the results that Argo 4.0.10 gives.

The expected results were measured under Argo, or follow its source for closely related cases.
"""

import json

import pytest
import yaml

from tests.support.argo import ECHO, workflow
from tests.support.compiling import compile_text


def say(name, text, **fields):
    arguments = {"parameters": [{"name": "text", "value": text}]}
    return {"name": name, "template": "echo", "arguments": arguments, **fields}


def main(**body):
    return {"name": "main", **body}


async def echoed(refloat, source, params=None):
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
    found = await echoed(refloat, source.replace("ITEMS", items))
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
    found = await echoed(refloat, workflow("templates:", main(dag={"tasks": tasks}), ECHO, careful))
    assert found == {"none": [], "status": "Skipped []", "never": None, "default": "nothing"}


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
    found = await echoed(refloat, source)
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
