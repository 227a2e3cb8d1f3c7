"""The next points of a search. The same request always gets the same answer."""

import hashlib
import itertools
import random
import warnings
from collections.abc import Iterator
from typing import Final

from refloat.plan.search import Study, Trial
from refloat.protocol.internal import ProposalRequest, TrialsProposed
from refloat_tuner import hyperband
from refloat_tuner.samplers import SAMPLERS, Question
from refloat_tuner.space import Point, Space, key_of

_TIMEOUT: Final = 25
"""How often a sampler may offer points that were tried, before any untried one is taken."""


def answer(request: ProposalRequest) -> TrialsProposed:
    about = request.model_dump(include={"run_id", "run_uid", "node_id", "attempt"})
    reply = TrialsProposed(**about, wanted_seq=request.seq, points=[])
    seed = request.study.seed
    try:
        seed = _seed(request.run_uid, request.node_id) if seed is None else _seed(seed)
        reply.points = propose(request.study, request.trials, request.count, seed)
    except ImportError as error:
        reply.error = f"{request.study.algorithm} needs {error.name}: pip install 'refloat[search]'"
    except Exception as error:  # It would fail the same way again, and the search is waiting.
        reply.error = repr(error)
    return reply


def propose(study: Study, trials: list[Trial], count: int, seed: int) -> list[Point]:
    """Fewer than `count` if there are no more, at least until another trial has ended."""
    space, trials, known = Space(study.space), list(trials), len(trials)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of experimental samplers, and of fits that are rough.
        while len(trials) < known + count:
            if (
                point := _next(Question(study, space, trials, seed, _seed(seed, len(trials))))
            ) is None:
                break
            trials.append(Trial(number=len(trials), params=point))
    return [trial.params for trial in trials[known:]]


def _next(question: Question) -> Point | None:
    study, space, chance = question.study, question.space, random.Random(question.own_seed)
    tried = {key_of(trial.params) for trial in question.trials}

    def untried(candidates: Iterator[Point]) -> Point | None:
        return next((point for point in candidates if key_of(point) not in tried), None)

    if study.algorithm == "hyperband":
        rest = Space({n: each for n, each in study.space.items() if n != study.settings["budget"]})
        return hyperband.next_point(
            question, lambda budget: untried(p | budget for p in _any(rest, chance))
        )
    if len(tried) >= space.size:
        return None
    if study.algorithm == "grid":
        return untried(
            space.nth((len(tried) + n) % int(space.size)) for n in range(int(space.size))
        )
    offers = _TIMEOUT + (len(tried) if study.algorithm in ("sobol", "bayesian") else 0)
    return untried(itertools.islice(SAMPLERS[study.algorithm](question), offers)) or untried(
        _any(space, chance)
    )


def _any(space: Space, chance: random.Random) -> Iterator[Point]:
    """Random points, and then, if the space is finite, all of them."""
    for _ in range(_TIMEOUT):
        yield space.point(chance.random() for _ in space.dimensions)
    if space.size != float("inf"):
        start = chance.randrange(int(space.size))
        yield from (space.nth((start + n) % int(space.size)) for n in range(int(space.size)))


def _seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4]) >> 1
