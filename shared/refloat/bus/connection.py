"""One connection to the bus, and how messages are encoded, sent and decoded on it.

NATS limits a message to 1 MiB by default. A message whose JSON is larger than `INLINE_BYTES` is
therefore stored as a blob, and only its *envelope* is published: the fields that identify it, and
the blob's name under `stored`. Before that, large values are taken out of the messages that only
Refloat reads, as large_values.py describes. `Bus.encode` and `Bus.decode` hide both from callers.
"""

import asyncio
import hashlib
from contextlib import suppress
from typing import Any, Final, Self

import nats.errors
from nats.aio.client import Client as Nats
from nats.aio.msg import Msg
from nats.js.errors import NotFoundError
from nats.js.kv import KeyValue
from pydantic_core import from_json, to_json

from refloat.bus import large_values
from refloat.bus.blobs import BlobStore, Damaged
from refloat.bus.denials import Denials
from refloat.bus.large_values import Recent
from refloat.bus.permissions import Permission
from refloat.bus.publisher import TIMEOUT, Publisher
from refloat.bus.topology import Topology
from refloat.common import limits
from refloat.common.model import Json
from refloat.common.retrying import Retrier
from refloat.protocol import events, internal
from refloat.protocol.events import (
    COMMANDS,
    PUBLIC_EVENTS,
    CommandAccepted,
    Event,
    Message,
    NodeEvent,
    RunResumed,
)

BUS_ERRORS: Final = (nats.errors.Error, TimeoutError, ConnectionError)
"""What a call may raise while the server is unreachable. The call may still have taken effect."""
INLINE_BYTES: Final = 192 * limits.KIB
_IDS: Final = dict.fromkeys((
    "type", "run_id", "run_uid", "seq", "epoch", "time", "version", "node_id", "attempt", "state",
    "command_id", "size", "priority", "project",
), True)  # fmt: skip
_INNER_IDS: Final = {"event": _IDS, "submission": _IDS, "retry": _IDS}
_ENVELOPE: Final[dict[str, Any]] = _IDS | _INNER_IDS | {"revising": _INNER_IDS}
"""The fields that can always be read without a blob, also those of a message inside another."""
_REPEATING: Final = {
    internal.RunCompiled, internal.NodeScheduled, internal.NodeEntered, events.NodeExpanded,
    internal.AttemptRequest, internal.ProposalRequest, RunResumed,
}  # fmt: skip
"""The messages that repeat what a run has already. Any other stays whole if it fits in a NATS
message, because it then leaves its queue when it is handled, and a blob stays as long as the run.
"""
_PUBLIC: Final = {
    kind for kind in (*PUBLIC_EVENTS, *COMMANDS, CommandAccepted) if not issubclass(kind, NodeEvent)
}
"""A node's large events are left out, as each of them would store its outputs again."""
NAME_CHARS: Final = 200
_RECENT_BYTES: Final = 32 * limits.MIB


class Malformed(ValueError):
    """A message that no amount of redelivery will make readable."""


