"""One connection to the bus, and how messages are encoded, sent and decoded on it.

NATS limits a message to 1 MiB by default. A message whose JSON is larger than `INLINE_BYTES` is
therefore stored as a blob, and only its *envelope* is published: the fields that identify it, and
the blob's name under `stored`. `Bus.encode` and `Bus.decode` hide that from their callers.
"""

import hashlib
from contextlib import suppress
from typing import Final, Self

import nats.errors
from nats.aio.client import Client as Nats
from nats.aio.msg import Msg
from nats.js.errors import BadObjectMetaError, DigestMismatchError, NotFoundError
from nats.js.kv import KeyValue
from pydantic_core import from_json, to_json

from refloat.bus.blob_damage import has_lost_chunks
from refloat.bus.blobs import BlobStore
from refloat.bus.publisher import TIMEOUT, Publisher
from refloat.bus.topology import Topology
from refloat.common import limits
from refloat.common.model import Json
from refloat.common.retrying import Retrier
from refloat.protocol import internal
from refloat.protocol.events import Message

BUS_ERRORS: Final = (nats.errors.Error, TimeoutError, ConnectionError)
"""What a call may raise while the server is unreachable. The call may still have taken effect."""
INLINE_BYTES: Final = 192 * limits.KIB
_ENVELOPE: Final = {
    "type", "run_id", "run_uid", "seq", "epoch", "time", "version", "node_id", "attempt", "state",
    "command_id",
}  # fmt: skip
_BLOB_DAMAGE: Final = (BadObjectMetaError, DigestMismatchError)
_reread_damaged: Final = Retrier(
    is_temporary=lambda error: isinstance(error, _BLOB_DAMAGE),
    tries=4,
    first_delay=0.25,
    max_delay=1,
).retry_until_answered
"""A blob also looks damaged to a reader while a second writer replaces it by the same data."""


class Malformed(ValueError):
    """A message that no amount of redelivery will make readable."""


class Bus:
    """A connection with one installation's names. `nc` and `js` are nats-py's own clients."""

    def __init__(self, nc: Nats, topology: Topology) -> None:
        self.nc = nc
        self.js = nc.jetstream(timeout=TIMEOUT)
        self.topology = topology
        self._buckets: dict[str, KeyValue] = {}
        self._publisher = Publisher(nc)
        self.post = self._publisher.post
        self.blobs = BlobStore(self.js, self._publisher, topology)

    @classmethod
    async def open(cls, nc: Nats, topology: Topology) -> Self:
        bus = cls(nc, topology)
        await bus._publisher.open()
        return bus

    @property
    def reconnects(self) -> int:
        """How often the client has reconnected. Each time, a subscription may miss messages."""
        return self.nc.stats["reconnects"]

    async def bucket(self, name: str) -> KeyValue:
        if name not in self._buckets:
            self._buckets[name] = await self.js.key_value(name)
        return self._buckets[name]

    async def send(self, subject: str, message: Message, message_id: str | None = None) -> None:
        """Publish a message, and wait until a stream has stored it.

        The stream drops a message whose id it has seen within its duplicate window, so sending with
        a `message_id` is safe to repeat.
        """
        await (await self.post(subject, await self.encode(message), message_id=message_id))

    async def put(self, bucket: str, key: str, value: bytes, after: int | None = None) -> int:
        """Write a key, and return its new revision.

        With `after` it is a compare-and-swap, which raises SequenceConflict unless that is the
        key's current revision. A key that does not exist has the revision 0.
        """
        return await (await self.post(f"$KV.{bucket}.{key}", value, after=after))

    async def get_from_leader(self, bucket: str, key: str) -> bytes | None:
        """Read a key, or return None. A direct get could be answered by a replica that lags."""
        try:
            return (await self.js.get_last_msg(f"KV_{bucket}", f"$KV.{bucket}.{key}")).data or b""
        except NotFoundError:
            return None

    async def report(self, message: Message, message_id: str | None = None) -> None:
        """Send an input to the scheduler of the message's run."""
        await self.send(self.topology.report(message.run_id), message, message_id)

    async def encode(self, message: Message) -> bytes:
        """Return a message's JSON. If that is large, store it and return its envelope instead."""
        data = message.__pydantic_serializer__.to_json(message)
        if len(data) <= INLINE_BYTES:
            return data
        digest = hashlib.sha256(data).hexdigest()
        stored = await self.blobs.put(message.run_id, digest, data)
        return to_json(message.model_dump(include=_ENVELOPE) | {"stored": stored})

    async def decode(self, data: bytes) -> Message:
        """The reverse of `encode`. Raises Malformed."""
        return parse(await self.fetch_stored(read_json(data)))

    async def fetch_stored(self, fields: Json) -> Json:
        """If `fields` is an envelope, return the whole message's fields. Otherwise return it."""
        if isinstance(fields, dict) and isinstance(fields.get("stored"), str):
            return read_json(await self.fetch_blob(fields["stored"]))
        return fields

    async def fetch_blob(self, name: str) -> bytes:
        """Read a blob that a message refers to. Raises Malformed if it is missing or damaged."""
        if await has_lost_chunks(self.js, self.topology.blobs_bucket, name):
            raise Malformed(f"the stored object {name!r} has lost a part of its data")
        try:
            data = await _reread_damaged(lambda: self.blobs.get(name))
        except _BLOB_DAMAGE:
            raise Malformed(f"the stored object {name!r} is damaged") from None
        if data is None:
            raise Malformed(f"the object {name!r} is not in the store")
        return data

    async def last_position(self, stream: str) -> int:
        """The position of a stream's last message."""
        return (await self.js.stream_info(stream)).state.last_seq


def parse(fields: Json) -> Message:
    """Build the message that has these fields. Raises Malformed."""
    try:
        return internal.parse(fields)
    except ValueError as error:
        raise Malformed(str(error)) from None


def read_json(data: bytes) -> Json:
    """Parse strict JSON, after a byte order mark if there is one. Raises Malformed."""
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
"""Repeats a service's call through an outage of any length, as giving up would lose a result."""


async def nak(message: Msg, delay: float = 0) -> None:
    """Ask the server to redeliver a message after `delay` seconds.

    Errors are ignored, because the server also redelivers the message when its ack wait ends.
    """
    with suppress(*BUS_ERRORS):
        await message.nak(delay or None)
