"""How many attempts an executor runs at once."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable


class Slots:
    """First come, first served. Each holder has one slot or none, so calls may be repeated."""

    def __init__(self, count: int, on_room: Callable[[], None]) -> None:
        self._count, self._on_room = count, on_room
        self._holders: set[object] = set()
        self._queue: OrderedDict[object, asyncio.Event] = OrderedDict()

    def room(self) -> int:
        return self._count - len(self._holders) - len(self._queue)

    def ask(self, holder: object) -> asyncio.Event:
        """Join the queue. The event is set once `holder` has its slot."""
        granted = asyncio.Event()
        if holder in self._holders or self.room() > 0:
            self._holders.add(holder)
            granted.set()
            return granted
        return self._queue.setdefault(holder, granted)

    def take(self, holder: object) -> None:
        """Count something that is running already, even if there is no room."""
        self._holders.add(holder)

    def release(self, holder: object) -> None:
        self._holders.discard(holder)
        self._queue.pop(holder, None)
        while self._queue and len(self._holders) < self._count:
            holder, granted = self._queue.popitem(last=False)
            self._holders.add(holder)
            granted.set()
        self._on_room()
