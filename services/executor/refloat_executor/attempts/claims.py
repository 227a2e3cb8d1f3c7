"""Decides whether an attempt is this executor's to run, adopt or leave alone."""

import asyncio
import os
import secrets
import socket
import time
from dataclasses import dataclass
from typing import Final, Literal

from nats.errors import NoRespondersError
from nats.js.errors import KeyNotFoundError

from refloat.bus.claims import Claim, Claims, Holder
from refloat.bus.connection import Bus, retry_bus_call
from refloat.common.pids import is_running, start_time

_SILENCE_TIMEOUT: Final = 8
"""How long a holder on another machine must not answer before it counts as dead."""
LEASE = 60.0
"""How long an executor's processes outlive its last contact with the bus.

It is long enough for a server to restart, and it delays only the attempts of a lost machine.
"""


def lease_key(executor_id: str) -> str:
    return f"leases.{executor_id}"


@dataclass
class ClaimResult:
    action: Literal["run", "unpark", "adopt", "drop", "later"]
    claim: Claim


class ClaimManager:
    def __init__(self, bus: Bus, executor_id: str) -> None:
        self.claims = Claims(bus)
        self._bus = bus
        pid = os.getpid()
        self._me = Holder(
            executor=executor_id, host=socket.gethostname(), pid=pid, born=start_time(pid)
        )
        self._silent_since: dict[str, tuple[tuple[int, int], float]] = {}
        """For each holder that does not answer: the circumstances, and since when."""

    async def acquire(self, key: str) -> ClaimResult:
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

        claim = await retry_bus_call(lambda: self.claims.change(key, take, new=True))
        if (
            claim
            and claim.state == "held"
            and claim.token != token
            and await self._holder_is_dead(claim)
        ):
            orphan = claim
            claim = await retry_bus_call(lambda: self.claims.change(key, take))
        assert claim is not None
        if claim.token != token:
            return ClaimResult("drop" if claim.state in ("done", "withdrawn") else "later", claim)
        if replaced is None:
            return ClaimResult("run", claim)
        return ClaimResult("unpark" if replaced.state == "parked" else "adopt", claim)

    async def release(self, key: str, mine: Claim, **changes: object) -> Claim | None:
        """Give up a claim, so that the next executor to get the attempt takes it at once."""

        def without_holder(claim: Claim | None) -> Claim | None:
            if claim is None or claim.token != mine.token:
                return None
            return claim.model_copy(update={"holder": None, "token": "", **changes})

        return await retry_bus_call(lambda: self.claims.change(key, without_holder))

    async def _holder_is_dead(self, claim: Claim) -> bool:
        holder = claim.holder
        if holder is None or holder.executor == self._me.executor:
            return True
        try:
            await self._bus.nc.request(self._bus.topology.executor(holder.executor, "ping"), b"", 2)
        except (NoRespondersError, asyncio.TimeoutError) as error:  # noqa: UP041
            has_no_subscriber = isinstance(error, NoRespondersError)
        else:
            self._silent_since.pop(holder.executor, None)
            return False
        if (
            has_no_subscriber
            and holder.host == self._me.host
            and not is_running(holder.pid, holder.born)
        ):
            return True
        asked_at = time.monotonic()
        renewal = await retry_bus_call(lambda: self._last_renewal(holder.executor))
        # After a server restart everyone is silent for a while, so the count starts again.
        signs_of_life = (self._bus.reconnects, renewal)
        before, since = self._silent_since.get(holder.executor, (None, 0.0))
        if before != signs_of_life or not self._bus.nc.is_connected:
            self._silent_since[holder.executor] = (signs_of_life, time.monotonic())
            return False
        # A holder with a lease runs processes, which its spawner kills when the lease ends. One
        # without has pods, which are adopted, or is on this machine, where the taker kills them.
        return asked_at - since >= _SILENCE_TIMEOUT + (LEASE if renewal else 0)

    async def _last_renewal(self, executor_id: str) -> int:
        """A number that changes with each renewal of an executor's lease, or 0 if it has none."""
        bucket = await self._bus.bucket(self._bus.topology.claims_bucket)
        try:
            return (await bucket.get(lease_key(executor_id))).revision or 0
        except KeyNotFoundError:
            return 0
