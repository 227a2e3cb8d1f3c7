"""Claims: the record that lets an attempt start at most once, and be stopped before it does.

An executor creates an attempt's claim before it starts anything. The scheduler marks the claim to
stop the attempt. Each change is a compare-and-swap, so of the two exactly one is first.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from nats.js.errors import KeyNotFoundError
from pydantic_core import to_json

from refloat.bus.connection import Bus
from refloat.bus.publisher import SequenceConflict
from refloat.common.model import Model


class Holder(Model):
    """An executor, and enough about its process for a neighbour to see that it is gone."""

    executor: str
    host: str
    pid: int
    born: float


class Claim(Model):
    state: Literal["held", "parked", "withdrawn", "done"]
    """A parked attempt has no holder and will be tried again. A withdrawn one never starts."""
    holder: Holder | None = None
    token: str = ""
    """Tells a holder that the write it never heard back from was its own."""
    stop: bool = False
    launched: bool = False
    """Whether a parked attempt may have left something behind, which a stop must remove."""


class Claims:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._bucket = bus, bus.topology.claims_bucket

    async def get(self, key: str) -> Claim | None:
        return (await self._read(key))[0]

    async def change(
        self, key: str, decide: Callable[[Claim | None], Claim | None], *, new: bool = False
    ) -> Claim | None:
        """Replace a claim with what `decide` makes of it, unless that is None. Gives the result.

        With `new`, the first try assumes that there is no claim yet, which saves a round trip.
        """
        claim, revision = (None, 0) if new else await self._read(key)
        while (wanted := decide(claim)) is not None:
            try:
                await self._bus.put(self._bucket, key, to_json(wanted), revision)
            except SequenceConflict:
                claim, revision = await self._read(key)
            else:
                return wanted
        return claim

    async def finish(self, key: str) -> None:
        """Record that the attempt's outcome has been reported."""
        await self._bus.put(self._bucket, key, b'{"state":"done"}')

    async def stop(self, key: str) -> Claim | None:
        """Mark an attempt as stopped. It is withdrawn if nothing of it exists anywhere."""

        def mark(claim: Claim | None) -> Claim | None:
            if claim is None or (claim.state == "parked" and not claim.launched):
                return Claim(state="withdrawn", stop=True)
            if claim.stop or claim.state == "done":
                return None
            return claim.model_copy(update={"stop": True})

        return await self.change(key, mark)

    async def forget(self, run_uid: str) -> None:
        subjects = f"$KV.{self._bucket}.{run_uid}.>"
        await self._bus.js.purge_stream(f"KV_{self._bucket}", subject=subjects)

    async def installation(self) -> str:
        """A name for these claims, by which the objects that they cover are labelled."""
        return (await self._random("installation", 8)).decode()

    async def hash_key(self) -> bytes:
        """The key with which every executor hashes the values of secrets."""
        return await self._random("hash-key", 32)

    async def _random(self, key: str, size: int) -> bytes:
        """A random value that the first caller chooses for good."""
        with suppress(SequenceConflict):
            await self._bus.put(self._bucket, key, secrets.token_hex(size).encode(), 0)
        return (await (await self._bus.bucket(self._bucket)).get(key)).value or b""

    async def _read(self, key: str) -> tuple[Claim | None, int]:
        try:
            entry = await (await self._bus.bucket(self._bucket)).get(key)
        except KeyNotFoundError:
            return None, 0
        return Claim.model_validate_json(entry.value or b""), entry.revision or 0
