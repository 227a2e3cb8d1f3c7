"""The definition of a hyperparameter search, and the record of its trials.

A `Study` is the definition, and is part of the plan. The tuner proposes points in its space, the
scheduler runs a `Trial` for each point, and the executor reads each attempt's metrics as the
`Collector` describes and reports them as `Measures`.
"""

import math
import operator
from collections.abc import Iterable
from decimal import Decimal
from functools import cache
from typing import Final, Literal, TypeAlias

from pydantic import Field, TypeAdapter

from refloat.common.model import Json, Model

Algorithm: TypeAlias = Literal[
    "random", "grid", "tpe", "multivariate-tpe", "cmaes", "sobol", "bayesian", "hyperband", "pbt"
]
Strategy: TypeAlias = Literal["latest", "min", "max"]
"""Which value of a metric counts, when a trial reports that metric more than once."""
TrialState: TypeAlias = Literal["running", "succeeded", "failed", "stopped", "cancelled", "skipped"]

CHECKPOINT: Final = "checkpoint"
"""With `pbt`, the output of a trial that is its last checkpoint."""
PARENTS_CHECKPOINT: Final = "$checkpoint"
"""The input that holds the URI of that output of its parent."""
POPULATION: Final = 8
"""How many trials make a generation of `pbt`, unless its settings say."""
CURVE_POINTS: Final = 1000
"""Early stopping looks at no more than this many of a trial's first reports."""
LARGEST_PAGE: Final = 256
_PAGE_SIZES: Final = (LARGEST_PAGE, 16, 1)
"""Only full pages are made, since one that grew would be a new blob with each request."""


class Dimension(Model):
    """The values that one parameter of a search can take: `choices`, or a range.

    A range with a `step` has only the values `min + n * step`.
    """

    choices: list[Json] = Field(default_factory=list)
    min: float = 0
    max: float = 0
    step: float | None = None
    integer: bool = False
    log: bool = False
    """Whether the range is sampled on a logarithmic scale."""
    normal: bool = False
    """Whether the range is sampled from a normal distribution. Its mean is the middle of the range,
    and its standard deviation is a sixth of the range.
    """

    @property
    def size(self) -> float:
        """The number of values, which is infinite for a continuous range."""
        if self.choices:
            return len(self.choices)
        if self.step is None:
            return 1 if self.min == self.max else math.inf
        # In decimal, because with floats 0.3 / 0.1 is just below 3.
        return int((Decimal(str(self.max)) - Decimal(str(self.min))) / Decimal(str(self.step))) + 1

    def at(self, index: int) -> Json:
        """Return the value with this index. The dimension must have a finite size."""
        if self.choices:
            return self.choices[index]
        value = Decimal(str(self.min)) + index * Decimal(str(self.step or 0))
        return int(value) if self.integer else float(value)


class Criterion(Model):
    """A metric, and the direction in which it gets better."""

    metric: str
    maximize: bool

    def loss(self, value: float) -> float:
        """Convert a value of the metric so that lower is always better."""
        return -value if self.maximize else value


class Objective(Criterion):
    """What a search optimises. The search ends early if a trial reaches `goal`."""

    goal: float | None = None
    further: list[Criterion] = Field(default_factory=list)
    """The other objectives of a search that has several. They break the ties of the first."""

    @property
    def criteria(self) -> list[Criterion]:
        return [self, *self.further]

    def losses(self, trial: "Trial") -> list[float] | None:
        """The trial's loss by each objective, or None if it lacks one."""
        try:
            return [each.loss(trial.metrics[each.metric]) for each in self.criteria]
        except KeyError:
            return None

    def pareto_front(self, trials: Iterable["Trial"]) -> list["Trial"]:
        """The succeeded trials that no other beats in one objective without losing in another."""
        scored = ((self.losses(each), each) for each in trials if each.state == "succeeded")
        ranked = sorted(((losses, t.number), t) for losses, t in scored if losses)
        front: list[tuple[list[float], Trial]] = []
        for (losses, _), trial in ranked:
            # With two objectives, the last on the front has the best second one so far.
            rivals = (other for other, _ in (front if len(losses) > 2 else front[-1:]))
            if not any(
                other != losses and all(map(operator.le, other, losses)) for other in rivals
            ):
                front.append((losses, trial))
        return [trial for _, trial in front]


