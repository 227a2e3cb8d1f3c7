"""Runs a search outside Refloat, so that a pipeline that has one is still an ordinary function.

The tuner is not here, so the trials are drawn at random whatever the algorithm, one after another.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable
from typing import Any

from refloat.steps.metrics import reported


class _Record(dict[str, Any]):
    """A mapping whose entries are also attributes, as they are inside a pipeline."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def search(function: Callable[..., Any], study: dict[str, Any]) -> Any:
    objective = study.get("minimize") or study["maximize"]
    trials = []
    for number, point in enumerate(_points(study)):
        metrics = _Record()
        token = reported.set(metrics)
        try:
            result = function(**point)
        finally:
            reported.reset(token)
        outputs = _Record(result if type(result) is dict else {})
        outputs.setdefault("result", result)
        if objective in outputs:
            metrics[objective] = float(outputs[objective])
        if objective not in metrics:
            raise ValueError(f"a trial did not call refloat.report({objective}=…)")
        trials.append(_Record(number=number, params=point, metrics=metrics, outputs=outputs))
    choose = min if "minimize" in study else max
    finite = [trial for trial in trials if math.isfinite(trial.metrics[objective])]
    return _Record(best=choose(finite, key=lambda trial: trial.metrics[objective]), trials=trials)


def _points(study: dict[str, Any]) -> list[_Record]:
    space, draws = study["space"], random.Random(study.get("seed", 0))
    if "trials" in study:
        rows: Any = (
            [_draw(each, draws) for each in space.values()] for _ in range(study["trials"])
        )
    else:
        rows = itertools.product(*map(_values, space.values()))
    return [_Record(zip(space, row, strict=True)) for row in rows]


def _is_whole(dimension: dict[str, Any]) -> bool:
    bounds = (dimension.get(name, 1) for name in ("min", "max", "step"))
    return (
        str(dimension["type"]) == "int"
        if "type" in dimension
        else all(type(b) is int for b in bounds)
    )


def _values(dimension: Any) -> list[Any]:
    if not isinstance(dimension, dict):
        return list(dimension)
    low, step = dimension["min"], dimension.get("step", 1)
    return [low + n * step for n in range(int((dimension["max"] - low) / step + 1e-9) + 1)]


def _draw(dimension: Any, draws: random.Random) -> Any:
    if not isinstance(dimension, dict) or "step" in dimension:
        return draws.choice(_values(dimension))
    low, high = dimension["min"], dimension["max"]
    if dimension.get("log"):
        value = math.exp(draws.uniform(math.log(low), math.log(high)))
    else:
        value = draws.uniform(low, high)
    return round(value) if _is_whole(dimension) else value
