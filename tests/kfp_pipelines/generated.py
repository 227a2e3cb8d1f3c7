"""Random nests of groups, each with what it must show. The SDK threads values through them unevenly."""

import random
from dataclasses import dataclass
from typing import Any

from kfp import dsl

from tests.kfp_pipelines.common import echo, sh, show

ROWS = [{"a": "p", "b": [{"a": "q"}]}, {"a": "r", "b": [{"a": "s"}]}]


@dsl.container_component
def table(given: list, rows: dsl.OutputPath(list)):
    return sh('printf %s "$1" > "$2"', given, rows)


@dataclass
class Value:
    channel: Any
    of: Any
    """A function from the items of the loops around it to its value."""


def block(rng, depth, texts, lists, turns):
    """Add tasks to the open group, which runs once for each of `turns`. Gives what they show."""
    one, two = rng.choice(texts[-2:]), rng.choice(texts)
    if rng.random() < 0.3:
        show(text=one.channel)
        expected = [one.of(turn) for turn in turns]
    else:
        made = echo(text=f"{one.channel}{two.channel}")
        show(text=made.output)
        expected = [one.of(turn) + two.of(turn) for turn in turns]
        texts = [Value(made.output, lambda turn: one.of(turn) + two.of(turn)), *texts]
    if depth == 0:
        return expected
    kind = rng.choice(["loop", "loop", "loop", "if", "if", "call"])
    if kind == "if":
        with dsl.If(one.channel != "r"):
            chosen = [turn for turn in turns if one.of(turn) != "r"]
            expected += block(rng, depth - 1, texts, lists, chosen)
        with dsl.Else():
            chosen = [turn for turn in turns if one.of(turn) == "r"]
            return expected + block(rng, 0, texts, lists, chosen)
    if kind == "call":
        inner, inside = nest(rng, depth - 1, one.of, turns)
        inner(word=one.channel)
        return expected + inside
    source = rng.choice(lists)
    channel = table(given=source.channel).output if rng.random() < 0.3 else source.channel
    with dsl.ParallelFor(channel) as row:
        turns = [turn | {depth: item} for turn in turns for item in source.of(turn)]
        texts = [*texts, Value(row.a, lambda turn: turn[depth]["a"])]
        if source.of(dict.fromkeys(range(9), ROWS[0])) == ROWS and channel is not ROWS:
            lists = [*lists, Value(row.b, lambda turn: turn[depth]["b"])]
        return expected + block(rng, depth - 1, texts, lists, turns)


def nest(rng, depth, word_of, turns):
    expected = []

    def generated(word: str = "w", rows: list = ROWS):
        texts = [Value(word, word_of)]
        lists = [Value(rows, lambda _: ROWS), Value(ROWS, lambda _: ROWS)]
        if rng.random() < 0.3:
            with dsl.ExitHandler(echo(text=word)):
                expected.extend(block(rng, depth, texts, lists, turns))
        else:
            expected.extend(block(rng, depth, texts, lists, turns))

    generated.__name__ = f"nest_{depth}"
    return apart(lambda: dsl.pipeline(generated)), expected


def apart(build):
    """The SDK builds one pipeline at a time, so the one that is open is set aside."""
    context = dsl.pipeline_context.Pipeline
    outer, context._default_pipeline = context._default_pipeline, None
    try:
        return build()
    finally:
        context._default_pipeline = outer


def generate(seed):
    return nest(random.Random(seed), 3, lambda _: "w", [{}])
