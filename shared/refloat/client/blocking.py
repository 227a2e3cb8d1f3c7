"""The client for scripts and notebooks."""

import asyncio
import builtins
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

from refloat.client.asynchronous import Client, Pipeline, RetryOptions
from refloat.common.model import Json
from refloat.plan.model import Backend
from refloat.protocol.events import Event, Forecast
from refloat.runs.models import Run, RunSummary

T = TypeVar("T")


class BlockingClient:
    """`Client` without `await`. It connects at once, and works inside a running event loop too."""

    def __init__(
        self,
        url: str | None = None,
        *,
        prefix: str | None = None,
        home: str | os.PathLike[str] | None = None,
    ) -> None:
        self._client = Client(url, prefix=prefix, home=home)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self._await(self._client.__aenter__())
        except BaseException:
            self._stop()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._loop.is_closed():
            self._await(self._client.__aexit__())
            self._stop()

    def submit(
        self,
        pipeline: Pipeline,
        params: Mapping[str, Json] | None = None,
        *,
        run_id: str | None = None,
        backend: Backend | None = None,
        cache: bool = True,
        trials: int | None = None,
    ) -> str:
        return self._await(
            self._client.submit(
                pipeline, params, run_id=run_id, backend=backend, cache=cache, trials=trials
            )
        )

    def retry(self, run_id: str, **options: Unpack[RetryOptions]) -> int:
        return self._await(self._client.retry(run_id, **options))

    def forecast(self, run_id: str, **options: Unpack[RetryOptions]) -> builtins.list[Forecast]:
        return self._await(self._client.forecast(run_id, **options))

    def source(self, run_id: str) -> str:
        return self._await(self._client.source(run_id))

    def cancel(self, run_id: str, *, if_epoch: int | None = None) -> None:
        self._await(self._client.cancel(run_id, if_epoch=if_epoch))

    def delete(self, run_id: str) -> None:
        self._await(self._client.delete(run_id))

    def get(self, run_id: str) -> Run:
        return self._await(self._client.get(run_id))

    def wait(self, run_id: str, *, timeout: float | None = None) -> Run:
        return self._await(self._client.wait(run_id, timeout=timeout))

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
        return self._await(self._client.download(run_id, node_id, output, to, attempt=attempt))

    def list(self, limit: int | None = None) -> builtins.list[RunSummary]:
        return self._await(self._client.list(limit))

    def _await(self, call: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.

    def _iterate(self, source: AsyncGenerator[T, None]) -> Iterator[T]:
        async def step() -> builtins.list[T]:
            async for item in source:
                return [item]
            return []

        while found := self._await(step()):
            yield found[0]

    def _stop(self) -> None:
        self._await(self._loop.shutdown_asyncgens())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
