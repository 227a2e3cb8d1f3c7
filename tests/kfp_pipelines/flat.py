"""Flat pipelines that use what a component can take and give."""

import os
from typing import NamedTuple, Optional

from kfp import dsl
from kfp.dsl import Artifact, Dataset, Input, InputPath, Output, OutputPath

IMAGE = os.environ.get("REFLOAT_TEST_KFP_IMAGE", "python:3.11")
component = dsl.component(base_image=IMAGE)


@component
def describe(
    whole: int,
    real: float,
    on: bool,
    text: str,
    items: list,
    table: dict,
    absent: Optional[str] = None,
) -> str:
    return repr([whole, real, on, text, items, table, absent])


@component
def several(n: int = 7) -> NamedTuple("Several", number=int, items=list, word=str):
    return (n * 2, [n, 0.5], "{{$.inputs.parameters['whole']}}")


@component
def with_default(text: str = "fallback") -> str:
    return text


@component
def returned(text: str) -> Dataset:
    dataset = Dataset(uri=dsl.get_uri("elsewhere"), metadata={"loss": float("nan"), "n": 1})
    with open(dataset.path, "w") as file:
        file.write(text)
    return dataset


@component
def by_path(source: InputPath("Dataset"), length: OutputPath(int)):
    with open(source) as file, open(length, "w") as out:
        out.write(str(len(file.read())))


@dsl.container_component
def shell(
    word: str,
    data: Input[Dataset],
    said: OutputPath(str),
    copy: Output[Artifact],
    given: int = 3,
    missing: Optional[str] = None,
):
    return dsl.ContainerSpec(
        image=IMAGE,
        command=["sh", "-c", 'out=$1; cp "$2" "$3"; shift 3; printf "<%s>" "$@" > "$out"', "sh"],
        args=[
            said,
            data.path,
            copy.path,
            dsl.ConcatPlaceholder(["--word=", word, "$$"]),
            dsl.IfPresentPlaceholder("given", then=["--given", given], else_="--none"),
            dsl.IfPresentPlaceholder("missing", then=["--missing", missing], else_="--none"),
            "{{$.inputs.artifacts['data'].metadata['n']}}",
        ],
    )


@dsl.pipeline
def values(
    whole: int = 3,
    real: float = 1.0,
    text: str = "1e-3",
    on: bool = False,
    nothing: Optional[str] = None,
):
    made = several()
    describe(
        whole=whole, real=real, on=on, text=text, items=[1, 2.5, {"a": 3}], table={"no": "no"}
    ).set_display_name("Shown only")
    describe(
        whole=made.outputs["number"],
        real=2.0,
        on=True,
        text=f"{whole} and {made.outputs['word']} in {dsl.PIPELINE_TASK_NAME_PLACEHOLDER}",
        items=made.outputs["items"],
        table={},
    )
    with_default(text=nothing)
    data = returned(text="four")
    by_path(source=data.output)
    shell(word="a b", data=data.output).after(made)


@dsl.component(base_image=IMAGE, packages_to_install=["greeting", "farewell"])
def first() -> str:
    import greeting

    return f"{greeting.WORD} {greeting.__file__.removesuffix('greeting.py')}"


@dsl.component(base_image=IMAGE, packages_to_install=["farewell", "greeting"], use_venv=True)
def second() -> str:
    import farewell

    return f"{farewell.WORD} {farewell.__file__.removesuffix('farewell.py')}"


@dsl.component(base_image=IMAGE, packages_to_install=["no-such-package"])
def hopeless():
    pass


@dsl.pipeline
def packages():
    first()
    second()
    hopeless().set_retry(50)


@component
def memory() -> str:
    return "4GB"


@dsl.pipeline
def sized(limit: str = "1Gi"):
    task = with_default().set_memory_limit(limit).set_cpu_request("500m")
    task.set_retry(3, backoff_duration="2 min", backoff_factor=1.5, backoff_max_duration="1h")
    task.set_accelerator_type("nvidia.com/gpu").set_accelerator_limit(1)
    with_default().set_memory_limit(memory().output).set_retry(50)
