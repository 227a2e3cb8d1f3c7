"""Claims: the records that let an attempt start at most once, and be stopped before it starts.

An executor creates an attempt's claim before it starts anything. To stop the attempt, the scheduler
marks the claim, or creates it as withdrawn. Both use a compare-and-swap, so when they race, exactly
one of them is first and the other sees what it wrote.

The same bucket holds a few random values that all executors of an installation must share.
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
    """The executor that has a claim. Another on the same host can check if its process lives."""

    executor: str
    host: str
    pid: int
    born: float
    """The start time of the process, which tells it from a later one with the same pid."""


class Claim(Model):
    """The record of one attempt, stored under `AttemptNames.key`."""

    state: Literal["held", "parked", "withdrawn", "done"]
    """A parked attempt has no holder and will be tried again. A withdrawn one never starts."""
    holder: Holder | None = None
    token: str = ""
    """Random for each try to claim. After a timeout, it shows whether the write was stored."""
    stop: bool = False
    """Whether the scheduler has asked for the attempt to be stopped."""
    launched: bool = False
    """Whether a parked attempt may have created something already, which a stop must remove."""
    pod: str = ""
    """For a task that has `reuse`, the pod that may have been told to run it."""
    parks: int = 0
    """How often the attempt has been parked."""


class Claims:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._bucket = bus.topology.claims_bucket

    async def get(self, key: str) -> Claim | None:
        return (await self._read(key))[0]

    async def change(
        self, key: str, decide: Callable[[Claim | None], Claim | None], *, new: bool = False
    ) -> Claim | None:
        """Update a claim by compare-and-swap, and return the claim as it then is.

        `decide` gets the current claim, and returns its replacement or None to leave it. If another
        writer comes first, `decide` is called again with what that one wrote.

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
        """Mark an attempt to be stopped. If no executor has launched it, withdraw it instead."""

        def mark(claim: Claim | None) -> Claim | None:
            if claim is None or (claim.state == "parked" and not claim.launched):
                return Claim(state="withdrawn", stop=True)
            if claim.stop or claim.state == "done":
                return None
            return claim.model_copy(update={"stop": True})

        return await self.change(key, mark)

    async def forget(self, run_uid: str) -> None:
        """Remove all the claims of a deleted run."""
        subjects = f"$KV.{self._bucket}.{run_uid}.>"
        await self._bus.js.purge_stream(f"KV_{self._bucket}", subject=subjects)

    async def installation(self) -> str:
        """The id of this installation, with which its Kubernetes objects are labelled."""
        return (await self._shared_random_value("installation", 8)).decode()

    async def hash_key(self) -> bytes:
        """The key with which every executor hashes the values of secrets."""
        return await self._shared_random_value("hash-key", 32)

    async def _shared_random_value(self, key: str, size: int) -> bytes:
        """Return the value under `key`. The first caller ever stores `size` random bytes there."""
        with suppress(SequenceConflict):
            await self._bus.put(self._bucket, key, secrets.token_hex(size).encode(), 0)
        return (await (await self._bus.bucket(self._bucket)).get(key)).value or b""

    async def _read(self, key: str) -> tuple[Claim | None, int]:
        """Return the claim and its revision, which is 0 if there is no claim."""
        try:
            entry = await (await self._bus.bucket(self._bucket)).get(key)
        except KeyNotFoundError:
            return None, 0
        return Claim.model_validate_json(entry.value or b""), entry.revision or 0
