"""One list and watch of a collection, shared by every attempt that follows something in it."""

import asyncio
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import aclosing, contextmanager
from typing import Final

import structlog

from refloat.common import aio
from refloat.common.model import Json
from refloat_executor.backends.kubernetes.client.api import Api, ApiError, Params

_WATCH_SECONDS: Final = 60
_IDLE_SECONDS: Final = 60
_ALL: Final = "*"

log = structlog.get_logger()


class Follower:
    """The latest that is known of the objects that it accepts, by uid."""

    def __init__(
        self, changed: asyncio.Event, accept: Callable[[Json], bool] = lambda _: True
    ) -> None:
        self.objects: dict[str, Json] = {}
        self.before_deletion: dict[str, Json] = {}
        """The latest version of each from before it was asked to go."""
        self.gone: set[str] = set()
        self._changed, self._accept = changed, accept

    def observe(self, found: Json, *, gone: bool = False) -> str:
        """Take a copy from a watch or from a reply, unless a later one is here. Gives its uid."""
        uid: str = found["metadata"]["uid"]
        known = self.objects.get(uid)
        if version_of(found) >= version_of(known) if known else self._accept(found):
            self.objects[uid] = found
            self._changed.set()
        if uid in self.objects and not gone and not found["metadata"].get("deletionTimestamp"):
            self.before_deletion[uid] = max(
                found, self.before_deletion.get(uid, found), key=version_of
            )
        if gone and uid in self.objects:
            self.mark_gone(uid)
        return uid

    def mark_gone(self, uid: str) -> None:
        self.gone.add(uid)
        self._changed.set()


def version_of(found: Json) -> int:
    return int(found["metadata"]["resourceVersion"])


class Watch:
    """It runs while it has followers, and for a while after."""

    def __init__(self, api: Api, path: str, params: Params) -> None:
        self._api, self._path, self._params = api, path, params
        self._watches_events = path.endswith("/events")
        self._followers: dict[str, set[Follower]] = {}
        self._task: asyncio.Task[None] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    @contextmanager
    def following(self, follower: Follower, names: Collection[str] = (_ALL,)) -> Iterator[None]:
        """Enter it before creating or reading an object, so that no change is missed.

        An event goes by the name of the object that it is about.
        """
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._task is None or self._task.done() or self._task.cancelling():
            self._task = asyncio.create_task(self._run())
        for name in names:
            self._followers.setdefault(name, set()).add(follower)
        try:
            yield
        finally:
            for name in set(names):
                self._followers[name].discard(follower)
                if not self._followers[name]:
                    del self._followers[name]
            if not self._followers:
                self._idle_timer = asyncio.get_running_loop().call_later(
                    _IDLE_SECONDS, self._task.cancel
                )

    async def close(self) -> None:
        if self._task:
            await aio.cancel_and_wait(self._task)

    async def _run(self) -> None:
        delay, last_warning = 0.1, ""
        while True:
            try:
                resource_version = await self._list()
                while True:
                    resource_version = await self._watch(resource_version)
                    delay, last_warning = 0.1, ""
            except ApiError as error:
                # It says nothing about any task. List again, and see what has changed.
                if error.status != 410 and error.message != last_warning:
                    log.warning(
                        "cannot watch", path=self._path, error=(last_warning := error.message)
                    )
                await asyncio.sleep(max(delay := min(delay * 2, 3), error.retry_after))

    async def _list(self) -> str:
        everyone = {follower for named in self._followers.values() for follower in named}
        known = [(follower, uid) for follower in everyone for uid in follower.objects]
        # A namespace may hold very many events, and one that still matters is repeated.
        params = [*self._params, *([("limit", "1")] if self._watches_events else [])]
        listing = await self._api.call("GET", self._path, params)
        present = {found["metadata"]["uid"] for found in listing["items"]}
        for found in listing["items"]:
            self._dispatch(found, gone=False)
        for follower, uid in known:  # Each existed before this list was made.
            if uid not in present:
                follower.mark_gone(uid)
        return str(listing["metadata"]["resourceVersion"])

    async def _watch(self, resource_version: str) -> str:
        params = [
            *self._params,
            ("watch", "true"),
            ("resourceVersion", resource_version),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", str(_WATCH_SECONDS)),
        ]
        pending = b""
        stream = self._api.stream(self._path, params, read_timeout=_WATCH_SECONDS + 15)
        async with aclosing(stream):
            async for chunk in stream:
                *lines, pending = (pending + chunk).split(b"\n")
                for event in map(json.loads, filter(None, lines)):
                    found = event["object"]
                    if event["type"] == "ERROR":
                        raise ApiError(found.get("code"), "", found.get("message", ""))
                    resource_version = found["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        self._dispatch(found, gone=event["type"] == "DELETED")
        return resource_version

    def _dispatch(self, found: Json, *, gone: bool) -> None:
        name = found["involvedObject" if self._watches_events else "metadata"].get("name", "")
        for follower in (*self._followers.get(name, ()), *self._followers.get(_ALL, ())):
            follower.observe(found, gone=gone)
