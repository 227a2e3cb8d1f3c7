"""Proposes the next points of a search, and never one that has been tried, except for `pbt`.

All randomness comes from seeds in the request. So the same request always gets the same answer, and
one that is delivered twice does no harm.
"""

import hashlib
import itertools
import random
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Final

from refloat.plan.search import Study, Trial, from_page
from refloat.protocol.internal import ProposalRequest, TrialsProposed
from refloat_tuner import hyperband, pbt
from refloat_tuner.samplers import SAMPLERS, SamplerInput
from refloat_tuner.space import Key, Point, Space

_MAX_REPEATS: Final = 25
"""How many tried points a sampler may offer, before any untried point is taken instead."""
_read_page: Final = lru_cache(maxsize=256)(from_page)
"""A search's requests repeat its pages. The key is a page's whole text, so none can be stale."""


def answer(request: ProposalRequest) -> TrialsProposed:
    """Answer a request. An error goes into the reply, where it fails the search."""
    about = request.model_dump(include={"run_id", "run_uid", "node_id", "attempt"})
    reply = TrialsProposed(**about, wanted_seq=request.seq, points=[])
    seed = request.study.seed
    try:
        seed = _seed(request.run_uid, request.node_id) if seed is None else _seed(seed)
        count = request.count
        trials = [trial for page in request.trials for trial in _read_page(page)]
        new = propose(request.study, trials, count + request.spare, seed)
        reply.points, reply.spare = (
            [t.params for t in part] for part in (new[:count], new[count:])
        )
        reply.parents = [each.parent for each in new] if request.study.algorithm == "pbt" else []
    except ImportError as error:
        reply.error = f"{request.study.algorithm} needs {error.name}: pip install 'refloat[search]'"
    except Exception as error:  # It would fail the same way again, and the search is waiting.
        reply.error = repr(error)
    return reply


def propose(study: Study, trials: list[Trial], count: int, seed: int) -> list[Trial]:
    """Return `count` new trials, or fewer if there are no more until another trial has ended."""
    with warnings.catch_warnings():
        # The libraries warn of experimental samplers and rough fits, which users cannot act on.
        warnings.simplefilter("ignore")
        return list(itertools.islice(_new_trials(study, list(trials), seed), count))


def _new_trials(study: Study, trials: list[Trial], seed: int) -> Iterator[Trial]:
    space = Space(study.space)
    tried = set(space.keys([trial.params for trial in trials]))
    sequence: Iterator[Point] | None = None
    while True:
        given = SamplerInput(study, space, trials, seed, _seed(seed, len(trials)))
        if study.algorithm == "pbt":
            trial = pbt.next_trial(given)
        else:
            if study.algorithm == "sobol":  # It is one sequence, which need not start again.
                sequence = sequence or SAMPLERS["sobol"](given)
            point = _untried_point(given, tried, sequence)
            trial = None if point is None else Trial(number=len(trials), params=point)
        if trial is None:
            return
        trials.append(trial)
        tried.update(space.keys([trial.params]))
        yield trial


def _untried_point(
    given: SamplerInput, tried: set[Key], sequence: Iterator[Point] | None
) -> Point | None:
    study, space, rng = given.study, given.space, random.Random(given.proposal_seed)

    def untried(candidates: Iterator[Point]) -> Point | None:
        return next((point for point in candidates if space.keys([point])[0] not in tried), None)

    if study.algorithm == "hyperband":
        rest = Space({n: each for n, each in study.space.items() if n != study.settings["budget"]})
        return hyperband.next_point(
            given, lambda budget: untried(p | budget for p in _random_then_all(rest, rng))
        )
    if len(tried) >= space.size:
        return None
    if study.algorithm == "grid":
        return untried(
            space.nth((len(tried) + n) % int(space.size)) for n in range(int(space.size))
        )
    offers = _MAX_REPEATS + (len(tried) if study.algorithm in ("sobol", "bayesian") else 0)
    offered = itertools.islice(sequence or SAMPLERS[study.algorithm](given), offers)
    return untried(offered) or untried(_random_then_all(space, rng))


def _random_then_all(space: Space, rng: random.Random) -> Iterator[Point]:
    """Yield some random points and then, if the space is finite, every point."""
    for _ in range(_MAX_REPEATS):
        yield space.point(rng.random() for _ in space.dimensions)
    if space.size != float("inf"):
        start = rng.randrange(int(space.size))
        yield from (space.nth((start + n) % int(space.size)) for n in range(int(space.size)))


def _seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4]) >> 1
