"""Reads a task's `search` as a `Study`."""

import math
from collections.abc import Callable
from typing import Final, get_args

from refloat.common.model import Json
from refloat.common.problems import quote
from refloat.config.task_settings import read_bool
from refloat.documents.fields import Place, number
from refloat.plan.search import (
    POPULATION,
    Collector,
    Criterion,
    Dimension,
    EarlyStopping,
    Objective,
    Strategy,
    Study,
)
from refloat.plan.terms import ABSENT
from refloat.protocol.bundles import inner_path
from refloat_compiler.frontends.common import searches
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, choice, entries, make_place
from refloat_compiler.frontends.native.names import named_entries
from refloat_compiler.frontends.native.scope import Scope

FIELDS: Final = (
    "space", "minimize", "maximize", "goal", "algorithm", "seed", "trials", "max_failures",
    "metrics", "collect", "early_stopping",
)  # fmt: skip
_ETA: Final = number("int", 2, 100, "It is from 2 to 100.")


def read_study(place: Place, scope: Scope, context: CompileContext) -> Study:
    fields = place.fields(FIELDS, {"parallelism": "Put it beside `search`."})

    def read_optional(name: str, read: Callable[[str], Json]) -> Json:
        return scope.read_static(fields[name], read) if name in fields else None

    places = named_entries(fields.get("space"))
    if not places:
        place.problem("the search has no space", "Write space: {lr: {min: 0.001, max: 0.1}}.")
    objective = _read_objective(place, fields, scope)
    objective.goal = read_optional("goal", searches.REAL)
    strategies = dict.fromkeys((each.metric for each in objective.criteria), "latest")
    strategies |= _read_metrics(fields.get("metrics"))
    study = Study(
        space={name: _read_dimension(each, scope) for name, each in places.items()},
        objective=objective,
        seed=read_optional("seed", searches.SEED),
        trials=read_optional("trials", searches.COUNT),
        max_failures=read_optional("max_failures", searches.FAILURES),
        strategies=strategies,
        collector=_read_collector(fields.get("collect"), list(strategies)),
        early_stopping=_read_early_stopping(fields.get("early_stopping"), scope),
    )
    if "algorithm" in fields:
        _read_algorithm(fields["algorithm"], study, scope)
    endless = math.prod(each.size for each in study.space.values()) == math.inf
    endless |= study.algorithm == "pbt"
    if "trials" not in fields and endless and study.algorithm not in ("grid", "hyperband"):
        place.problem("the search would never end", "Give it a number of `trials`.")
    population = study.settings.get("population", POPULATION)
    if study.algorithm == "pbt" and study.trials and study.trials <= population:
        fields["trials"].problem(
            f"{study.trials} trials are no more than one generation of {population}, "
            "so none would go on from another",
            "Set `trials` to the population times the number of generations.",
        )
    searches.finish_study(study, fields.get("algorithm", place), places, context)
    return study


def outputs_of(search: Place) -> list[str]:
    listed = (child(search, key) for key in ("minimize", "maximize"))
    count = sum(len(each.items()) if each.is_list else 1 for each in listed if each)
    return ["best", "trials", *(["pareto"] if count > 1 else [])]


def choices(search: Place) -> Place:
    """The part of a search's space that lists choices, whose spelling has to be checked.

    Ranges are left out, because their bounds can only be numbers.
    """
    listed = {name: each for name, each in entries(search, "space").items() if not each.is_mapping}
    return make_place(child(search, "space") or search, listed)


def _read_objective(search: Place, fields: dict[str, Place], scope: Scope) -> Objective:
    """The objectives come in the order in which they are written."""
    criteria: dict[str, Criterion] = {}
    for key in (key for key in fields if key in ("minimize", "maximize")):
        for place in fields[key].one_or_more():
            if (metric := scope.read_static(place, str) or "objective") in criteria:
                place.problem(f"{quote(metric)} is an objective twice", "Name it once.")
            criteria[metric] = Criterion(metric=metric, maximize=key == "maximize")
    if not criteria:
        search.problem(
            "the search has no objective", "Write minimize: <metric> or maximize: <metric>."
        )
    first, *further = criteria.values() or [Criterion(metric="objective", maximize=False)]
    for key in fields.keys() & {"goal", "early_stopping"} if further else ():
        fields[key].problem(f"`{key}` is for a search with one objective", "Remove it.")
    return Objective(**dict(first), further=further)


