"""Follows a value back through groups, loops and other runs, to the attempts that made it.

The plan's terms say what each input reads, so nothing has to be recorded for this. If a term reads
several values, all of them count.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Final, NamedTuple, TypeAlias

from refloat.client.past import EventReader, Past, last_with, outputs_at
from refloat.common.errors import Refused
from refloat.plan.model import Call, Loop, NodeSpec, Search
from refloat.plan.terms import Address, Apply, Cel, Read, Term, addresses, children
from refloat.protocol import events
from refloat.protocol.node_ids import ancestors, child_id, item_id, item_number
from refloat.runs.lineage import Source

_ITEMS: Final = 20
"""How many of a loop's items are followed."""
_STEPS: Final = 5000


class Found(NamedTuple):
    """A source, with its run as it was when the value was read, unless that run is gone."""

    source: Source
    past: Past | None


Sources: TypeAlias = list[Found]


class _Reading(NamedTuple):
    """One address that a term reads. `item` is the only one of that value that matters."""

    address: Address
    term: Term
    item: int | None


@dataclass
class DataFlow:
    reader: EventReader
    notes: dict[str, None] = field(default_factory=dict)
    _runs: dict[str, Past | None] = field(default_factory=dict)
    _steps: int = 0

    async def run(self, run_id: str) -> Past | None:
        if run_id not in self._runs:
            self._runs[run_id] = None
            with suppress(Refused):
                self._runs[run_id] = await Past.of(self.reader, run_id)
        return self._runs[run_id]

    async def of_term(
        self, past: Past, node_id: str, term: Term, index: int | None = None
    ) -> Sources:
        """The sources of a term in the definition of a node."""
        return [f for each in _readings(term, index) for f in await self._by(past, node_id, each)]

    async def of_order(self, past: Past, node_id: str) -> Sources:
        """The nodes that a node, or a loop or a group around it, is written to come `after`.

        Those that generated a graph around it count too, since they chose its code and constants.
        """
        found: Sources = []
        for each in (node_id, *ancestors(node_id)):
            spec, parent = await past.spec(each), next(ancestors(each), None)
            for name in spec.follows if spec else ():
                found += await self.of_output(past, child_id(parent, name), None)
            found += await self._of_generator(past, each, spec)
        return found

    async def of_run_output(self, past: Past, output: str) -> Sources:
        return await self._of_graph(past, None, output, None)

    async def of_output(
        self, past: Past, node_id: str, output: str | None, index: int | None = None
    ) -> Sources:
        """The sources of a node's output, or with None of all that it did."""
        if self._is_spent():
            return []
        spec, finished = await past.spec(node_id), await past.last(events.NodeFinished, node_id)
        if not (spec and finished and (finished.state == "succeeded" or finished.outputs)):
            return []
        if isinstance(spec.body, Call):
            found = await self._of_graph(past, node_id, output, index)
            return found or await self._of_generator(past, node_id, spec)
        if isinstance(spec.body, Loop | Search):
            return await self._of_items(past, spec.body, finished, output, index)
        # A kept result may be older than the last attempt, if that one never started.
        made = await past.last(events.NodeSucceeded, node_id) if finished.kept else None
        attempt = made.attempt if made and finished.state == "succeeded" else finished.attempt
        source = Source(run_id=past.run_id, node_id=node_id, attempt=attempt, output=output)
        return [Found(source, past)]

    async def _of_generator(self, past: Past, node_id: str, spec: NodeSpec | None) -> Sources:
        if not (spec and isinstance(spec.body, Call) and spec.body.generated):
            return []
        return await self.of_term(past, node_id, spec.inputs["source"])

    async def _of_graph(
        self, past: Past, group: str | None, output: str | None, index: int | None
    ) -> Sources:
        if (graph := await past.graph_in(group)) is None:
            return []
        if output is None:
            inside = [await self.of_output(past, child_id(group, n), None) for n in graph.nodes]
            return [each for found in inside for each in found]
        term = graph.outputs.get("result" if graph.spreads and not group else output, "")
        return [f for each in _readings(term, index) for f in await self._in(past, group, each)]

    async def _of_items(
        self,
        past: Past,
        body: Loop | Search,
        finished: events.NodeFinished,
        output: str | None,
        index: int | None,
    ) -> Sources:
        node_id, value = finished.node_id, finished.outputs.get(output or "")
        if isinstance(body, Search):
            trials = value if output else finished.outputs.get("trials")
            listed = trials if isinstance(trials, list) else [trials]
            numbers, output = [each["number"] for each in listed if each], None
        else:
            expanded = await past.last(events.NodeExpanded, node_id)
            numbers = list(range(len(expanded.items) if expanded else 0))
            # With skipped items or joined lists, a place in the list is not an item's number.
            is_in_step = output not in body.flatten and len(value or ()) == len(numbers)
            numbers = [index] if index is not None and is_in_step else numbers
        if len(numbers) > _ITEMS:
            self._note(f"only {_ITEMS} of the {len(numbers):,} items of {node_id} are followed")
        items = [await self.of_output(past, item_id(node_id, n), output) for n in numbers[:_ITEMS]]
        return [each for found in items for each in found]

    async def _by(self, past: Past, node_id: str, reading: _Reading) -> Sources:
        """The sources of an address, as one of a node's terms reads it."""
        parent = next(ancestors(node_id), None)
        if not (parent and node_id.endswith("]")):
            return await self._in(past, parent, reading)
        if reading.address[0] != "item":
            return await self._by(past, parent, reading)
        loop = await past.spec(parent)
        items = loop.inputs.get("items", "") if loop else ""
        return await self.of_term(past, parent, items, item_number(node_id))

    async def _in(self, past: Past, group: str | None, reading: _Reading) -> Sources:
        """The sources of an address, in the scope of a group's graph or of the top one."""
        (root, *rest), graph = reading.address, await past.graph_in(group)
        if graph is None or self._is_spent():
            return []
        if root == "tasks" and rest and rest[0] in graph.nodes:
            output = rest[2] if rest[1:2] == ["outputs"] and rest[2:] else None
            return await self.of_output(past, child_id(group, rest[0]), output, reading.item)
        if group is None:
            return await self._at_top(past, reading)
        spec = await past.spec(group)
        assert spec is not None and isinstance(spec.body, Call)
        found: Sources = []
        if root == "params":
            names = (
                spec.inputs if spec.body.generated or not rest else spec.inputs.keys() & rest[:1]
            )
            index = None if spec.body.generated else reading.item
            for name in names:
                found += await self.of_term(past, group, spec.inputs[name], index)
            if names and rest:
                return found
        return found + (await self._by(past, group, reading) if spec.body.inline else [])

    async def _at_top(self, past: Past, reading: _Reading) -> Sources:
        root, *rest = reading.address
        found: Sources = []
        if root == "params":
            for name in rest[:1] or past.submissions[-1].params:
                found.append(Found(Source(run_id=past.run_id, parameter=name), past))
                found += await self._of_trigger(past, name)
        for name in (rest[:1] or past.plan.previous) if root == "previous" else ():
            if earlier := past.plan.previous[name].found:
                plans = (
                    e for e, p in past.plans if p.previous.get(name) == past.plan.previous[name]
                )
                read = _outputs_read(reading.term, ["previous", name])
                labels = past.plan.previous[name].labels
                found += await self._of_run(earlier["run_id"], next(plans).time, read, labels)
        return found

    async def _of_trigger(self, past: Past, name: str) -> Sources:
        """The sources of a parameter that the end of another run has given, unless a retry has."""
        first, last = past.submissions[0], past.submissions[-1]
        trigger = first.trigger
        if not trigger or trigger.kind != "run" or first.params.get(name) != last.params.get(name):
            return []
        other = await self.run(trigger.source)
        source_name = (await self.reader.summary(trigger.source)).pipeline_name if other else None
        for each in past.plans[0][1].triggers:
            term = each.params.get(name, "")
            reads_outputs = any(a[2:] in ((), ("outputs",)) and "run" in a for a in addresses(term))
            if each.kind == "run" and source_name in (None, each.source) and reads_outputs:
                read = _outputs_read(term, ["trigger", "run"])
                return await self._of_run(trigger.source, trigger.time, read, {})
        return []

    async def _of_run(
        self, run_id: str, time: datetime, read: list[str], labels: dict[str, str]
    ) -> Sources:
        """The sources of those outputs of another run that are `read`, as they were at `time`."""
        past = await self.run(run_id)
        # A new run may have the id of the one that is meant.
        ends = [each for each in past.endings if each.time <= time] if past else []
        if not (past and (end := last_with(labels, ends))):
            self._note(f"run {run_id} has been deleted, so what it used is not known")
            return [Found(Source(run_id=run_id), None)]
        outputs = outputs_at(end)
        names = read if read and outputs.keys() >= set(read) else outputs
        found = [await self.of_run_output(past.at(end), name) for name in names]
        return [each for sources in found for each in sources]

    def _is_spent(self) -> bool:
        self._steps += 1
        if self._steps > _STEPS:
            self._note("it has too many parts to follow them all. Ask about one of its inputs")
        return self._steps > _STEPS

    def _note(self, text: str) -> None:
        self.notes[text] = None


def _outputs_read(term: Term, run: list[str]) -> list[str]:
    """The outputs that a term selects from the run at an address. "" stands for all of them.

    A term's addresses end at the run, so an expression's own words have to tell.
    """
    words = [*term.address, *term.keys] if isinstance(term, Read) else []
    if isinstance(term, Cel):
        words = re.findall(r"\w+(?:-\w+)*", re.sub(r"\.get(item|attr)\(", " ", term.source))
    read = [name for child in children(term) for name in _outputs_read(child, run)]
    for start in (n for n in range(len(words)) if words[n : n + 2] == run):
        field, name = [*words[start + 2 : start + 4], "", ""][:2]
        if field not in ("run_id", "null"):
            read.append(name if field == "outputs" else "")
    return list(dict.fromkeys(read))


def _readings(term: Term, index: int | None) -> list[_Reading]:
    """An item of a term's value is the same item of what it reads only if it passes that on."""
    parts = term.arguments if isinstance(term, Apply) and term.function == "zip" else [term]
    return [
        _Reading(address, part, index if isinstance(part, Read) and not part.keys else None)
        for part in parts
        for address in dict.fromkeys(addresses(part))
    ]
