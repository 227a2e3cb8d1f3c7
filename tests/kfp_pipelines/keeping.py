"""Components whose results depend on more than their inputs, or lie beside their outputs."""

from typing import NamedTuple

from kfp import dsl, kubernetes
from kfp.dsl import Dataset, Input, Model, Output

from tests.kfp_pipelines.common import component, read, shell


@component
def from_module() -> str:
    import own_module

    return own_module.WORD


@dsl.pipeline
def surroundings():
    from_module()
    length = shell(script='printf %s "${#WORD}"')
    kubernetes.use_secret_as_env(length, "login", {"word": "WORD"})


@component
def count_files(data: Input[Dataset]) -> int:
    import glob

    return len(glob.glob(f"{data.path}/*"))


@dsl.pipeline
def counts(uri: str) -> int:
    return count_files(data=dsl.importer(uri, Dataset).output).output


@component
def saves(pickled: Output[Model], model: Output[Model]) -> str:
    from pathlib import Path

    Path(pickled.path + ".pkl").write_text("pickled")
    Path(model.path).write_text("weights")
    Path(model.path).with_name("vocabulary").write_text("words")
    return model.uri


@component
def loads(pickled: Input[Model], model: Input[Model]) -> list:
    from pathlib import Path

    paths = (pickled.path, pickled.path + ".pkl", Path(model.path).with_name("vocabulary"))
    return [Path(path).read_text() for path in paths]


@dsl.pipeline
def beside() -> NamedTuple("Beside", loaded=list, uri=str):
    saved = saves().outputs
    loaded = loads(pickled=saved["pickled"], model=saved["model"]).output
    return NamedTuple("Beside", loaded=list, uri=str)(loaded, saved["Output"])


@dsl.pipeline
def imports(uri: str) -> str:
    return read(data=dsl.importer(uri, Dataset).output).output


@component
def forgets(model: Output[Model], score: dsl.OutputPath(float)):
    with open(model.path, "w") as file:
        file.write("weights")
