"""Decides whether an attempt is this executor's to run, adopt or leave alone."""

import asyncio
import os
import secrets
import socket
import time
from dataclasses import dataclass
from typing import Final, Literal

from nats.errors import NoRespondersError

from refloat.bus.claims import Claim, Claims, Holder
from refloat.bus.connection import Bus, persist
from refloat.processes import born, is_running

_SILENT_FOR: Final = 8
"""How long a holder on another machine must not answer before it counts as dead."""


@dataclass
class Grant:
    action: Literal["run", "resume", "adopt", "drop", "later"]
    claim: Claim


class Custody:
    def __init__(self, bus: Bus, executor_id: str) -> None:
        self.claims = Claims(bus)
        self._bus = bus
        pid = os.getpid()
        self._me = Holder(executor=executor_id, host=socket.gethostname(), pid=pid, born=born(pid))
        self._silent: dict[str, tuple[int, float]] = {}

    async def acquire(self, key: str) -> Grant:
        """Claim an attempt that this executor is not running at present."""
        token = secrets.token_hex(8)
        replaced: Claim | None = None
        orphan: Claim | None = None

        def take(claim: Claim | None) -> Claim | None:
            nonlocal replaced
            if claim and claim.state != "parked" and claim != orphan:
                return None
            replaced = claim
            mine = {"state": "held", "holder": self._me, "token": token}
            return (claim or Claim(state="held")).model_copy(update=mine)

        claim = await persist(lambda: self.claims.change(key, take, new=True))
        if claim and claim.state == "held" and claim.token != token and await self._is_gone(claim):
            orphan = claim
            claim = await persist(lambda: self.claims.change(key, take))
        assert claim is not None
        if claim.token != token:
            return Grant("drop" if claim.state in ("done", "withdrawn") else "later", claim)
        if replaced is None:
            return Grant("run", claim)
        return Grant("resume" if replaced.state == "parked" else "adopt", claim)

    async def let_go(self, key: str, mine: Claim, **changes: object) -> Claim | None:
        """Give up a claim, so that the next executor to get the attempt takes it at once."""

        def release(claim: Claim | None) -> Claim | None:
            if claim is None or claim.token != mine.token:
                return None
            return claim.model_copy(update={"holder": None, "token": "", **changes})

        return await persist(lambda: self.claims.change(key, release))

    async def _is_gone(self, claim: Claim) -> bool:
        holder = claim.holder
        if holder is None or holder.executor == self._me.executor:
            return True
        try:
            await self._bus.nc.request(self._bus.topology.executor(holder.executor, "ping"), b"", 2)
        except (NoRespondersError, asyncio.TimeoutError) as error:  # noqa: UP041
            unheard = isinstance(error, NoRespondersError)
        else:
            self._silent.pop(holder.executor, None)
            return False
        if unheard and holder.host == self._me.host and not is_running(holder.pid, holder.born):
            return True
        # After a server restart everyone is silent for a while, so the count starts again.
        reconnects, since = self._silent.get(holder.executor, (None, 0.0))
        if reconnects != self._bus.reconnects or not self._bus.nc.is_connected:
            since = time.monotonic()
            self._silent[holder.executor] = (self._bus.reconnects, since)
        return time.monotonic() - since >= _SILENT_FOR
