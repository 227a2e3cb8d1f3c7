"""Artifacts, their metadata, and importers."""

from typing import NamedTuple

from kfp import dsl
from kfp.dsl import Artifact, ClassificationMetrics, Dataset, Input, Metrics, Model, Output

from tests.kfp_pipelines.common import IMAGE, component, echo, read, sh, show, uri_of, write


@component
def produce(
    tree: Output[Model],
    suffixed: Output[Model],
    custom: Output[Dataset],
    moved: Output[Dataset],
    remote: Output[Artifact],
    named: Output[Artifact],
    metrics: Output[Metrics],
    curve: Output[ClassificationMetrics],
):
    import tempfile
    from functools import partial
    from pathlib import Path

    Path(tree.path, "sub").mkdir(parents=True)
    Path(tree.path, "sub/weights").write_text("tree")
    tree.framework = "own"
    suffixed.path += ".keras"
    Path(suffixed.path).write_text("suffixed")
    for folder, move in ((".", custom.set_path), ("/tmp", partial(setattr, moved, "uri"))):
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            file.write("elsewhere")
        move(file.name)
    remote.uri = "https://models.invalid/1"
    named.uri = "projects/1/models/2"
    metrics.log_metric("accuracy", 0.75)
    curve.log_confusion_matrix(["a", "b"], [[1, 0], [2, 3]])


@component
def consume(
    tree: Model,
    suffixed: Input[Model],
    custom: Dataset,
    moved: Dataset,
    remote: Artifact,
    named: Artifact,
    metrics: Input[Metrics],
) -> list:
    from pathlib import Path

    paths = [f"{tree.path}/sub/weights", suffixed.path, custom.path, moved.path]
    facts = [tree.framework, Path(suffixed.path).suffix, remote.uri, named.uri, metrics.metadata]
    return [Path(path).read_text() for path in paths] + facts


@component
def split(source: Dataset) -> NamedTuple("Split", head=Dataset, same=Dataset, where=str):
    from pathlib import Path

    head = Dataset(uri=dsl.get_uri("parts/head.txt"), metadata={"rows": 1})
    Path(head.path).parent.mkdir()
    Path(head.path).write_text(Path(source.path).read_text()[:4])
    return (head, source, head.uri)


@dsl.pipeline
def kinds() -> list:
    made = produce().outputs
    parts = split(source=made["custom"]).outputs
    show(text=read(data=parts["same"]).output)
    show(text=read(data=dsl.importer(parts["where"], Dataset).output).output)
    wanted = ("tree", "suffixed", "custom", "moved", "remote", "named", "metrics")
    return consume(**{name: made[name] for name in wanted}).output


@dsl.component(base_image=IMAGE, embedded_artifact_path=__file__)
def embedded(own: dsl.EmbeddedInput[Dataset]) -> str:
    with open(own.path) as file:
        return file.readline()


@component
def describe(data: Input[Dataset]) -> list:
    return [data.uri, data.metadata]


@dsl.pipeline
def importing(folder: str, tag: str = "t") -> list:
    version = echo(text="v2").output
    metadata = {"tag": tag, tag: [f"{version}!", 1], "version": version}
    data = dsl.importer(f"{folder}/a.txt", Dataset, metadata=metadata)
    show(text=read(data=data.output).output)
    with dsl.ParallelFor(["b.txt"]) as name:
        uri = echo(text=f"file://{folder}/{name}").output
        show(text=read(data=dsl.importer(uri, Dataset, reimport=True).output).output)
    return describe(data=data.output).output


@component
def opens_and_names(data: Input[Dataset], own: Input[Dataset]) -> list:
    from pathlib import Path

    return [data.uri, Path(data.path).read_text(), Path(own.uri).read_text() + own.path[:0]]


@dsl.container_component
def cats_and_names(data: Input[Dataset], said: dsl.OutputPath(str)):
    return sh('echo "$1" "$(cat "$2")" > "$3"', data.uri, data.path, said)


@dsl.pipeline
def from_a_bucket():
    data = dsl.importer("s3://bucket/data.txt", Dataset).output
    describe(data=data)
    uri_of(data=data)
    opens_and_names(data=data, own=write(text="own").output)
    cats_and_names(data=data)
    read(data=data)
