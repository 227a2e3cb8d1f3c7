"""The session of embedded mode, which runs the server and the services itself.

The services run in the command's own process, and each starts only when the command asks for it.
`Session` says what each method is for.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, closing, suppress
from typing import TYPE_CHECKING, Self

import structlog

from refloat.bus.connect import connect
from refloat.bus.streams import provision
from refloat.client.asynchronous import Client, client_for
from refloat.common import aio
from refloat.common.errors import RefloatError, Refused
from refloat.common.supervision import supervise
from refloat.config.settings import Settings
from refloat.plan.model import BackendName
from refloat.runs.models import Run
from refloat_cli.embedded.active_runs import ActiveRuns
from refloat_cli.embedded.run_locks import RunLocks
from refloat_cli.embedded.server import Server
from refloat_cli.services import ServiceName, create_service
from refloat_cli.session import Session

if TYPE_CHECKING:
    from refloat_executor.service import Executor

log = structlog.get_logger()


class EmbeddedSession(Session):
    """Everything that it starts goes on one exit stack, and is stopped in reverse order.

    So the server is still there when the executor sends its last report.
    """

    def __init__(
        self, client: Client, settings: Settings, locks: RunLocks, stack: AsyncExitStack
    ) -> None:
        super().__init__(client, settings)
        self._locks, self._stack = locks, stack
        self._executor: Executor | None = None
        self._runs_taken: dict[str, asyncio.Task[None]] = {}
        """The runs for which `run_attempts` has been called, each with its wait for the lock."""

    @classmethod
    async def open(cls, settings: Settings, stack: AsyncExitStack) -> Self:
        """Start or join the home's server, and connect. Closing `stack` ends the session."""
        server = stack.enter_context(Server(settings))
        url = server.endpoint.url
        _run_in_background(stack, "the check of the NATS server", lambda: _supervise(server))
        own = settings.model_copy(update={"url": None})
        settings = own.model_copy(update={"nats_url": url})
        bus = await connect(settings, migrating=True)
        try:
            await provision(bus, settings)  # So that even `list` works in a new home.
        finally:
            await bus.nc.close()
        client = await stack.enter_async_context(client_for(own))
        locks = stack.enter_context(closing(RunLocks(settings.home)))
        return cls(client, settings, locks, stack)

    async def ensure_control_services(self) -> None:
        from refloat_scheduler.service import Scheduler

        for name in (ServiceName.compiler, ServiceName.retry, ServiceName.tuner):
            await self._stack.enter_async_context(create_service(name, self.settings))
        scheduler = Scheduler(self.settings)
        scheduler.default_backend = self._locks.default_backend
        await self._stack.enter_async_context(scheduler)

    async def ensure_catalog_services(self, backend: BackendName | None = None) -> None:
        from refloat_triggers.service import Triggers

        if backend:
            await self._stack.enter_async_context(
                create_service(ServiceName.compiler, self.settings)
            )
            await self.ensure_executor(backend)
        await self._stack.enter_async_context(Triggers(self.settings, fires=False))

    def backend_for_new_run(self, *, will_run_it: bool) -> BackendName | None:
        if will_run_it or self.settings.chosen_backend:
            return self.settings.backend
        return self._locks.default_backend()

    async def missing_services(self, roles: Iterable[str]) -> list[str]:
        return []

    async def wait_for_cleanup(self, run_id: str, backend: BackendName) -> None:
        executor = await self._executor_for(backend)
        queue = executor.bus.topology.cleanups(backend)
        # Poll for about a minute. Another command's executor may take the request, so an empty
        # queue also counts as done.
        for _ in range(1200):
            info = await executor.bus.js.consumer_info(queue.stream, queue.name)
            if reason := executor.deletion_results.get(run_id):
                message = (
                    f"run {run_id} is deleted, but its files are still in the store: {reason}. "
                    "A later command removes them, once the store allows it."
                )
                raise Refused("store", message)
            if run_id in executor.deletion_results or not (
                info.num_pending or info.num_ack_pending
            ):
                return
            await asyncio.sleep(0.05)

    async def ensure_executor(self, backend: BackendName) -> None:
        await self._executor_for(backend)

    async def prepare_to_run(self, run_id: str, backend: BackendName) -> None:
        if self._executor and self._executor.settings.backend != backend:
            fix = f"Start this command with --backend {backend}, or use `refloat retry {run_id}`."
            raise Refused("absent", f"run {run_id} needs the {backend} back end. {fix}")
        await (await self._executor_for(backend)).open_backend()
        self._locks.acquire(run_id)

    async def run_attempts(self, run_id: str, backend: BackendName) -> None:
        await self.prepare_to_run(run_id, backend)
        if run_id not in self._runs_taken:
            executor = await self._executor_for(backend)
            self._runs_taken[run_id] = _run_in_background(
                self._stack,
                f"the wait for run {run_id}",
                lambda: self._take_when_free(run_id, executor),
            )

    async def release(self, run_id: str) -> None:
        """Stop running a run's attempts, and let another command take it."""
        if waiting := self._runs_taken.pop(run_id, None):
            await aio.cancel_and_wait(waiting)
        if self._executor:
            await self._executor.release(run_id)
        self._locks.release(run_id)

    async def prepare_to_submit(self, run_id: str, backend: BackendName) -> None:
        if not self.has_lasting_executor(backend):
            await self.prepare_to_run(run_id, backend)

    def is_running(self, run_id: str, backend: BackendName) -> bool:
        return self._locks.has_executor(run_id, backend)

    def has_lasting_executor(self, backend: BackendName) -> bool:
        return self._locks.is_up_running(backend)

    async def prepare_to_run_all(self) -> None:
        """For `refloat up`: open the back end, and tell other commands that it is running."""
        await (await self._executor_for(self.settings.backend)).open_backend()
        self._locks.announce_up(self.settings.backend)

    async def run_all_attempts(self) -> None:
        """Run the attempts of every run that no other command has locked, until cancelled."""
        executor = await self._executor_for(self.settings.backend)
        active = ActiveRuns(executor.bus, self.settings.backend)
        _run_in_background(self._stack, "the watch of the run index", active.follow_index)
        _run_in_background(self._stack, "the watch of queued attempts", active.follow_queue)

        while True:
            active.changed.clear()
            wanted, held = active.runs, self._locks.held
            ended, new = held - wanted.keys(), filter(self._locks.acquire, wanted.keys() - held)
            await executor.take({run_id: wanted[run_id] for run_id in new})
            await asyncio.gather(*map(self.release, ended))
            await aio.wait_for_event(active.changed, 1)

    async def _take_when_free(self, run_id: str, executor: "Executor") -> None:
        while not self._locks.acquire(run_id):
            await asyncio.sleep(0.2)
        await executor.take({run_id: 0})

    async def _executor_for(self, backend: BackendName) -> "Executor":
        """The session's one executor. The first call starts it, and decides its back end."""
        if self._executor is None:
            from refloat_executor.service import Executor

            # It is pushed first, so that it runs just after the executor has stopped.
            self._stack.push_async_callback(self._await_interruptions)
            executor = Executor(
                self.settings.model_copy(update={"backend": backend}), embedded=True
            )
            executor.owns = self._locks.is_responsible_for
            self._executor = await self._stack.enter_async_context(executor)
        return self._executor

    async def _await_interruptions(self) -> None:
        """Give the scheduler a moment to commit the end of the attempts that the executor stopped.

        Otherwise `refloat get` would show them as still running.
        """
        if self._executor is None or not self._executor.interrupted:
            return
        # Not asyncio.timeout, because nats-py can lose its cancellation in so tight a loop.
        deadline = time.monotonic() + 3
        with suppress(RefloatError):
            for run_id in self._executor.interrupted:
                while time.monotonic() < deadline and _has_open_attempt(
                    await self.client.get(run_id)
                ):
                    await asyncio.sleep(0.05)


def _has_open_attempt(run: Run) -> bool:
    return any(node.attempts and not node.attempts[-1].finished_at for node in run.nodes)


async def _supervise(server: Server) -> None:
    """Keep the server working. If that fails for more than a moment, say why, once, and go on."""
    failures = 0
    while True:
        await asyncio.sleep(0.5)
        try:
            server.keep_working()
            failures = 0
        except (RefloatError, OSError) as error:
            failures += 1
            if failures == 3:
                log.error(f"waiting: {error}")


def _run_in_background(
    stack: AsyncExitStack, name: str, work: Callable[[], Awaitable[None]]
) -> asyncio.Task[None]:
    """Keep `work` running until the stack is closed."""
    task = supervise(name, work)

    async def stop() -> None:
        await aio.cancel_and_wait(task)

    stack.push_async_callback(stop)
    return task
