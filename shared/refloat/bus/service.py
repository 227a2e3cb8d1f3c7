"""What the services have in common: a FastStream app with Refloat's delivery rules."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Final, Self, TypeVar

import structlog
from faststream import AckPolicy, BaseMiddleware, FastStream, StreamMessage
from faststream.nats import JStream, NatsBroker, PullSub
from nats.aio.msg import Msg
from nats.js.errors import NoStreamResponseError, ServiceUnavailableError
from pydantic import ValidationError

from refloat import aio
from refloat.bus.connection import BUS_ERRORS, OPTIONS, Bus, Malformed, give_back, redact, servers
from refloat.bus.topology import Queue, Topology, ensure_queue
from refloat.errors import Unreachable
from refloat.events import Message
from refloat.settings import Settings

M = TypeVar("M", bound=Message)

_CHECK_EVERY: Final = 10

log = structlog.get_logger()


class NotYet(Exception):
    """Raised by a handler to have its message delivered again later."""

    def __init__(self, delay: float) -> None:
        self.delay = delay


class Service:
    """Subclasses register handlers in `__init__`, and start and stop their own loops."""

    name: str
    bus: Bus

    def __init__(self, settings: Settings) -> None:
        if settings.nats_url is None:
            raise Unreachable(
                f"the {self.name} service needs a NATS server: set REFLOAT_NATS_URL. "
                "To run everything on this machine instead, use `refloat up`."
            )
        self.settings = settings
        self.topology = Topology(settings.prefix)
        self.closed = asyncio.Event()
        """Set when the connection is gone for good, and the service with it."""
        self._server = redact(settings.nats_url)
        self._last_error = ""
        self._queues: list[Queue] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self.broker = NatsBroker(
            servers(settings.nats_url),
            name=f"refloat-{self.name}",
            logger=None,
            graceful_timeout=5,
            error_cb=self._on_error,
            closed_cb=self._on_closed,
            middlewares=[self._acknowledger],
            **OPTIONS,
        )
        self.app = FastStream(self.broker, logger=None)
        self.app.on_startup(self._connect)
        self.app.after_startup(self.started)
        self.app.on_shutdown(self.stopping)

    async def started(self) -> None:
        """Called once the handlers are listening."""

    async def stopping(self) -> None:
        """Called first when the service stops, while the bus can still be used."""

    def consume(self, queue: Queue, handler: Callable[[M], Awaitable[None]]) -> None:
        """Handle a queue's messages. One is acked only after its handler has returned."""
        self._queues.append(queue)
        self.broker.subscriber(
            queue.subject,
            stream=JStream(queue.stream, declare=False),
            durable=queue.name,
            pull_sub=PullSub(64, timeout=1),
            ack_policy=AckPolicy.MANUAL,
            no_reply=True,
            decoder=self.decode,
        )(handler)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` in the background, for as long as the service lives."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def __aenter__(self) -> Self:
        try:
            await self.app.start()
        except BaseException:
            await self._close()
            raise
        self.spawn(self._mend_queues())
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            with suppress(*BUS_ERRORS):
                await self.app.stop()
        finally:
            await self._close()

    async def _connect(self) -> None:
        try:
            self.bus = Bus(await self.broker.connect(), self.topology)
            await self.topology.provision(self.bus.js)
        except (NoStreamResponseError, ServiceUnavailableError):
            message = f"NATS at {self._server} has no JetStream. Start it with -js."
            raise Unreachable(message) from None
        except BUS_ERRORS as error:
            raise Unreachable(f"cannot use NATS at {self._server}: {error}") from None
        for queue in self._queues:
            await ensure_queue(self.bus.js, queue)

    async def _close(self) -> None:
        await aio.end(*self._tasks)
        if hasattr(self, "bus"):
            with suppress(*BUS_ERRORS):
                await self.bus.nc.close()

    async def _mend_queues(self) -> None:
        """FastStream stays silent when its consumer is deleted, so look for that."""
        while self._queues:
            await asyncio.sleep(_CHECK_EVERY)
            for queue in self._queues:
                with suppress(*BUS_ERRORS):
                    await ensure_queue(self.bus.js, queue)

    async def decode(self, message: StreamMessage[Msg]) -> Any:
        return await self.bus.decode(message.body)

    def _acknowledger(self, message: Any, /, *, context: Any) -> BaseMiddleware[Any, Any]:
        acknowledger = _Acknowledger(message, context=context)
        acknowledger.service = self
        return acknowledger

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", service=self.name, exc_info=error)

    async def _on_error(self, error: Exception) -> None:
        if repr(error) != self._last_error:  # Reconnecting fails the same way five times a second.
            self._last_error = repr(error)
            log.warning("bus error", service=self.name, server=self._server, error=repr(error))

    async def _on_closed(self) -> None:
        self.closed.set()


class _Acknowledger(BaseMiddleware[Any, Msg]):
    """FastStream's own policies either drop a message on any error, or redeliver it in a spin."""

    service: Service

    async def consume_scope(
        self, call_next: Callable[[Any], Awaitable[Any]], msg: StreamMessage[Any]
    ) -> Any:
        if not self.msg.reply.startswith("$JS.ACK."):
            return await call_next(msg)
        try:
            await call_next(msg)
            await self.msg.ack()
        except NotYet as later:
            await give_back(self.msg, later.delay)
        except (Malformed, ValidationError) as error:
            await self.service.bus.dead_letter(self.msg, str(error))
        except BUS_ERRORS:
            await give_back(self.msg, 1)
        except Exception:
            log.exception("a handler failed", service=self.service.name, subject=self.msg.subject)
            await give_back(self.msg, 5)
        return None
