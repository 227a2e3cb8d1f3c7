"""The client for scripts and notebooks, which has no `await`.

It wraps a `Client` whose event loop runs in a background thread, and each method blocks until that
loop has the result. So it also works in a thread that has a running loop already, as in Jupyter.
"""

import builtins
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar, Unpack
from weakref import WeakSet

from anyio.from_thread import start_blocking_portal

from refloat.client.asynchronous import Client, RetryOptions
from refloat.client.preparing import Pipeline
from refloat.client.templates import TemplatePaths
from refloat.common.model import Json
from refloat.plan.model import BackendName
from refloat.protocol.events import Event, Forecast
from refloat.protocol.pipelines import StoredPipeline
from refloat.runs.models import ListedRun, Node, NodeStateName, Run, RunStateName, RunSummary

P = ParamSpec("P")
T = TypeVar("T")


class BlockingClient:
    """`Client` without `await`. See that class for what each method does.

    It connects when it is created, and works inside a running event loop too.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        project: str | None = None,
        prefix: str | None = None,
        home: str | os.PathLike[str] | None = None,
    ) -> None:
        self._client = Client(url, token=token, project=project, prefix=prefix, home=home)
        self._generators: WeakSet[AsyncGenerator[object, None]] = WeakSet()
        with ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal())
            # True cancels the calls that are still running, which `close` would otherwise wait for.
            stack.callback(self._portal.call, self._portal.stop, True)
            stack.enter_context(self._portal.wrap_async_context_manager(self._connected()))
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect and end the background thread. A program may also exit without this."""
        self._resources.close()

    def submit(
        self,
        pipeline: Pipeline,
        params: Mapping[str, Json] | None = None,
        *,
        run_id: str | None = None,
        backend: BackendName | None = None,
        cache: bool = True,
        reuse: bool = False,
        trials: int | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
        templates: TemplatePaths | None = None,
    ) -> str:
        return self._call(
            self._client.submit,
            pipeline,
            params,
            run_id=run_id,
            backend=backend,
            cache=cache,
            reuse=reuse,
            trials=trials,
            labels=labels,
            priority=priority,
            templates=templates,
        )

    def retry(self, run_id: str, **options: Unpack[RetryOptions]) -> int:
        return self._call(self._client.retry, run_id, **options)

    def forecast(self, run_id: str, **options: Unpack[RetryOptions]) -> builtins.list[Forecast]:
        return self._call(self._client.forecast, run_id, **options)

    def source(self, run_id: str) -> str:
        return self._call(self._client.source, run_id)

    def cancel(self, run_id: str, *, force: bool = False, if_epoch: int | None = None) -> None:
        self._call(self._client.cancel, run_id, force=force, if_epoch=if_epoch)

    def delete(self, run_id: str) -> None:
        self._call(self._client.delete, run_id)

    def get(self, run_id: str) -> Run:
        return self._call(self._client.get, run_id)

    def summary(self, run_id: str) -> RunSummary:
        return self._call(self._client.summary, run_id)

    def nodes(
        self,
        run_id: str,
        *,
        inside: str | None = None,
        state: NodeStateName | None = None,
        offset: int = 0,
        limit: int = 200,
    ) -> builtins.list[Node]:
        return self._call(
            self._client.nodes, run_id, inside=inside, state=state, offset=offset, limit=limit
        )

    def wait(self, run_id: str, *, timeout: float | None = None) -> Run:
        return self._call(self._client.wait, run_id, timeout=timeout)

    def events(self, run_id: str) -> Iterator[Event]:
        return self._iterate(self._client.events(run_id))

    def logs(
        self, run: str | Run, node_id: str, attempt: int | None = None, *, follow: bool = False
    ) -> Iterator[bytes]:
        return self._iterate(self._client.logs(run, node_id, attempt, follow=follow))

    def download(
        self,
        run_id: str,
        node_id: str,
        output: str,
        to: str | os.PathLike[str],
        *,
        attempt: int | None = None,
    ) -> Path:
        return self._call(self._client.download, run_id, node_id, output, to, attempt=attempt)

    def load(self, run_id: str, node_id: str | None, output: str = "result") -> Any:
        return self._call(self._client.load, run_id, node_id, output)

    def list(
        self,
        limit: int | None = None,
        *,
        name: str = "",
        state: RunStateName | None = None,
        labels: Mapping[str, str] | None = None,
        by: str = "",
        since: datetime | None = None,
        until: datetime | None = None,
        sort: str = "",
    ) -> builtins.list[ListedRun]:
        return self._call(
            self._client.list,
            limit,
            name=name,
            state=state,
            labels=labels,
            by=by,
            since=since,
            until=until,
            sort=sort,
        )

    def deploy(
        self,
        pipeline: Pipeline,
        params: Mapping[str, Json] | None = None,
        *,
        name: str | None = None,
        cron: str | None = None,
        timezone: str | None = None,
        backend: BackendName | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
        by: str | None = None,
        templates: TemplatePaths | None = None,
    ) -> StoredPipeline:
        return self._call(
            self._client.deploy,
            pipeline,
            params,
            name=name,
            cron=cron,
            timezone=timezone,
            backend=backend,
            labels=labels,
            priority=priority,
            by=by,
            templates=templates,
        )

    def pipelines(self) -> builtins.list[StoredPipeline]:
        return self._call(self._client.pipelines)

    def pipeline(self, name: str) -> StoredPipeline:
        return self._call(self._client.pipeline, name)

    def pause(self, name: str) -> StoredPipeline:
        return self._call(self._client.pause, name)

    def unpause(self, name: str) -> StoredPipeline:
        return self._call(self._client.unpause, name)

    def backfill(self, name: str, start: datetime | str, end: datetime | str) -> StoredPipeline:
        return self._call(self._client.backfill, name, start, end)

    def undeploy(self, name: str) -> StoredPipeline:
        return self._call(self._client.undeploy, name)

    def publish(self, name: str, data: Json = None, *, event_id: str | None = None) -> None:
        self._call(self._client.publish, name, data, event_id=event_id)

    def approve(
        self,
        run_id: str,
        node_id: str,
        params: Mapping[str, Json] | None = None,
        *,
        by: str | None = None,
        comment: str = "",
        if_epoch: int | None = None,
    ) -> None:
        self._call(
            self._client.approve, run_id, node_id, params, by=by, comment=comment, if_epoch=if_epoch
        )

    def reject(
        self,
        run_id: str,
        node_id: str,
        *,
        by: str | None = None,
        comment: str = "",
        if_epoch: int | None = None,
    ) -> None:
        self._call(self._client.reject, run_id, node_id, by=by, comment=comment, if_epoch=if_epoch)

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[None]:
        # Through `self`, the loop's thread keeps the portal from being garbage collected. At exit,
        # collecting an open portal would wait for ever on that daemon thread, which no longer runs.
        async with self._client:
            yield
            # The loop's shutdown would close each of these at the same time as the generators
            # inside it, and print an error if it finds one of those closing already.
            for generator in list(self._generators):
                with suppress(RuntimeError):  # Another thread is still waiting for its next item.
                    await generator.aclose()

    def _call(self, method: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        future = self._portal.start_task_soon(partial(method, *args, **kwargs))
        try:
            return future.result()
        finally:
            future.cancel()  # If Ctrl-C interrupted the wait, this stops the call too.

    def _iterate(self, source: AsyncGenerator[T, None]) -> Iterator[T]:
        self._generators.add(source)
        while True:
            try:
                item = self._call(source.__anext__)
            except StopAsyncIteration:
                return
            yield item
