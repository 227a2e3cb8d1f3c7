"""Limits how many attempts an executor runs at once."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable


class Slots:
    """A first-come, first-served semaphore that knows who holds each slot.

    A holder is any object that stands for one attempt. It has one slot or none, so every call is
    idempotent. That suits an attempt, which gives up its slot while it waits for the cluster and
    takes one again when it starts. `on_room` is called after each release.
    """

    def __init__(self, count: int, on_room: Callable[[], None]) -> None:
        self._count = count
        self._on_room = on_room
        self._holders: set[object] = set()
        self._waiting: OrderedDict[object, asyncio.Event] = OrderedDict()

    def room(self) -> int:
        """The number of slots that nobody holds or waits for. It can be negative."""
        return self._count - len(self._holders) - len(self._waiting)

    def ask(self, holder: object) -> asyncio.Event:
        """Get a slot or wait in line for one. The event is set once `holder` has its slot."""
        granted = asyncio.Event()
        if holder in self._holders or self.room() > 0:
            self._holders.add(holder)
            granted.set()
            return granted
        return self._waiting.setdefault(holder, granted)

    def take(self, holder: object) -> None:
        """Occupy a slot even if none is free, for an attempt that is running already."""
        self._holders.add(holder)

    def release(self, holder: object) -> None:
        """Give up the holder's slot or its place in line, and pass on any slot that is free."""
        self._holders.discard(holder)
        self._waiting.pop(holder, None)
        while self._waiting and len(self._holders) < self._count:
            next_holder, granted = self._waiting.popitem(last=False)
            self._holders.add(next_holder)
            granted.set()
        self._on_room()
