"""Stops attempts by marking their claims."""

from contextlib import suppress
from functools import partial

from nats.js.errors import APIError
from pydantic_core import to_json

from refloat.bus.claims import Claim, Claims
from refloat.bus.connection import Bus
from refloat.bus.peeking import Label
from refloat.bus.storage_limit import is_out_of_storage, using_reserve
from refloat.protocol.attempt_names import attempt_names
from refloat.protocol.events import NodeEvent
from refloat.protocol.internal import NodeStopRequested


async def stop_attempt(bus: Bus, attempt: NodeEvent) -> Claim | None:
    """Mark the claim, and return it.

    The executor is also told directly, but only to save time: if it misses that message, it finds
    the mark when it next checks its claims.
    """
    claim = await Claims(bus).stop(attempt_names(attempt).key)
    await _tell_holder(bus, claim, attempt)
    return claim


async def stop_queued(bus: Bus, messages: dict[int, Label]) -> None:
    """Stop the queued attempts that no run waits for, and remove those that need no executor."""
    for position, label in messages.items():
        if label.type != "AttemptRequest":
            continue
        try:
            claim = await using_reserve(bus, partial(stop_attempt, bus, label.event))
        except APIError as error:
            if not is_out_of_storage(error):
                raise
            await _tell_holder(bus, claim := await Claims(bus).get(label.key), label.event)
        if claim is None or claim.state in ("withdrawn", "done"):
            with suppress(APIError):  # An executor has acked it meanwhile.
                await bus.js.delete_msg(bus.topology.work_stream, position)


async def _tell_holder(bus: Bus, claim: Claim | None, attempt: NodeEvent) -> None:
    if claim and claim.holder:
        about = attempt.model_dump(include={"run_id", "run_uid", "node_id", "attempt"})
        subject = bus.topology.executor(claim.holder.executor, "stop")
        await bus.nc.publish(subject, to_json(NodeStopRequested(**about, cause="cancel")))
