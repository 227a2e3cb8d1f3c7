from kfp import dsl


@dsl.container_component
def shell(script: str, word: str = ""):
    return dsl.ContainerSpec(image="python:3.11", command=["sh", "-c", script, word])


@dsl.pipeline
def needs_file(path: str):
    shell(script='test -e "$0"', word=path).after(shell(script="true"))


@dsl.pipeline
def sleeps():
    shell(script="sleep 600")
