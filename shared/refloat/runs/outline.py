"""The outline of a run: which nodes it has, the state of each, and where their events are.

It is enough to count nodes and to choose a page of them. All the rest, and so every value, is then
read from the journal, which has to give only the events of the chosen nodes.

A node is one short string, its *row*: a letter for its state, a character for its flags, and then
`seq@position` for each of its events. Rows are kept in one dictionary for each parent, a *level*.
So a stored outline loads at the speed of the JSON parser, with no object to build for each node.

The states must agree with those of `projection.py`, which a property test checks.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from operator import itemgetter
from typing import Final, NamedTuple, TypeAlias

from refloat.protocol import events, internal
from refloat.protocol.events import Event, NodeEvent
from refloat.protocol.node_ids import ancestors
from refloat.runs.models import UNFINISHED, NodeStateName, RunSummary
from refloat.runs.summaries import summarise

Levels: TypeAlias = dict[str, dict[str, str]]
"""For each parent's id, the rows of its children by their ids. The top level's parent is ""."""
Change: TypeAlias = Levels | list[str]
"""Rows that are new or have changed, or else the parents whose levels a resume has hidden."""

_LETTERS: Final[dict[NodeStateName, str]] = {
    "pending": "p", "waiting": "w", "running": "r",
    "succeeded": "s", "failed": "f", "cancelled": "c", "skipped": "k",
}  # fmt: skip
_STATES: Final = {letter: state for state, letter in _LETTERS.items()}
_STATES_AT_END: Final = _STATES | {_LETTERS[state]: _STATES["c"] for state in UNFINISHED}

# A row has the sum of its flags as that many characters after "0".
_NO_FLAGS: Final = ord("0")
_WAS_QUEUED: Final = 1
_HAS_ATTEMPT: Final = 2
_IS_STARTED: Final = 4
_IS_TOLERATED: Final = 8
_IS_SEARCH: Final = 16
_RUN_EVENTS: Final = (
    events.RunSubmitted, internal.RunCompiled, events.RunStarted, events.Reopening,
    *events.EPOCH_ENDS,
)  # fmt: skip


class Place(NamedTuple):
    """Where an event is: its `seq`, and the position of its commit."""

    seq: int
    position: int


class Outline:
    """Give it each event of the journal once, in order."""

    def __init__(self, run_id: str) -> None:
        self.summary = RunSummary(run_id=run_id)
        self.run_events: list[tuple[str, Place]] = []
        """The type and place of each event about the whole run that changes what users see."""
        self.changes: list[Change] | None = None
        """If this is a list, each change is added to it, for `restore` to repeat."""
        self._levels: Levels = {}
        self._hidden: dict[str, str] = {}
        """The rows of nodes that a resume has hidden. A node that is reached again has its own."""

    def apply(self, event: Event, position: int) -> None:
        if isinstance(event, NodeEvent):
            row = _updated(self._row(event.node_id), event)
            self._put(event.node_id, f"{row} {event.seq}@{position}")
            if isinstance(event, internal.NodeEntered):
                self._reach(event.nodes)
        elif isinstance(event, _RUN_EVENTS):
            self.run_events.append((event.type, Place(event.seq, position)))
            if isinstance(event, events.RunStarted):
                self._hide(list(self._levels))
                self._reach(event.nodes)
            elif isinstance(event, events.Reopening):
                self._reopen(event)
        summarise(self.summary, event)

    def restore(self, changes: Iterable[Change]) -> None:
        levels = self._levels
        for change in changes:
            if isinstance(change, list):
                self._hide(change)
                continue
            for parent in change.keys() & levels.keys():
                levels[parent].update(change.pop(parent))
            levels.update(change)

    def __contains__(self, node_id: str) -> bool:
        return node_id in self._levels.get(_parent(node_id), ())

    def ids(self) -> list[str]:
        return list(chain.from_iterable(self._levels.values()))

    def places(self, node_id: str) -> list[Place]:
        found = self._row(node_id).split()[1:]
        return [Place(*map(int, each.split("@"))) for each in found]

    def counts(self, parent: str | None = None) -> Counter[str]:
        """How many children of `parent` are in each state, or with None how many of all nodes."""
        levels = self._levels.values() if parent is None else [self._levels.get(parent, {})]
        rows = chain.from_iterable(map(dict.values, levels))
        counts = Counter[str]()
        for letter, number in Counter(map(itemgetter(0), rows)).items():
            counts[self._states[letter]] += number
        return counts

    def searches(self) -> list[str]:
        lowest = chr(_NO_FLAGS + _IS_SEARCH)
        return [node_id for node_id, row in self._rows() if row[1] >= lowest]

    def with_their_searches(self, node_ids: Collection[str]) -> set[str]:
        """These nodes, and the search of each that is a trial, which has the trial's parameters."""
        parents = set(map(_parent, node_ids)) - {""}
        return {*node_ids, *(each for each in parents if _flags(self._row(each)) & _IS_SEARCH)}

    def select(
        self, parent: str = "", state: str | None = None, *, deep: bool, queued: bool = False
    ) -> list[str]:
        """The ids of the nodes in `parent`, in the order of `Run.nodes`.

        With `queued`, those for which no attempt was ever queued are left out.
        """
        if state is None and not queued:
            return self._walk(parent, None, deep=deep)
        letters = {letter for letter, name in self._states.items() if state in (None, name)}
        rows = self._rows() if deep else self._levels.get(parent, {}).items()
        found = {
            node_id
            for node_id, row in rows
            if row[0] in letters and (not queued or _flags(row) & _WAS_QUEUED)
        }
        return self.in_order(found, parent) if deep else self._walk(parent, found, deep=False)

    def in_order(self, node_ids: set[str], parent: str = "") -> list[str]:
        """Those of these nodes that are inside `parent`, in the order of `Run.nodes`."""
        on_the_way = set(node_ids)
        for holder, level in self._levels.items() if node_ids else ():
            if not node_ids.isdisjoint(level):
                on_the_way.update([holder], ancestors(holder))
        return list(filter(node_ids.__contains__, self._walk(parent, on_the_way, deep=True)))

    def failures(self) -> tuple[list[str], list[str]]:
        """The nodes that failed in an attempt and were not allowed to, and the others that failed.

        Of the others too, those that were not allowed to come first.
        """
        own, others, allowed = list[str](), list[str](), list[str]()
        failed = {node_id: row for node_id, row in self._rows() if row[0] == "f"}
        for node_id in self.in_order(set(failed)):
            if (flags := _flags(failed[node_id])) & _IS_TOLERATED:
                allowed.append(node_id)
            else:
                (own if flags & _HAS_ATTEMPT else others).append(node_id)
        return own, others + allowed

    @property
    def _states(self) -> dict[str, NodeStateName]:
        """What each letter means now. The end of an epoch cancels nodes, but changes no row."""
        return _STATES_AT_END if self.summary.finished else _STATES

    def _rows(self) -> Iterator[tuple[str, str]]:
        return chain.from_iterable(map(dict.items, self._levels.values()))

    def _walk(self, parent: str, only: set[str] | None, *, deep: bool) -> list[str]:
        level = self._levels.get(parent, {})
        children = list(level if only is None else filter(only.__contains__, level))
        if children and children[0].endswith("]"):
            # Items differ only in their numbers, so this orders them by number without parsing any.
            children.sort()
            children.sort(key=len)
        if not deep or self._levels.keys().isdisjoint(children):
            return children
        found: list[str] = []
        for child in children:
            found += child, *self._walk(child, only, deep=True)
        return found

    def _row(self, node_id: str) -> str:
        row = self._levels.get(_parent(node_id), {}).get(node_id)
        return row or _reset(self._hidden.get(node_id, "p0"))

    def _put(self, node_id: str, row: str) -> None:
        parent = _parent(node_id)
        self._levels.setdefault(parent, {})[node_id] = row
        if self.changes is not None:
            last = self.changes[-1] if self.changes else None
            if not isinstance(last, dict):
                self.changes.append(last := {})
            last.setdefault(parent, {})[node_id] = row

    def _reach(self, node_ids: list[str]) -> None:
        for node_id in node_ids:
            self._put(node_id, self._row(node_id))

    def _hide(self, parents: list[str]) -> None:
        for parent in parents:
            self._hidden.update(self._levels.pop(parent))
        if self.changes is not None:
            self.changes.append(parents)

    def _reopen(self, event: events.Reopening) -> None:
        if self.summary.finished:
            for node_id, row in [each for each in self._rows() if each[1][0] in "wr"]:
                self._put(node_id, _with(row, "pending", clear=_IS_STARTED))
        inside = dict.fromkeys(each for each in event.nodes if each in self._levels)
        todo = list(inside)
        while todo:
            deeper = [each for each in self._levels[todo.pop()] if each in self._levels]
            inside.update(dict.fromkeys(deeper))
            todo += deeper
        self._hide(list(inside))
        for node_id in filter(self.__contains__, event.nodes):
            self._put(node_id, _reset(self._row(node_id)))
        for node_id in filter(self.__contains__, event.groups):
            self._put(node_id, _with(self._row(node_id), "running"))


