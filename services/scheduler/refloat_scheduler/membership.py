"""Works out which partitions belong to this scheduler, from the heartbeats of all replicas.

Every replica applies the same function to the names that it has heard lately, so all reach the same
answer without a leader. When one comes or goes, two may briefly handle the same run. That is safe,
because NATS accepts a commit only if it names the journal's last message, so one of the two fails
and reloads.
"""

from functools import lru_cache
from hashlib import sha256
from itertools import product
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
        owners = _owners((*sorted([self.replica, *self._last_seen]),))
        return {number for number, owner in enumerate(owners) if owner == self.replica}


@lru_cache(maxsize=16)
def _owners(replicas: tuple[str, ...]) -> list[str]:
    """The owner of each partition, by rendezvous hashing with even shares.

    Each pair of a replica and a partition has a fixed score, and the best pairs are matched first.
    So most partitions keep their owner when a replica comes or goes, and their runs need no replay.
    """
    share, extra = divmod(PARTITIONS, len(replicas))
    owners, counts = [""] * PARTITIONS, dict.fromkeys(replicas, 0)
    pairs = product(replicas, range(PARTITIONS))
    for replica, number in sorted(pairs, key=lambda pair: sha256(repr(pair).encode()).digest()):
        if not owners[number] and counts[replica] < share + (extra > 0):
            owners[number] = replica
            counts[replica] += 1
            extra -= counts[replica] > share
    return owners
