"""Reads a run as it was at an earlier moment, which a resume since then does not change."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Protocol, Self, TypeVar

from refloat.client.reading import Reader
from refloat.common.model import Json
from refloat.plan.model import Call, Graph, NodeSpec, Plan
from refloat.protocol import events, internal
from refloat.protocol.events import Event, RunSubmitted
from refloat.protocol.node_ids import ancestors
from refloat.runs.details import find_spec

E = TypeVar("E", bound=Event)


class EventReader(Reader, Protocol):
    async def events_of(self, run_id: str, node_ids: Collection[str] | None) -> list[Event]: ...


@dataclass(frozen=True)
class Past:
    """A run, with only its events up to `seq`."""

    reader: EventReader
    run_id: str
    seq: int
    run_events: list[Event]
    _node_events: dict[str, list[Event]] = field(default_factory=dict)

    @classmethod
    async def of(cls, reader: EventReader, run_id: str) -> Self:
        """The run as it is now. Raises Refused if there is none."""
        seq = (await reader.summary(run_id)).seq
        return cls(reader, run_id, seq, await reader.events_of(run_id, None))

    def at(self, event: Event) -> Self:
        return replace(self, seq=event.seq)

    @property
    def plans(self) -> list[tuple[Event, Plan]]:
        """Each plan that it has had, with the event that gave it."""
        found: list[tuple[Event, Plan]] = []
        for event in (each for each in self.run_events if each.seq <= self.seq):
            if isinstance(event, internal.RunCompiled):
                found.append((event, event.plan))
            elif isinstance(event, events.RunResumed) and event.revision:
                found.append((event, event.revision.plan))
        return found

    @property
    def plan(self) -> Plan:
        return self.plans[-1][1]

    @property
    def submissions(self) -> list[RunSubmitted]:
        """The first, and each revision."""
        found = []
        for event in (each for each in self.run_events if each.seq <= self.seq):
            if isinstance(event, RunSubmitted):
                found.append(event)
            elif isinstance(event, events.RunResumed) and event.revision:
                found.append(event.revision.submission)
        return found

    @property
    def endings(self) -> list[events.Ending]:
        """The ends of its epochs, but for a forced one after another that had outputs."""
        ends = [e for e in self.run_events if isinstance(e, events.Ending) and e.seq <= self.seq]
        return [each for each in ends if each.has_evaluated or each is ends[0]]

    async def every(self, kind: type[E], node_id: str) -> list[E]:
        """A node's events of one type."""
        if node_id not in self._node_events:
            self._node_events[node_id] = await self.reader.events_of(self.run_id, [node_id])
        return [e for e in self._node_events[node_id] if isinstance(e, kind) and e.seq <= self.seq]

    async def last(self, kind: type[E], node_id: str) -> E | None:
        return next(reversed(await self.every(kind, node_id)), None)

    async def spec(self, node_id: str) -> NodeSpec | None:
        return find_spec(self.plan, await self._generated(node_id), node_id)[0]

    async def graph_in(self, group: str | None) -> Graph | None:
        """The graph of a group, or with None that of the run."""
        if group is None:
            return self.plan.graphs[self.plan.entry]
        generated = await self._generated(group)
        spec, plan = find_spec(self.plan, generated, group)
        if not (spec and isinstance(spec.body, Call)):
            return None
        if spec.body.generated:
            return own.graphs[own.entry] if (own := generated.get(group)) else None
        return plan.graphs[spec.body.graph]

    async def _generated(self, node_id: str) -> dict[str, Plan]:
        compiled = [
            await self.last(internal.GraphCompiled, n) for n in (node_id, *ancestors(node_id))
        ]
        return {each.node_id: each.plan for each in compiled if each and each.plan}


def last_with(labels: dict[str, str], endings: list[events.Ending]) -> events.Ending | None:
    """The last ending that gave the run these labels, or the last of all if none did."""
    having = [each for each in endings if labels.items() <= (each.labels or {}).items()]
    return next(reversed(having or endings), None)


def outputs_at(end: events.Ending) -> dict[str, Json]:
    return end.outputs if isinstance(end, events.RunSucceeded) else end.outputs_so_far
