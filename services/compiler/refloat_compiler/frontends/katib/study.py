"""Reads an Experiment's parameters, objective, algorithm and metrics collector as a `Study`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Final, get_args

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote, suggest
from refloat.documents.fields import Place, Problems, number
from refloat.plan.search import Collector, Dimension, EarlyStopping, Objective, Strategy, Study
from refloat.protocol.bundles import inner_path
from refloat_compiler.frontends.common import searches
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, choice, entries, items, make_place, text

_ALGORITHMS: Final = {
    name.replace("bayesian", "bayesianoptimization"): name for name in searches.SETTINGS
}
"""Refloat's name for each of Katib's algorithms."""
_SETTINGS: Final = {
    "n_startup_trials": "initial", "n_initial_points": "initial", "n_ei_candidates": "candidates",
    "restart_strategy": "restart", "acq_func": "acquisition", "resource_name": "budget",
    "r_l": "max_budget", "n_population": "population", "truncation_threshold": "truncation",
    "resample_probability": "resample",
}  # fmt: skip
"""Refloat's name for each algorithm setting that Katib names differently."""
_FIXED_IN_BAYESIAN: Final = {
    "base_estimator": choice("GP"),
    "acq_optimizer": choice("auto", "sampling", "lbfgs"),
}
"""Settings that are validated and have no effect. The model is always a Gaussian process, and every
optimiser looks for the same maximum of the acquisition function."""
_DEFAULT_PATHS: Final = {
    "File": "/var/log/katib/metrics.log",
    "TensorFlowEvent": "/var/log/katib/tfevent/",
}
TRIAL_DIR: Final = "suggestion_trial_dir"
_SIGMA: Final = number("float", 1e-12, 1e12, "It is above 0.")
_DISTRIBUTIONS: Final = choice("uniform", "logUniform", "normal", "logNormal", "unknown")


def read_study(spec: Place, fields: dict[str, Place], context: CompileContext) -> Study:
    def read(name: str, convert: Callable[[str], Json]) -> Json:
        return fields[name].read(convert) if name in fields else None

    places: dict[str, Place] = {}
    for place in items(fields.get("parameters")):
        if (name := text(place, "name")) in places or not name:
            place.problem(f"a parameter needs a name of its own, not {quote(name)}", "Rename it.")
        places[name] = place
    if not places and "nasConfig" not in spec.entries():
        spec.problem("the experiment has no parameters", "List them under `parameters`.")
    objective, strategies = _read_objective(_required(spec, "objective"))
    failures = read("maxFailedTrialCount", searches.FAILURES)
    # Katib fails a search on reaching its limit, and a study counts the failures that it tolerates.
    tolerated = None if failures is None else max(failures, 1) - 1
    study = Study(
        space={name: _read_dimension(place) for name, place in places.items()},
        objective=objective,
        trials=read("maxTrialCount", searches.COUNT),
        max_failures=tolerated,
        strategies=strategies,
        collector=_read_collector(fields.get("metricsCollectorSpec"), list(strategies)),
        early_stopping=_read_early_stopping(fields.get("earlyStopping")),
    )
    algorithm = _required(spec, "algorithm")
    _read_algorithm(algorithm, study)
    _fit_space_to_algorithm(study, places)
    searches.finish_study(study, algorithm, places, context)
    return study


def _required(place: Place, key: str) -> Place:
    """The field `key`. If it is missing, that is reported and an empty mapping is returned."""
    if (found := child(place, key)) is None or found.is_null:
        place.problem(f"`{key}` is missing", "Add it.")
        # The substitute drops its problems, so its own fields are not reported as missing too.
        return replace(make_place(place, {}), problems=Problems())
    return found


