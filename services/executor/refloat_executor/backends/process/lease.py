"""An executor's lease, without which its processes may not run.

The executor renews the lease on the bus, and tells its spawner until when it holds. The spawner
kills every process at that time, so this works even if the executor itself is paused. Others take
the executor's attempts only some time later: see custody.py.
"""

import asyncio
import math
from contextlib import suppress
from typing import Final

from nats.js.errors import APIError

from refloat.bus.claims import Claims
from refloat.bus.connection import BUS_ERRORS, retry_bus_call
from refloat.common import aio
from refloat_executor.attempts import claims
from refloat_executor.attempts.context import AttemptContext, ExecutorContext
from refloat_executor.backends.process import spawner
from refloat_executor.backends.process.groups import Groups
from refloat_executor.failures import Failed, facts

_RENEWALS: Final = 12
"""How often a lease is renewed within its length."""
_STORAGE_FULL_CODES: Final = (10002, 10023, 10077)
"""JetStream's codes for an account, a server or a stream that can store no more."""


class Lease:
    def __init__(self, executor: ExecutorContext, groups: Groups) -> None:
        self._bus, self._executor_id, self._groups = executor.bus, executor.executor_id, groups
        self._key = claims.lease_key(self._executor_id)
        self._since, self._until = math.inf, -math.inf
        """It has been held without a break between these times of the spawner's clock."""
        self._renewing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await retry_bus_call(self._renew)
        self._renewing = asyncio.create_task(self._renew_forever())

    async def stop_renewing(self) -> None:
        if self._renewing:
            await aio.cancel_and_wait(self._renewing)

    async def release(self) -> None:
        """The processes must be dead by now, because others will no longer wait for the lease."""
        if self._bus.nc.is_connected:
            bucket = self._bus.topology.claims_bucket
            with suppress(*BUS_ERRORS):
                await self._bus.js.purge_stream(f"KV_{bucket}", subject=f"$KV.{bucket}.{self._key}")

    def has_held(self, since: float) -> bool:
        return self._since <= since and spawner.clock() < self._until

    async def confirm(self, attempt: AttemptContext, claimed_at: float) -> None:
        """Return when the attempt may start a process. Raises Failed if it is now another's."""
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
            # A full server stores nothing, but nobody takes the claims of a holder that answers.
            if error.err_code not in _STORAGE_FULL_CODES:
                raise
        if (now := spawner.clock()) >= self._until:
            self._since = now
        # It counts from before the server had it, so it ends before anyone thinks that it has.
        self._until = asked_at + claims.LEASE
        self._groups.set_lease_end(self._until)
