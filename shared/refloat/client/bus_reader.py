"""The `Reader` that reads runs from the bus, and so needs no service to be running.

It keeps the runs that were most recently asked for open, so that a request replays no journal.
"""

import asyncio
import bisect
import copy
from collections import OrderedDict
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterable
from contextlib import aclosing, suppress
from functools import cache, partial
from typing import Final, Self, TypeVar

from refloat.bus.connection import Bus
from refloat.bus.cursor import JournalChanged
from refloat.bus.index_copy import IndexCopy
from refloat.bus.pool_ledger import PoolLedger
from refloat.bus.run_index import RunIndex
from refloat.bus.stalls import find_stalls
from refloat.client import tracing_back
from refloat.client.bus_errors import call_bus, translating_errors
from refloat.client.following import RunFollower
from refloat.client.open_run import OpenRun
from refloat.client.past import Past, last_with, outputs_at
from refloat.client.reading import EXPLAINED, Explanation
from refloat.client.whole_runs import WholeRuns
from refloat.common import limits
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.teams import DEFAULT_PROJECT
from refloat.plan.model import Task
from refloat.protocol import events
from refloat.protocol.commands import check_run_id, no_such_run
from refloat.protocol.events import Event, RunSubmitted
from refloat.protocol.pools import waiting_for
from refloat.runs import listing
from refloat.runs.lineage import Lineage
from refloat.runs.models import Node, Run, RunSummary, no_such_node
from refloat.runs.views import NodeDetail, NodePage, NodeQuery, RunOverview, RunPage, RunQuery

T = TypeVar("T")

_MAX_BYTES: Final = 64 * limits.MIB
"""The size of the open runs, apart from the largest.

If that one counted, a request for any other run would drop it, and it would be loaded each time.
"""
_MAX_OPEN: Final = 512
_MAX_PASSED_OVER: Final = 3000
"""After so many runs in a row that do not fit, a list expects to have to read them all."""


