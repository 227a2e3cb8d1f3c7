"""Decides when a search asks the tuner for more trials, when it ends, and what its outputs are.

A search is a loop whose items arrive in `TrialsProposed` events. At most one request to the tuner
is open at a time, so each proposal takes account of all earlier trials.
"""

from typing import Final

from refloat.common.model import Json
from refloat.plan.search import LARGEST_PAGE, Trial, in_pages
from refloat.protocol import internal
from refloat.protocol.events import Cause, Event
from refloat_scheduler.core.state import Frame, NodeState, SearchState

_MOST_SPARE: Final = 4096
_DEFAULT_MAX_FAILURES: Final = 20
"""A search without limits of its own ends when this many trials have failed and none has succeeded.
"""


def next_event(node: NodeState) -> Event | None:
    """Return TrialsWanted, TrialsProposed or SearchEnded, or None if the search has to wait."""
    frame = node.inner
    assert frame is not None
    assert frame.search is not None
    search, study = frame.search, frame.search.study
    if search.end:
        return None
    ending = _reason_to_end(frame, search) if search.needs_end_check else None
    if ending is None and search.wanted is None and len(frame.nodes) == len(frame.items):
        room = (frame.limit or 1) - len(frame.active)
        left = room if study.trials is None else study.trials - len(frame.items)
        count, number = min(room, left), node.attempt.number
        if count > 0 and (points := search.spare[:count]):
            return internal.TrialsProposed(
                node_id=node.id, attempt=number, wanted_seq=0, points=points
            )
        if count > 0 and not search.exhausted:
            return internal.TrialsWanted(node_id=node.id, attempt=number, count=count)
        if frame.unfinished == 0:
            ending = "" if left <= 0 else "there is nothing left to try", None
            if search.best is None:
                ending = "no trial succeeded", _first_failure(node, frame)
    if ending is None:
        return None
    reason, cause = ending
    failure = cause and cause.model_copy(update={"message": f"{reason}: {cause.message}"})
    return internal.SearchEnded(
        node_id=node.id, attempt=node.attempt.number, reason=reason, failure=failure
    )


def outputs(frame: Frame) -> dict[str, Json]:
    search = frame.search
    assert search is not None

    def with_outputs(trial: Trial) -> Json:
        own = trial.model_dump(exclude={"state"}, exclude_none=True)
        return own | {"outputs": frame.nodes[str(trial.number)].outputs}

    trials = [search.trials[number] for number in sorted(search.trials)]
    found: dict[str, Json] = {"trials": [each.model_dump(exclude_none=True) for each in trials]}
    if search.best:
        found["best"] = with_outputs(search.best)
    if (objective := search.study.objective).further:
        found["pareto"] = list(map(with_outputs, objective.pareto_front(trials)))
    return found


def spare_wanted(frame: Frame, count: int) -> int:
    """Each request holds all trials so far. With twice the points each time, few are needed."""
    assert frame.search is not None
    study, known = frame.search.study, len(frame.items)
    left = _MOST_SPARE if study.trials is None else study.trials - known - count
    return min(known, left, _MOST_SPARE) if study.is_blind else 0


def trials_so_far(frame: Frame) -> list[str]:
    """Return in pages every trial that was proposed, including those that have not ended."""
    assert frame.search is not None
    ended, pages = frame.search.trials, frame.search.pages
    rest = range(len(pages) * LARGEST_PAGE, len(frame.items))
    return pages + in_pages([ended.get(n) or Trial(number=n, params=frame.items[n]) for n in rest])


def _reason_to_end(frame: Frame, search: SearchState) -> tuple[str, Cause | None] | None:
    """Return why the search ends ahead of time, with the cause if that is a failure."""
    study, best = search.study, search.best
    objective = study.objective
    if (
        best
        and objective.goal is not None
        and objective.loss(best.metrics[objective.metric]) <= objective.loss(objective.goal)
    ):
        return "the goal is reached", None
    if cause := search.shared_failure:
        is_the_tuners = frame.owner is not None and cause.node_id == frame.owner.id
        return "the tuner failed" if is_the_tuners else "every trial would fail so", cause
    failed = search.failures
    unlimited = study.trials is None and study.max_failures is None
    if (study.max_failures is not None and failed > study.max_failures) or (
        unlimited and not best and failed >= _DEFAULT_MAX_FAILURES
    ):
        assert frame.owner is not None
        return f"{failed} of its trials failed", _first_failure(frame.owner, frame)
    return None


def _first_failure(node: NodeState, frame: Frame) -> Cause:
    advice = "Loosen its `when`, or widen its space."
    return frame.cause or Cause(
        verdict="fatal",
        rule="invalid-input",
        message="all were skipped",
        advice=advice,
        node_id=node.id,
    )
