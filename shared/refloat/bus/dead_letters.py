"""Sets aside the messages that can never be handled."""

import structlog
from nats.aio.msg import Msg
from pydantic_core import to_json

from refloat.bus.connection import Bus
from refloat.common import limits, telemetry
from refloat.common.model import utc_now

log = structlog.get_logger()


async def dead_letter(bus: Bus, message: Msg, reason: str) -> None:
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
    await bus.js.publish(bus.topology.dead_letters, to_json(letter))
    await message.ack()
