"""Workflows compiled and run as processes, each checked by the values that come out."""

import json

import yaml

from tests.support.argo import ECHO, workflow
from tests.support.pipelines import lines, verdicts


async def run_to_success(refloat, source, params=None):
    run = await refloat.run(source, params)
    assert run.state == "succeeded", (run.problems, run.cause)
    return run


async def test_parameters_results_and_artifacts_pass_between_steps(refloat):
    source = workflow("""
        arguments: {parameters: [{name: who, value: world}, {name: n, value: 1.10}, {name: both, value: "{{workflow.name}}!"}]}
        templates:
        - name: main
          inputs: {parameters: [{name: who}, {name: greeting, default: hello}]}
          steps:
          - - name: make
              template: make
              arguments: {parameters: [{name: text, value: "{{inputs.parameters.greeting}} {{ inputs.parameters.who }}"}]}
          - - name: read-it
              template: read
              arguments:
                artifacts:
                - {name: folder, from: "{{steps.make.outputs.artifacts.folder}}"}
                - {name: one, from: "{{steps.make.outputs.artifacts.folder}}", subPath: b}
                - {name: note, raw: {data: "raw {{workflow.parameters.n}}"}}
          outputs:
            parameters:
            - {name: printed, valueFrom: {parameter: "{{steps.make.outputs.result}}"}}
            - {name: size, valueFrom: {parameter: "{{steps.make.outputs.parameters.result}}"}}
            - {name: fallback, valueFrom: {parameter: "{{steps.make.outputs.parameters.unwritten}}"}}
            - {name: read, valueFrom: {expression: "steps['read-it'].outputs.result"}}
            - {name: both, valueFrom: {parameter: "{{workflow.parameters.both}}"}}
        - name: make
          inputs: {parameters: [{name: text}]}
          container:
            image: busybox
            env: [{name: TEXT, value: "{{inputs.parameters.text}}"}]
            command: [sh, -c]
            args: ['printf "%s\\n" "$0"; echo noise >&2; echo 7 > {{outputs.parameters.result.path}}; mkdir out; echo A > out/a; echo B > out/b', "$(TEXT)"]
          outputs:
            parameters:
            - {name: result, valueFrom: {path: size.txt}}
            - {name: unwritten, valueFrom: {path: nowhere, default: none}}
            artifacts: [{name: folder, path: out}, {name: extra, path: nowhere, optional: true}]
        - name: read
          inputs:
            artifacts: [{name: folder, path: in/all}, {name: one, path: one}, {name: note, path: note, mode: 0755}, {name: maybe, path: maybe, optional: true}]
          script:
            image: python:3.11
            command: [python3]
            source: |
              import os
              print([open(p).read().strip() for p in ("in/all/a", "{{inputs.artifacts.one.path}}", "note")], os.access("note", os.X_OK), os.path.exists("maybe"))
    """)
    who = """it's "$HOME" {{item}} $(TEXT)"""
    run = await run_to_success(refloat, source, {"who": who})
    assert run.outputs == {
        "printed": f"hello {who}",
        "size": "7",
        "fallback": "none",
        "read": "['A', 'B', 'raw 1.1'] True False",
        "both": f"{run.run_id}!",
    }
    assert "noise" in await refloat.log(run, "make")


