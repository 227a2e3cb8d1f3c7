"""The routes that read runs and change nothing. All but the list are served from the `RunCache`."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Final, Literal

from fastapi import APIRouter, Header, Query
from pydantic_core import to_json
from starlette.responses import PlainTextResponse, Response, StreamingResponse

from refloat.bus.run_index import RunIndex
from refloat.common.model import Model
from refloat.plan.search import Objective, Trial
from refloat.protocol import events
from refloat.runs import leaderboards
from refloat.runs.models import NodeStateName, Run, RunStateName, RunSummary, find_node
from refloat.runs.projection import in_tree_order
from refloat_gateway.context import Ctx
from refloat_gateway.run_details import GraphNode, NodeDetail

router = APIRouter()

_MAX_SCANNED: Final = 20_000
"""How many runs one request looks through. So a page may be short and still have a `next`."""


class RunPage(Model):
    runs: list[RunSummary]
    next: int | None
    """The `cursor` for the next page."""


class RunOverview(Run):
    searches: list[str]


class NodePage(Model):
    nodes: list[GraphNode]
    total: int


class Leaderboard(Model):
    run_id: str
    node_id: str
    objective: Objective | None
    trials: list[Trial]


@router.get("/runs")
async def list_runs(
    context: Ctx,
    state: RunStateName | None = None,
    search: Annotated[str, Query(description="Part of the id or the name.")] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    cursor: Annotated[int | None, Query(ge=1)] = None,
) -> RunPage:
    """List runs. Those that most recently started or ended come first."""
    runs: list[RunSummary] = []
    scanned = 0
    last_position = None
    wanted = _normalised(search)
    async with aclosing(RunIndex(context.bus).latest(cursor)) as latest:
        async for position, run in latest:
            has_state = state in (None, run.state)
            matches = has_state and wanted in _normalised(f"{run.run_id} {run.name}")
            if (matches and len(runs) == limit) or scanned == _MAX_SCANNED:
                return RunPage(runs=runs, next=last_position)
            if matches:
                runs.append(run)
            scanned += 1
            last_position = position
    return RunPage(runs=runs, next=None)


@router.get("/runs/{run_id}")
async def get_run(context: Ctx, run_id: str, nodes: bool = True) -> RunOverview:
    """A run, with its `cause` if it failed.

    For a large run, pass `nodes=false` and read its nodes in pages from `/runs/{run_id}/nodes`.
    """
    run = (await context.run_cache.details(run_id)).run
    searches = [node.id for node in run.nodes if node.objective]
    return RunOverview(
        **dict(run) | {"nodes": in_tree_order(run.nodes) if nodes else []}, searches=searches
    )


@router.get("/runs/{run_id}/source", response_class=PlainTextResponse)
async def get_source(context: Ctx, run_id: str) -> str:
    """The pipeline as it was submitted, or as the last retry revised it."""
    return (await context.run_cache.details(run_id)).submission.source


@router.get("/runs/{run_id}/nodes")
async def list_nodes(
    context: Ctx,
    run_id: str,
    parent: Annotated[
        str | None, Query(description="A group or a loop. By default the top level.")
    ] = None,
    deep: Annotated[bool, Query(description="List descendants that have had an attempt.")] = False,
    state: NodeStateName | None = None,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 200,
) -> NodePage:
    """One level of a run's graph."""
    details = await context.run_cache.details(run_id)
    nodes = details.select(find_node(details.run, parent).id if parent else None, state, deep=deep)
    return NodePage(nodes=details.graph_nodes(nodes[offset : offset + limit]), total=len(nodes))


@router.get("/runs/{run_id}/node")
async def get_node(context: Ctx, run_id: str, node: str) -> NodeDetail:
    """A node, with its inputs."""
    details = await context.run_cache.details(run_id)
    return details.node_detail(find_node(details.run, node))


@router.get(
    "/runs/{run_id}/trials",
    response_model=Leaderboard,
    responses={200: {"content": {"text/csv": {}}}},
)
async def list_trials(
    context: Ctx, run_id: str, node: str | None = None, format: Literal["json", "csv"] = "json"
) -> Leaderboard | Response:
    """A search's trials, the best first."""
    run = (await context.run_cache.details(run_id)).run
    search = leaderboards.find_search(run, node)
    board = leaderboards.leaderboard(run, search)
    if format == "csv":
        headers = {"Content-Disposition": f'attachment; filename="{run_id}.csv"'}
        return Response(leaderboards.as_csv(board), media_type="text/csv", headers=headers)
    return Leaderboard(run_id=run_id, node_id=search.id, objective=search.objective, trials=board)


@router.get(
    "/runs/{run_id}/events",
    response_class=Response,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def follow_events(
    context: Ctx,
    run_id: str,
    after: Annotated[int, Query(ge=0, description="The last `seq` that was seen.")] = 0,
    last_event_id: Annotated[int | None, Header(ge=0)] = None,
    stay: Annotated[bool, Query(description="Stay open after the run ends, for a retry.")] = False,
) -> Response:
    """A run's public events as server-sent events, whose ids are their `seq`."""
    run = (await context.run_cache.details(run_id)).run
    after = after if last_event_id is None else last_event_id
    if run.finished and after >= run.seq and not stay:
        return Response(status_code=204)  # This status tells an EventSource not to reconnect.

    # `fastapi.sse` does not fit here. A route that yields cannot answer 204, and its keep-alive is
    # longer than the three bytes by which the dashboard tells a keep-alive from an event.
    async def lines() -> AsyncIterator[bytes]:
        following = context.run_cache.follow(run_id, after, stay=stay, stop=context.closing)
        async with aclosing(following):
            async for event in following:
                if isinstance(event, events.PUBLIC_EVENTS):
                    yield b"id: %d\nevent: %s\ndata: %s\n\n" % (
                        event.seq,
                        event.type.encode(),
                        to_json(event),
                    )
                elif event is None:
                    yield b":\n\n"

    # The header keeps nginx from buffering the stream.
    return StreamingResponse(
        lines(), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"}
    )


def _normalised(text: str) -> str:
    """Text as a search compares it: in lower case, and with hyphens for spaces.

    The display name that kfp.Client gives a run is in the run's id, with hyphens for its spaces.
    """
    return text.lower().replace(" ", "-")
