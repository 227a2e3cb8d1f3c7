"""The `Reader` that reads runs through the gateway."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Final, TypeVar

from pydantic import BaseModel
from pydantic_core import from_json

from refloat.client.http_connection import HttpConnection, Misdirected
from refloat.client.reading import Explanation
from refloat.client.sending import Interrupted, Unanswered
from refloat.common.errors import Unreachable
from refloat.protocol import internal
from refloat.protocol.commands import check_run_id, no_such_run
from refloat.protocol.events import Event, RunSubmitted
from refloat.runs.lineage import Lineage
from refloat.runs.models import Run, RunSummary
from refloat.runs.views import NodeDetail, NodePage, NodeQuery, RunOverview, RunPage, RunQuery

M = TypeVar("M", bound=BaseModel)

_PAUSE: Final = 1


class HttpReader:
    def __init__(self, connection: HttpConnection) -> None:
        self._connection = connection

    async def summary(self, run_id: str) -> RunSummary:
        return await self._get(RunSummary, f"client/{_path(run_id)}")

    async def overview(self, run_id: str) -> RunOverview:
        return await self._get(RunOverview, _path(run_id), nodes=False)

    async def nodes(self, run_id: str, query: NodeQuery) -> NodePage:
        return await self._get(NodePage, f"{_path(run_id)}/nodes", **dict(query))

    async def node(self, run_id: str, node_id: str) -> NodeDetail:
        return await self._get(NodeDetail, f"client/{_path(run_id)}/node", node=node_id)

    async def whole(self, run_id: str) -> Run:
        return await self._get(Run, _path(run_id))

    async def submission(self, run_id: str, epoch: int | None = None) -> RunSubmitted:
        return await self._get(RunSubmitted, f"client/{_path(run_id)}/submission", epoch=epoch)

    async def lineage(self, run_id: str, node_id: str | None, output: str) -> Lineage:
        return await self._get(Lineage, f"{_path(run_id)}/lineage", node=node_id, name=output)

    async def explain(self, run_id: str) -> Explanation:
        return await self._get(Explanation, f"{_path(run_id)}/why")

    async def runs(self, query: RunQuery) -> RunPage:
        return await self._get(RunPage, "runs", **query.model_dump(mode="json"))

    async def follow(
        self, run_id: str, after: int = 0, *, stay: bool = False
    ) -> AsyncGenerator[Event | None, None]:
        """Once it has had an answer, it connects again for as long as it takes.

        It then asks for the last event once more. If another comes in its place, the journal has
        lost events meanwhile, and it starts again from the first.
        """
        last: Event | None = None
        has_answered, run_uid = False, ""
        while True:
            repeated, start = last, last.seq - 1 if last else after
            try:
                async with aclosing(self._events(run_id, start, stay)) as events:
                    async for event in events:
                        has_answered = True
                        if event and event.run_uid != (run_uid := run_uid or event.run_uid):
                            raise no_such_run(run_id)
                        if event and repeated:
                            if (event.seq, event.time) != (repeated.seq, repeated.time):
                                break
                            repeated = None
                            continue
                        last = event or last
                        yield event
                    else:
                        if not repeated:
                            return
                last, after = None, 0
            except Unreachable as error:
                if not has_answered or isinstance(error, Misdirected | Unanswered):
                    raise
                yield None
                await asyncio.sleep(_PAUSE)

    async def _events(
        self, run_id: str, after: int, stay: bool
    ) -> AsyncGenerator[Event | None, None]:
        """One stream, which has a line for each event, an empty one for None, and then `end`."""
        path, query = f"client/{_path(run_id)}/events", {"after": after, "stay": stay}
        unfinished = bytearray()
        async with aclosing(self._connection.stream("GET", path, query=query)) as chunks:
            async for chunk in chunks:
                *ends, rest = chunk.split(b"\n")
                for end in ends:
                    line, unfinished = bytes(unfinished + end), bytearray()
                    if line == b"end":
                        return
                    if line.startswith(b'{"error"'):
                        raise self._connection.error_in(line)
                    event = internal.parse(from_json(line)) if line else None
                    yield event if isinstance(event, Event) else None
                unfinished += rest
        raise Interrupted("the gateway has closed the stream of events.")

    async def _get(self, kind: type[M], path: str, **query: Any) -> M:
        return kind.model_validate_json(await self._connection.call("GET", path, query=query))


def _path(run_id: str) -> str:
    return f"runs/{check_run_id(run_id)}"
