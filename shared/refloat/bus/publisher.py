"""Publishes to streams, and tells when they have stored a message.

It is `JetStreamContext.publish` in two halves, so that many messages can be on their way without a
task and a timer for each. Those cost more than the rest of a publish.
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
_WRONG_LAST_SEQUENCE: Final = (10071, 10164)


class SequenceConflict(Exception):
    """Someone else has written to the subject since it was read."""


class PendingAck:
    """Awaiting it gives the message's position in its stream."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.due = loop.time() + TIMEOUT
        self._reply: asyncio.Future[Msg | None] = loop.create_future()

    def settle(self, reply: Msg | None) -> None:
        if not self._reply.done():
            self._reply.set_result(reply)

    def __await__(self) -> Generator[Any, None, int]:
        if (reply := (yield from self._reply.__await__())) is None:
            raise nats.errors.TimeoutError
        if not reply.data:
            raise NoStreamResponseError
        fields = from_json(reply.data)
        if error := fields.get("error"):
            if error.get("err_code") in _WRONG_LAST_SEQUENCE:
                raise SequenceConflict
            APIError.from_error(error)
        return int(fields["seq"])


class Publisher:
    def __init__(self, nc: Nats) -> None:
        self._nc, self._inbox = nc, nc.new_inbox()
        self._loop = asyncio.get_running_loop()
        self._awaited: dict[str, PendingAck] = {}
        self._count = 0
        self._timer: asyncio.TimerHandle | None = None

    async def open(self) -> None:
        await self._nc.subscribe(f"{self._inbox}.*", cb=self._receive)

    async def post(
        self, subject: str, data: bytes, *, message_id: str | None = None, after: int | None = None
    ) -> PendingAck:
        """An id makes a repeat harmless. `after` is where the subject must end; 0 if it is new."""
        headers = {"Nats-Msg-Id": message_id} if message_id else {}
        if after is not None:
            headers["Nats-Expected-Last-Subject-Sequence"] = str(after)
        self._count += 1
        reply, ack = f"{self._inbox}.{self._count}", PendingAck(self._loop)
        self._awaited[reply] = ack
        self._timer = self._timer or self._loop.call_at(ack.due, self._expire)
        await self._nc.publish(subject, data, reply, headers or None)
        return ack

    async def _receive(self, reply: Msg) -> None:
        if ack := self._awaited.pop(reply.subject, None):
            ack.settle(reply)

    def _expire(self) -> None:
        self._timer, now = None, self._loop.time()
        for reply, ack in list(self._awaited.items()):
            if ack.due > now:
                self._timer = self._loop.call_at(ack.due, self._expire)
                return
            self._awaited.pop(reply).settle(None)
