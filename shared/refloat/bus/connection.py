"""One connection to the bus: how messages are written, read and made to fit."""

import asyncio
import base64
import hashlib
import io
from contextlib import suppress
from typing import Final, Self

import nats.errors
import structlog
from nats.aio.client import Client as Nats
from nats.aio.msg import Msg
from nats.js.errors import NotFoundError
from nats.js.kv import KeyValue
from pydantic_core import from_json, to_json

from refloat.bus.publisher import TIMEOUT, Publisher
from refloat.bus.topology import Topology
from refloat.common import limits, telemetry
from refloat.common.model import Json, utc_now
from refloat.common.retrying import Retrier
from refloat.protocol import internal
from refloat.protocol.events import Message

BUS_ERRORS: Final = (nats.errors.Error, TimeoutError, ConnectionError)
"""What a call may raise while the server is away. Its effect may or may not have happened."""
INLINE_BYTES: Final = 192 * limits.KIB
_ENVELOPE: Final = {
    "type", "run_id", "run_uid", "seq", "epoch", "time", "version", "node_id", "attempt", "state",
    "command_id",
}  # fmt: skip
_BLOB_TIMEOUT: Final = 30

log = structlog.get_logger()


class Malformed(ValueError):
    """A message that no amount of redelivery will make readable."""


class Bus:
    def __init__(self, nc: Nats, topology: Topology) -> None:
        self.nc = nc
        self.js = nc.jetstream(timeout=TIMEOUT)
        self.topology = topology
        self._buckets: dict[str, KeyValue] = {}
        self._publisher = Publisher(nc)
        self.post = self._publisher.post

    @classmethod
    async def open(cls, nc: Nats, topology: Topology) -> Self:
        bus = cls(nc, topology)
        await bus._publisher.open()
        return bus

    @property
    def reconnects(self) -> int:
        """It changes when plain messages may have been missed."""
        return self.nc.stats["reconnects"]

    async def bucket(self, name: str) -> KeyValue:
        if name not in self._buckets:
            self._buckets[name] = await self.js.key_value(name)
        return self._buckets[name]

    async def send(self, subject: str, message: Message, message_id: str | None = None) -> None:
        """Publish, and wait until a stream has stored it. An id makes a repeat harmless."""
        await (await self.post(subject, await self.encode(message), message_id=message_id))

    async def put(self, bucket: str, key: str, value: bytes, after: int | None = None) -> int:
        """Gives the key's new revision. Raises Overtaken if its last was not `after`."""
        return await (await self.post(f"$KV.{bucket}.{key}", value, after=after))

    async def report(self, message: Message, message_id: str | None = None) -> None:
        """Send an input to the scheduler of the message's run."""
        await self.send(self.topology.report(message.run_id), message, message_id)

    async def encode(self, message: Message) -> bytes:
        """A message's JSON. A large one goes to the object store, and leaves its envelope."""
        data = message.__pydantic_serializer__.to_json(message)
        if len(data) <= INLINE_BYTES:
            return data
        digest = hashlib.sha256(data).hexdigest()
        stored = await self.put_blob(message.run_id, digest, data)
        return to_json(message.model_dump(include=_ENVELOPE) | {"stored": stored})

    async def decode(self, data: bytes) -> Message:
        return parse(await self.fetch_stored(read_json(data)))

    async def fetch_stored(self, fields: Json) -> Json:
        """The whole message, if `fields` is only its envelope."""
        if isinstance(fields, dict) and isinstance(fields.get("stored"), str):
            return read_json(await self.get_blob(fields["stored"]))
        return fields

    async def put_blob(self, run_id: str, digest: str, data: bytes) -> str:
        store, name = await self.js.object_store(self.topology.blobs_bucket), f"{run_id}/{digest}"
        try:
            await store.get_info(name)  # Writing it again would cut off whoever is reading it.
        except NotFoundError:
            await self.note_blob(name)
            await store.put(name, data)
        return name

    async def note_blob(self, name: str) -> None:
        """The object store cannot list by prefix, so a run's objects are noted with its claims."""
        await self.put(self.topology.claims_bucket, f"blobs.{name.replace('/', '.')}", b"")

    async def end_of(self, stream: str) -> int:
        """The position of a stream's last message."""
        return (await self.js.stream_info(stream)).state.last_seq

    async def blob_subjects(self, run_id: str) -> list[tuple[str, str]]:
        """Each stream and subject that holds a part of a run's objects. The notes come last."""
        claims, blobs = self.topology.claims_bucket, self.topology.blobs_bucket
        store, pattern = await self.js.object_store(blobs), f"$KV.{claims}.blobs.{run_id}.*"
        notes = list((await self.js.stream_info(f"KV_{claims}", pattern)).state.subjects or ())
        parts = []
        for name in (f"{run_id}/{note.rpartition('.')[2]}" for note in notes):
            with suppress(NotFoundError):
                parts.append(f"$O.{blobs}.C.{(await store.get_info(name)).nuid}")
            parts.append(f"$O.{blobs}.M.{base64.urlsafe_b64encode(name.encode()).decode()}")
        return [*((f"OBJ_{blobs}", p) for p in parts), *((f"KV_{claims}", n) for n in notes)]

    async def get_blob(self, name: str) -> bytes:
        store, buffer = await self.js.object_store(self.topology.blobs_bucket), io.BytesIO()
        try:
            # Without `writeinto` the library is quadratic, and it hangs if a chunk is missing.
            async with asyncio.timeout(_BLOB_TIMEOUT):
                await store.get(name, writeinto=buffer)
        except NotFoundError:
            raise Malformed(f"the object {name!r} is not in the store") from None
        return buffer.getvalue()

    async def dead_letter(self, message: Msg, reason: str) -> None:
        """Set an unreadable message aside, so that it blocks nothing and is not lost."""
        log.warning("dead letter", subject=message.subject, reason=reason[:500])
        if metrics := telemetry.metrics:
            metrics.dead_letters.inc()
        letter = {
            "subject": message.subject,
            "time": utc_now(),
            "reason": reason[:2000],
            "size": len(message.data),
            "data": message.data[: 64 * limits.KIB].decode(errors="backslashreplace"),
        }
        await self.js.publish(self.topology.dead_letters, to_json(letter))
        await message.ack()


def parse(fields: Json) -> Message:
    try:
        return internal.parse(fields)
    except ValueError as error:
        raise Malformed(str(error)) from None


def read_json(data: bytes) -> Json:
    try:
        return from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise Malformed(f"not JSON: {error}") from None


def _is_temporary(error: Exception) -> bool:
    """nats-py reconnects by itself, so only a connection that it has closed is lost for good."""
    is_closed = isinstance(error, nats.errors.ConnectionClosedError)
    return isinstance(error, BUS_ERRORS) and not is_closed


retry_bus_call: Final = Retrier(
    is_temporary=_is_temporary, tries=None, first_delay=0.1, max_delay=2
).retry_until_answered
"""For services. It outlasts any outage of the server, because giving up would lose a result."""


async def nak(message: Msg, delay: float = 0) -> None:
    """Ask for redelivery. If the server does not hear it, the ack wait has the same effect."""
    with suppress(*BUS_ERRORS):
        await message.nak(delay or None)