def _read_dimension(place: Place, scope: Scope) -> Dimension:
    """A list of choices, or a range. Without `type`, a range of whole numbers gives ints."""
    if not place.is_mapping:
        values = scope.static_value(scope.structure(place))
        if not isinstance(values, list):
            what = (
                "this is not known at submission"
                if values is ABSENT
                else f"{quote(values)} is not a list"
            )
            place.problem(what, "Write a list of choices, or {min: …, max: …}.")
        return Dimension(
            choices=searches.distinct(values if isinstance(values, list) else [0], place)
        )
    fields = place.fields(("min", "max", "step", "log", "type", "distribution"))
    if not {"min", "max"} <= fields.keys():
        place.problem("a range needs its min and its max", "For choices, write a list.")
    spelled = {
        key: scope.read_static(fields[key], str) or "1"
        for key in ("min", "max", "step")
        if key in fields
    }
    numbers = {key: scope.read_static(fields[key], searches.REAL) for key in spelled}
    kind = scope.read_static(fields["type"], choice("int", "float")) if "type" in fields else None
    integer = (
        kind == "int" if kind else all(text.lstrip("+-").isdigit() for text in spelled.values())
    )
    shape = (
        fields["distribution"].read(choice("uniform", "normal"))
        if "distribution" in fields
        else None
    )
    dimension = Dimension(
        **{"min": 1, "max": 1, "step": 1 if integer else None}
        | {k: v for k, v in numbers.items() if v is not None},
        integer=integer,
        log=read_bool(fields.get("log"), scope.read_static),
        normal=shape == "normal",
    )
    searches.check_dimension(dimension, place)
    return dimension


def _read_metrics(place: Place | None) -> dict[str, Json]:
    if place is None or not place.is_mapping:
        return {item.text() or "": "latest" for item in (place.one_or_more() if place else [])}
    return {
        name: each.read(choice(*get_args(Strategy))) or "latest"
        for name, each in place.entries().items()
    }


def _read_collector(place: Place | None, names: list[str]) -> Collector:
    fields = (
        place.fields(("file", "tensorboard", "format", "patterns", "pod_labels")) if place else {}
    )
    collector = Collector(names=names)
    if "format" in fields:
        collector.format = fields["format"].read(choice("text", "json")) or "text"
    if "tensorboard" in fields:
        collector.format = "tensorboard"
    unused = {"tensorboard": {"file", "format", "patterns"}, "json": {"patterns"}}
    for key in fields.keys() & unused.get(collector.format, set()):
        fields[key].problem(f"{collector.format} has no use for `{key}`", "Remove it.")
    if written := fields.get("tensorboard") or fields.get("file"):
        collector.path = written.text() or "."
        if inner_path(collector.path.lstrip("/")) is None:
            written.problem("the path leads out of its folder", "Write it without `..`.")
    patterns = fields["patterns"].one_or_more() if "patterns" in fields else []
    collector.patterns = [each.read(searches.metric_pattern) or "" for each in patterns]
    labels = fields["pod_labels"].entries() if "pod_labels" in fields else {}
    collector.pod_labels = {name: each.text() or "" for name, each in labels.items()}
    return collector


def _read_early_stopping(place: Place | None, scope: Scope) -> EarlyStopping | None:
    """Read `early_stopping`, which is a rule's name, or a mapping with its settings."""
    if place is None:
        return None
    named = place.entries().get("name") if place.is_mapping else place
    is_halving = named is not None and named.read(choice("median", "halving")) == "halving"
    if named is None and "eta" in place.entries():
        place.problem(
            "`eta` is a setting of halving, and the default rule is median", "Add name: halving."
        )
        is_halving = True
    rule = EarlyStopping(eta=3, start_step=1) if is_halving else EarlyStopping()
    readers = {"start_step": searches.COUNT}
    readers |= {"eta": _ETA} if is_halving else {"min_trials": searches.COUNT}
    for name, each in place.fields(("name", *readers)).items() if place.is_mapping else ():
        if name != "name":
            setattr(rule, name, scope.read_static(each, readers[name]) or 2)
    return rule


def _read_algorithm(place: Place, study: Study, scope: Scope) -> None:
    """Read `algorithm`, which is a name, or a mapping with the name and its settings."""
    named = place.entries().get("name", place) if place.is_mapping else place
    if (text := scope.read_static(named, str)) in searches.NOT_SUPPORTED:
        named.problem(f"{text} is not supported", searches.NOT_SUPPORTED[text])
    elif text in ("halving", "asha"):
        fix = "Write early_stopping: halving, beside an algorithm such as random."
        named.problem("successive halving stops trials, and proposes none", fix)
    elif name := text and scope.read_static(named, choice(*searches.SETTINGS)):
        study.algorithm, readers = name, searches.SETTINGS[name]
        fields = place.fields(("name", *readers)) if place.is_mapping else {}
        values = {
            key: scope.read_static(each, readers[key])
            for key, each in fields.items()
            if key != "name"
        }
        study.settings = {key: value for key, value in values.items() if value is not None}
