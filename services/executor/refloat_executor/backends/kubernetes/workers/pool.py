"""Hands out one executor's workers, and removes those that are idle or spent.

Workers with the same key can stand in for each other. The key covers the run, so no worker ever
serves two. Attempts get workers in the order in which they ask.
"""

import asyncio
from collections import deque
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final

from refloat.bus.connection import BUS_ERRORS
from refloat.bus.run_index import RunIndex
from refloat.plan.model import Reuse
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.client.exec import CommandFailed, exec_script
from refloat_executor.backends.kubernetes.labels import RUN_ID, read_mark
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN, DRAINED
from refloat_executor.backends.kubernetes.workers.worker import Worker

_RUN_CHECK_INTERVAL: Final = 2


@dataclass
class _Equals:
    reuse: Reuse
    count: int = 0
    """How many there are, or may be made by attempts that have been told to."""
    returning: int = 0
    """How many have ended an attempt, and will be free in a moment."""
    idle: dict[Worker, asyncio.TimerHandle] = field(default_factory=dict)
    waiting: deque[asyncio.Future[Worker | None]] = field(default_factory=deque)


class _Latest(dict[str, str]):
    def add(self, key: str, text: str) -> None:
        self[key] = text
        if len(self) > 1000:
            del self[next(iter(self))]


class Pool:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._equals: dict[str, _Equals] = {}
        self._removals: set[asyncio.Task[None]] = set()
        self.obstacles, self.notes = _Latest(), _Latest()
        """By key, why no worker can be used, and what to tell of the workers."""

    async def acquire(self, key: str, reuse: Reuse) -> Worker | None:
        """A free worker, or None if the caller is to make one. Either must go back by `release`."""
        equals = self._equals.setdefault(key, _Equals(reuse))
        equals.waiting.append(turn := asyncio.Future[Worker | None]())
        self._hand_out(key)
        try:
            return await asyncio.shield(turn)
        except asyncio.CancelledError:
            if turn.done():
                self.release(key, turn.result())
            else:
                equals.waiting.remove(turn)
            raise

    def has_idle(self, key: str) -> bool:
        return bool(self._equals[key].idle)

    def expect(self, key: str) -> None:
        """Say that a worker will soon be released, so that none is made in the meantime."""
        self._equals[key].returning += 1

    def release(self, key: str, worker: Worker | None, *, was_expected: bool = False) -> None:
        equals = self._equals[key]
        equals.returning -= was_expected
        if worker and worker.uid and worker.is_usable:
            later = asyncio.get_running_loop().call_later
            equals.idle[worker] = later(equals.reuse.idle, self._expire, key, worker)
        else:
            equals.count -= 1
            if worker:
                self.discard(worker)
        self._hand_out(key)

    def discard(self, worker: Worker, *, deletes: bool = True) -> None:
        """Stop following a worker, and delete it. No attempt may be running in it."""
        self._in_background(self._remove(worker) if deletes else worker.close())

    def end_idle(self) -> None:
        for key, equals in list(self._equals.items()):
            for worker in list(equals.idle):
                self._expire(key, worker)

    async def end_those_of_ended_runs(self, index: RunIndex) -> None:
        """Goes on until it is cancelled. Nothing else tells an executor that a run has ended."""
        while True:
            await asyncio.sleep(_RUN_CHECK_INTERVAL)
            for key, equals in list(self._equals.items()):
                with suppress(*BUS_ERRORS):
                    if worker := next(iter(equals.idle), None):
                        run = await index.get(read_mark(worker.manifest, RUN_ID))
                        for each in list(equals.idle) if run is None or run.finished else ():
                            self._expire(key, each)

    async def close(self) -> None:
        self.end_idle()
        # If the cluster does not answer, the agents end by themselves.
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._removals), 5)

    def _hand_out(self, key: str) -> None:
        equals = self._equals[key]
        while equals.waiting:
            if equals.idle:
                worker, timer = equals.idle.popitem()  # The others may then reach their idle time.
                timer.cancel()
                if worker.is_usable:
                    equals.waiting.popleft().set_result(worker)
                else:
                    equals.count -= 1
                    self.discard(worker)
            elif equals.count < equals.reuse.workers and len(equals.waiting) > equals.returning:
                equals.count += 1
                equals.waiting.popleft().set_result(None)
            else:
                return
        if not equals.count:
            del self._equals[key]

    def _expire(self, key: str, worker: Worker) -> None:
        self._equals[key].idle.pop(worker).cancel()
        worker.is_spent = True
        self.release(key, worker)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._removals.add(task := asyncio.create_task(work))
        task.add_done_callback(self._removals.discard)

    async def _remove(self, worker: Worker) -> None:
        await worker.close()
        if worker.uid and worker.view.disruption:  # Its helper would sit out the grace period.
            with suppress(ApiError, CommandFailed, TimeoutError):
                release = exec_script(self._cluster.api, worker.path, DRAIN, f"touch {DRAINED}")
                await asyncio.wait_for(release, 5)
        with suppress(ApiError):  # The sweeper finds it later.
            await self._cluster.delete(worker.path, uid=worker.uid, grace=1)
