"""The converters and checks for a search, which the native and the Katib front end share."""

import importlib.util
import math
from collections.abc import Callable, Mapping
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.regex import compile_pattern
from refloat.config.task_settings import CHECKPOINT_EVERY
from refloat.documents.fields import Place, number
from refloat.plan.model import NodeSpec, Task
from refloat.plan.search import CHECKPOINT, Dimension, Study
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import choice

COUNT: Final = number("int", 1, 1_000_000, "It is from 1 to 1000000.")
FAILURES: Final = number("int", 0, 1_000_000, "It is 0 or more.")
SEED: Final = number("int", 0, 2**63, "It is 0 or more.")
REAL: Final = number("float", -math.inf, math.inf, "")
_TPE: Final[dict[str, Callable[[str], Json]]] = {
    "initial": FAILURES,
    "candidates": number("int", 1, 10_000, "It is from 1 to 10000."),
    "gamma": number("float", 1e-6, 1, "It is the share of trials that count as good: up to 1."),
    "prior_weight": number("float", 1e-9, 1e9, "It is above 0."),
}
SETTINGS: Final[dict[str, dict[str, Callable[[str], Json]]]] = {
    "random": {},
    "grid": {},
    "tpe": _TPE,
    "multivariate-tpe": _TPE,
    "cmaes": {
        "sigma": number("float", 1e-9, 1, "It is a share of each range: up to 1."),
        "restart": choice("none", "ipop", "bipop"),
    },
    "sobol": {},
    "bayesian": {"initial": FAILURES, "acquisition": choice("ei", "pi", "lcb")},
    "hyperband": {
        "budget": str,
        "max_budget": number("float", 1, 1e9, "It is 1 or more."),
        "eta": number("float", 1.5, 100, "It is 2 or more."),
    },
    "pbt": {
        "population": number("int", 2, 10_000, "It is from 2 to 10000."),
        "truncation": number("float", 1e-6, 0.5, "It is the share that is replaced: up to 0.5."),
        "resample": number("float", 0, 1, "It is a probability: from 0 to 1."),
    },
}
"""For each algorithm, its settings and the converter for each."""
NOT_SUPPORTED: Final = dict.fromkeys(("enas", "darts"), "Use tpe, hyperband or pbt.")
_PACKAGES: Final = {"cmaes": "cmaes", "sobol": "scipy", "bayesian": "sklearn"}
"""The optional package that the tuner imports for an algorithm."""


def metric_pattern(pattern: str) -> str:
    """A converter for a regular expression that captures a metric's name and its value."""
    if compile_pattern(pattern).groups < 2:
        raise Invalid(
            f"{quote(pattern)} needs two groups", "The first is the name, the second the value."
        )
    return pattern


def check_dimension(dimension: Dimension, place: Place) -> None:
    """Report a range that is not valid."""
    if dimension.min > dimension.max:
        place.problem(f"min {dimension.min:g} is above max {dimension.max:g}", "Swap them.")
    elif dimension.log and dimension.min <= 0:
        place.problem("a log scale needs a min above 0", "Raise min.")
    elif dimension.step is not None and dimension.step <= 0:
        place.problem("the step is not above 0", "Raise it, or leave it out.")
    elif dimension.integer and any(
        value % 1 for value in (dimension.min, dimension.max, dimension.step or 1)
    ):
        place.problem(
            "an int's min, max and step are whole numbers", "Round them, or make it a float."
        )
    else:
        return
    # A valid range takes its place, so that the checks of the whole study can still run.
    dimension.min = dimension.max = dimension.step = 1


def distinct(choices: list[Json], place: Place) -> list[Json]:
    """The choices without repeats. They are compared by `repr`, so 1, 1.0 and true all stay."""
    if not choices:
        place.problem("there is nothing to choose from", "List at least one value.")
    return list({repr(each): each for each in choices}.values())


def finish_study(
    study: Study, algorithm: Place, places: Mapping[str, Place], context: CompileContext
) -> None:
    """Apply the run's number of trials, and check the study as a whole.

    `places` says where each dimension was written.
    """
    context.searches += 1
    study.trials = context.environment.trials or study.trials
    study.collector.live = study.early_stopping is not None
    package = _PACKAGES.get(study.algorithm)
    if package and importlib.util.find_spec(package) is None:
        algorithm.problem(f"{study.algorithm} needs {package}", "pip install 'refloat[search]'")
    if study.algorithm == "grid":
        for name in (name for name, each in study.space.items() if each.size == math.inf):
            places[name].problem("a grid cannot cover a range without a step", "Give it a step.")
    if study.algorithm == "cmaes" and len(study.space) < 2:
        algorithm.problem("cmaes needs two parameters or more", "For one, use tpe or bayesian.")
    if study.algorithm == "hyperband":
        _check_hyperband(study, algorithm)
    if study.objective.further and not (study.is_blind or "tpe" in study.algorithm):
        fix = "Use tpe, multivariate-tpe, random, sobol or grid."
        algorithm.problem(f"{study.algorithm} takes only one objective", fix)
    if study.early_stopping and study.algorithm == "pbt":
        fix = "Remove it: pbt replaces the worst trials itself."
        algorithm.problem("pbt cannot have early stopping", fix)
    if study.early_stopping and study.collector.format == "tensorboard":
        algorithm.problem(
            "early stopping cannot follow event files", "Print the objective instead."
        )


def hand_on_checkpoints(trial: NodeSpec, place: Place, path: str | None = None) -> None:
    """Make a trial fit for `pbt`. With `path`, it also finds its checkpoint there."""
    if not isinstance(task := trial.body, Task) or task.workload:
        fix = "Train in one task, and put the others before or after the search."
        place.problem("with pbt a trial is one task, whose checkpoint its children get", fix)
    elif CHECKPOINT in task.outputs:
        place.problem(f"with pbt the output {CHECKPOINT} is Refloat's", "Rename the task's own.")
    else:
        task.hands_on, task.checkpoint_path = True, path
        task.checkpoint_every = task.checkpoint_every or CHECKPOINT_EVERY


def _check_hyperband(study: Study, algorithm: Place) -> None:
    name, max_budget = study.settings.get("budget"), study.settings.get("max_budget")
    if name is None or max_budget is None:
        algorithm.problem(
            "hyperband needs its budget", "Name the parameter, and give its largest value."
        )
    elif name not in study.space:
        if (hint := suggest(name, study.space, "")).startswith("Did"):
            algorithm.problem(f"there is no parameter {quote(name)}", hint)
        # The budget need not be listed in the space.
        study.space[name] = Dimension(min=1, max=max_budget, step=1, integer=max_budget % 1 == 0)
    elif study.space[name].choices:
        algorithm.problem(f"the budget {name} is not a range", "Give it a min and a max.")
    elif study.space[name].min > max_budget:
        algorithm.problem(
            f"the range of {name} starts above the largest budget, {max_budget:g}",
            "Lower its min, or leave it out of the space.",
        )
