"""Sets aside the messages that can never be handled, and tells the runs that wait for them."""

import re

import structlog
from nats.aio.msg import Msg
from pydantic_core import to_json

from refloat.bus.connection import Bus
from refloat.bus.peeking import label_of
from refloat.common import limits, telemetry
from refloat.common.model import utc_now
from refloat.protocol.events import RUN_ID_PATTERN
from refloat.protocol.internal import DeadLettered

log = structlog.get_logger()


async def dead_letter(bus: Bus, message: Msg, reason: str) -> None:
    """Set a message aside, so that it blocks nothing and is not lost."""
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
    await bus.js.publish(bus.topology.dead_letters, to_json(letter))
    label = label_of(message.data)
    # Nothing waits for a command, and anyone may publish one that names another's run.
    is_command = message.subject.startswith(bus.topology.command(""))
    if (
        re.fullmatch(RUN_ID_PATTERN, label.run_id)
        and not is_command
        and label.type != "DeadLettered"
    ):
        report = DeadLettered(
            run_id=label.run_id,
            run_uid=label.run_uid,
            time=utc_now(),
            kind=label.type,
            reason=reason[:500],
            node_id=label.node_id or None,
            attempt=label.attempt,
        )
        await bus.report(report)
    await message.ack()
