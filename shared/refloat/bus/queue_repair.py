"""Repairs the consumers of work queues that will never deliver some of their messages.

A consumer delivers only what comes after the last position that it has seen. If its stream's
numbering goes back, the consumer skips new messages and reports nothing. That happens to every
empty queue when nats-server 2.10 opens the files of 2.9, and when a stream loses its end.

A work queue holds only unacked messages, and every handler is idempotent. So it is always safe to
replace a consumer by one that starts at the stream's beginning.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

import structlog
from nats.js import api
from nats.js.errors import NotFoundError

from refloat.bus.connection import Bus
from refloat.bus.peeking import subjects_of

_LOOKS: Final = 4
"""One count alone may catch a message between its ack and its removal."""
_LOOK_INTERVAL: Final = 0.5

log = structlog.get_logger()


async def rewind_consumers(bus: Bus, streams: Iterable[str]) -> None:
    """Replace the consumers that are ahead of their streams. Call it before publishing anything."""
    for stream in streams:
        # The stream is read second, so that a healthy consumer never appears to be ahead.
        consumers = await _all_consumers(bus, stream)
        last = await bus.last_position(stream)
        for each in consumers:
            if each.delivered and each.delivered.stream_seq > last:
                await _replace(bus, each)


async def recover_skipped_messages(bus: Bus, streams: Iterable[str]) -> None:
    """Replace the consumers that disagree with their streams about the messages that are there."""
    suspects = []
    for stream in streams:
        # Each recent run has a consumer, so the empty ones are not asked again.
        consumers, stored = await _all_consumers(bus, stream), await subjects_of(bus, stream)
        for each in consumers:
            subject = each.config.filter_subject or ">"
            is_empty = subject not in stored and not (each.num_pending or each.num_ack_pending)
            if not is_empty or subject.endswith(("*", ">")):
                suspects.append(each)
    for look in range(_LOOKS):
        await asyncio.sleep(_LOOK_INTERVAL if look and suspects else 0)
        suspects = [each for each in suspects if await _has_skipped(bus, each)]
    for consumer in suspects:
        await _replace(bus, consumer)


async def _has_skipped(bus: Bus, consumer: api.ConsumerInfo) -> bool:
    stream, subject = consumer.stream_name, consumer.config.filter_subject or ">"

    async def count_stored() -> int:
        return sum((await subjects_of(bus, stream, subject)).values())

    with suppress(NotFoundError):
        before = await count_stored()
        info = await bus.js.consumer_info(stream, consumer.name)
        known = (info.num_pending or 0) + (info.num_ack_pending or 0)
        if not (before or known):
            return False
        # It may also wait for ever for the ack of a lost message, which hides a skipped one.
        after = await count_stored()
        if not min(before, after) <= known <= max(before, after):
            return True
        oldest = await bus.js.get_msg(stream, 1, subject, next=True)
        return bool(info.ack_floor and (oldest.seq or 0) <= info.ack_floor.stream_seq)
    return False


async def _replace(bus: Bus, consumer: api.ConsumerInfo) -> None:
    log.info("a queue is read again from its start", queue=consumer.name)
    with suppress(NotFoundError):  # Another service is repairing it too.
        await bus.js.delete_consumer(consumer.stream_name, consumer.name)
    # If that service deletes the new consumer at once, the reply is empty, and nats-py fails on it.
    with suppress(TypeError):
        await bus.js.add_consumer(consumer.stream_name, consumer.config)


async def _all_consumers(bus: Bus, stream: str) -> list[api.ConsumerInfo]:
    found: list[api.ConsumerInfo] = []
    while page := await bus.js.consumers_info(stream, offset=len(found)):
        found += page
    return found
