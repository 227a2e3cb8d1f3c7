"""Workflows as Hera generates them."""

import sys
from pathlib import Path

import pytest
from hera.workflows import (
    DAG,
    Artifact,
    Container,
    Parameter,
    RetryStrategy,
    Script,
    Steps,
    Workflow,
    models,
    script,
)  # fmt: skip

from refloat.client.compile_script import compile_file, compile_function
from tests.support.compiling import compile_text
from tests.support.pipelines import write

PYTHON = {"command": ["python3"]}


@script(**PYTHON)
def numbers(count: int):
    import json

    print(json.dumps(list(range(1, count + 1))))


@script(**PYTHON, retry_strategy=RetryStrategy(limit=1))
def square(n: int):
    assert "{{retries}}" == "1" or n != 2
    print(n * n)


@script(
    **PYTHON,
    outputs=[
        Artifact(name="report", path="report"),
        Parameter(name="sum", value_from=models.ValueFrom(path="sum")),
    ],
)
def total(values: list):
    from pathlib import Path

    Path("sum").write_text(str(sum(values)))
    Path("report").write_text(f"{values}")


@script(**PYTHON)
def say(text: str):
    print(text)


@pytest.mark.slow
async def test_a_dag_with_a_loop_an_artifact_a_condition_and_an_exit_handler(refloat):
    with Workflow(
        generate_name="squares-", entrypoint="main", arguments={"count": 2}, parallelism=2
    ) as workflow:
        show = Container(
            name="show",
            image="busybox",
            command=["cat", "in"],
            inputs=[Artifact(name="report", path="in")],
        )
        with DAG(name="main") as dag:
            listed = numbers(arguments={"count": "{{workflow.parameters.count}}"})
            squares = square(with_param=listed.result)
            summed = total(arguments={"values": squares.result})
            big = show(
                name="big",
                arguments=[summed.get_artifact("report")],
                when=f"{summed.get_parameter('sum').value} > 10",
            )
            mend = say(name="mend", arguments={"text": "mending"})
            listed >> squares >> summed >> big
            summed.on_failure(mend)
            dag.outputs = [
                Parameter(
                    name="sum",
                    value_from=models.ValueFrom(parameter=summed.get_parameter("sum").value),
                )
            ]
        with Steps(name="bye") as bye:
            say(arguments={"text": "{{workflow.status}}"})
        workflow.on_exit = bye
    run = await refloat.wait(await refloat.client.submit(workflow, {"count": "3"}))
    assert (run.state, run.outputs) == ("succeeded", {"sum": "14"}), (run.problems, run.cause)
    assert run.run_id.startswith("squares-")
    assert await refloat.log(run, "big") == "[1, 4, 9]"
    assert await refloat.log(run, "on_exit/say") == "Succeeded\n"
    assert (run.node("mend").state, len(run.node("square[1]").attempts)) == ("skipped", 2)


async def test_steps_with_recursion_expressions_and_a_tolerated_failure(refloat):
    from hera.expr import g

    with Workflow(name="count", entrypoint="down", arguments={"n": 2}) as workflow:
        fail = Script(name="fail", source="raise SystemExit(4)", timeout="1m", **PYTHON)
        with Steps(name="down", inputs=[Parameter(name="n")]) as down:
            with down.parallel():
                failed = fail(continue_on=models.ContinueOn(failed=True))
                say(name="items", with_items=["a", "b"], arguments={"text": "{{item}}"})
            say(arguments={"text": f"{failed.status}-{{{{inputs.parameters.n}}}}"})
            down(
                name="next",
                arguments={"n": f"{g.inputs.parameters.n.as_int() - 1:=}"},
                when="{{inputs.parameters.n}} > 1",
            )
    run = await refloat.wait(await refloat.client.submit(workflow))
    assert run.state == "succeeded", (run.problems, run.cause)
    assert [await refloat.log(run, node) for node in ("say", "next/say", "items[1]")] == [
        "Failed-2\n",
        "Failed-1\n",
        "b\n",
    ]
    assert run.node("next/next").state == "skipped"


async def test_a_python_file_with_a_workflow_template(refloat):
    source = """
        from hera.workflows import Container, Step, Steps, Workflow, WorkflowTemplate, models

        with WorkflowTemplate(name="tools") as tools:
            Container(name="hello", image="busybox", command=["echo", "hello"])
        with Workflow(name="uses", entrypoint="main") as uses, Steps(name="main"):
            Step(name="call", template_ref=models.TemplateRef(name="tools", template="hello"))
    """
    run = await refloat.run(write(refloat.folder, source, "flow.py"))
    assert (run.name, await refloat.log(run, "call")) == ("uses", "hello\n")


def test_a_script_that_creates_its_workflow_sends_nothing(tmp_path, monkeypatch):
    source = """
        from hera.workflows import Container, Workflow

        def build():
            with Workflow(generate_name="inner-", entrypoint="hello") as workflow:
                Container(name="hello", image="busybox", command=["echo"])
            return workflow

        print(build().create(wait=True).metadata.name)
    """
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    assert "generateName: inner-" in compile_file(Path(write(tmp_path, source, "flow.py")), "")


def test_text_that_looks_like_a_number_or_a_bool_stays_text():
    values = {"a": "y", "b": "1e-3", "c": "089", "d": "1.10"}
    with Workflow(generate_name="text-", entrypoint="main", arguments=values) as flow:
        Container(name="main", image="busybox", command=["true"])
    assert compile_text(compile_function(flow)).params == values
