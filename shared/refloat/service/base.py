"""The base class of every service: a FastStream app with Refloat's delivery rules.

A service is an async context manager. Entering it connects to NATS, creates the streams and queues
that are missing, starts the handlers and calls `started`. Leaving it calls `stopping`, stops the
handlers, cancels the background tasks and closes the connection.

A service waits for a server that is not up yet, and reconnects for as long as it lives. It gives
up only if the server turns it away, for example because of its credentials.
"""

import asyncio
import secrets
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated, Any, Final, Self, TypeAlias, TypeVar

import structlog
from faststream import AckPolicy, FastStream, StreamMessage
from faststream.nats import JStream, NatsBroker, PullSub
from faststream.nats.security import NatsCredentials, NatsSecurity, NatsToken
from nats.aio.msg import Msg
from nats.errors import ConnectionClosedError, SecureConnWantedError
from nats.js.errors import ServiceUnavailableError
from pydantic import GetPydanticSchema
from pydantic_core import to_json
from pydantic_core.core_schema import is_instance_schema

from refloat.bus.connect import (
    CONNECTION_OPTIONS,
    cannot_connect,
    credentials,
    is_about_credentials,
    not_permitted,
    redact,
    servers,
    tls_context,
)
from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.denials import FIX, Denials
from refloat.bus.discovery import THOROUGH, Replica, lacking_permissions
from refloat.bus.permissions import INBOX, needs
from refloat.bus.publisher import TIMEOUT
from refloat.bus.queues import ensure_queue
from refloat.bus.streams import check_request_subjects, provision, wait_until_provisioned
from refloat.bus.topology import Queue, Topology
from refloat.common import aio, supervision
from refloat.common.errors import Unreachable
from refloat.common.retrying import Retrier
from refloat.config.settings import Settings
from refloat.protocol.events import FORMAT_VERSION, Message
from refloat.service import subscribers
from refloat.service.delivery import AckMiddleware, bind_log_context
from refloat.service.slow_messages import SlowMessageConsumer, decoding

M = TypeVar("M", bound=Message)
Decoded: TypeAlias = Annotated[M, GetPydanticSchema(lambda kind, _: is_instance_schema(kind))]
"""The argument of a handler whose decoder is `Service.decode`. FastStream checks only its class.

Otherwise it would build the message's whole schema for each handler, at each start.
"""

_QUEUE_CHECK_INTERVAL: Final = 10
_PROVISION_TRIES: Final = 60
_GRACE: Final = 5
"""For how many seconds a service that is stopping lets its handlers go on."""
_NOT_A_CLUSTER: Final = 10074
"""JetStream's error code for a replicated stream on a server that is not part of a cluster."""

log = structlog.get_logger()


