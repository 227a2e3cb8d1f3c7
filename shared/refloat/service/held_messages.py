"""Keeps the server from redelivering the messages that a service has taken and not yet acked."""

import asyncio
from contextlib import suppress
from datetime import datetime

from nats.aio.msg import Msg

from refloat.bus.connection import BUS_ERRORS, nak
from refloat.bus.topology import Queue
from refloat.common import aio
from refloat.common.supervision import supervise
from refloat.service.delivery import send_keep_alives


class HeldMessages:
    """Some messages of one queue. Between `start` and `stop`, each gets keep-alives."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._messages: dict[tuple[int, datetime], Msg] = {}

    def __len__(self) -> int:
        return len(self._messages)

    def start(self) -> None:
        self._task = supervise(f"the keep-alive of the queue {self._queue.name}", self._keep_alive)

    async def stop(self) -> None:
        """Nak the messages that are still held, so that another replica gets them at once."""
        await aio.cancel_and_wait(self._task)
        for message in list(self._messages.values()):
            if not message.is_acked:
                await nak(message)

    def add(self, message: Msg) -> bool:
        """Hold a message. Returns False for a second delivery of one that is still being handled.

        That comes if keep-alives were lost, as in a restart of the server. It can be ignored,
        because the ack of the first delivery counts for both.
        """
        first = self._messages.get(_key(message))
        if first and not first.is_acked:
            return False
        self._messages[_key(message)] = message
        return True

    def remove(self, message: Msg) -> None:
        if self._messages.get(_key(message)) is message:
            del self._messages[_key(message)]

    async def _keep_alive(self) -> None:
        while True:
            # A quarter of the ack wait, so that one late keep-alive causes no redelivery.
            await asyncio.sleep(self._queue.ack_wait / 4)
            with suppress(*BUS_ERRORS):
                await send_keep_alives(self._messages.values())


def _key(message: Msg) -> tuple[int, datetime]:
    """The time is part of it, because a stream that has lost its end uses positions again."""
    return message.metadata.sequence.stream, message.metadata.timestamp
