"""Takes the forced cancels and deletes that a full server has no room to queue.

They come as plain NATS requests, to any one scheduler. A client can also ask here whether the
server is full, which explains why a command that it did queue gets no answer.
"""

import asyncio
import time
from contextlib import suppress
from typing import Final

from nats.aio.msg import Msg
from pydantic_core import to_json

from refloat.bus.connection import BUS_ERRORS, Bus, Malformed
from refloat.bus.storage_limit import FULL, is_full, is_out_of_storage
from refloat.common import aio
from refloat.protocol.commands import is_urgent
from refloat.protocol.events import Command, CommandRefused
from refloat_scheduler.last_resort import apply_urgent
from refloat_scheduler.outbox import Outbox

_GROUP: Final = "schedulers"
_RECENT: Final = 5


class UrgentCommands:
    def __init__(self, bus: Bus, outbox: Outbox) -> None:
        self._bus, self._outbox = bus, outbox
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        topology, subscribe = self._bus.topology, self._bus.nc.subscribe
        self._subscriptions = [
            await subscribe(topology.urgent_commands, _GROUP, self._receive),
            await subscribe(topology.storage_probes, _GROUP, self._probe),
        ]

    async def stop(self) -> None:
        for subscription in self._subscriptions:
            with suppress(*BUS_ERRORS):
                await subscription.unsubscribe()
        await aio.cancel_and_wait(*self._tasks)

    async def _probe(self, request: Msg) -> None:
        with suppress(*BUS_ERRORS):
            # The probe is small, and may fit where a commit has just failed to.
            was_refused = time.monotonic() - self._outbox.refused_at < _RECENT
            await request.respond(to_json(was_refused or await is_full(self._bus)))

    async def _receive(self, request: Msg) -> None:
        task = asyncio.create_task(self._answer(request))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, request: Msg) -> None:
        """Only Refloat's own client sends these, and it knows what to say if no reply comes."""
        with suppress(Malformed, *BUS_ERRORS):
            command = await self._bus.decode(request.data)
            if not (isinstance(command, Command) and command.command_id and is_urgent(command)):
                return
            try:
                reply = await apply_urgent(self._bus, self._outbox, command)
            except BUS_ERRORS as error:
                if not is_out_of_storage(error):
                    raise
                message = f"{FULL}, and its reserve is used up. Delete a run, or give it more."
                reply = CommandRefused(
                    run_id=command.run_id,
                    command_id=command.command_id,
                    code="full",
                    message=message,
                )
            await request.respond(to_json(reply))
