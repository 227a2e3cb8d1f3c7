"""A session that runs the server and the services itself."""

import asyncio
import time
from collections.abc import Coroutine, Iterable
from contextlib import AsyncExitStack, closing, suppress
from typing import TYPE_CHECKING, Any, Self

from refloat.bus.connect import connect
from refloat.bus.streams import provision
from refloat.client.asynchronous import Client
from refloat.common import aio
from refloat.common.errors import RefloatError, Refused
from refloat.config.settings import Settings
from refloat.plan.model import Backend
from refloat.runs.models import Run, RunSummary
from refloat_cli.embedded.active_runs import ActiveRuns
from refloat_cli.embedded.ownership import Ownership
from refloat_cli.embedded.server import Server
from refloat_cli.services import ServiceName, create_service
from refloat_cli.session import Session

if TYPE_CHECKING:
    from refloat_executor.service import Executor


class EmbeddedSession(Session):
    """What it starts is stopped in the reverse order, so the server outlasts the last report."""

    def __init__(
        self, client: Client, settings: Settings, ownership: Ownership, stack: AsyncExitStack
    ) -> None:
        super().__init__(client, settings)
        self._ownership, self._stack = ownership, stack
        self._executor: Executor | None = None
        self._driven: set[str] = set()

    @classmethod
    async def open(cls, settings: Settings, stack: AsyncExitStack) -> Self:
        server = stack.enter_context(Server(settings))
        url = server.endpoint.url
        _background(stack, _keep_up(server))
        settings = settings.model_copy(update={"nats_url": url})
        bus = await connect(settings, migrating=True)
        try:
            await provision(bus)  # So that even `list` works in a new home.
        finally:
            await bus.nc.close()
        client = await stack.enter_async_context(Client(prefix=settings.prefix, home=settings.home))
        ownership = stack.enter_context(closing(Ownership(settings.home)))
        return cls(client, settings, ownership, stack)

    async def accept_commands(self) -> None:
        from refloat_scheduler.service import Scheduler

        for name in (ServiceName.compiler, ServiceName.retry, ServiceName.tuner):
            await self._stack.enter_async_context(create_service(name, self.settings))
        scheduler = Scheduler(self.settings)
        scheduler.default_backend = self._ownership.default_backend
        await self._stack.enter_async_context(scheduler)

    def backend_for(self, *, runs_it: bool) -> Backend | None:
        if runs_it or self.settings.chosen_backend:
            return self.settings.backend
        return self._ownership.default_backend()

    async def absent(self, roles: Iterable[str]) -> list[str]:
        return []

    async def clean_up(self, run_id: str, backend: Backend) -> None:
        executor = await self._executor_for(backend)
        queue = self.bus.topology.cleanups(backend)
        for _ in range(1200):  # Another command's executor may have taken it.
            info = await self.bus.js.consumer_info(queue.stream, queue.name)
            if reason := executor.cleaned.get(run_id):
                message = (
                    f"run {run_id} is deleted, but its files are still in the store: {reason}. "
                    "A later command removes them, once the store allows it."
                )
                raise Refused("store", message)
            if run_id in executor.cleaned or not (info.num_pending or info.num_ack_pending):
                return
            await asyncio.sleep(0.05)

    async def serve_files(self, backend: Backend) -> None:
        await self._executor_for(backend)

    async def reserve(self, run_id: str, backend: Backend) -> None:
        if self._executor and self._executor.settings.backend != backend:
            fix = f"Start this command with --backend {backend}, or use `refloat retry {run_id}`."
            raise Refused("absent", f"run {run_id} needs the {backend} back end. {fix}")
        await (await self._executor_for(backend)).open_backend()
        self._ownership.acquire(run_id)

    async def run_attempts(self, run_id: str, backend: Backend) -> None:
        await self.reserve(run_id, backend)
        if run_id not in self._driven:
            self._driven.add(run_id)
            _background(
                self._stack, self._take_when_free(run_id, await self._executor_for(backend))
            )

    async def attend_submission(self, run_id: str, backend: Backend) -> None:
        if self.is_alone(backend):
            await self.reserve(run_id, backend)

    def is_unattended(self, run: RunSummary) -> bool:
        return self._ownership.is_unattended(run.run_id, run.backend)

    def is_alone(self, backend: Backend) -> bool:
        return not self._ownership.has_standby(backend)

    async def own_all(self) -> None:
        await (await self._executor_for(self.settings.backend)).open_backend()
        self._ownership.own_all(self.settings.backend)

    async def run_all_attempts(self) -> None:
        """Run the attempts of every run that no other command does, until cancelled."""
        executor = await self._executor_for(self.settings.backend)
        active = ActiveRuns(executor.bus, self.settings.backend)
        _background(self._stack, active.follow_index())
        _background(self._stack, active.follow_queue())

        async def release(run_id: str) -> None:
            await executor.release(run_id)
            self._ownership.release(run_id)

        while True:
            active.changed.clear()
            wanted, mine = active.runs, self._ownership.mine
            await asyncio.gather(
                *map(release, mine - wanted),
                *map(executor.take, filter(self._ownership.acquire, wanted - mine)),
            )
            await aio.wait_for_event(active.changed, 1)

    async def _take_when_free(self, run_id: str, executor: "Executor") -> None:
        while not self._ownership.acquire(run_id):
            await asyncio.sleep(0.2)
        await executor.take(run_id)

    async def _executor_for(self, backend: Backend) -> "Executor":
        if self._executor is None:
            from refloat_executor.service import Executor

            self._stack.push_async_callback(self._await_interruptions)
            executor = Executor(
                self.settings.model_copy(update={"backend": backend}), embedded=True
            )
            executor.owns = self._ownership.owns
            self._executor = await self._stack.enter_async_context(executor)
        return self._executor

    async def _await_interruptions(self) -> None:
        """Give the scheduler a moment to record what the executor stopped, so `get` is truthful."""
        if self._executor is None or not self._executor.interrupted:
            return
        # Not asyncio.timeout, whose cancellation nats-py can lose in a loop as tight as this.
        deadline = time.monotonic() + 3
        with suppress(RefloatError):
            for run_id in self._executor.interrupted:
                while time.monotonic() < deadline and _has_attempt(await self.client.get(run_id)):
                    await asyncio.sleep(0.05)


def _has_attempt(run: Run) -> bool:
    return any(node.attempts and not node.attempts[-1].finished_at for node in run.nodes)


async def _keep_up(server: Server) -> None:
    while True:
        await asyncio.sleep(1)
        server.revive()


def _background(stack: AsyncExitStack, work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)

    async def stop() -> None:
        await aio.cancel_and_wait(task)

    stack.push_async_callback(stop)
