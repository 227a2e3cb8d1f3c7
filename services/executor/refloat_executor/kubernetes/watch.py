"""One list and watch of Refloat's pods, shared by every attempt that follows one."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from typing import Final

import structlog

from refloat.model import Json
from refloat_executor.kubernetes.api import Api, ApiError
from refloat_executor.kubernetes.manifest import SELECTOR

_WATCH_SECONDS: Final = 60

log = structlog.get_logger()


class Follower:
    """The latest that is known of one pod."""

    def __init__(self) -> None:
        self.pod: Json = None
        self.gone = False
        self.changed = asyncio.Event()

    def offer(self, pod: Json) -> None:
        """Take a reply's copy of the pod, unless the watch has been faster."""
        if self.pod is None:
            self.update(pod)

    def update(self, pod: Json, *, gone: bool = False) -> None:
        self.pod, self.gone = pod or self.pod, gone
        self.changed.set()


class PodWatch:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._followers: dict[str, Follower] = {}

    @contextmanager
    def following(self, name: str) -> Iterator[Follower]:
        """Enter it before creating or reading the pod, so that no change is missed."""
        follower = self._followers[name] = Follower()
        try:
            yield follower
        finally:
            if self._followers.get(name) is follower:
                del self._followers[name]

    async def run(self) -> None:
        delay, said = 0.1, ""
        while True:
            try:
                version = await self._list()
                delay, said = 0.1, ""
                while True:
                    version = await self._watch(version)
            except ApiError as error:
                # It says nothing about any task. List again, and see what has changed.
                if error.status != 410 and error.message != said:
                    log.warning("cannot watch pods", error=(said := error.message))
                await asyncio.sleep(max(delay := min(delay * 2, 3), error.retry_after))

    async def _list(self) -> str:
        known = {name: each for name, each in self._followers.items() if each.pod}
        listing = await self._api.call("GET", self._api.pods(), [("labelSelector", SELECTOR)])
        for pod in listing["items"]:
            known.pop(pod["metadata"]["name"], None)
            self._dispatch(pod, gone=False)
        for follower in known.values():  # Each existed before this list was made.
            follower.update(None, gone=True)
        return str(listing["metadata"]["resourceVersion"])

    async def _watch(self, version: str) -> str:
        params = [
            ("watch", "true"),
            ("labelSelector", SELECTOR),
            ("resourceVersion", version),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", str(_WATCH_SECONDS)),
        ]
        pending = b""
        stream = self._api.stream(self._api.pods(), params, silence=_WATCH_SECONDS + 15)
        async with aclosing(stream):
            async for chunk in stream:
                *lines, pending = (pending + chunk).split(b"\n")
                for event in map(json.loads, filter(None, lines)):
                    pod = event["object"]
                    if event["type"] == "ERROR":
                        raise ApiError(pod.get("code"), "", pod.get("message", ""))
                    version = pod["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        self._dispatch(pod, gone=event["type"] == "DELETED")
        return version

    def _dispatch(self, pod: Json, *, gone: bool) -> None:
        if follower := self._followers.get(pod["metadata"]["name"]):
            follower.update(pod, gone=gone)
