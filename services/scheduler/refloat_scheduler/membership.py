"""Works out which partitions belong to this scheduler, from the heartbeats of all replicas.

Every replica sorts the names that it has heard lately and deals the partitions out in turn, so all
reach the same answer without a leader. When one comes or goes, two may briefly handle the same run.
That is safe, because NATS accepts a commit only if it names the journal's last message, so one of
the two fails and reloads.
"""

from typing import Final

from refloat.bus.topology import PARTITIONS
from refloat.common.model import Model

HEARTBEAT_INTERVAL: Final = 0.75
DEAD_AFTER: Final = 3.0
"""A replica that misses four heartbeats in a row is taken to be dead."""


class Heartbeat(Model):
    replica: str
    leaving: bool = False
    """Set in the last heartbeat of a clean shutdown, so that the others take over at once."""


class Membership:
    """One replica's view of which replicas are alive. The time is an argument."""

    def __init__(self, replica: str) -> None:
        self.replica = replica
        self._last_seen: dict[str, float] = {}

    def record(self, beat: Heartbeat, now: float) -> bool:
        """Note a heartbeat. Return True if it shows that a replica has joined or left."""
        if beat.replica == self.replica:
            return False
        was_known = self._last_seen.pop(beat.replica, None) is not None
        if beat.leaving:
            return was_known
        self._last_seen[beat.replica] = now
        return not was_known

    def partitions(self, now: float) -> set[int]:
        self._last_seen = {
            name: at for name, at in self._last_seen.items() if now - at < DEAD_AFTER
        }
        live = sorted([self.replica, *self._last_seen])
        return {p for p in range(PARTITIONS) if live[p % len(live)] == self.replica}