class BusReader:
    """A service gives it the event `closing`, which ends its followers. See `RunFollower`."""

    def __init__(self, bus: Bus, closing: asyncio.Event | None = None) -> None:
        self._bus, self._closing = bus, closing
        self._open: OrderedDict[str, OpenRun] = OrderedDict()
        """The least recently used comes first."""
        self._pools = cache(partial(PoolLedger, bus))
        self._index_copy = IndexCopy(bus)
        self._whole_runs = WholeRuns(bus, keeps=closing is not None)
        self.project = DEFAULT_PROJECT
        """The one whose runs it lists."""
        self._is_confined = False

    def within(self, project: str, *, is_confined: bool = False) -> Self:
        """A reader that shares what this one has read. If confined, it finds no other's runs."""
        other = copy.copy(self)
        other.project, other._is_confined = project, is_confined or self._is_confined
        return other

    async def listed(self, run_id: str) -> RunSummary | None:
        """A run of any project as the index has it, which takes no replay."""
        return await call_bus(self._bus, lambda: RunIndex(self._bus).get(check_run_id(run_id)))

    async def project_of(self, run_id: str) -> str | None:
        """None if there is no such run. The index may know it even if its journal is damaged."""
        if run := await self.listed(run_id):
            return run.project
        with suppress(Refused):
            return (await self.summary(run_id)).project
        return None

    async def summary(self, run_id: str) -> RunSummary:
        async def answer(run: OpenRun) -> RunSummary:
            return run.outline.summary.model_copy()

        return await self._ask(run_id, answer)

    async def overview(self, run_id: str) -> RunOverview:
        async def answer(run: OpenRun) -> RunOverview:
            outline, found = run.outline, (await run.details([])).projection.run
            fields = dict(found) | dict(outline.summary)
            return RunOverview(**fields, searches=outline.searches(), counts=outline.counts())

        return await self._ask(run_id, answer)

    async def nodes(self, run_id: str, query: NodeQuery) -> NodePage:
        async def answer(run: OpenRun) -> NodePage:
            outline, deep = run.outline, query.deep
            parent = _existing(run, query.parent) if query.parent else ""
            found = outline.select(parent, query.state, deep=deep, queued=deep and query.attempted)
            page = found[query.offset : query.offset + query.limit]
            if not page:
                return NodePage(nodes=[], total=len(found))
            details = await run.details(page, with_plan=True)
            nodes = [details.graph_node(each, outline.counts(each)) for each in page]
            await self._name_holders(outline.summary, nodes)
            return NodePage(nodes=nodes, total=len(found))

        return await self._ask(run_id, answer)

    async def node(self, run_id: str, node_id: str) -> NodeDetail:
        async def answer(run: OpenRun) -> NodeDetail:
            details = await run.details([_existing(run, node_id)], with_plan=True)
            node = details.graph_node(node_id, run.outline.counts(node_id))
            await self._name_holders(run.outline.summary, [node])
            inputs, spec = details.inputs.get(node_id), details.spec(node_id)
            task = spec.body if spec and isinstance(spec.body, Task) else None
            return NodeDetail(
                **dict(node),
                inputs=inputs or {},
                has_inputs=inputs is not None,
                task=task,
                collector=details.collector(node_id),
                origin=details.origins.get(node_id) if node.cached_from else None,
            )

        return await self._ask(run_id, answer)

    async def whole(self, run_id: str) -> Run:
        run = await self._whole_runs.get(check_run_id(run_id))
        self._check_project(run_id, run.project)
        await call_bus(self._bus, lambda: self._name_holders(run, run.nodes))
        return run

    async def submission(self, run_id: str, epoch: int | None = None) -> RunSubmitted:
        async def answer(run: OpenRun) -> RunSubmitted:
            if epoch is not None and not 1 <= epoch <= (last := run.outline.summary.epoch):
                raise Refused(
                    "not_found", f"run {run_id} has no epoch {epoch}; its last is {last}."
                )
            begun = [
                p for kind, p in run.outline.run_events if kind in ("RunResumed", "RunSubmitted")
            ]
            for place in reversed(begun[:epoch]):
                match (await run.events([place]))[0]:
                    case events.RunResumed(revision=revision) if revision:
                        return revision.submission
                    case RunSubmitted() as submission:
                        return submission
            raise AssertionError("a journal begins with its submission")

        return await self._ask(run_id, answer)

    async def events_of(self, run_id: str, node_ids: Collection[str] | None) -> list[Event]:
        """The events of these nodes in every epoch, or with None those of the run itself."""

        async def answer(run: OpenRun) -> list[Event]:
            if node_ids is None:
                return await run.events([place for _, place in run.outline.run_events])
            return await run.events(
                sorted(p for each in node_ids for p in run.outline.places(each))
            )

        return await self._ask(run_id, answer)

    async def last_outputs(self, run_id: str, labels: dict[str, str]) -> dict[str, Json]:
        """The outputs of a run when it last ended with these labels, whatever has come since."""
        end = last_with(labels, (await Past.of(self, run_id)).endings)
        return outputs_at(end) if end else {}

    async def lineage(self, run_id: str, node_id: str | None, output: str) -> Lineage:
        return await tracing_back.lineage_of(self, run_id, node_id, output)

    async def explain(self, run_id: str) -> Explanation:
        async def answer(run: OpenRun) -> Explanation:
            outline, whole = run.outline, (await run.details([])).projection.run
            own, others = outline.failures()
            cause = whole.cause and whole.cause.node_id
            first = [cause] if cause and (cause in own or cause in others) else []
            # A tenth of the room is kept for the groups and searches that those nodes have failed.
            few_others = others[: max(EXPLAINED // 10, EXPLAINED - len(own))]
            failed = list(dict.fromkeys(first + few_others + own))[:EXPLAINED]
            chosen = {*failed, *outline.select(state="waiting", deep=True)[:EXPLAINED]}
            projection = (await run.details(chosen)).projection
            await self._name_holders(outline.summary, projection.run.nodes)
            return Explanation(
                **dict(outline.summary),
                cause=whole.cause,
                problems=whole.problems,
                nodes=list(map(projection.node, outline.in_order(chosen))),
                counts=outline.counts(),
                failures=len(own),
                findings=[],
            )

        explanation = await self._ask(run_id, answer)
        explanation.findings = await call_bus(
            self._bus, lambda: find_stalls(self._bus, explanation)
        )
        return explanation

    async def follow(
        self, run_id: str, after: int = 0, *, stay: bool = False
    ) -> AsyncGenerator[Event | None, None]:
        async def start(run: OpenRun) -> RunFollower:
            summary = run.outline.summary
            # Whoever has seen more than there is saw events that the journal has since lost.
            is_ahead = after > summary.seq and (stay or not summary.finished)
            seen = 0 if is_ahead else after
            # It must read the last commit itself, to know whether that ended the run.
            bookmark = run.bookmark(min(seen, summary.seq - 1))
            return RunFollower(
                self._bus, run_id, start=bookmark, after=seen, stay=stay, stop=self._closing
            )

        follower = RunFollower(self._bus, check_run_id(run_id), stay=stay, stop=self._closing)
        if after:
            follower = await self._ask(run_id, start)
        with translating_errors(self._bus):
            async with aclosing(follower.events()) as followed:
                async for event in followed:
                    if isinstance(event, RunSubmitted):
                        self._check_project(run_id, event.chosen_project)
                    yield event

    async def runs(self, query: RunQuery) -> RunPage:
        # A command that asks once is served sooner by reading only as far back as it must.
        is_near = not query.sort and self._closing is None
        page = await call_bus(self._bus, lambda: self._latest_runs(query)) if is_near else None
        if page is None:
            page = await asyncio.to_thread(listing.page_of, await self.every_row(), query)
        if self.project == DEFAULT_PROJECT:
            page.stored = await call_bus(self._bus, RunIndex(self._bus).count)
        return page

    async def every_row(self) -> list[listing.Row]:
        """All the project's runs, starting with the one that changed last."""
        return await call_bus(self._bus, lambda: self._index_copy.rows(self.project))

    async def _latest_runs(self, query: RunQuery) -> RunPage | None:
        """None if few runs fit. The copy then serves, which a second pass need not read again."""
        page, fits = RunPage(runs=[], next=None, stored=None), listing.filter_for(query)
        last_position, passed_over = None, 0
        async with aclosing(RunIndex(self._bus).latest(query.cursor)) as latest:
            async for row in latest:
                if row.project == self.project and fits(row):
                    if len(page.runs) == query.limit:
                        page.next = last_position
                        break
                    page.runs.append(row.run)
                    passed_over = 0
                elif (passed_over := passed_over + 1) > _MAX_PASSED_OVER:
                    return None
                last_position = row.position
        return page

    async def _name_holders(self, run: RunSummary, nodes: Iterable[Node]) -> None:
        """Have each node that waits for a pool say who holds it now, which no journal knows."""
        if waiting := [node for node in nodes if node.waits_for == "pool"]:
            tickets, _ = await self._pools(run.project).read()
            holders = [each for each in tickets if each.holds]
            own = {each.portions for each in tickets if each.run_id == run.run_id}
            # Not every node has a ticket yet, but one that waits for the same pools has.
            reasons = {waiting_for(shares): waiting_for(shares, holders) for shares in own}
            for node in waiting:
                node.reason = reasons.get(node.reason, node.reason)

    async def _ask(self, run_id: str, answer: Callable[[OpenRun], Awaitable[T]]) -> T:
        """Bring a run up to date, and answer from it while no other request can change it."""
        known = self._open.pop(check_run_id(run_id), None)
        run = self._open[run_id] = known or OpenRun(self._bus, run_id)
        size_before = run.size if known else 0

        async def attempt() -> T:
            for _ in range(3):
                try:
                    await run.catch_up()
                    self._check_project(run_id, run.outline.summary.project)
                    return await answer(run)
                except JournalChanged:
                    run.start_again()
            raise ConnectionError(f"the journal of run {run_id} keeps changing while it is read")

        async with run.lock:
            try:
                return await call_bus(self._bus, attempt)
            except Refused:
                if not run.outline.summary.seq:
                    self._open.pop(run_id, None)
                raise
            finally:
                if run.size > size_before:
                    self._shrink()

    def _check_project(self, run_id: str, project: str) -> None:
        if self._is_confined and project != self.project:
            raise no_such_run(run_id)

    def _shrink(self) -> None:
        """Drop the least recently used runs until the rest fit. One that is being read stays."""
        sizes = sorted(run.size for run in self._open.values())
        total = sum(sizes)
        for run_id, run in list(self._open.items()):
            if total - sizes[-1] <= _MAX_BYTES and len(sizes) <= _MAX_OPEN:
                return
            if not run.lock.locked():
                del self._open[run_id]
                del sizes[bisect.bisect_left(sizes, run.size)]
                total -= run.size


def _existing(run: OpenRun, node_id: str) -> str:
    if node_id not in run.outline:
        raise no_such_node(run.outline.summary.run_id, node_id, run.outline.ids())
    return node_id