class Collector(Model):
    """Where the executor finds an attempt's metrics, and the format that they are written in."""

    names: list[str]
    """The metrics to collect. The first one is the objective."""
    format: Literal["text", "json", "tensorboard"] = "text"
    path: str | None = None
    """The file or folder to read. None means the log. A relative path is in the outputs folder."""
    patterns: list[str] = Field(default_factory=list)
    """Regular expressions that find the metrics in text, in place of `name=<number>`."""
    pod_labels: dict[str, str] = Field(default_factory=dict)
    """Of a resource's pods, only those with these labels are read."""
    live: bool = False
    """Whether metrics are reported while the attempt runs, which early stopping needs."""
    required: bool = False
    """Whether an attempt fails if it does not report the objective."""
    only_reports: bool = False
    """Whether only what `refloat.report` has printed counts."""

    def for_step(self) -> "Collector":
        """A training loop prints many numbers, and a Python step has a way to say which count."""
        is_default = self.format == "text" and not (self.path or self.patterns)
        return self.model_copy(update={"only_reports": is_default})

    def describe(self, name: str) -> str:
        """Say what is looked for and where, for the message about a missing metric."""
        if self.only_reports:
            return f"a call of refloat.report({name}=…)"
        place = self.path or "the log"
        looked_for = {"text": f"{name}=<number>", "json": f'lines such as {{"{name}": <number>}}'}
        what = " or ".join(self.patterns) or looked_for.get(self.format, f"the scalar {name}")
        labels = ",".join(f"{key}={value}" for key, value in self.pod_labels.items())
        return f"{what} in {place}" + (f" of pods labelled {labels}" if labels else "")


class Measures(Model):
    """The metrics that one attempt reported."""

    metrics: dict[str, dict[Strategy, float]] = Field(default_factory=dict)
    """By the name of a metric, its value under each strategy."""
    curve: list[float | None] = Field(default_factory=list)
    """The objective's first values, in order, with None for one that is NaN or infinite.

    It is filled only if the collector is `live`.
    """
    has_diverged: bool = False
    """Whether the objective's last report was NaN or infinite."""
    last_lines: str = ""
    """The end of the text that was read, to show to the user if the objective was not found."""
    has_gap: bool = False
    """Whether some text could not be read, so an absent value may have been reported."""


class EarlyStopping(Model):
    """How to stop trials that do worse than others: by the median rule, unless it has an `eta`."""

    eta: int | None = None
    """Successive halving lets one in this many go on, whenever their reports grow this much."""
    min_trials: int = 3
    """No trial is stopped until there are this many others to compare it with."""
    start_step: int = 4
    """No trial is stopped until it has made this many reports."""
    fixed_mean: bool = False
    """Whether to use Katib's variant. It takes the mean and not the median, over only the first
    `start_step` reports of the trials that had ended before this one began.
    """


class Study(Model):
    """The definition of a search: its space, its objective, its algorithm, and when it ends."""

    space: dict[str, Dimension]
    objective: Objective
    algorithm: Algorithm = "tpe"
    settings: dict[str, Json] = Field(default_factory=dict)
    """The algorithm's own settings."""
    seed: int | None = None
    trials: int | None = None
    """The largest number of trials to run."""
    max_failures: int | None = None
    """The search fails when more trials than this have failed."""
    strategies: dict[str, Strategy]
    """By the name of a metric, which of its reported values counts."""
    collector: Collector
    early_stopping: EarlyStopping | None = None

    @property
    def is_blind(self) -> bool:
        """Whether its points do not depend on the trials' results, and so can be made ahead."""
        return self.algorithm in ("random", "grid", "sobol")

    def samples(self) -> list[dict[str, Json]]:
        """Return a few points of the space, with which a trial is checked before the search runs.

        The first point has each range's minimum and each first choice. The others have each range's
        maximum, and go through the remaining choices.
        """
        rounds = min(max([2, *(len(each.choices) for each in self.space.values())]), 20)

        def value(each: Dimension, index: int) -> Json:
            if each.choices:
                return each.choices[min(index, len(each.choices) - 1)]
            if each.step:
                return each.at(0 if index == 0 else int(each.size) - 1)
            return each.min if index == 0 else each.max

        return [{name: value(each, n) for name, each in self.space.items()} for n in range(rounds)]


class Trial(Model):
    """One point of a search's space, with its state and the metrics that it reached."""

    number: int
    params: dict[str, Json]
    state: TrialState = "running"
    metrics: dict[str, float] = Field(default_factory=dict)
    parent: int | None = None
    """With `pbt`, the number of the trial from whose checkpoint it goes on."""


def in_pages(trials: list[Trial]) -> list[str]:
    """Return the trials as a few texts, which `from_page` reads.

    A search sends all its trials with each request. Most of the texts are then the same as in the
    last one, so the bus stores the large ones only once, and the tuner need not read them again.
    """
    pages, start = [], 0
    for size in _PAGE_SIZES:
        while start + size <= len(trials):
            pages.append(_page_adapter().dump_json(trials[start : start + size]).decode())
            start += size
    return pages


def from_page(page: str) -> list[Trial]:
    return _page_adapter().validate_json(page)


@cache
def _page_adapter() -> TypeAdapter[list[Trial]]:
    return TypeAdapter(list[Trial])
