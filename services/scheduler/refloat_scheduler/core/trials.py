"""Works out a trial's metrics, and whether its failure ends the whole search.

A trial may be one task or a whole pipeline, so its metrics are gathered from all nodes inside it.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

from refloat.common.model import Json
from refloat.common.values import is_artifact
from refloat.plan.functions import flatten
from refloat.plan.model import Resource, Task
from refloat.plan.search import Collector, Study, Trial
from refloat.plan.static_inputs import inputs_affecting_pod
from refloat.plan.terms import addresses, inputs_read
from refloat.protocol.events import Facts, NodeOutcome
from refloat_scheduler.core.state import NodeState, Result, SearchState

_RULES_ABOUT_ONE_TRIAL: Final = (
    "invalid-input",
    "arguments-too-long",
    "request-too-large",
    "artifact-missing",
)
"""Fatal failures that may be caused by one trial's values, and so say nothing of the others."""


def search_of(trial: NodeState) -> SearchState:
    assert trial.frame.search is not None
    return trial.frame.search


def collector_for(node: NodeState) -> Collector | None:
    """Return how the executor reads this node's metrics, or None if it is not in a trial.

    If the node is the whole trial and has no output for the objective, it must report that metric,
    and the executor fails an attempt that does not.
    """
    if node.trial is None or not isinstance(body := node.spec.body, Task | Resource):
        return None
    collector = search_of(node.trial).study.collector
    return collector.model_copy(
        update={"required": node is node.trial and collector.names[0] not in body.outputs}
    )


def as_trial(node: NodeState, outcome: NodeOutcome, outputs: dict[str, Json]) -> Trial:
    stopped = outcome == "cancelled" and node.stopping == "early"
    measured = outcome == "succeeded" or stopped
    metrics = _metrics(node, search_of(node).study, outputs) if measured else {}
    number = int(node.name)
    return Trial(
        number=number,
        params=node.frame.items[number],
        state="stopped" if stopped else outcome,
        metrics=metrics,
        parent=int(node.parent.name) if node.parent else None,
    )


def curve_of(trial: NodeState) -> list[float | None]:
    """Return the objective's values over time, from the last node that reported any."""
    return next(
        (r.measures.curve for r in reversed(_results(trial)) if r.measures and r.measures.curve), []
    )


def missing_objective(trial: NodeState, outputs: dict[str, Json]) -> Facts | None:
    """Return the facts of a failure if the trial has ended with no value for an objective."""
    study = search_of(trial).study
    found = _metrics(trial, study, outputs)
    if not (
        missing := [each.metric for each in study.objective.criteria if each.metric not in found]
    ):
        return None
    seen = (
        r.measures.last_lines
        for r in reversed(_results(trial))
        if r.measures and r.measures.last_lines
    )
    if any(r.measures and r.measures.has_diverged for r in _results(trial)):
        message = f"{study.objective.metric} was last reported as NaN or as infinite"
        return Facts(
            stage="collect", reason="MetricNotFinite", message=message, log_tail=next(seen, "")
        )
    message = f"found no value for {missing[0]}: looked for {study.collector.describe(missing[0])}"
    if any(r.measures and r.measures.has_gap for r in _results(trial)):
        message += ", a part of which was lost before it could be read"
    elif missing[0] != study.objective.metric:  # `has_diverged` speaks only of the first.
        message += ". A last report of NaN or an infinity is no value"
    return Facts(stage="collect", reason="MetricMissing", message=message, log_tail=next(seen, ""))


def would_all_fail(node: NodeState) -> bool:
    """Whether this node's failure is fatal for a reason that no other trial would escape.

    That is so if the attempt could not start, and nothing that shapes its pod or names its program
    depends on the trial's parameters. A missing image is an example.
    """
    cause, body = node.cause, node.spec.body
    if (
        node.trial is None
        or cause is None
        or cause.verdict != "fatal"
        or not isinstance(body, Task | Resource)
    ):
        return False
    untried = not any(trial.state == "succeeded" for trial in search_of(node.trial).trials.values())
    if cause.rule in _RULES_ABOUT_ONE_TRIAL or (
        node.attempt.started and not (cause.rule == "command-not-found" and untried)
    ):
        return False
    names = inputs_affecting_pod(body) | (
        inputs_read(body.command[:1]) if isinstance(body, Task) else set()
    )
    constant = ("run", "node", "params", "tasks") if node is node.trial else ("run", "node")
    terms = (node.spec.inputs[name] for name in names if name in node.spec.inputs)
    return all(address[0] in constant for term in terms for address in addresses(term))


def _results(trial: NodeState) -> list[Result]:
    """Return the results inside a trial that count for its metrics, the earliest first."""
    nodes = [trial, *(trial.inner.walk() if trial.inner else ())]
    # A trial whose result is kept has no outcome yet.
    results = [
        ("succeeded" if node is trial else node.outcome, node.history.result)
        for node in nodes
        if not node.inner
    ]
    counting = (
        result
        for outcome, result in results
        if result and (outcome == "succeeded" or result.stopped)
    )
    return sorted(counting, key=lambda result: result.seq)


def _metrics(trial: NodeState, study: Study, outputs: dict[str, Json]) -> dict[str, float]:
    """Gather a trial's metrics. A later node wins, and an output wins over a reported value."""
    found: dict[str, float] = {}
    for result in _results(trial):
        if result.measures and result.measures.has_gap:  # It may have reported any metric again.
            found.clear()
        for name, reported in result.measures.metrics.items() if result.measures else ():
            if study.strategies.get(name) in reported:
                found[name] = reported[study.strategies[name]]
        found.update(_in_outputs(result.outputs, study))
    found.update(_in_outputs(outputs, study))
    return {name: found[name] for name in study.strategies if name in found}


def _in_outputs(outputs: dict[str, Json], study: Study) -> Iterator[tuple[str, float]]:
    described = (each["metadata"] for each in flatten(list(outputs.values())) if is_artifact(each))
    for values in (*described, outputs):
        for name in study.strategies.keys() & values.keys():
            with suppress(TypeError, ValueError, OverflowError):
                if math.isfinite(number := float(values[name])):
                    yield name, number
