"""Follows a collection of objects with one list and watch, which all attempts share.

An attempt registers a `Follower` for the names that it cares about, and is woken through an
`asyncio.Event` when one of those objects changes. A follower may skip versions of an object, but it
never goes back to an older one.

When the server ends a watch, the next one resumes from the last resourceVersion. After any error
the collection is listed again, and a known object that the list lacks counts as deleted.
"""

import asyncio
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import aclosing, contextmanager
from typing import Final

import structlog

from refloat.common import aio
from refloat.common.model import Json
from refloat.common.supervision import supervise
from refloat.plan.manifests import version_of
from refloat_executor.backends.kubernetes.client.api import Api, ApiError, Params
from refloat_executor.backends.kubernetes.client.lists import list_all

_WATCH_SECONDS: Final = 60
"""How long the server is asked to keep each watch request open."""
_IDLE_SECONDS: Final = 60
"""How long a watch runs on without followers, so that the next attempt needs no new list."""
_ALL: Final = "*"

log = structlog.get_logger()


class Follower:
    """Holds the latest version of some objects, and sets `changed` when one of them changes.

    `accept` chooses the objects. Once it has accepted an object, it is not asked about that one
    again.
    """

    def __init__(
        self, changed: asyncio.Event, accept: Callable[[Json], bool] = lambda _: True
    ) -> None:
        self.objects: dict[str, Json] = {}
        """The latest version of each object, by uid. A deleted object keeps its last version."""
        self.before_deletion: dict[str, Json] = {}
        """The latest version of each object that had no `deletionTimestamp` yet, by uid."""
        self.gone: set[str] = set()
        """The uids of the objects that no longer exist."""
        self._changed, self._accept = changed, accept

    def observe(self, found: Json, *, gone: bool = False) -> str:
        """Take a version of an object, unless a newer one is known, and return the object's uid.

        Versions come both from the watch and from the replies to requests, so they can arrive out
        of order.
        """
        uid: str = found["metadata"]["uid"]
        known = self.objects.get(uid)
        is_wanted = version_of(found) >= version_of(known) if known else self._accept(found)
        if is_wanted:
            self.objects[uid] = found
            self._changed.set()
        if uid in self.objects and not gone and not found["metadata"].get("deletionTimestamp"):
            self.before_deletion[uid] = max(
                found, self.before_deletion.get(uid, found), key=version_of
            )
        if gone and uid in self.objects:
            self.mark_gone(uid)
        return uid

    def forget(self, uid: str) -> None:
        """Drop an object that is gone, and has turned out to be of no interest."""
        del self.objects[uid]
        self.before_deletion.pop(uid, None)
        self.gone.discard(uid)

    def mark_gone(self, uid: str) -> None:
        self.gone.add(uid)
        self._changed.set()


class Watch:
    """The list and watch of one collection. It runs while it has followers, and a while longer."""

    def __init__(self, api: Api, path: str, params: Params) -> None:
        self._api, self._path, self._params = api, path, params
        self._watches_events = path.endswith("/events")
        self._followers: dict[str, set[Follower]] = {}
        """The followers of each name. Those under `_ALL` are offered every object."""
        self._task: asyncio.Task[None] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    @contextmanager
    def following(self, follower: Follower, names: Collection[str] = (_ALL,)) -> Iterator[None]:
        """Pass the objects with these names to `follower` while the block runs.

        Enter the block before creating or reading an object, so that no later change is missed. A
        running watch does not repeat earlier changes for a new follower. In a watch of Kubernetes
        events, the names are those of the objects that the events are about.
        """
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._task is None or self._task.done() or self._task.cancelling():
            self._task = supervise(f"the watch of {self._path}", self._run)
        for name in names:
            self._followers.setdefault(name, set()).add(follower)
        try:
            yield
        finally:
            # A name is already gone if the same follower entered twice, as one does whose attempt
            # is stopped while its pod is being created.
            for name in self._followers.keys() & set(names):
                self._followers[name].discard(follower)
                if not self._followers[name]:
                    del self._followers[name]
            if not self._followers:
                if self._idle_timer:
                    self._idle_timer.cancel()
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
                # A broken watch says nothing about any object, so list again to see what has
                # changed. A 410 is routine: the resourceVersion has become too old.
                if error.status != 410 and error.message != last_warning:
                    last_warning = error.message
                    log.warning("cannot watch", path=self._path, error=error.message)
                delay = min(delay * 2, 3)
                await asyncio.sleep(max(delay, error.retry_after))

    async def _list(self) -> str:
        """Bring the followers up to date from a list, and return the list's resourceVersion."""
        everyone = {follower for named in self._followers.values() for follower in named}
        known = [(follower, uid) for follower in everyone for uid in follower.objects]
        # Events are listed only to get a resourceVersion. A namespace may hold very many, and
        # Kubernetes repeats any event that still matters.
        if self._watches_events:
            page = await self._api.call("GET", self._path, [*self._params, ("limit", "1")])
            items, resource_version = page["items"], str(page["metadata"]["resourceVersion"])
        else:
            items, resource_version = await list_all(self._api, self._path, self._params)
        present = {found["metadata"]["uid"] for found in items}
        for found in items:
            self._dispatch(found, gone=False)
        # Only objects that were known before the request can be missed from the list. One that was
        # created meanwhile may be newer than the list, and is not gone.
        for follower, uid in known:
            if uid not in present and uid in follower.objects:
                follower.mark_gone(uid)
        return resource_version

    async def _watch(self, resource_version: str) -> str:
        """Pass on changes until the server ends the request, and return where to resume."""
        params = [
            *self._params,
            ("watch", "true"),
            ("resourceVersion", resource_version),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", str(_WATCH_SECONDS)),
        ]
        pending = b""
        # The server ends a quiet watch on time, so a longer silence means a dead connection.
        stream = self._api.stream(self._path, params, read_timeout=_WATCH_SECONDS + 15)
        async with aclosing(stream):
            async for chunk in stream:
                *lines, pending = (pending + chunk).split(b"\n")
                for kind, found, version in map(_read_line, filter(None, lines)):
                    resource_version = version
                    if kind != "BOOKMARK":
                        self._dispatch(found, gone=kind == "DELETED")
        return resource_version

    def _dispatch(self, found: Json, *, gone: bool) -> None:
        name = found["involvedObject" if self._watches_events else "metadata"].get("name", "")
        for follower in (*self._followers.get(name, ()), *self._followers.get(_ALL, ())):
            follower.observe(found, gone=gone)


def _read_line(line: bytes) -> tuple[str, Json, str]:
    """Return the type of a change, the object and its resourceVersion, or raise ApiError.

    A line that cannot be read, such as a proxy's error page, may have taken the place of a change.
    So it is not skipped: like any error, it leads to a new list.
    """
    try:
        event = json.loads(line)
        kind, found = event["type"], event["object"]
        if kind == "ERROR":
            raise ApiError(found.get("code"), "", found.get("message", ""))
        return kind, found, found["metadata"]["resourceVersion"]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ApiError(None, "Unreachable", "the API server sent an unreadable line") from None
