"""What a search looks through, how, and what it learns of each trial."""

import math
from decimal import Decimal
from typing import Final, Literal, TypeAlias

from pydantic import Field

from refloat.common.model import Json, Model

Algorithm: TypeAlias = Literal[
    "random", "grid", "tpe", "multivariate-tpe", "cmaes", "sobol", "bayesian", "hyperband"
]
Strategy: TypeAlias = Literal["latest", "min", "max"]
TrialState: TypeAlias = Literal["running", "succeeded", "failed", "stopped", "cancelled", "skipped"]

CURVE_POINTS: Final = 1000
"""How many of a trial's first reports early stopping looks at."""


class Dimension(Model):
    """Choices, or a range. A range with a `step` has only the values `min + n * step`."""

    choices: list[Json] = Field(default_factory=list)
    min: float = 0
    max: float = 0
    step: float | None = None
    integer: bool = False
    log: bool = False
    normal: bool = False
    """Centred on the middle, with a sixth of the range as its deviation."""

    @property
    def size(self) -> float:
        if self.choices:
            return len(self.choices)
        if self.step is None:
            return 1 if self.min == self.max else math.inf
        # In decimal, because with floats 0.3 / 0.1 is just below 3.
        return int((Decimal(str(self.max)) - Decimal(str(self.min))) / Decimal(str(self.step))) + 1

    def at(self, index: int) -> Json:
        """One value of a dimension that has only so many."""
        if self.choices:
            return self.choices[index]
        value = Decimal(str(self.min)) + index * Decimal(str(self.step or 0))
        return int(value) if self.integer else float(value)


class Objective(Model):
    metric: str
    maximize: bool
    goal: float | None = None

    def loss(self, value: float) -> float:
        """Lower is better."""
        return -value if self.maximize else value


class Collector(Model):
    """Where an attempt's metrics are, and how they are written."""

    names: list[str]
    """The objective comes first."""
    format: Literal["text", "json", "tensorboard"] = "text"
    path: str | None = None
    """None is the log. A relative one is in the outputs folder."""
    patterns: list[str] = Field(default_factory=list)
    pod_labels: dict[str, str] = Field(default_factory=dict)
    live: bool = False
    required: bool = False

    def describe(self) -> str:
        name = self.names[0]
        place = self.path or "the log"
        looked_for = {"text": f"{name}=<number>", "json": f'lines such as {{"{name}": <number>}}'}
        what = " or ".join(self.patterns) or looked_for.get(self.format, f"the scalar {name}")
        labels = ",".join(f"{key}={value}" for key, value in self.pod_labels.items())
        return f"{what} in {place}" + (f" of pods labelled {labels}" if labels else "")


class Measures(Model):
    """What one attempt reported."""

    metrics: dict[str, dict[Strategy, float]] = Field(default_factory=dict)
    curve: list[float] = Field(default_factory=list)
    last_lines: str = ""
    """If the objective was not among them."""


class EarlyStopping(Model):
    min_trials: int = 3
    start_step: int = 4
    fixed_mean: bool = False
    """Katib's rule: the bar is the mean of the first reports of the trials that ended earlier."""


class Study(Model):
    space: dict[str, Dimension]
    objective: Objective
    algorithm: Algorithm = "tpe"
    settings: dict[str, Json] = Field(default_factory=dict)
    seed: int | None = None
    trials: int | None = None
    max_failures: int | None = None
    strategies: dict[str, Strategy]
    """For each metric, which of its reports counts."""
    collector: Collector
    early_stopping: EarlyStopping | None = None

    def samples(self) -> list[dict[str, Json]]:
        """A few points to check a trial with: the lowest, and then the other ends and choices."""
        rounds = min(max([2, *(len(each.choices) for each in self.space.values())]), 20)

        def value(each: Dimension, index: int) -> Json:
            if each.choices:
                return each.choices[min(index, len(each.choices) - 1)]
            if each.step:
                return each.at(0 if index == 0 else int(each.size) - 1)
            return each.min if index == 0 else each.max

        return [{name: value(each, n) for name, each in self.space.items()} for n in range(rounds)]


class Trial(Model):
    """One point of a search, and what came of it."""

    number: int
    params: dict[str, Json]
    state: TrialState = "running"
    metrics: dict[str, float] = Field(default_factory=dict)
