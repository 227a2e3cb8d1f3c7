"""Repairs the consumers of work queues whose streams have lost messages."""

from collections.abc import Iterable
from contextlib import suppress

from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError


async def rewind_consumers(js: JetStreamContext, streams: Iterable[api.StreamConfig]) -> None:
    """Recreate the consumers of work queues that have got ahead of their streams.

    A consumer delivers only what comes after the last position that it has seen. If the stream's
    numbering goes back, the consumer skips new messages and reports nothing. That happens to every
    empty queue when nats-server 2.10 opens the files of 2.9, and it can happen after a power cut on
    a server that does not sync.

    A work queue holds only unacked messages, so a new consumer that starts at its beginning loses
    nothing. Call this before anything is published, which could hide that a consumer is ahead.
    """
    for stream in streams:
        if stream.name and stream.retention == api.RetentionPolicy.WORK_QUEUE:
            # The stream is read second, so that a healthy consumer never appears to be ahead.
            consumers = await _all_consumers(js, stream.name)
            last = (await js.stream_info(stream.name)).state.last_seq
            for each in consumers:
                if each.delivered and each.delivered.stream_seq > last:
                    with suppress(NotFoundError):  # Another service is repairing it too.
                        await js.delete_consumer(stream.name, each.name)
                    await js.add_consumer(stream.name, each.config)


async def _all_consumers(js: JetStreamContext, stream: str) -> list[api.ConsumerInfo]:
    found: list[api.ConsumerInfo] = []
    while page := await js.consumers_info(stream, offset=len(found)):
        found += page
    return found
