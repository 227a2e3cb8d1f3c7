"""Container components, components from YAML, and every placeholder."""

from typing import Optional

from kfp import components, dsl
from kfp.dsl import Artifact, Dataset, Input, Output, OutputPath

from tests.kfp_pipelines.common import IMAGE, component, sh, show, write

FACTS = {
    "name": dsl.PIPELINE_JOB_NAME_PLACEHOLDER,
    "resource": dsl.PIPELINE_JOB_RESOURCE_NAME_PLACEHOLDER,
    "id": dsl.PIPELINE_JOB_ID_PLACEHOLDER,
    "task": dsl.PIPELINE_TASK_NAME_PLACEHOLDER,
    "task_id": dsl.PIPELINE_TASK_ID_PLACEHOLDER,
    "root": dsl.PIPELINE_ROOT_PLACEHOLDER,
    "created": dsl.PIPELINE_JOB_CREATE_TIME_UTC_PLACEHOLDER,
    "scheduled": dsl.PIPELINE_JOB_SCHEDULE_TIME_UTC_PLACEHOLDER,
}


@component
def facts(given: dict, report: str, whole: str) -> dict:
    import json

    return {**given, "own_report": json.loads(whole)["outputs"]["outputFile"] == report}


@dsl.container_component
def by_default(said: OutputPath(str), job: str = dsl.PIPELINE_JOB_NAME_PLACEHOLDER):
    return sh('printf %s "$1 $2" > "$3"', job, dsl.PIPELINE_TASK_NAME_PLACEHOLDER, said)


@dsl.pipeline(name="about")
def about(label: str = f"run {dsl.PIPELINE_JOB_NAME_PLACEHOLDER}"):
    for _ in range(2):
        facts(
            given=FACTS,
            report=dsl.PIPELINE_TASK_EXECUTOR_OUTPUT_PATH_PLACEHOLDER,
            whole=dsl.PIPELINE_TASK_EXECUTOR_INPUT_PLACEHOLDER,
        )
    by_default()
    show(text=label)


@dsl.container_component
def reporting(
    text: OutputPath(str),
    on: OutputPath(bool),
    rate: OutputPath(float),
    table: OutputPath(dict),
    n: OutputPath(int),
    data: Output[Dataset],
):
    report = '{"parameterValues": {"n": 4.0}, "artifacts": {"data": {"artifacts": [{"metadata": {"k": [1]}}]}}}'
    script = 'echo " a" > $1; echo True > $2; echo " 2" > $3; echo \'{"a": 1}\' > $4; echo d > $5; echo "$6" > $7'
    return sh(script, text, on, rate, table, data.uri, report, "{{$.outputs.output_file}}")


@dsl.container_component
def arguments(
    said: OutputPath(list),
    on: bool,
    rate: float,
    table: dict,
    data: Input[Dataset],
    parts: Input[list[Dataset]],
    extra: Optional[Input[Artifact]] = None,
    zero: int = 0,
    missing: Optional[str] = None,
):
    present, concat = dsl.IfPresentPlaceholder, dsl.ConcatPlaceholder
    program = "import json, sys; json.dump(sys.argv[2:], open(sys.argv[1], 'w'))"
    return dsl.ContainerSpec(
        image=IMAGE,
        command=["python3", "-c", program, said],
        args=[
            parts,
            on,
            f"--rate={rate}",
            table,
            data.metadata,
            present("data", then="has data"),
            present("extra", then=["--extra", extra.path]),
            present("zero", then=[concat(["z", zero]), present("missing", then="m", else_=["no"])]),
            concat(["<", present("missing", then=missing, else_="-"), ">"]),
            "$(GREETING) $(UNSET)",
        ],
    )


V1 = components.load_component_from_text(f"""
name: Repeat lines
inputs:
- {{name: Source file, type: Dataset}}
- {{name: Count, type: Integer, default: '2'}}
- {{name: Prefix, type: String, optional: true}}
outputs:
- {{name: Result text, type: String}}
implementation:
  container:
    image: {IMAGE}
    env: {{END: .}}
    command: [sh, -ec, 'printf %s "$(cat $0) $2 $3$END" > $1']
    args:
    - {{inputPath: Source file}}
    - {{outputPath: Result text}}
    - {{concat: [x, {{inputValue: Count}}]}}
    - if: {{cond: {{isPresent: Prefix}}, then: [{{inputValue: Prefix}}], else: [plain]}}
""")


@dsl.pipeline
def command_lines() -> list:
    made = reporting().outputs
    with dsl.ParallelFor(["p", "q"]) as text:
        part = write(text=text)
    show(text=V1(source_file=made["data"]).output)
    task = arguments(
        on=made["on"],
        rate=made["rate"],
        table=made["table"],
        data=made["data"],
        parts=dsl.Collected(part.output),
    )
    return task.set_env_variable("GREETING", "hello").output


@dsl.container_component
def entry_point():
    return dsl.ContainerSpec(image=IMAGE)


@dsl.pipeline
def on_vertex():
    show(text="{{$.pipeline_google_cloud_project_id}}")


@dsl.pipeline(pipeline_root="s3://bucket/root")
def met_otherwise():
    show().set_debug_pause()
