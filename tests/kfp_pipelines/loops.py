"""ParallelFor and Collected."""

from typing import NamedTuple, Optional

from kfp import dsl

from tests.kfp_pipelines.common import component, echo, join, read, shell, show, times, write


@component
def plan() -> list:
    return [
        {"label": "a", "size": 9, "on": True, "parts": [{"id": 1}, {"id": 2}]},
        {"label": "c", "size": 1, "on": True, "parts": '[{"id": "json text"}]'},
        {"label": "b", "size": 10, "on": False, "parts": []},
    ]


@dsl.pipeline
def sources(words: list[str] = ["x", "y"], nothing: Optional[list] = None):  # noqa: B006
    with dsl.ParallelFor([{"a": 2, "b": "two"}, {"a": 3, "b": "three"}]) as row:
        show(text=f"literal {times(a=row.a, b=row.a).output}")
        show(text=f"{row.b}")
    with dsl.ParallelFor(words) as word:
        last = show(text=f"parameter {word}")
    show(text="after the loop").after(last)
    with dsl.ParallelFor(nothing) as never:
        show(text=never)
    with dsl.ParallelFor(plan().output) as job:
        with dsl.If(job.size > 9):
            show(text=job.label)
        with dsl.If(job.on == True), dsl.ParallelFor(job.parts) as part:  # noqa: E712
            show(text=part.id)
            show(text=part)


@dsl.pipeline
def fields_in_text():
    with dsl.ParallelFor([{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]) as row:
        show(text=f"{row.a}-{row.b}")
        with dsl.ParallelFor(["i"]) as inner:
            show(text=f"{row.b}{inner}")


@component
def total(numbers: list[int]) -> int:
    return sum(numbers)


@dsl.pipeline
def doubled(numbers: list[int]) -> list[int]:
    with dsl.ParallelFor(numbers) as n:
        task = times(a=n, b=2)
    return dsl.Collected(task.output)


class Gathered(NamedTuple):
    table: list[list[int]]
    sums: list[int]
    large: list[int]
    either: list[str]
    none: list[int]
    twice: list[int]
    skipped: int


@dsl.pipeline
def collected(rows: list[int] = [3, 1, 2], empty: list[int] = [], on: bool = False) -> Gathered:  # noqa: B006
    with dsl.ParallelFor(rows) as row:
        with dsl.ParallelFor([1, 10]) as column:
            cell = times(a=row, b=column)
        summed = total(numbers=dsl.Collected(cell.output))
    with dsl.ParallelFor(rows) as a, dsl.ParallelFor([1, 10]) as b:
        product = times(a=a, b=b)
    with dsl.ParallelFor(rows) as n, dsl.If(n > 1):
        large = times(a=n, b=1)
    with dsl.ParallelFor(rows) as n:
        with dsl.If(n == 1):
            one = echo(text="one")
        with dsl.Else():
            many = echo(text="many")
        either = echo(text=dsl.OneOf(one.output, many.output))
    with dsl.ParallelFor(rows) as n, dsl.If(on == True):  # noqa: E712
        never = times(a=n, b=1)
    return Gathered(
        dsl.Collected(product.output),
        dsl.Collected(summed.output),
        dsl.Collected(large.output),
        dsl.Collected(either.output),
        doubled(numbers=empty).output,
        doubled(numbers=doubled(numbers=rows).output).output,
        total(numbers=dsl.Collected(never.output)).output,
    )


@dsl.pipeline
def shards(names: list[str]) -> list[dsl.Dataset]:
    with dsl.ParallelFor(names) as name, dsl.ParallelFor([1, 2]) as n, dsl.If(name != "skip"):
        task = write(text=f"{name}{n}")
    return dsl.Collected(task.output)


class Joined(NamedTuple):
    whole: str
    each: list[str]
    none: str


@dsl.pipeline
def over_artifacts() -> Joined:
    made = shards(names=["b", "skip"])
    with dsl.ParallelFor(made.output) as shard:
        each = read(data=shard)
    none = join(parts=shards(names=[]).output)
    return Joined(join(parts=made.output).output, dsl.Collected(each.output), none.output)


@dsl.pipeline
def one_at_a_time() -> list[str]:
    with dsl.ParallelFor([1, 2, 3], parallelism=1) as n:
        task = shell(
            script=f'echo {n} >> "$SCRATCH/ran"; [ {n} != 2 -o -e "$SCRATCH/fixed" ]; printf {n}'
        )
    return dsl.Collected(task.output)
