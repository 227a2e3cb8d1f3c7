"""`Reader`, the one interface through which commands, clients and the gateway read runs.

Each method is one request, whose arguments and answer are plain JSON. `bus_reader.py` implements it
on the bus, and `http_reader.py` through the gateway. Only `whole` and `follow` take long for a
large run.
"""

from collections.abc import AsyncGenerator
from typing import Final, Protocol

from pydantic import ValidationError

from refloat.bus.discovery import Finding
from refloat.common.errors import Refused
from refloat.common.model import utc_now
from refloat.common.problems import Problem, describe_errors
from refloat.plan.search import Trial
from refloat.protocol.events import Cause, Event, RunSubmitted
from refloat.runs import leaderboards
from refloat.runs.lineage import Lineage
from refloat.runs.listing import check_column
from refloat.runs.models import ListedRun, Node, NodeStateName, Run, RunSummary
from refloat.runs.views import (
    GraphNode,
    NodeDetail,
    NodePage,
    NodeQuery,
    RunOverview,
    RunPage,
    RunQuery,
)

EXPLAINED: Final = 100
"""How many failed nodes an explanation lists at most, and how many that are waiting."""
_PASSES: Final = 3


class Explanation(RunSummary):
    """Why a run failed, or what it waits for."""

    cause: Cause | None
    problems: list[Problem]
    nodes: list[Node]
    """The nodes that have failed or are waiting, or the first hundred of each."""
    counts: dict[str, int]
    """How many of all its nodes are in each state."""
    failures: int
    """How many nodes failed in an attempt of their own, and were not allowed to."""
    findings: list[Finding]
    """What holds up an unfinished run outside its nodes, such as a service that is down."""


class Reader(Protocol):
    """Each answer shows a run as it is now. Each method raises Refused if there is no such run."""

    async def summary(self, run_id: str) -> RunSummary: ...

    async def overview(self, run_id: str) -> RunOverview:
        """All of a run but its nodes."""

    async def nodes(self, run_id: str, query: NodeQuery) -> NodePage: ...

    async def node(self, run_id: str, node_id: str) -> NodeDetail: ...

    async def whole(self, run_id: str) -> Run:
        """A run with all its nodes, which is the caller's to keep or change."""

    async def submission(self, run_id: str, epoch: int | None = None) -> RunSubmitted:
        """The submission, with the revisions that resumes have made until now or that `epoch`."""

    async def lineage(self, run_id: str, node_id: str | None, output: str) -> Lineage:
        """What made an output of a node, or with None one of the run."""

    async def explain(self, run_id: str) -> Explanation: ...

    def follow(
        self, run_id: str, after: int = 0, *, stay: bool = False
    ) -> AsyncGenerator[Event | None, None]:
        """The events after the `seq` `after`, and None whenever nothing has come for a while.

        It ends with the run, unless it is to `stay` for a resume. If the journal loses events that
        were yielded, it starts again from the first.
        """

    async def runs(self, query: RunQuery) -> RunPage: ...


async def every_node(
    reader: Reader,
    run_id: str,
    parent: str | None,
    *,
    deep: bool,
    state: NodeStateName | None = None,
) -> AsyncGenerator[GraphNode, None]:
    """The nodes in `parent`, read a page at a time."""
    query = NodeQuery(parent=parent, deep=deep, attempted=False, state=state, limit=1000)
    seen = set[str]()  # A node moves to a later page when the run adds one before it.
    while True:
        page = await reader.nodes(run_id, query)
        for node in page.nodes:
            if node.id not in seen:
                seen.add(node.id)
                yield node
        query.offset += query.limit
        if query.offset >= page.total:
            return


async def every_run(
    reader: Reader, most: int | None = None, **filters: object
) -> tuple[list[ListedRun], int | None]:
    """The runs that pass the `filters` of a `RunQuery`, each once, and how many do, if known.

    They are in the order of `sort`. Without that they are those that most recently changed, and
    the one that started last comes first.
    """
    try:
        query = RunQuery.model_validate(filters | {"limit": min(most or 1000, 1000)})
    except ValidationError as error:
        raise Refused("invalid", describe_errors(error)) from None
    found, passes = dict[str, ListedRun](), 1
    while True:
        page = await reader.runs(query)
        for run in page.runs:
            found.setdefault(run.run_id, run)
        total = page.stored if page.total is None and not query.is_filtered else page.total
        # A run that starts or ends meanwhile moves to the front, where another pass finds it.
        passes += page.next is None
        has_all = total is not None and len(found) >= total
        is_complete = page.next is None and (has_all or passes > _PASSES - (total is None))
        if is_complete or (most and len(found) >= most):
            break
        query.cursor = page.next
    runs = list(found.values())[: most or None]
    if not query.sort:
        runs.sort(key=lambda run: run.started_at or utc_now(), reverse=True)
    elif runs:
        check_column(runs, query.sort)
    return runs, len(found) if total is None and page.next is None else total


async def run_with_node(reader: Reader, run_id: str, node_id: str) -> Run:
    """As much of a run as is needed to find a node's attempts and outputs.

    A group comes with its first child, which an error can name.
    """
    summary, node = await reader.summary(run_id), await reader.node(run_id, node_id)
    inside = await reader.nodes(run_id, NodeQuery(parent=node_id, limit=1)) if node.counts else None
    return Run(**dict(summary), nodes=[node, *(inside.nodes if inside else ())])


async def run_with_trials(reader: Reader, run: Run, search_ids: list[str]) -> Run:
    """A copy of `run`, whose nodes are these searches and their trials."""
    nodes: list[Node] = []
    for search_id in search_ids:
        nodes.append(await reader.node(run.run_id, search_id))
        nodes += [each async for each in every_node(reader, run.run_id, search_id, deep=False)]
    return run.model_copy(update={"nodes": nodes})


async def read_trials(reader: Reader, run_id: str, node_id: str | None) -> tuple[Node, list[Trial]]:
    """A search and its trials, the best first. With None it is the run's only search."""
    overview = await reader.overview(run_id)
    search_id = leaderboards.choose_search(run_id, overview.searches, node_id)
    run = await run_with_trials(reader, overview, [search_id])
    return run.nodes[0], leaderboards.leaderboard(run, run.nodes[0])
