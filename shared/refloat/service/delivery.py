"""Decides whether a queue's message is acked, redelivered or set aside as a dead letter.

A message is acked only after its handler has returned, so delivery is at least once and handlers
must be idempotent. A handler's error never loses the message. A message that cannot be read
becomes a dead letter, and so does one whose handler keeps failing. An outage of the bus is waited
out, however long it takes.
"""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, Final

import structlog
from faststream import BaseMiddleware, StreamMessage
from nats.aio.msg import Msg
from pydantic import ValidationError

from refloat.bus.connection import BUS_ERRORS, Bus, Malformed, nak
from refloat.bus.dead_letters import dead_letter
from refloat.bus.peeking import label_of
from refloat.common import telemetry

_DELAY_AFTER_BUS_ERROR: Final = 1
_DELAY_AFTER_FAILURE: Final = 5
TRIES: Final = 3
"""If a handler fails on this delivery or a later one, its message becomes a dead letter."""

log = structlog.get_logger()


class RedeliverLater(Exception):
    """Raised by a handler to have its message delivered again after `delay` seconds."""

    def __init__(self, delay: float) -> None:
        self.delay = delay


def bind_log_context(run_id: str, node_id: str | None = None) -> None:
    """Add the run's id, and the node's, to every later log line of the current asyncio task."""
    structlog.contextvars.clear_contextvars()
    structlog.contextvars.bind_contextvars(run=run_id, **({"node": node_id} if node_id else {}))


async def handle_and_ack(
    bus: Bus,
    message: Msg,
    handle: Callable[[], Awaitable[None]],
    log_failure: Callable[[Exception], None],
) -> None:
    """Run `handle`, and then ack the message, nak it or make a dead letter of it.

    `log_failure` gets any error that is not about delivery. The caller knows whether such an error
    is a bug, which deserves a traceback, or something to expect, such as a store that is down.
    """
    try:
        await handle()
        await message.ack()
    except RedeliverLater as later:
        await nak(message, later.delay)
    except Malformed as error:
        with suppress(*BUS_ERRORS):  # The message stays unacked, so it will be delivered again.
            await dead_letter(bus, message, str(error))
    except BUS_ERRORS:
        await nak(message, _DELAY_AFTER_BUS_ERROR)
    except Exception as error:
        log_failure(error)
        # No run waits for a deletion, and giving it up would leave the files for good.
        if message.metadata.num_delivered < TRIES or label_of(message.data).type == "Deletion":
            await nak(message, _DELAY_AFTER_FAILURE)
        else:
            with suppress(*BUS_ERRORS):
                await dead_letter(bus, message, repr(error))


async def send_keep_alives(messages: Iterable[Msg]) -> None:
    """Restart the ack wait of messages that are still being handled, so none is redelivered."""
    for message in list(messages):  # The caller's collection may change during an await.
        if not message.is_acked:
            await message.in_progress()


class AckMiddleware(BaseMiddleware[Any, Any]):
    """Applies `handle_and_ack` to FastStream's subscribers.

    FastStream's own ack policies either drop a message on any error, or redeliver it with no delay.
    """

    def __init__(self, message: Msg, /, *, context: Any, bus: Bus, service_name: str) -> None:
        super().__init__(message, context=context)
        self._bus = bus
        self._service_name = service_name

    async def consume_scope(
        self, call_next: Callable[[Any], Awaitable[Any]], msg: StreamMessage[Any]
    ) -> Any:
        if not self.msg.reply.startswith("$JS.ACK."):  # A plain NATS message has no ack.
            return await call_next(msg)
        if not self.msg.subject.startswith(self._bus.topology.timer("")):
            telemetry.record_delivery(self.msg)

        async def handle() -> None:
            try:
                await call_next(msg)
            except ValidationError as error:
                # FastStream checks the message against the type of the handler's argument.
                raise Malformed(str(error)) from None

        await handle_and_ack(self._bus, self.msg, handle, self._log_failure)
        return None

    def _log_failure(self, error: Exception) -> None:
        log.error(
            "a handler failed", service=self._service_name, subject=self.msg.subject, exc_info=error
        )