async def test_loops_gather_their_outputs_in_item_order(refloat):
    source = workflow(
        """
        templates:
        - name: main
          dag:
            tasks:
            - {name: list, template: echo, arguments: {parameters: [{name: text, value: '[{"n": 1, "tags": ["a"]}, {"n": 2.5, "tags": []}]'}]}}
            - name: each
              dependencies: [list]
              template: echo
              withParam: "{{tasks.list.outputs.result}}"
              arguments: {parameters: [{name: text, value: '{"n": {{item.n}}, "whole": {{item}}}'}]}
            - name: odd
              template: echo
              withItems: [1, 2, 3, four]
              when: "{{item}} != 2"
              arguments: {parameters: [{name: text, value: "{{item}}"}]}
            - {name: down, template: echo, withSequence: {start: "3", end: "1", format: "n%02d"}, arguments: {parameters: [{name: text, value: "{{item}}"}]}}
            - {name: none, template: echo, withSequence: {count: "0"}, arguments: {parameters: [{name: text, value: x}]}}
          outputs:
            parameters:
            - {name: each, valueFrom: {parameter: "{{tasks.each.outputs.result}}"}}
            - {name: odd, valueFrom: {parameter: "{{tasks.odd.outputs.result}}"}}
            - {name: down, valueFrom: {parameter: "{{tasks.down.outputs.parameters.said}}"}}
            - {name: objects, valueFrom: {parameter: "{{tasks.odd.outputs.parameters}}"}}
            - {name: none, valueFrom: {parameter: "{{tasks.none.outputs.result}}"}}
        """,
        ECHO,
    )
    assert (await run_to_success(refloat, source)).outputs == {
        "each": '[{"n":1,"whole":{"n":1,"tags":["a"]}},{"n":2.5,"whole":{"n":2.5,"tags":[]}}]',
        "odd": '[1,3,"four"]',
        "down": '["n03","n02","n01"]',
        "objects": '[{"said":"1"},{"said":"3"},{"said":"four"}]',
        "none": "[]",
    }


async def test_a_template_calls_itself_until_its_condition_ends_it(refloat):
    source = workflow("""
        arguments: {parameters: [{name: n, value: 5}]}
        templates:
        - name: main
          inputs: {parameters: [{name: n}]}
          steps:
          - - name: less
              template: main
              when: "{{inputs.parameters.n}} > 1"
              arguments: {parameters: [{name: n, value: "{{=asInt(inputs.parameters.n) - 1}}"}]}
          outputs:
            parameters:
            - name: factorial
              valueFrom: {expression: "steps.less.status == 'Skipped' ? 1 : asInt(inputs.parameters.n) * asInt(steps.less.outputs.parameters.factorial)"}
    """)
    assert (await run_to_success(refloat, source)).outputs == {"factorial": "120"}


DEPENDS = """
    templates:
    - name: main
      dag:
        tasks:
        - {name: good, template: exit, arguments: {parameters: [{name: code, value: 0}]}}
        - {name: bad, template: exit, arguments: {parameters: [{name: code, value: 3}]}}
        - {name: off, template: exit, when: "a == b", arguments: {parameters: [{name: code, value: 0}]}}
        - {name: some, template: exit, withItems: [0, 1], arguments: {parameters: [{name: code, value: "{{item}}"}]}}
        - {name: mend, template: echo, depends: "bad.Failed && (good || off)", arguments: {parameters: [{name: text, value: "{{tasks.bad.status}} {{tasks.bad.exitCode}}"}]}}
        - {name: never, template: exit, depends: "good.Failed || bad.Errored", arguments: {parameters: [{name: code, value: 0}]}}
        - {name: last, template: echo, depends: "DEPENDS", arguments: {parameters: [{name: text, value: "{{tasks.never.status}} {{tasks.off.status}} {{tasks.some.outputs.result}}"}]}}
    - name: exit
      inputs: {parameters: [{name: code}]}
      container: {image: busybox, command: [sh, -c, "echo 0; exit {{inputs.parameters.code}}"]}
"""


async def test_a_dag_takes_its_outcome_from_its_leaves(refloat):
    handled = "mend && never.Omitted && off.Skipped && some.AnySucceeded && !some.AllFailed"
    run = await run_to_success(refloat, workflow(DEPENDS.replace("DEPENDS", handled), ECHO))
    assert run.node("mend").outputs == {"said": "Failed 3"}
    assert run.node("last").outputs == {"said": "Omitted Skipped [0]"}
    run = await refloat.run(workflow(DEPENDS.replace("DEPENDS", "mend && never && some"), ECHO))
    assert (run.state, run.node("last").state) == ("failed", "skipped")