class Bus:
    """A connection with one installation's names. `nc` and `js` are nats-py's own clients."""

    def __init__(self, nc: Nats, topology: Topology) -> None:
        self.nc = nc
        self.js = nc.jetstream(timeout=TIMEOUT)
        self.topology = topology
        self.denials = Denials(topology, "user")
        self._buckets: dict[str, KeyValue] = {}
        self._publisher = Publisher(nc)
        self.post = self._publisher.post
        self.blobs = BlobStore(self.js, self._publisher, topology, self._may_publish)
        self._recent: Recent[bytes] = Recent(_RECENT_BYTES)
        """It holds bytes, so that what one caller does with a value cannot reach another."""

    @classmethod
    async def open(cls, nc: Nats, topology: Topology, denials: Denials | None = None) -> Self:
        """`denials` is what the connection's callback for errors reports to."""
        _tolerate_closed_socket(nc)
        bus = cls(nc, topology)
        bus.denials = denials or bus.denials
        await bus._publisher.open()
        return bus

    @property
    def reconnects(self) -> int:
        """How often the client has reconnected. Each time, a subscription may miss messages."""
        return self.nc.stats["reconnects"]

    async def _may_publish(self, subject: str) -> bool:
        return not await self.denials.ask(self.nc, [Permission("publish", subject)])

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

    async def encode(self, message: Message, *, share: bool = True) -> bytes:
        """Return the JSON to publish for a message, after storing the blobs that it names.

        Without `share`, the result is either the whole message or its envelope.
        """
        if large_values.is_quick(message):
            data = message.__pydantic_serializer__.to_json(message)
            repeats = type(message) in _REPEATING
            if len(data) <= (large_values.VALUE_BYTES if repeats else INLINE_BYTES):
                return data
        data, blobs = await asyncio.to_thread(_write, message, share=share)
        await self.blobs.put_all(message.run_id, blobs)
        return data

    async def decode(self, data: bytes) -> Message:
        """The reverse of `encode`. Raises Malformed."""
        return await self.restore(read_json(data))

    async def restore(self, fields: Json, known: Recent[Json] | None = None) -> Message:
        """Like `decode`, for JSON that is parsed already.

        Messages that are restored with the same `known` share one copy of each large value.
        """
        if isinstance(fields, dict) and ("stored" in fields or "shared" in fields):
            fields = await self.fetch_stored(fields)
            if isinstance(fields, dict) and "shared" in fields:
                fields = await self._fetch_shared(fields, known)
        return parse(fields)

    async def _fetch_shared(self, fields: Json, known: Recent[Json] | None) -> Json:
        async def value_of(digest: str) -> Json:
            name = f"{fields['run_id']}/{digest}"
            if known and (value := known.get(name)) is not None:
                return value
            if data := self._recent.get(name):
                await asyncio.sleep(0)  # A message may have very many values to parse.
            else:
                data = await self.fetch_blob(name)
            value = await large_values.fill(read_json(data), value_of)
            if known:
                known.add(name, value, len(data))
            else:
                self._recent.add(name, data, len(data))
            return value

        try:
            return await large_values.read_shared(fields, value_of)
        except Malformed as error:
            reason = str(error)
        except (LookupError, TypeError, ValueError, RecursionError):
            reason = "its field `shared` makes no sense"
        raise Malformed(f"a large value of a {fields.get('type')} cannot be read: {reason}")

    async def fetch_stored(self, fields: Json) -> Json:
        """If `fields` is an envelope, return the whole message's fields. Otherwise return it."""
        if isinstance(fields, dict) and isinstance(fields.get("stored"), str):
            return read_json(await self.fetch_blob(fields["stored"]))
        return fields

    async def fetch_blob(self, name: str) -> bytes:
        """Read a blob that a message refers to. Raises Malformed if it is missing or damaged."""
        if len(name) > NAME_CHARS:  # The server would close the connection for such a subject.
            raise Malformed(f"the name of a stored object may have {NAME_CHARS} characters")
        try:
            data = await self.blobs.get(name)
        except Damaged as error:
            raise Malformed(f"the stored object {name!r} {error}") from None
        if data is None:
            raise Malformed(f"the object {name!r} is not in the store")
        return data

    async def last_position(self, stream: str) -> int:
        """The position of a stream's last message."""
        return (await self.js.stream_info(stream)).state.last_seq


def _write(message: Message, *, share: bool) -> tuple[bytes, dict[str, bytes]]:
    """Return what to publish for a message that may be large, and the blobs that it needs."""
    envelope = message.model_dump(include=_ENVELOPE)
    blobs: dict[str, bytes] = {}
    if share and type(message) in _REPEATING:
        only = "revision" if isinstance(message, RunResumed) else None  # The rest of it is public.
        data, blobs = large_values.write_shared(message, envelope, only)
    else:
        data = large_values.write_whole(message)
        if share and len(data) > INLINE_BYTES and not _is_promised_whole(message):
            data, blobs = large_values.write_shared(message, envelope)
    if len(data) > INLINE_BYTES:
        blobs[digest := hashlib.sha256(data).hexdigest()] = data
        data = to_json(envelope | {"stored": f"{message.run_id}/{digest}"})
    return data, blobs


def _is_promised_whole(message: Message) -> bool:
    """Whether users' programs may read or write this message, and so expect all of it in one place.

    An event that names its run's uid and has no `seq` yet is only on its way to the scheduler.
    """
    is_report = isinstance(message, Event) and message.run_uid and not message.seq
    return type(message) in _PUBLIC and not is_report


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


def _tolerate_closed_socket(nc: Nats) -> None:
    """Keep a publish from raising RuntimeError just before nats-py notices a lost connection.

    uvloop raises that for a write to a closed socket, where asyncio does not. The data stays in
    nats-py's buffer, as it does once the client is reconnecting. No public hook covers this.
    """
    flush = nc._flush_pending

    async def flush_if_open(force_flush: bool = False) -> None:
        with suppress(RuntimeError):
            await flush(force_flush)

    nc._flush_pending = flush_if_open  # type: ignore[method-assign]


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
