"""Finds out what an unfinished run is waiting for, from its messages on the bus."""

from refloat.bus.connection import Bus
from refloat.bus.discovery import Finding, any_replica, not_running_message
from refloat.runs.models import RunSummary


async def find_stalls(bus: Bus, run: RunSummary) -> list[Finding]:
    """What holds up a run outside its journal. A finding is `ok` if the wait will end by itself."""
    if run.finished or await any_replica(bus, "scheduler"):
        return []
    message, _, fix = not_running_message("scheduler").partition(". ")
    return [Finding(part="scheduler", ok=False, message=message, fix=fix)]