def _read_objective(place: Place) -> tuple[Objective, dict[str, Json]]:
    """The objective, and each metric's strategy: whether its min, max or latest value counts."""
    fields = place.fields(
        ("type", "goal", "objectiveMetricName", "additionalMetricNames", "metricStrategies")
    )
    objective = Objective(
        metric=_required(place, "objectiveMetricName").text() or "objective",
        maximize=_required(place, "type").read(choice("minimize", "maximize")) == "maximize",
        goal=fields["goal"].read(searches.REAL) if "goal" in fields else None,
    )
    names = [
        objective.metric,
        *(each.text() or "" for each in items(fields.get("additionalMetricNames"))),
    ]
    strategies: dict[str, Json] = dict.fromkeys(names, "max" if objective.maximize else "min")
    for each in items(fields.get("metricStrategies")):
        each.fields(("name", "value"))
        if name := _required(each, "name").read(choice(*names)):
            strategies[name] = (
                _required(each, "value").read(choice(*get_args(Strategy))) or "latest"
            )
    return objective, strategies


def _read_dimension(place: Place) -> Dimension:
    place.fields(("name", "parameterType", "feasibleSpace"))
    kind = _required(place, "parameterType").read(
        choice("int", "double", "categorical", "discrete")
    )
    space = _required(place, "feasibleSpace")
    # An SDK may write out the fields of the other parameter types with empty values.
    space = make_place(
        space, {k: v for k, v in space.entries().items() if v.value() not in ("", [], None)}
    )
    if kind is None:  # The type has been reported, and there is no telling which fields fit it.
        return Dimension(choices=[""])
    if kind in ("categorical", "discrete"):
        space.fields(("list", "distribution"))
        choices = [each.text() for each in items(space, "list")]
        return Dimension(choices=searches.distinct(choices, space))
    fields = space.fields(("min", "max", "step", "distribution"))
    shape = ""
    if "distribution" in fields:
        shape = fields["distribution"].read(_DISTRIBUTIONS) or ""
    default_step = 1 if kind == "int" else None
    dimension = Dimension(
        min=_required(space, "min").read(searches.REAL) or 0,
        max=_required(space, "max").read(searches.REAL) or 0,
        step=fields["step"].read(searches.REAL) if "step" in fields else default_step,
        integer=kind == "int",
        log=shape.startswith("log"),
        normal=shape.lower().endswith("normal"),
    )
    searches.check_dimension(dimension, space)
    return dimension


def _settings(place: Place) -> dict[str, Place]:
    place.fields(("algorithmName", "algorithmSettings"))
    listed = [each for each in items(place, "algorithmSettings") if each.fields(("name", "value"))]
    return {text(each, "name"): _required(each, "value") for each in listed}


def _read_algorithm(place: Place, study: Study) -> None:
    named, settings = _required(place, "algorithmName"), _settings(place)
    if named.text() in searches.NOT_SUPPORTED:
        named.problem(f"{named.text()} is not supported", searches.NOT_SUPPORTED[text(named)])
        return
    if (name := named.read(choice(*_ALGORITHMS))) is None:
        return
    algorithm: Json = _ALGORITHMS[name]
    study.algorithm, readers = algorithm, searches.SETTINGS[algorithm]
    for written, value in settings.items():
        key = _SETTINGS.get(written.lower(), written)
        if key == "random_state":
            study.seed = value.read(searches.SEED)
        elif key == TRIAL_DIR and algorithm == "pbt":
            study.settings[key] = value.read(_absolute_folder)
        elif key in _FIXED_IN_BAYESIAN and algorithm == "bayesian":
            value.read(_FIXED_IN_BAYESIAN[key])
        elif key == "acquisition" and key in readers:
            spelled = text(value).lower().removesuffix("ps").replace("gp_hedge", "ei")
            study.settings[key] = make_place(value, spelled).read(readers[key])
        elif key == "sigma" and key in readers:
            study.settings[key] = _relative_sigma(value.read(_SIGMA), study)
        elif key in readers:
            study.settings[key] = value.read(readers[key])
        else:
            known = [
                "random_state",
                *(k for k, v in _SETTINGS.items() if v in readers),
                *(readers.keys() - _SETTINGS.values()),
            ]
            value.problem(
                f"{name} has no setting {quote(written)}", suggest(written, known, "settings")
            )
    study.settings = {key: value for key, value in study.settings.items() if value is not None}
    if algorithm == "pbt":
        study.settings.setdefault("resample", 0)
        if TRIAL_DIR not in settings:
            place.problem(f"pbt needs {TRIAL_DIR}", "Name the folder of a trial's checkpoint.")


