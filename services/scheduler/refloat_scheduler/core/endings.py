"""Builds the event that ends an epoch, with the run's outputs, metrics and labels."""

from collections.abc import Iterator
from typing import Final

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.common.values import is_artifact, to_text
from refloat.expressions import budget
from refloat.plan.model import Graph
from refloat.plan.terms import ABSENT, Term, addresses, evaluate
from refloat.protocol import events
from refloat.protocol.events import Cause, Ending, Metrics
from refloat.runs.summaries import first_metrics, pickled_numbers
from refloat_scheduler.core import challenges
from refloat_scheduler.core.scopes import top_scope
from refloat_scheduler.core.state import Frame, NodeState, RunState

_EARLY_OPERATIONS: Final = 20_000
"""A label that costs more than this waits for the end, when it is evaluated off the event loop."""
_MEASURED_ITEMS: Final = 10
"""The items of a longer loop give the run no metrics, since they would crowd out all others."""


def ending_of(run: RunState, root: Frame) -> Ending:
    """A faulty output or label fails a run that would have succeeded. Any other keeps its state."""
    assert root.graph is not None and run.plan is not None and run.submission is not None
    faults: list[Cause] = []
    labels = _labels(run.plan.labels, root.scope, faults)
    ending: Ending
    if root.cause and run.halt != "cancel":
        ending = events.RunFailed(cause=root.cause)
    elif run.halt or root.was_stopped:
        ending = events.RunCancelled()
    else:
        outputs = _outputs(root.graph, root.scope, faults)
        ending = (
            events.RunFailed(cause=faults[0]) if faults else events.RunSucceeded(outputs=outputs)
        )
    ending.labels = labels | run.submission.labels
    ending.wins = challenges.wins(run, ending.labels)
    ending.metrics = _metrics(root)
    if labels and not isinstance(ending, events.RunSucceeded):
        ending.outputs_so_far = _outputs(root.graph, root.scope, [])
    return ending


def early_labels(run: RunState) -> dict[str, str]:
    """The pipeline's labels that read no task. A fault in one is reported when the run ends."""
    assert run.plan is not None and run.submission is not None
    terms = {
        name: term
        for name, term in run.plan.labels.items()
        if name not in run.submission.labels and all(a[0] != "tasks" for a in addresses(term))
    }
    with budget.Budget(_EARLY_OPERATIONS):
        return _labels(terms, top_scope(run), []) if terms else {}


def _outputs(graph: Graph, scope: dict[str, Json], faults: list[Cause]) -> dict[str, Json]:
    outputs = dict[str, Json].fromkeys(graph.outputs)
    for name, term in graph.outputs.items():
        try:
            budget.spend_on_size(value := evaluate(term, scope))
            outputs[name] = None if value is ABSENT else value
        except Invalid as error:
            faults.append(_cause(f"outputs.{name}", error))
    if graph.spreads and isinstance(result := outputs.get("result"), dict | None):
        return outputs if is_artifact(result) else result or {}
    return outputs


def _labels(terms: dict[str, Term], scope: dict[str, Json], faults: list[Cause]) -> dict[str, str]:
    """A label that reads a value which was not produced is left out."""
    labels = {}
    for name, term in terms.items():
        try:
            if (value := evaluate(term, scope)) is not ABSENT:
                labels[name] = _as_label(value)
        except Invalid as error:
            faults.append(_cause(f"labels.{name}", error))
    return labels


def _as_label(value: Json) -> str:
    # Null is refused because it is what a Python step gives that has forgotten to return a value.
    if not isinstance(value, str | int | float):
        fix = "Give it text, a number, or true or false."
        raise Invalid(f"it gives {quote(to_text(value))}, which cannot be a label", fix)
    if len(text := to_text(value)) > limits.LABEL_CHARS:
        raise Invalid(f"it gives more than {limits.LABEL_CHARS} characters", "Make it an output.")
    return text


def _cause(place: str, error: Invalid) -> Cause:
    message, advice = f"{place}: {error.message}", error.fix or "Correct the expression."
    return Cause(verdict="fatal", rule="invalid-input", message=message, advice=advice)


def _metrics(root: Frame) -> Metrics:
    """What the nodes have reported comes first, and then their outputs that are floats."""
    reported: Metrics = {}
    returned: Metrics = {}
    for node in _measured_nodes(root):
        if search := node.inner and node.inner.search:
            own: Metrics = dict(search.best.metrics) if search.best else {}
        elif (result := node.history.result) and node.outcome == "succeeded":
            own = result.metrics or {}
            if len(returned) < limits.METRICS:
                returned |= {f"{node.id}.{name}": value for name, value in _floats(node.outputs)}
        else:
            continue
        reported |= {f"{node.id}.{name}": value for name, value in own.items()}
        if len(reported) >= limits.METRICS:
            break
    # An output wins over a report of the same name, as it does in a trial.
    return first_metrics(reported | returned)


def _measured_nodes(top: Frame) -> Iterator[NodeState]:
    for node in top.nodes.values():
        if node.inner is None or node.inner.search:
            yield node
        elif node.inner.graph or len(node.inner.items) <= _MEASURED_ITEMS:
            yield from _measured_nodes(node.inner)


def _floats(outputs: dict[str, Json]) -> Iterator[tuple[str, float | None]]:
    """A Python step has one output, so the entries of a small dict that it returns count too."""
    result = outputs.get("result")
    inside = result if isinstance(result, dict) and len(result) <= limits.METRICS else {}
    yield from ((name, value) for name, value in (inside | outputs).items() if type(value) is float)
    yield from pickled_numbers(outputs).items()
