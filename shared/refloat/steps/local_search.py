"""Runs a search outside Refloat, so that a pipeline that has one is still an ordinary function.

The tuner is not here, so the trials are drawn at random whatever the algorithm, one after another.
"""

from __future__ import annotations

import itertools
import math
import operator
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
    signs = {
        name: 1 if key == "minimize" else -1
        for key, names in study.items()
        if key in ("minimize", "maximize")
        for name in ([names] if isinstance(names, str) else names)
    }
    algorithm = study.get("algorithm")
    if (algorithm.get("name") if isinstance(algorithm, dict) else algorithm) == "pbt":
        raise ValueError("pbt needs Refloat to hand checkpoints on. Use refloat.run.")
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
        for name in signs:
            if name in outputs:
                metrics[name] = float(outputs[name])
            if name not in metrics:
                raise ValueError(f"a trial did not call refloat.report({name}=…)")
        trials.append(_Record(number=number, params=point, metrics=metrics, outputs=outputs))
    scored = [([sign * each.metrics[n] for n, sign in signs.items()], each) for each in trials]
    finite = [pair for pair in scored if all(map(math.isfinite, pair[0]))]
    result = _Record(best=min(finite, key=lambda pair: pair[0])[1], trials=trials)
    if len(signs) > 1:
        result["pareto"] = [
            trial
            for own, trial in sorted(finite, key=lambda pair: pair[0])
            if not any(other != own and all(map(operator.le, other, own)) for other, _ in finite)
        ]
    return result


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
