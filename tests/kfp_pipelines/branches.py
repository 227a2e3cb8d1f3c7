"""If, Elif, Else and OneOf."""

from typing import NamedTuple, Optional

from kfp import dsl

from tests.kfp_pipelines.common import echo, read, show, times, write


class Chosen(NamedTuple):
    word: str
    data: dsl.Dataset


@dsl.pipeline
def choose(n: int) -> Chosen:
    square = times(a=n, b=n).output
    with dsl.If(square < 4):
        small, small_data = echo(text="small"), write(text="s")
    with dsl.Elif(square < 50.5):
        medium, medium_data = echo(text="medium"), write(text="m")
    with dsl.Else():
        large, large_data = echo(text=f"large {square}"), write(text="l")
    word = dsl.OneOf(small.output, medium.output, large.output)
    data = dsl.OneOf(small_data.output, medium_data.output, large_data.output)
    with dsl.If(word != "small"):
        show(text=read(data=data).output)
    return Chosen(word, data)


@dsl.pipeline
def skips(n: int):
    with dsl.If(n == 1):
        show(text="not run")


@dsl.pipeline
def comparisons(
    n: int = 0,
    rate: float = 1e-7,
    on: bool = False,
    text: str = 'it\'s "a" && b\\',
    empty: str = "",
    nothing: Optional[str] = None,
):
    cases = {
        "int": n == 0,
        "negative": n > -1,
        "int and float": n < rate,
        "float": rate <= 1e-7,
        "bool": on == False,  # noqa: E712
        "quotes": text == 'it\'s "a" && b\\',
        "operators": empty != "a == b) && (é",
        "empty": empty == "",
        "texts": text > empty,
        "none": nothing != "x",
        "not int": n >= 1,
        "not float": rate > 0.5,
        "not bool": on == True,  # noqa: E712
        "not none": nothing == "",
    }
    for label, condition in cases.items():
        with dsl.If(condition):
            show(text=label)
    with dsl.Condition(n == 0, name="outer"):
        with dsl.If(on == True):  # noqa: E712
            show(text="not nested")
        with dsl.Else():
            show(text="nested else")
    show(text="after a skip").after(skips(n=n))


@dsl.pipeline
def mistyped(n: int = 1):
    with dsl.If(n == "one"):
        show()