def _parent(node_id: str) -> str:
    return next(ancestors(node_id), "")


def _flags(row: str) -> int:
    return ord(row[1]) - _NO_FLAGS


def _with(row: str, state: NodeStateName | None = None, add: int = 0, clear: int = 0) -> str:
    flags = chr(_NO_FLAGS + (_flags(row) & ~clear | add))
    return f"{_LETTERS[state] if state else row[0]}{flags}{row[2:]}"


def _reset(row: str) -> str:
    return _with(row, "pending", clear=_IS_STARTED | _IS_TOLERATED | _IS_SEARCH)


def _updated(row: str, event: NodeEvent) -> str:
    match event:
        case internal.NodeScheduled():
            return _with(row, add=_WAS_QUEUED)
        case events.NodeStarted():
            return _with(row, "running", _WAS_QUEUED | _HAS_ATTEMPT | _IS_STARTED)
        case events.NodeFinished():
            return _with(row, event.state, _IS_TOLERATED * event.tolerated, _IS_TOLERATED)
        case events.NodeSucceeded() if event.cached_from:
            return row
        case events.AttemptEnded():
            return _with(row, add=_HAS_ATTEMPT, clear=_IS_STARTED)
        case internal.NodeEntered():
            return _with(row, "running")
        case events.NodeExpanded():
            return _with(row, "running", _IS_SEARCH if event.objective else 0)
        case events.NodeWaiting():
            return _with(row, "waiting", _WAS_QUEUED | _HAS_ATTEMPT)
        case events.FailureJudged() if event.verdict != "wait" and event.retry_at:
            return _with(row, "waiting", _WAS_QUEUED)
        case events.GateReached() | internal.PoolWanted():
            return _with(row, "waiting", _WAS_QUEUED)
        case events.RetryRequested() | internal.PoolAnswered():
            return _with(row, "pending")
        case internal.NodeUnblocked() if _flags(row) & _HAS_ATTEMPT:
            return _with(row, "running" if _flags(row) & _IS_STARTED else "pending")
    return row
