"""Looks at what a stream holds, without consuming anything."""

from contextlib import suppress
from typing import NamedTuple

from nats.js.errors import NotFoundError

from refloat.bus.connection import Bus, Malformed, read_json
from refloat.protocol.attempt_names import attempt_names
from refloat.protocol.events import NodeEvent


class Label(NamedTuple):
    """What a message is, and what it is about. A field that cannot be read is empty."""

    type: str = ""
    run_id: str = ""
    run_uid: str = ""
    node_id: str = ""
    attempt: int = 0

    @property
    def event(self) -> NodeEvent:
        return NodeEvent.model_construct(**self._asdict())

    @property
    def key(self) -> str:
        """The key of the attempt's claim."""
        return attempt_names(self.event).key


def label_of(data: bytes) -> Label:
    """Read a message's label. That needs no blob, so it works although the message is damaged."""
    try:
        fields = read_json(data)
    except Malformed:
        return Label()
    if not isinstance(fields, dict):
        return Label()
    for wrapped in ("event", "submission"):  # As a request for a verdict or a compile has.
        if isinstance(fields.get(wrapped), dict):
            fields = fields[wrapped] | fields
    empty = Label()._asdict()
    return Label(**{n: fields[n] for n in empty if type(fields.get(n)) is type(empty[n])})


async def peek(bus: Bus, stream: str, subject: str, most: int = 4096) -> dict[int, Label]:
    """The labels of the first messages on a subject, by their positions."""
    found: dict[int, Label] = {}
    position = 0
    with suppress(NotFoundError):
        while len(found) < most:
            stored = await bus.js.get_msg(stream, position + 1, subject, next=True)
            position = stored.seq or 0
            found[position] = label_of(stored.data or b"")
    return found


async def subjects_of(bus: Bus, stream: str, pattern: str = ">") -> dict[str, int]:
    """Count a stream's messages by subject. The server lists at most 100,000 subjects at once."""
    counts: dict[str, int] = {}
    while True:
        request = b'{"subjects_filter": "%b", "offset": %d}' % (pattern.encode(), len(counts))
        reply = read_json((await bus.nc.request(f"$JS.API.STREAM.INFO.{stream}", request, 30)).data)
        if "error" in reply:
            raise ConnectionError(reply["error"])
        page = reply["state"].get("subjects") or {}
        counts |= page
        if not page or len(counts) >= reply.get("total", 0):
            return counts