def _absolute_folder(path: str) -> str:
    if not (path.startswith("/") and (inner := inner_path(path.strip("/")))):
        raise Invalid("this is not a plain absolute path", "Write it as /var/log/checkpoints.")
    return f"/{inner}"


def _fit_space_to_algorithm(study: Study, places: dict[str, Place]) -> None:
    """Adjust the ranges for the two algorithms of Katib that read them in their own way."""
    for name, each in study.space.items():
        # Katib's Bayesian optimisation samples a double on a log scale.
        if study.algorithm == "bayesian" and not each.integer and each.min > 0:
            each.log = each.log or not text(places[name], "feasibleSpace", "distribution")
        if name == study.settings.get("budget") and (
            max_budget := study.settings.get("max_budget")
        ):
            # Katib's Hyperband ignores the range of its budget parameter, and gives it whole
            # numbers.
            study.space[name] = Dimension(min=1, max=max_budget, step=1, integer=True)


def _relative_sigma(sigma: float | None, study: Study) -> float | None:
    """Convert CMA-ES's sigma from the parameters' own units to a share of the narrowest range."""
    widths = [each.max - each.min for each in study.space.values() if each.max > each.min]
    return sigma and min(sigma / min(widths, default=1), 1)


def _read_early_stopping(place: Place | None) -> EarlyStopping | None:
    if place is None or not place.entries():
        return None
    _required(place, "algorithmName").read(choice("medianstop"))
    names = {"min_trials_required": "min_trials", "start_step": "start_step"}
    rule = EarlyStopping(fixed_mean=True)
    for name, value in _settings(place).items():
        if make_place(value, name).read(choice(*names)):
            setattr(rule, names[name], value.read(searches.COUNT) or 1)
    return rule


def _read_collector(place: Place | None, names: list[str]) -> Collector:
    collector, kind = Collector(names=names), text(place, "collector", "kind") or "StdOut"
    if place is None:
        return collector
    place.fields(("collector", "source"))
    if kind not in ("StdOut", *_DEFAULT_PATHS):
        fix = "Print the metrics, or write them to a file: StdOut, File or TensorFlowEvent."
        (child(place, "collector", "kind") or place).problem(
            f"the {kind} collector is not supported", fix
        )
        return collector
    known = {
        "collector": ["kind"],
        "source": ["filter", "fileSystemPath"],
        "source.filter": ["metricsFormat"],
        "source.fileSystemPath": ["path", "kind", "format"],
    }
    for path, keys in known.items():
        if found := child(place, *path.split(".")):
            found.fields(keys)
    file = entries(place, "source", "fileSystemPath")
    if kind == "StdOut" and file:
        next(iter(file.values())).problem("StdOut reads no file", "Use the File collector.")
    elif kind != "StdOut":
        collector.path = text(file.get("path")) or _DEFAULT_PATHS[kind]
        if inner_path(collector.path.lstrip("/")) is None or not collector.path.startswith("/"):
            file["path"].problem(
                "this is not a plain absolute path", "Write it as /var/log/metrics.log."
            )
    if "format" in file and file["format"].read(choice("TEXT", "JSON")) == "JSON":
        collector.format = "json"
    if kind == "TensorFlowEvent":
        collector.format = "tensorboard"
    for pattern in items(place, "source", "filter", "metricsFormat"):
        collector.patterns.append(pattern.read(searches.metric_pattern) or "")
        if collector.format != "text":
            pattern.problem(f"{collector.format} has no use for a filter", "Remove it.")
    return collector
