"""A KFP pipeline that a release stores as a failed run, for a later resume."""

from kfp import dsl


@dsl.component(base_image="python:3.11")
def write(data: dsl.Output[dsl.Dataset]):
    from pathlib import Path

    Path(data.path).write_text("0 1 2")
    data.metadata["rows"] = 3


@dsl.component(base_image="python:3.11")
def read(data: dsl.Input[dsl.Dataset]) -> str:
    import os
    from pathlib import Path

    if os.environ["REFLOAT_ATTEMPT"] == "1":
        raise SystemExit("the first attempt fails")
    return f"{int(data.metadata['rows'])} rows: {Path(data.path).read_text()}"


@dsl.pipeline
def failing() -> str:
    return read(data=write().outputs["data"]).output
