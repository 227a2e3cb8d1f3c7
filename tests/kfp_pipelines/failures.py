"""Exit handlers, ignore_upstream_failure and set_retry."""

from typing import Optional

from kfp import dsl
from kfp.dsl import Dataset, Input, Output, OutputPath, PipelineTaskFinalStatus

from tests.kfp_pipelines.common import component, sh, shell, show


@component
def status_of(status: PipelineTaskFinalStatus, note: str = "") -> dict:
    return {**vars(status), "note": note}


@dsl.pipeline(name="guarded")
def guarded(script: str, note: str = "n"):
    with dsl.ExitHandler(status_of(note=f"{note}!"), name="Shown only"):
        show(text=shell(script=script).output)


@dsl.pipeline
def tidy(note: str):
    show(text=f"{show(text=note).output} again")


@dsl.pipeline
def handlers():
    with dsl.ExitHandler(tidy(note="tidied")), dsl.ParallelFor([0, 1]) as code:
        shell(script=f"exit {code}")
    with dsl.ExitHandler(show(text="second handler")):
        guarded(script="printf inside")


@dsl.container_component
def broken(said: OutputPath(str), data: Output[Dataset]):
    return sh('echo half > "$1"; echo half > "$2"; exit 3', said, data.path)


@component
def salvage(text: str = "lost", other: str = "lost", data: Optional[Input[Dataset]] = None) -> str:
    return repr([text, other, data])


@dsl.pipeline
def ignoring():
    bad, good = broken(), shell(script="printf kept")
    saved = salvage(text=bad.outputs["said"], other=good.output, data=bad.outputs["data"])
    show(text=saved.ignore_upstream_failure().output)
    blocked = show(text="blocked").after(bad)
    show(text=blocked.output).ignore_upstream_failure()
    status_of(note="").after(bad).ignore_upstream_failure()


THIRD_TIME = '[ "$KFP_RETRY_INDEX" = 2 ]; printf lucky'


@dsl.pipeline
def flaky() -> str:
    shell(script="true")
    return shell(script=THIRD_TIME).output


@dsl.pipeline
def retries():
    shell(script=THIRD_TIME).set_retry(2, backoff_duration="0s")
    shell(script=THIRD_TIME).set_retry(1, policy="OnFailure")
    shell(script=THIRD_TIME).set_retry(5, policy="OnError")
    shell(script=THIRD_TIME).set_retry(-1)
    show(text=flaky().set_retry(2).output)


@component
def state_of(status: dict) -> str:
    return status["state"]


@dsl.pipeline
def farewell(status: PipelineTaskFinalStatus):
    with dsl.If(state_of(status=status).output == "FAILED"):
        show(text="alarm")


@component
def is_complete(status: PipelineTaskFinalStatus) -> bool:
    return status.state == "COMPLETE"


@dsl.pipeline
def completing():
    with dsl.ExitHandler(is_complete()):
        show()


@dsl.pipeline
def alarming():
    with dsl.ExitHandler(farewell()):
        shell(script="false")
