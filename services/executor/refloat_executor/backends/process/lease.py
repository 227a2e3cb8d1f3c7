"""An executor's lease, which keeps a process from running beside its replacement.

The executor renews the lease by writing a key on the bus, and tells its spawner when the lease will
end. The spawner kills every process at that time, so this works even if the executor itself is
paused. Other executors take over its attempts only some time after that: see attempts/claims.py.
"""

import asyncio
import math
from contextlib import suppress
from typing import Final

from nats.js.errors import APIError

from refloat.bus.claims import Claims
from refloat.bus.connection import BUS_ERRORS, retry_bus_call
from refloat.common import aio
from refloat.common.supervision import supervise
from refloat_executor.attempts import claims
from refloat_executor.attempts.context import AttemptContext, ExecutorContext
from refloat_executor.backends.process import spawner
from refloat_executor.backends.process.groups import Groups
from refloat_executor.failures import Failed, facts

_RENEWALS: Final = 12
"""How many times a lease is renewed within its length."""
_STORAGE_FULL_CODES: Final = (10002, 10023, 10077)
"""JetStream's codes for an account, a server or a stream that can store no more."""


class Lease:
    def __init__(self, executor: ExecutorContext, groups: Groups) -> None:
        self._bus, self._executor_id, self._groups = executor.bus, executor.executor_id, groups
        self._key = claims.lease_key(self._executor_id)
        self._since, self._until = math.inf, -math.inf
        """The lease has been held without a break between these times of `spawner.clock`."""
        self._renewing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Take the lease, and keep renewing it in the background."""
        await retry_bus_call(self._renew)
        self._renewing = supervise("the renewal of the lease", self._renew_forever)

    async def stop_renewing(self) -> None:
        if self._renewing:
            await aio.cancel_and_wait(self._renewing)

    async def release(self) -> None:
        """Delete the lease. All processes must be dead, because others then stop waiting for it."""
        if self._bus.nc.is_connected:
            bucket = self._bus.topology.claims_bucket
            with suppress(*BUS_ERRORS):
                await self._bus.js.purge_stream(f"KV_{bucket}", subject=f"$KV.{bucket}.{self._key}")

    def has_held(self, since: float) -> bool:
        """Whether the lease has been held without a break from `since` until now."""
        return self._since <= since and spawner.clock() < self._until

    async def confirm(self, attempt: AttemptContext, claimed_at: float) -> None:
        """Wait until the attempt may start a process.

        If the lease has lapsed since `claimed_at`, another executor may have taken the attempt. So
        this waits for a renewal and reads the claim again, and raises Failed if the claim is no
        longer ours.
        """
        while not self.has_held(claimed_at):
            while not self.has_held(claimed_at := spawner.clock()):  # Wait for a renewal.
                await asyncio.sleep(0.1)
            claim = await retry_bus_call(lambda: Claims(self._bus).get(attempt.names.key))
            if not (claim and claim.holder and claim.holder.executor == self._executor_id):
                raise Failed(
                    facts("prepare", "ExecutorLost", "its executor lost touch with the bus")
                )

    async def _renew_forever(self) -> None:
        pause = claims.LEASE / _RENEWALS
        while True:
            await asyncio.sleep(pause)
            try:
                await self._renew()
                pause = claims.LEASE / _RENEWALS
            except BUS_ERRORS:
                pause = 0.25

    async def _renew(self) -> None:
        if not self._bus.nc.is_connected:
            raise ConnectionError
        asked_at = spawner.clock()
        try:
            await self._bus.put(self._bus.topology.claims_bucket, self._key, b"")
        except APIError as error:
            # A full server cannot store the renewal, but it has answered. So this executor can
            # still answer pings, and nobody will take its claims.
            if error.err_code not in _STORAGE_FULL_CODES:
                raise
        if (now := spawner.clock()) >= self._until:
            self._since = now
        # Count from before the request was sent, so that the lease ends here before any other
        # executor thinks that it has.
        self._until = asked_at + claims.LEASE
        self._groups.set_lease_end(self._until)