async def test_retries_continue_on_timeouts_hooks_and_the_exit_handler(refloat):
    source = workflow(
        """
        onExit: report
        hooks:
          begun: {expression: 'workflow.status == "Running"', template: echo, arguments: {parameters: [{name: text, value: begun}]}}
          won: {expression: 'workflow.status == "Succeeded"', template: echo, arguments: {parameters: [{name: text, value: won}]}}
        templates:
        - name: main
          steps:
          - - name: flaky
              template: flaky
              hooks: {exit: {template: echo, arguments: {parameters: [{name: text, value: "{{steps.flaky.status}} {{steps.flaky.outputs.result}}"}]}}}
            - {name: slow, template: slow, continueOn: {failed: true}}
            - {name: whole, template: again}
          - - {name: picky, template: picky}
          - - {name: unreached, template: slow}
        - name: flaky
          retryStrategy: {limit: "3", backoff: {duration: 10ms, factor: 2}}
          container: {image: busybox, command: [sh, -c, "echo try {{retries}}; [ {{retries}} = 2 ]"]}
        - name: slow
          timeout: 200ms
          container: {image: busybox, command: [sleep, "600"]}
        - name: again
          retryStrategy: {limit: 1}
          steps:
          - - {name: first, inline: {container: {image: busybox, command: [sh, -c, 'echo x >> "$SCRATCH/rounds"']}}}
          - - {name: second, inline: {container: {image: busybox, command: [sh, -c, '[ $(wc -l < "$SCRATCH/rounds") = 2 ]']}}}
        - name: picky
          retryStrategy: {limit: 9, expression: "asInt(lastRetry.exitCode) < 3"}
          container: {image: busybox, command: [sh, -c, "exit {{=asInt(retries) + 1}}"]}
        - name: report
          steps: [[{name: say, template: echo, arguments: {parameters: [{name: text, value: "{{workflow.status}} {{workflow.failures}}"}]}}]]
        """,
        ECHO,
    )
    run = await refloat.run(source)
    assert (run.state, run.cause and run.cause.node_id) == ("failed", "picky"), run.problems
    assert run.node("flaky/on_exit").outputs == {"said": "Succeeded try 2"}
    assert verdicts(run.node("slow")) == [("user", "timeout")]
    assert (run.node("whole").state, lines(refloat.folder / "rounds")) == ("succeeded", ["x", "x"])
    assert verdicts(run.node("picky")) == [
        *[("user", "exit-code")] * 2,
        ("fatal", "retry-expression"),
    ]
    assert [run.node(name).state for name in ("on_begun", "on_won", "unreached")] == [
        "succeeded",
        "skipped",
        "skipped",
    ]
    status, failures = run.node("on_exit/say").outputs["said"].split(" ", 1)
    names = [each["displayName"] for each in json.loads(json.loads(failures))]
    assert (status, names) == ("Failed", ["slow", "picky"])


async def test_parallelism_and_a_target(refloat):
    source = workflow("""
        parallelism: 1
        templates:
        - name: main
          dag:
            target: b
            tasks: [{name: a, template: alone, withSequence: {count: 3}}, {name: b, template: alone, depends: a}, {name: c, template: alone}]
        - name: alone
          container: {image: busybox, command: [sh, -c, 'mkdir "$SCRATCH/lock" && sleep 0.05 && rmdir "$SCRATCH/lock"']}
    """)
    run = await run_to_success(refloat, source)
    assert [node.id for node in run.nodes] == ["a", "a[0]", "a[1]", "a[2]", "b"]