class Service:
    """A subclass registers its handlers in `__init__`, and starts its own loops in `started`."""

    name: str
    must_provision = False
    bus: Bus
    """It exists only once the service has connected."""

    def __init__(self, settings: Settings) -> None:
        if settings.nats_url is None:
            raise Unreachable(
                f"the {self.name} service needs a NATS server: set REFLOAT_NATS_URL. "
                "To run everything on this machine instead, use `refloat up`."
            )
        self.settings = settings
        self.topology = Topology(settings.prefix)
        self._denials = Denials(self.topology, self.name)
        self.closed = asyncio.Event()
        """Set when the connection has closed for good. The service can do no more work then."""
        self.id = secrets.token_hex(8)
        self._is_serving = False
        self._refusal: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """Gets the first TLS or credentials error, which ends the wait for a first connection."""
        self._server = redact(settings.nats_url)
        self._last_error = ""
        self._queues: list[Queue] = []
        self._slow_handlers: list[tuple[Queue, type[Any], Callable[[Any], Awaitable[None]]]] = []
        self._slow_consumers: list[SlowMessageConsumer] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self.broker = NatsBroker(
            servers(settings.nats_url),
            name=f"refloat-{self.name}",
            logger=None,
            graceful_timeout=_GRACE,
            error_cb=self._on_error,
            closed_cb=self._on_closed,
            middlewares=[self._ack_middleware],
            security=_security(settings),
            **CONNECTION_OPTIONS,
        )
        self.app = FastStream(self.broker, logger=None)
        self.app.on_startup(self._connect)
        self.app.after_startup(self._on_listening)
        self.app.on_shutdown(self.stopping)
        self.app.on_shutdown(self.stop_slow_handlers)

    @property
    def role(self) -> str:
        """The name under which discovery finds this service. It is one of `discovery.ROLES`."""
        return self.name

    @property
    def is_ready(self) -> bool:
        return self._is_serving and self.bus.nc.is_connected

    @property
    def queues(self) -> list[Queue]:
        """The queues that this service consumes. /metrics reports their lengths."""
        return [*self._queues, *(each.queue for each in self._slow_consumers)]

    def describe(self) -> Replica:
        """The answer to a discovery request."""
        return Replica(
            role=self.role,
            id=self.id,
            host=socket.gethostname(),
            version=version("refloat"),
            failing=tuple(supervision.failing()),
            denied=tuple(map(str, self._denials.missing)),
            format=FORMAT_VERSION,
        )

    def why_closed(self) -> Unreachable:
        """The error to show once `closed` is set."""
        return cannot_connect(self._server, self.bus.nc.last_error)

    async def started(self) -> None:
        """Called once the handlers are listening."""

    async def stopping(self) -> None:
        """Called first when the service stops, while the bus can still be used."""

    def consume(self, queue: Queue, handler: Callable[[M], Awaitable[None]]) -> None:
        """Register a quick handler for a queue. delivery.py says when a message is acked.

        The messages of one batch are handled concurrently, and the next batch waits for them all.
        No keep-alive is sent.
        """
        self._queues.append(queue)
        self.broker.subscriber(
            queue.subject,
            # Declaring the stream would reset what the operator has configured on it.
            stream=JStream(queue.stream, declare=False),
            durable=queue.name,
            pull_sub=PullSub(64, timeout=2.5),
            ack_policy=AckPolicy.MANUAL,
            no_reply=True,
            decoder=self.decode,
        )(handler)

    def consume_slow(
        self, queue: Queue, kind: type[M], handler: Callable[[M], Awaitable[None]]
    ) -> None:
        """Like `consume`, for a handler that may take long. A slow message delays no other."""
        self._slow_handlers.append((queue, kind, handler))

    async def start_consuming(
        self, queue: Queue, handler: Callable[[Msg], Awaitable[None]]
    ) -> None:
        """Like `consume_slow`, for a service that has started and reads its messages itself."""
        consumer = SlowMessageConsumer(self.bus, queue, handler)
        await consumer.start()
        self._slow_consumers.append(consumer)

    async def stop_slow_handlers(self, timeout: float = _GRACE) -> None:
        """This follows `stopping`, which calls it itself if it closes what those handlers use."""
        consumers, self._slow_consumers = self._slow_consumers, []
        await asyncio.gather(*(each.stop(timeout) for each in consumers))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run one piece of work in the background. If it fails, that is only logged."""
        return self._cancel_at_close(asyncio.create_task(work))

    def supervise(self, name: str, loop: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Keep `loop` running for as long as the service lives. See common/supervision.py."""
        return self._cancel_at_close(supervision.supervise(name, loop))

    def spawn_critical(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Like `supervise`, for work that cannot start again. One failure makes /healthz fail."""
        task = supervision.supervise(f"the {self.name}", lambda: work, restart=False)
        return self._cancel_at_close(task)

    def _cancel_at_close(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def __aenter__(self) -> Self:
        try:
            await self.app.start()
        except BaseException:
            await self._close()
            raise
        await self.bus.nc.subscribe(self.topology.discovery(self.role), cb=self._answer_discovery)
        self.supervise(f"the {self.name}'s check of its queues", self._recreate_deleted_queues)
        self._is_serving = True
        # Wait until the server knows the subscriptions, so that a request on another connection
        # finds them. That takes two flushes, because nats-py sends a flush's ping ahead of the
        # data that it has buffered.
        with suppress(*BUS_ERRORS):
            await self.bus.nc.flush()
            await self.bus.nc.flush()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_serving = False
        try:
            await self.app.stop()
        except* BUS_ERRORS:
            pass  # With the bus gone, there is nothing to unsubscribe from.
        finally:
            await self._close()

    async def _connect(self) -> None:
        """Wait for a server that is not up yet. Raise Unreachable if it turns the service away."""
        connecting = asyncio.create_task(self.broker.connect())
        try:
            either: list[asyncio.Future[Any]] = [connecting, self._refusal]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await aio.cancel_and_wait(connecting)
        if connecting.cancelled() or connecting.exception():
            error = self._refusal.result() if connecting.cancelled() else connecting.exception()
            raise cannot_connect(self._server, error)
        self.bus = await Bus.open(connecting.result(), self.topology, self._denials)
        if missing := await self._denials.check(self.bus.nc):
            [finding] = lacking_permissions(self.name, f"the {self.name}", missing)
            # Without one of these it could not answer `refloat doctor`, which names the others.
            if any(each.subject == INBOX or ".services." in each.subject for each in missing):
                raise Unreachable(f"{finding.message}. {FIX}")
            log.error(finding.message, fix=FIX)
        retrier = Retrier(
            is_temporary=self._is_server_starting,
            tries=_PROVISION_TRIES,
            first_delay=0.5,
            max_delay=0.5,
        )
        try:
            await retrier.retry_until_answered(self._provision)
        except BUS_ERRORS as error:
            if self._lacks_jetstream(error):
                message = f"NATS at {self._server} has no JetStream. Start it with -js."
                raise Unreachable(message) from None
            reason = not_permitted(self.bus) or error
            raise Unreachable(f"cannot use NATS at {self._server}: {reason}") from None

    async def _provision(self) -> None:
        # Only the scheduler must be permitted to provision. Another service may wait for it.
        managing = [
            each
            for each in needs(self.topology.prefix, "scheduler")
            if each.subject.startswith("$JS.")
        ]
        if self.must_provision:
            await check_request_subjects(self.bus)
        if self.must_provision or not await self._denials.ask(self.bus.nc, managing, TIMEOUT):
            await provision(self.bus, self.settings)
        else:
            await wait_until_provisioned(self.bus)
        for queue in self._queues:
            await ensure_queue(self.bus.js, queue)

    def _is_server_starting(self, error: Exception) -> bool:
        return (
            isinstance(error, BUS_ERRORS)
            and not self._lacks_jetstream(error)
            and not not_permitted(self.bus)
            and getattr(error, "err_code", None) != _NOT_A_CLUSTER
        )

    def _lacks_jetstream(self, error: Exception) -> bool:
        """Whether the error means that the server was started without JetStream.

        A cluster that is electing its leader also gives ServiceUnavailableError, but with a code.
        """
        is_unavailable = isinstance(error, ServiceUnavailableError) and not error.err_code
        return is_unavailable and not self.settings.nats_replicas

    async def _on_listening(self) -> None:
        subscribers.halt_when_closed(self.broker)
        for queue, kind, handler in self._slow_handlers:
            await self.start_consuming(queue, decoding(self.bus, kind, handler))
        await self.started()

    async def _answer_discovery(self, message: Msg) -> None:
        if message.data == THOROUGH:
            await self._denials.check(self.bus.nc)
        if message.reply and self._is_serving:
            await self.bus.nc.publish(message.reply, to_json(self.describe()))

    async def _close(self) -> None:
        subscribers.halt(self.broker)
        await self.stop_slow_handlers(timeout=0)
        await aio.cancel_and_wait(*self._tasks)
        if hasattr(self, "bus"):
            with suppress(*BUS_ERRORS):
                await self.bus.nc.close()

    async def _recreate_deleted_queues(self) -> None:
        """Poll, because a FastStream subscriber just goes silent when its consumer is deleted."""
        while self._queues:
            await asyncio.sleep(_QUEUE_CHECK_INTERVAL)
            for queue in self._queues:
                with suppress(*BUS_ERRORS):
                    await ensure_queue(self.bus.js, queue)

    async def decode(self, message: StreamMessage[Msg]) -> Any:
        """FastStream's decoder. It also names the message's run and node in later log lines."""
        decoded = await self.bus.decode(message.body)
        event = getattr(decoded, "event", decoded)  # Timer and VerdictRequest wrap an event.
        bind_log_context(decoded.run_id, getattr(event, "node_id", None))
        return decoded

    def _ack_middleware(self, message: Any, /, *, context: Any) -> AckMiddleware:
        return AckMiddleware(message, context=context, bus=self.bus, service_name=self.name)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, ConnectionClosedError):  # `why_closed` reports that.
            log.error("a background task failed", service=self.name, exc_info=error)

    async def _on_error(self, error: Exception) -> None:
        known = self._denials.refused
        if denied := self._denials.note(error):
            if denied not in known:
                log.error(f"NATS does not permit the {self.name} to {denied}", fix=FIX)
            return
        # A repeated error is logged once, because reconnecting fails five times a second.
        if repr(error) != self._last_error:
            self._last_error = repr(error)
            is_about_tls = isinstance(error, ssl.SSLError | SecureConnWantedError)
            if (is_about_tls or is_about_credentials(error)) and not self._refusal.done():
                self._refusal.set_result(error)
            log.warning("bus error", service=self.name, server=self._server, error=repr(error))

    async def _on_closed(self) -> None:
        self.closed.set()


def _security(settings: Settings) -> NatsSecurity:
    context = tls_context(settings)
    token, creds = credentials(settings)
    if creds:
        return NatsCredentials(creds, ssl_context=context)
    return NatsToken(token, ssl_context=context) if token else NatsSecurity(ssl_context=context)
