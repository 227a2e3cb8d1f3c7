"""Components that several topics use. They are shell where they can be, since that is cheap."""

import os

from kfp import dsl
from kfp.dsl import Dataset, Input, Output, OutputPath

IMAGE = os.environ.get("REFLOAT_TEST_KFP_IMAGE", "python:3.11")
component = dsl.component(base_image=IMAGE, install_kfp_package=False)


def sh(script, *args):
    return dsl.ContainerSpec(image=IMAGE, command=["sh", "-ec", script, "sh"], args=list(args))


@dsl.container_component
def show(said: OutputPath(str), text: str = "default"):
    return sh('printf %s "$1" > "$2"', text, said)


@dsl.container_component
def echo(text: str, said: OutputPath(str)):
    return sh('printf %s "$1" > "$2"', text, said)


@dsl.container_component
def shell(script: str, said: OutputPath(str)):
    return sh('sh -ec "$1" > "$2"', script, said)


@dsl.container_component
def times(a: int, b: int, product: OutputPath(int)):
    return sh('echo $(($1 * $2)) > "$3"', a, b, product)


@dsl.container_component
def write(text: str, data: Output[Dataset]):
    return sh('printf %s "$1" > "$2"', text, data.path)


@dsl.container_component
def read(data: Input[Dataset], said: OutputPath(str)):
    return sh('cat "$1" > "$2"', data.path, said)


@dsl.container_component
def uri_of(data: Input[Dataset], said: OutputPath(str)):
    return sh('printf %s "$1" > "$2"', data.uri, said)


@component
def join(parts: Input[list[Dataset]]) -> str:
    from pathlib import Path

    return "+".join(Path(part.path).read_text() for part in parts or [])
