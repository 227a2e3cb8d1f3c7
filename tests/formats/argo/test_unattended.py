"""Argo's waits, locks, caches, global outputs and schedules, run as processes."""

import pytest

from refloat import Refused
from tests.support.argo import ECHO, workflow
from tests.support.pipelines import lines, write
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def echo(name, text, more=""):
    return f'{{name: {name}, template: echo, arguments: {{parameters: [{{name: text, value: "{text}"}}]}}, {more}}}'


async def test_a_suspend_asks_for_its_outputs_or_takes_their_defaults(refloat):
    source = workflow("""
        suspend: true
        templates:
        - name: main
          steps:
          - - {name: ask, template: wait, arguments: {parameters: [{name: time, value: ""}]}}
            - {name: nap, template: wait, arguments: {parameters: [{name: time, value: 100ms}]}}
          outputs: {parameters: [{name: both, valueFrom: {parameter: "{{steps.ask.outputs.parameters.go}} {{steps.nap.outputs.parameters.go}}"}}]}
        - name: wait
          suspend: {duration: "{{inputs.parameters.time}}"}
          inputs: {parameters: [{name: time}, {name: go, default: "NO", enum: ["YES", "NO"]}]}
          outputs: {parameters: [{name: go, valueFrom: {supplied: {}}}]}
    """)
    run_id = await refloat.submit(source)
    await refloat.until(run_id, "GateReached", node_id="resume")
    await refloat.client.approve(run_id, "resume")
    await refloat.until(run_id, "GateReached", node_id="workflow/ask")
    with pytest.raises(Refused):
        await refloat.client.approve(run_id, "workflow/ask", {"go": "MAYBE"})
    await refloat.client.approve(run_id, "workflow/ask", {"go": "YES"})
    assert (await refloat.wait(run_id)).outputs == {"both": "YES NO"}


async def test_a_mutex_is_held_across_retries_and_a_key_decides_what_is_reused(refloat, tmp_path):
    source = workflow("""
        arguments: {parameters: [{name: word}, {name: age, value: 1h}]}
        templates:
        - name: main
          steps: [[{name: each, template: work, withItems: [a, b, a], arguments: {parameters: [{name: key, value: "{{item}}"}]}}]]
          outputs: {parameters: [{name: all, valueFrom: {parameter: "{{steps.each.outputs.result}}"}}]}
        - name: work
          inputs: {parameters: [{name: key}]}
          synchronization: {mutexes: [{name: one}]}
          memoize: {key: "{{inputs.parameters.key}}", maxAge: "{{workflow.parameters.age}}", cache: {configMap: {name: c}}}
          retryStrategy: {limit: 1, backoff: {duration: 200ms}}
          container:
            command: [sh, -c, 'echo $0 >> "$SCRATCH/ran"; echo {{workflow.parameters.word}}; [ {{retries}} = 1 ]', "{{inputs.parameters.key}}"]
    """)
    first = await refloat.run(source, {"word": "1"})
    assert first.outputs == {"all": "[1,1,1]"}, (first.problems, first.cause)
    assert lines(tmp_path / "ran") == ["a", "a", "b", "b"]
    assert (await refloat.run(source, {"word": "2"})).outputs == {"all": "[1,1,1]"}
    assert (await refloat.run(source, {"word": "3", "age": "1ms"})).outputs == {"all": "[3,3,3]"}


async def test_global_outputs_reach_later_steps_and_outlast_a_failure(refloat):
    read = "{{workflow.outputs.parameters.last}}"
    source = workflow(f"""
        arguments: {{parameters: [{{name: fails, value: "false"}}]}}
        onExit: read
        synchronization: {{mutexes: [{{name: whole}}]}}
        templates:
        - name: main
          steps:
          - - {echo("first", "a")}
          - - {{name: inner, template: inner}}
        - name: inner
          steps:
          - - {echo("each", read + "{{item}}", "withItems: [b, c]")}
          - - {{name: stop, when: "{{{{workflow.parameters.fails}}}}", inline: {{container: {{command: ["false"]}}}}}}
          - - {echo("end", read + "d", "onExit: read")}
        - name: read
          container: {{command: [echo, "{read} {{{{workflow.status}}}}"]}}
    """, ECHO).replace("- name: said", "- name: said\n        globalName: last")  # fmt: skip
    run = await refloat.run(source)
    assert run.outputs == {"last": "acd"}, (run.problems, run.cause)
    assert await refloat.log(run, "workflow/inner/end/on_exit") == "acd Running\n"
    failed = await refloat.run(source, {"fails": "true"})
    assert await refloat.log(failed, "workflow/on_exit") == "ac Failed\n"


async def test_fail_fast_and_a_retry_that_reads_the_failure(refloat):
    source = workflow("""
        templates:
        - name: main
          failFast: true
          parallelism: 1
          dag:
            tasks:
            - {name: a, template: fail, continueOn: {failed: true}}
            - {name: b, template: fail}
        - name: fail
          retryStrategy: {limit: 9, expression: "lastRetry.message matches 'main: Error .exit code [34]' && asInt(lastRetry.duration) < 60"}
          container: {command: [sh, -c, "exit $((3 + {{retries}}))"]}
    """)
    run = await refloat.run(source)
    assert run.state == "failed", run.problems
    assert [len(run.node(f"main/{name}").attempts) for name in "ab"] == [3, 0]


async def test_templates_come_from_a_folder_or_the_catalog_and_a_schedule_runs(refloat, tmp_path):
    client, head = refloat.client, "apiVersion: argoproj.io/v1alpha1\nmetadata: {name: %s}\n"
    library = (
        head % "lib"
        + "kind: WorkflowTemplate\nspec: {templates: [{name: t, container: {command: [%s]}}]}"
    )
    spec = "{entrypoint: main, templates: [{name: main, steps: [[{name: a, templateRef: {name: lib, template: t}}]]}]}"
    cron = (
        head % "often"
        + f"kind: CronWorkflow\nspec: {{schedule: '@every 1s', workflowSpec: {spec}}}"
    )
    main, broken = write(tmp_path, cron), write(tmp_path, library % "'false'", "lib.yaml")
    run = await refloat.run(main, templates=broken)
    assert run.state == "failed", run.problems
    broken.write_text(library % "echo, fixed")
    with pytest.raises(Refused, match=r"lib\.yaml"):
        await client.retry(run.run_id)
    await client.retry(run.run_id, pipeline=main)
    assert await refloat.log(await refloat.wait(run.run_id), "a") == "fixed\n"

    await client.deploy(library % "echo, stored")
    await client.deploy(main)

    async def fired():
        return [each for each in await client.list() if each.trigger and each.state == "succeeded"]

    await eventually(fired)
    await client.pause("often")
    assert await refloat.log((await fired())[0].run_id, "a") == "stored\n"