async def test_workflow_templates_in_the_same_file(refloat):
    source = """
        apiVersion: argoproj.io/v1alpha1
        kind: Workflow
        metadata: {generateName: uses-}
        spec:
          workflowTemplateRef: {name: base}
          arguments: {parameters: [{name: b, value: own}]}
        ---
        apiVersion: argoproj.io/v1alpha1
        kind: WorkflowTemplate
        metadata: {name: base}
        spec:
          entrypoint: main
          arguments: {parameters: [{name: a, value: base}, {name: b, value: base}]}
          templateDefaults: {container: {env: [{name: FROM, value: defaults}]}}
          templates:
          - name: main
            steps: [[{name: call, templateRef: {name: tools, template: outer, clusterScope: true}}]]
        ---
        apiVersion: argoproj.io/v1alpha1
        kind: ClusterWorkflowTemplate
        metadata: {name: tools}
        spec:
          templates:
          - {name: outer, steps: [[{name: inner, template: main}]]}
          - name: main
            container: {image: busybox, command: [echo, "{{workflow.parameters.a}}", "{{workflow.parameters.b}}", "$(FROM)"]}
    """
    run = await run_to_success(refloat, source)
    assert await refloat.log(run, "call/inner") == "base own defaults\n"


async def test_retry_keeps_the_steps_that_succeeded(refloat):
    source = workflow(
        """
        arguments: {parameters: [{name: code, value: 1}]}
        templates:
        - name: main
          steps:
          - - {name: first, template: echo, arguments: {parameters: [{name: text, value: a}]}}
          - - {name: second, inline: {container: {image: busybox, command: [sh, -c, "exit {{workflow.parameters.code}}"]}}}
        """,
        ECHO,
    )
    run = await refloat.run(source)
    await refloat.client.retry(run.run_id, params={"code": "0"})
    run = await refloat.wait(run.run_id)
    assert (run.state, [len(node.attempts) for node in run.nodes]) == ("succeeded", [1, 2])


async def test_a_workflow_is_a_task_and_a_trial_of_a_native_pipeline(refloat):
    inner = workflow(
        """
        arguments: {parameters: [{name: x, value: "${{ item.x }}"}]}
        templates:
        - name: main
          steps: [[{name: fit, template: echo, arguments: {parameters: [{name: text, value: "{{=(asInt(workflow.parameters.x) - 2) ** 2}}"}]}}]]
          outputs: {parameters: [{name: loss, valueFrom: {parameter: "{{steps.fit.outputs.parameters.said}}"}}]}
        """,
        ECHO,
    )
    search = {"space": {"x": [1, 2, 4]}, "minimize": "loss", "algorithm": "grid"}
    tasks = {"tune": {"search": search, "resource": yaml.safe_load(inner)}}
    run = await run_to_success(
        refloat, {"tasks": tasks, "outputs": {"x": "${{ tasks.tune.outputs.best.params.x }}"}}
    )
    assert run.outputs == {"x": 2}
    assert "compiled" in run.notes[0].message


async def test_variables_a_guarded_loop_and_the_exit_code_of_a_step_with_a_hook(refloat):
    spec = """
        templates:
        - name: main
          steps:
          - - {name: fail, template: fail, onExit: fail, continueOn: {failed: true}}
            - {name: none, template: fail, withParam: "", when: "'' != ''"}
          - - {name: tell, template: tell, arguments: {parameters: [{name: code, value: "{{steps.fail.exitCode}}"}]}}
        - {name: fail, container: {image: busybox, command: [sh, -c, exit 3]}}
        - name: tell
          inputs: {parameters: [{name: code}]}
          container:
            image: busybox
            command: [echo, "{{inputs.parameters}}", "{{steps.name}}", "{{workflow.creationTimestamp.Y}}", "{{workflow.duration}}"]
    """
    run = await run_to_success(refloat, workflow(spec))
    *words, duration = (await refloat.log(run, "tell")).split()
    assert words == ['[{"name":"code","value":"3"}]', "tell", str(run.started_at.year)]
    assert 0 <= float(duration) < 60
