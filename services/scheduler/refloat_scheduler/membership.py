"""Which partitions are this replica's, from the heartbeats of all of them.

Two replicas may for a moment both think that a partition is theirs. That is harmless, because the
journal is the fence.
"""

from typing import Final

from refloat.bus.topology import PARTITIONS
from refloat.common.model import Model

BEAT_EVERY: Final = 0.75
DEAD_AFTER: Final = 3.0


class Heartbeat(Model):
    replica: str
    leaving: bool = False


class Membership:
    def __init__(self, replica: str) -> None:
        self.replica = replica
        self._heard: dict[str, float] = {}

    def record(self, beat: Heartbeat, now: float) -> bool:
        """Note a heartbeat. True if it tells of a replica that came or went."""
        if beat.replica == self.replica:
            return False
        known = self._heard.pop(beat.replica, None) is not None
        if not beat.leaving:
            self._heard[beat.replica] = now
        return known == beat.leaving

    def partitions(self, now: float) -> set[int]:
        self._heard = {name: at for name, at in self._heard.items() if now - at < DEAD_AFTER}
        live = sorted([self.replica, *self._heard])
        return {p for p in range(PARTITIONS) if live[p % len(live)] == self.replica}
