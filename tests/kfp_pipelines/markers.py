"""Values that the SDK leaves as markers, and Argo's variables."""

from kfp import dsl, kubernetes

from tests.kfp_pipelines.common import echo, shell, show


def says(value):
    return shell(script='printf %s "$WORDS"').set_env_variable("WORDS", value)


@dsl.pipeline
def inner(name: str):
    with dsl.If(name != ""):
        says(f"inner {name}")


@dsl.pipeline
def variables(name: str = "n", rows: list = [{"a": 1}], count: int = 2):  # noqa: B006
    made = echo(text="made").output
    says(f"{name} {made}")
    with dsl.ParallelFor([7, 8]) as number, dsl.ParallelFor(rows) as row:
        says(f"{number} {row.a} {made} {count}")
    inner(name=made)


@dsl.pipeline(name="argo")
def argo(folder: str = "{{workflow.namespace}}"):
    show(text="{{workflow.uid}} {{ workflow.name }} {{item}}")
    show(text=folder)
    says("{{workflow.uid}}")
    echo(text=dsl.PIPELINE_JOB_ID_PLACEHOLDER)


@dsl.pipeline
def out_of_reach(name: str = "n"):
    with dsl.If(name != ""):
        made = echo(text=name).output
    says(f"{made}")


@dsl.pipeline
def keyed(name: str = "n"):
    show(text=name).set_caching_options(True, cache_key=f"{name}").set_display_name(f"{name}")


@dsl.pipeline
def selected(name: str = "n"):
    task = kubernetes.add_pod_label(show(), "label", f"{name}")
    kubernetes.add_node_selector(task, "disk", f"{name}")
