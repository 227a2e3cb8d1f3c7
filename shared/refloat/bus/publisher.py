"""Publishes to streams, and reports when a stream has stored each message.

It does what nats-py's `JetStreamContext.publish` does, in two steps: `post` sends a message, and
awaiting its result waits for the ack. Many messages can then be in flight without an asyncio task
and a timer for each, which would cost more than the rest of the publish.
"""

import asyncio
from collections.abc import Generator
from typing import Any, Final

import nats.errors
from nats.aio.client import Client as Nats
from nats.aio.msg import Msg
from nats.js.errors import APIError, NoStreamResponseError
from pydantic_core import from_json

TIMEOUT: Final = 5
"""How many seconds to wait for JetStream's answer to a publish or to any other call."""
_WRONG_LAST_SEQUENCE: Final = (10071, 10164)
"""JetStream's error codes for a failed compare-and-swap."""


class SequenceConflict(Exception):
    """A compare-and-swap failed, because another writer changed the subject after it was read."""


class PendingAck:
    """Await it to get the message's position in its stream.

    That raises SequenceConflict, or one of nats-py's errors if the message may not be stored.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.deadline = loop.time() + TIMEOUT
        self.is_duplicate = False
        """Whether the stream has dropped the message, because it has seen its id."""
        self._reply: asyncio.Future[Msg | None] = loop.create_future()

    def resolve(self, reply: Msg | None) -> None:
        """Record the server's reply, or with None that none came in time."""
        if not self._reply.done():
            self._reply.set_result(reply)

    def __await__(self) -> Generator[Any, None, int]:
        reply = yield from self._reply.__await__()
        if reply is None:
            raise nats.errors.TimeoutError
        if not reply.data:  # The server's status for a subject on which no stream listens.
            raise NoStreamResponseError
        fields = from_json(reply.data)
        if error := fields.get("error"):
            if error.get("err_code") in _WRONG_LAST_SEQUENCE:
                raise SequenceConflict
            APIError.from_error(error)  # It raises.
        self.is_duplicate = bool(fields.get("duplicate"))
        return int(fields["seq"])


class Publisher:
    def __init__(self, nc: Nats) -> None:
        self._nc = nc
        self._inbox = nc.new_inbox()
        self._loop = asyncio.get_running_loop()
        self._pending: dict[str, PendingAck] = {}
        """By reply subject, in the order of posting, which is also that of their deadlines."""
        self._count = 0
        self._timer: asyncio.TimerHandle | None = None
        """The one timer, which is set for the earliest deadline."""

    async def open(self) -> None:
        await self._nc.subscribe(f"{self._inbox}.*", cb=self._receive)

    async def post(
        self,
        subject: str,
        data: bytes,
        *,
        message_id: str | None = None,
        after: int | None = None,
        headers: dict[str, str] | None = None,
    ) -> PendingAck:
        """Send a message without waiting for its ack.

        The stream drops a message whose `message_id` it has seen within its duplicate window. With
        `after`, it stores the message only if the subject's last message has that position, where 0
        means that the subject must be empty.
        """
        headers = (headers or {}) | ({"Nats-Msg-Id": message_id} if message_id else {})
        if after is not None:
            headers["Nats-Expected-Last-Subject-Sequence"] = str(after)
        self._count += 1
        reply = f"{self._inbox}.{self._count}"
        ack = PendingAck(self._loop)
        self._pending[reply] = ack
        self._timer = self._timer or self._loop.call_at(ack.deadline, self._expire)
        await self._nc.publish(subject, data, reply, headers or None)
        return ack

    async def _receive(self, reply: Msg) -> None:
        if ack := self._pending.pop(reply.subject, None):
            ack.resolve(reply)

    def _expire(self) -> None:
        """Time out the acks that are overdue, and set the timer for the next one."""
        self._timer = None
        now = self._loop.time()
        for reply, ack in list(self._pending.items()):
            if ack.deadline > now:
                self._timer = self._loop.call_at(ack.deadline, self._expire)
                return
            self._pending.pop(reply).resolve(None)
