"""Pipelines as components, and values that may be missing."""

from typing import NamedTuple, Optional

from kfp import dsl
from kfp.dsl import Dataset, Input

from tests.kfp_pipelines.common import component, show, write
from tests.kfp_pipelines.models import Settings


@component
def report(
    label: str,
    n: Optional[int] = 7,
    on: bool = True,
    text: str = "leaf",
    rate: float = 0.5,
    data: Optional[Input[Dataset]] = None,
) -> str:
    from pathlib import Path

    return repr([label, n, on, text, rate, data and Path(data.path).read_text()])


@dsl.pipeline
def inner(
    label: str,
    n: Optional[int] = None,
    on: bool = True,
    text: str = "inner",
    rate: float = 2,
    data: Optional[Input[Dataset]] = None,
) -> str:
    return report(label=label, n=n, on=on, text=text, rate=rate, data=data).output


@dsl.pipeline
def middle(label: str, text: Optional[str] = None) -> str:
    return inner(label=f"{label}!", text=text).output


@dsl.pipeline
def defaults():
    data = write(text="data").output
    show(text=inner(label="falsy", n=0, on=False, text="", rate=0.0, data=data).output)
    show(text=middle(label="deep").output)
    show(text=middle(label="given", text="outer").output)


@component
def kinds(values: list, table: dict, text: str) -> str:
    return repr([values, sorted(table.items()), text])


LOOKALIKES = ["089", "0o17", "1e3", "-.5", "1_0", "0x1F", "no", "null", "~", "", "1:30", "1.", " é\n"]  # fmt: skip


class Spelled(NamedTuple):
    constants: str
    mixed: str


@dsl.pipeline
def spellings(n: int = 2, rate: float = 1e-7, on: bool = True, zip_code: str = "089") -> Spelled:
    constants = kinds(values=LOOKALIKES, table={"n": 1e21, "m": -3}, text=zip_code)
    mixed = kinds(
        values=[f"n={n}", {"deep": [f"{zip_code}"]}, 4],
        table={"k": f"{on}"},
        text=f"{n} {rate} {on} {{braces}} {{{{$.unknown}}}}",
    )
    return Spelled(constants.output, mixed.output)


@component
def deepen(settings: Optional[Settings] = None) -> Optional[Settings]:
    if settings is None or settings.depth < 0:
        return None
    return Settings(depth=settings.depth + 1, tags=[*settings.tags, type(settings).__name__])


@dsl.pipeline
def models(settings: Settings) -> Settings:
    return deepen(settings=deepen(settings=settings).output).output
