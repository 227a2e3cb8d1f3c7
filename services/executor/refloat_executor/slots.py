"""Limits how many attempts an executor runs at once, and decides whose attempt goes next.

The order is fair among projects, then by priority, and then fair among runs. So a priority counts
only within its project. This is the only place that orders work. It does no I/O.
"""

import itertools
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Final, NamedTuple

from refloat.common.teams import DEFAULT_PROJECT

_HEAD_START: Final = 1000
"""A new run goes ahead of every run that has had one of this many latest turns.

Without a limit, a steady supply of new runs would keep an older one waiting for ever.
"""


class Rank(NamedTuple):
    """The order in which a project's runs get a free slot, with the least first."""

    precedence: int
    """The negative of the run's priority."""
    held: int
    """How many slots the run holds. Runs that want more than there are thus get equal shares."""
    turn: int
    """When the run last used a slot. With more runs than slots, they thus take turns."""
    arrival: int


@dataclass(eq=False)
class Share:
    """One run's part of the slots. Only `Slots` changes it."""

    rank: Rank
    project: str = DEFAULT_PROJECT
    waiting: dict["Need", Callable[[], None]] = field(default_factory=dict)
    """In the order of asking, each with what to call when it has its slot."""


@dataclass(eq=False)
class Need:
    """One attempt's need for a slot. It holds one slot or none."""

    share: Share
    has_slot: bool = False


@dataclass
class _ProjectShare:
    """`held` and `turn` order the projects, in the way that they order one project's runs."""

    held: int = 0
    turn: int = 0
    line: list[Share] = field(default_factory=list)
    """The runs that wait for a slot, sorted by rank."""


class Slots:
    """A semaphore that serves projects in turn, runs by their `Rank`, and attempts in order.

    Asking, taking and releasing are idempotent. That suits an attempt, which gives up its slot
    while it waits for the cluster and takes one again when it starts.
    """

    def __init__(self, count: int) -> None:
        self._free = count
        self._projects = defaultdict[str, _ProjectShare](_ProjectShare)
        self._limits: Mapping[str, int | None] = {}
        self._turns = 0
        self._arrivals = itertools.count()
        self._is_held_back = False

    @property
    def runs_waiting(self) -> int:
        return sum(len(each.line) for each in self._projects.values())

    @property
    def has_several_projects(self) -> bool:
        return len(self._limits) > 1

    def set_limits(self, limits: Mapping[str, int | None]) -> None:
        """Name every project, with the most slots that it may hold, or None for no limit."""
        with self.together():
            self._limits = limits

    def new_share(self) -> Share:
        return Share(Rank(0, 0, self._turns - _HEAD_START, next(self._arrivals)))

    def ask(self, need: Need, on_granted: Callable[[], None]) -> None:
        """Call `on_granted` once `need` has a slot, which may be at once. It may ask for more."""
        if need.has_slot:
            on_granted()
        else:
            with self.together(), self._changing(need.share):
                need.share.waiting[need] = on_granted

    def take(self, need: Need) -> None:
        """Occupy a slot even if none is free, for an attempt that is running already."""
        if not need.has_slot:
            self._set(need, has_slot=True)

    def release(self, need: Need) -> None:
        """Give up a slot or a place in line, and pass on any slot that is free."""
        if need.has_slot or need in need.share.waiting:
            with self.together():
                self._set(need, has_slot=False)

    def place(self, share: Share, project: str, priority: int) -> None:
        with self._changing(share):
            share.project, share.rank = project, share.rank._replace(precedence=-priority)

    def count_turn(self, share: Share) -> None:
        """Record that a run has used a slot. One that was granted in vain costs it no turn."""
        self._turns += 1
        self._projects[share.project].turn = self._turns
        with self._changing(share):
            share.rank = share.rank._replace(turn=self._turns)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Grant nothing until the block ends, so that the first to ask does not get every slot."""
        was_held_back, self._is_held_back = self._is_held_back, True
        try:
            yield
            while not was_held_back and self._free > 0 and (project := self._next_project()):
                need, on_granted = next(iter(project.line[0].waiting.items()))
                self._set(need, has_slot=True)
                on_granted()
        finally:
            self._is_held_back = was_held_back

    def _next_project(self) -> _ProjectShare | None:
        ready = (
            each
            for name, each in self._projects.items()
            if each.line and ((limit := self._limits.get(name)) is None or each.held < limit)
        )
        return min(ready, key=attrgetter("held", "turn"), default=None)

    def _set(self, need: Need, *, has_slot: bool) -> None:
        share, more = need.share, has_slot - need.has_slot
        need.has_slot = has_slot
        self._free -= more
        with self._changing(share):
            share.waiting.pop(need, None)
            share.rank = share.rank._replace(held=share.rank.held + more)

    @contextmanager
    def _changing(self, share: Share) -> Iterator[None]:
        """Keep its project's line and count right while the block changes a share."""
        before = self._projects[share.project]
        before.held -= share.rank.held
        if share.waiting:
            del before.line[bisect_left(before.line, share.rank, key=attrgetter("rank"))]
        yield
        after = self._projects[share.project]
        after.held += share.rank.held
        if share.waiting:
            insort(after.line, share, key=attrgetter("rank"))
