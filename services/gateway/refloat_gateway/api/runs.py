"""The routes that read runs and change nothing. They are the `Reader`'s methods over HTTP."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Header, Query
from pydantic_core import to_json
from starlette.responses import PlainTextResponse, Response, StreamingResponse

from refloat.client.reading import Explanation, read_trials
from refloat.common.errors import RefloatError
from refloat.common.model import Model
from refloat.plan.search import Objective, Trial
from refloat.protocol import events
from refloat.runs import leaderboards
from refloat.runs.comparisons import Comparison
from refloat.runs.lineage import Lineage
from refloat.runs.views import NodeDetail, NodePage, NodeQuery, RunOverview, RunPage, RunQuery
from refloat_gateway.auth.roles import needs
from refloat_gateway.context import Ctx
from refloat_gateway.long_lists import with_long_list
from refloat_gateway.slow_answers import UNBUFFERED

router = APIRouter()


class Leaderboard(Model):
    run_id: str
    node_id: str
    objective: Objective | None
    trials: list[Trial]
    pareto: list[int]
    """With several objectives, the numbers of the trials on the Pareto front."""


@router.get("/runs")
@needs("viewer")
async def list_runs(context: Ctx, query: Annotated[RunQuery, Query()]) -> RunPage:
    """List runs, each with its metrics and its short parameters."""
    return await context.reader.runs(query)


@router.get("/compare")
@needs("viewer")
async def compare_runs(context: Ctx, run: Annotated[list[str], Query()]) -> Comparison:
    """What differs between two to ten runs, and their metrics."""
    return await context.transport.compare(run)


@router.get("/runs/{run_id}", response_model=RunOverview)
@needs("viewer")
async def get_run(context: Ctx, run_id: str, nodes: bool = True) -> RunOverview | Response:
    """A run, with its `cause` if it failed.

    For a large run, pass `nodes=false` and read its nodes in pages from `/runs/{run_id}/nodes`.
    """
    if not nodes:
        return await context.reader.overview(run_id)
    run = await context.reader.whole(run_id)
    head = {name: value for name, value in run if name != "nodes"}
    head["searches"] = [node.id for node in run.nodes if node.objective]
    head["counts"] = Counter(node.state for node in run.nodes)
    return with_long_list(head | {"nodes": []}, run.nodes)


@router.get("/runs/{run_id}/why")
@needs("viewer")
async def explain_run(context: Ctx, run_id: str) -> Explanation:
    """Why a run failed, or what it waits for."""
    return await context.reader.explain(run_id)


@router.get("/runs/{run_id}/source", response_class=PlainTextResponse)
@needs("viewer")
async def get_source(context: Ctx, run_id: str) -> str:
    """The pipeline as it was submitted, or as the last retry revised it."""
    return (await context.reader.submission(run_id)).source


@router.get("/runs/{run_id}/nodes")
@needs("viewer")
async def list_nodes(context: Ctx, run_id: str, query: Annotated[NodeQuery, Query()]) -> NodePage:
    """One level of a run's graph."""
    return await context.reader.nodes(run_id, query)


@router.get("/runs/{run_id}/node")
@needs("viewer")
async def get_node(context: Ctx, run_id: str, node: str) -> NodeDetail:
    """A node, with its inputs."""
    return await context.reader.node(run_id, node)


@router.get("/runs/{run_id}/lineage")
@needs("viewer")
async def get_lineage(context: Ctx, run_id: str, name: str, node: str | None = None) -> Lineage:
    """What made the output `name` of a node, or without `node` of the run."""
    return await context.reader.lineage(run_id, node, name)


@router.get(
    "/runs/{run_id}/trials",
    response_model=Leaderboard,
    responses={200: {"content": {"text/csv": {}}}},
)
@needs("viewer")
async def list_trials(
    context: Ctx, run_id: str, node: str | None = None, format: Literal["json", "csv"] = "json"
) -> Leaderboard | Response:
    """A search's trials, the best first."""
    search, board = await read_trials(context.reader, run_id, node)
    if format == "csv":
        headers = {"Content-Disposition": f'attachment; filename="{run_id}.csv"'}
        return Response(leaderboards.as_csv(board), media_type="text/csv", headers=headers)
    return Leaderboard(
        run_id=run_id,
        node_id=search.id,
        objective=search.objective,
        trials=board,
        pareto=leaderboards.pareto_numbers(search, board),
    )


@router.get(
    "/runs/{run_id}/events",
    response_class=Response,
    responses={200: {"content": {"text/event-stream": {}}}},
)
@needs("viewer")
async def follow_events(
    context: Ctx,
    run_id: str,
    after: Annotated[int, Query(ge=0, description="The last `seq` that was seen.")] = 0,
    last_event_id: Annotated[int | None, Header(ge=0)] = None,
    stay: Annotated[bool, Query(description="Stay open after the run ends, for a retry.")] = False,
) -> Response:
    """A run's public events as server-sent events, whose ids are their `seq`."""
    run = await context.reader.summary(run_id)
    after = after if last_event_id is None else last_event_id
    if run.finished and after >= run.seq and not stay:
        return Response(status_code=204)  # This status tells an EventSource not to reconnect.

    # `fastapi.sse` does not fit here. A route that yields cannot answer 204, and its keep-alive is
    # longer than the three bytes by which the dashboard tells a keep-alive from an event.
    async def lines() -> AsyncIterator[bytes]:
        following = context.reader.follow(run_id, after, stay=stay)
        # If the run is deleted, the events just end. A response that has begun cannot say more.
        with suppress(RefloatError):
            async with aclosing(following):
                async for event in following:
                    if isinstance(event, events.PUBLIC_EVENTS):
                        fields = event.seq, event.type.encode(), to_json(event, exclude={"items"})
                        yield b"id: %d\nevent: %s\ndata: %s\n\n" % fields
                    elif event is None:
                        yield b":\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream", headers=UNBUFFERED)
