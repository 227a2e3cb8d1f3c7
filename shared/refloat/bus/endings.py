"""Writes the feed of endings, which has the end of each epoch exactly once.

An ending is stored before anything else is committed for its run, and so before the run can be
resumed or deleted. A run's endings are therefore in order on its subject, and the last one there
tells whether this one is stored already. A compare-and-swap makes that safe for several writers,
however late one comes. The message's id alone would do so for two minutes only.
"""

from contextlib import suppress
from datetime import datetime, timedelta
from typing import Final

from nats.js.api import RawStreamMsg
from pydantic_core import to_json

from refloat.bus.connection import Bus, Malformed
from refloat.bus.journal import Journal
from refloat.bus.large_values import is_small
from refloat.bus.lookup import if_found
from refloat.bus.publisher import SequenceConflict
from refloat.common import limits
from refloat.common.model import utc_now
from refloat.protocol.endings import RunEnded
from refloat.protocol.events import Event, RunFailed, RunRejected, RunSucceeded
from refloat.runs.models import RunSummary

_OUTPUT_BYTES: Final = 64 * limits.KIB
_TEXT_CHARS: Final = 2000
_PROBLEMS: Final = 10
_START_KEY: Final = "endings-since"
_CLOCK_SKEW: Final = timedelta(minutes=1)


def ending_of(run: RunSummary, end: Event | None) -> RunEnded:
    """`end` is the event that ended the run, or None if that cannot be read."""
    ending = RunEnded.model_validate(dict(run) | {"cause": None})
    match end:
        case RunSucceeded():
            room = _OUTPUT_BYTES
            for name, value in end.outputs.items():
                if is_small(value) and (size := len(to_json([name, value]))) <= room:
                    ending.outputs[name], room = value, room - size
                else:
                    ending.omitted_outputs.append(name)
        case RunFailed():
            ending.cause = end.cause.model_copy(update={"message": end.cause.message[:_TEXT_CHARS]})
        case RunRejected():
            ending.problems = [
                each.model_copy(update={"message": each.message[:_TEXT_CHARS]})
                for each in end.problems[:_PROBLEMS]
            ]
    return ending


async def announce(bus: Bus, ending: RunEnded, *, again: bool) -> bool:
    """Store an ending unless the feed has had it, and return whether this call stored it.

    `again` says that the run has not ended just now, so that it has most likely been announced.
    """
    subject, key = bus.topology.ended(ending.run_id), f"{ending.run_uid}.{ending.epoch}"
    headers = {
        "ce-specversion": "1.0",
        "ce-id": key,
        "ce-source": f"/{bus.topology.prefix}",
        "ce-type": f"refloat.run.{ending.state}",
        "ce-subject": ending.run_id,
        "ce-time": ending.finished_at.isoformat().replace("+00:00", "Z"),
        "ce-datacontenttype": "application/json",
        # The NATS binding has the header above, and SDKs mostly read the one of the HTTP binding.
        "content-type": "application/json",
    }
    position = await _place_for(bus, ending) if again or ending.epoch > 1 else 0
    if position is None or (again and await _is_before_the_feed(bus, ending)):
        return False
    message_id: str | None = key
    while position is not None:
        with suppress(SequenceConflict):
            data = to_json(ending)
            ack = await bus.post(
                subject, data, message_id=message_id, after=position, headers=headers
            )
            await ack
            if not ack.is_duplicate:
                return True
            # A cluster also remembers the id of a message that it has refused for lack of room.
            message_id = None
        position = await _place_for(bus, ending)
    return False


async def record_start(bus: Bus) -> None:
    """Note when an existing installation gets its feed. A stream's own `created` can change."""
    with suppress(SequenceConflict):
        await bus.put(bus.topology.claims_bucket, _START_KEY, utc_now().isoformat().encode(), 0)


async def _place_for(bus: Bus, ending: RunEnded) -> int | None:
    """The position of the last ending for this run's id, or None if the feed has this one."""
    stream, subject = bus.topology.ended_stream, bus.topology.ended(ending.run_id)

    def is_this_or_later(stored: RawStreamMsg) -> bool:
        other = RunEnded.model_validate_json(stored.data or b"")
        return other.run_uid == ending.run_uid and other.epoch >= ending.epoch

    if (last := await if_found(bus.js.get_last_msg(stream, subject))) is None:
        return 0
    if is_this_or_later(last):
        return None
    with suppress(Malformed):  # While the run has its id, no later run's ending can hide its own.
        if await Journal(bus, ending.run_id).run_uid() == ending.run_uid:
            return last.seq
    position = 0
    while stored := await if_found(bus.js.get_msg(stream, position + 1, subject, next=True)):
        if is_this_or_later(stored):
            return None
        position = stored.seq or 0
    return position


async def _is_before_the_feed(bus: Bus, ending: RunEnded) -> bool:
    """Whether the ending may have expired from the feed, or came before there was one."""
    kept = timedelta(
        seconds=(await bus.js.stream_info(bus.topology.ended_stream)).config.max_age or 0
    )
    if kept and utc_now() - ending.finished_at > kept - min(kept / 2, _CLOCK_SKEW):
        return True
    start = await bus.get_from_leader(bus.topology.claims_bucket, _START_KEY)
    return bool(start and ending.finished_at < datetime.fromisoformat(start.decode()) - _CLOCK_SKEW)
