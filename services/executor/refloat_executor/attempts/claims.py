"""Decides whether this executor may run an attempt, must adopt it, or must leave it alone.

JetStream can deliver an attempt more than once, so an executor first writes the attempt's claim
with a compare-and-swap (see refloat/bus/claims.py). If another executor holds the claim, this one
takes it over only when it is sure that the holder is dead, or that the holder's lease has ended and
its processes have been killed.
"""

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
"""Seconds for which a holder must not answer pings before it counts as dead.

A holder whose process is seen to be gone from this machine counts as dead at once.
"""
LEASE = 60.0
"""Seconds for which an executor's processes may run on after its last contact with the bus.

That is long enough for the NATS server to restart. Its only cost is that the attempts of a lost
machine are taken over this much later.
"""


def lease_key(executor_id: str) -> str:
    return f"leases.{executor_id}"


@dataclass
class ClaimResult:
    action: Literal["run", "unpark", "adopt", "drop", "later"]
    """What the executor must do with the attempt.

    - run: nobody had claimed it, so launch it.
    - unpark: it was parked, so try again to launch it.
    - adopt: its holder has died or handed it over, so follow what that holder launched.
    - drop: it is done or withdrawn, so ack the message.
    - later: its holder may be alive, so have the message redelivered.
    """
    claim: Claim


class ClaimManager:
    """Takes and releases claims in the name of one executor."""

    def __init__(self, bus: Bus, executor_id: str) -> None:
        self.claims = Claims(bus)
        self._bus = bus
        pid = os.getpid()
        self._me = Holder(
            executor=executor_id, host=socket.gethostname(), pid=pid, born=start_time(pid)
        )
        self._silent_since: dict[str, tuple[tuple[int, int], float]] = {}
        """For each holder that does not answer: its last signs of life, and when they changed."""

    async def acquire(self, key: str) -> ClaimResult:
        """Try to claim an attempt. The caller must not be running that attempt already."""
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
        """Give up a claim, so that the next executor that gets the attempt takes it at once.

        `changes` are other fields to set on the claim. A claim that is no longer ours is left as it
        is.
        """

        def without_holder(claim: Claim | None) -> Claim | None:
            if claim is None or claim.token != mine.token:
                return None
            return claim.model_copy(update={"holder": None, "token": "", **changes})

        return await retry_bus_call(lambda: self.claims.change(key, without_holder))

    async def _holder_is_dead(self, claim: Claim) -> bool:
        """Whether the claim may be taken over. Each redelivery of the attempt asks again."""
        holder = claim.holder
        # A claim in this executor's own name is stale, since `acquire` is not called for an attempt
        # that is running here.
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
        # The timeout starts again when the holder renews its lease, and also when this executor
        # reconnects, because after a restart of the server every executor is silent for a while.
        signs_of_life = (self._bus.reconnects, renewal)
        before, since = self._silent_since.get(holder.executor, (None, 0.0))
        if before != signs_of_life or not self._bus.nc.is_connected:
            self._silent_since[holder.executor] = (signs_of_life, time.monotonic())
            return False
        # A holder with a lease runs processes, so wait until its spawner has killed them at the
        # lease's end. A holder without one needs no such wait. Either it runs pods, which are
        # adopted, or it is on this machine, where the new holder kills its processes.
        return asked_at - since >= _SILENCE_TIMEOUT + (LEASE if renewal else 0)

    async def _last_renewal(self, executor_id: str) -> int:
        """A number that changes with each renewal of an executor's lease, or 0 if it has none."""
        bucket = await self._bus.bucket(self._bus.topology.claims_bucket)
        try:
            return (await bucket.get(lease_key(executor_id))).revision or 0
        except KeyNotFoundError:
            return 0
