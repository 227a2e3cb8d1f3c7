"""Tells whether a resource owns an object, by following `ownerReferences` upwards.

Labels and names prove nothing. A RayJob on a shared cluster has that cluster's name in its status,
and anyone can copy a label. Ownership is what Kubernetes itself goes by when it deletes a resource.
"""

from collections.abc import Awaitable, Callable

from refloat.common.model import Json
from refloat.plan.manifests import at


class Unreadable(Exception):
    """The executor may not read an owner, whose kind is the message."""


class Ownership:
    """What one resource owns. `fetch` returns the object that a reference names, or None."""

    def __init__(self, resource: Json, fetch: Callable[[Json], Awaitable[Json]]) -> None:
        self._fetch = fetch
        self._created = resource["metadata"]["creationTimestamp"]
        self._ours: set[str] = {resource["metadata"]["uid"]}
        self._theirs: set[str] = set()

    async def owns(self, found: Json) -> bool:
        """Whether the object is the resource or descends from it. May raise Unreadable."""
        if found["metadata"]["uid"] in self._ours:
            return True
        return await self._is_any_ours(_owners_of(found), frozenset())

    async def owns_subject_of(self, event: Json) -> bool:
        return await self._is_any_ours([event["involvedObject"]], frozenset())

    async def _is_any_ours(self, references: list[Json], below: frozenset[str]) -> bool:
        for reference in references:
            uid = reference.get("uid")
            if uid in self._ours:
                return True
            if uid is None or uid in self._theirs or uid in below:
                continue
            try:
                owner = await self._fetch(reference)
            except Unreadable:
                self._theirs.add(uid)
                raise
            # The name may belong to a newer object by now.
            if at(owner, "metadata.uid") != uid or _created(owner) < self._created:
                self._theirs.add(uid)
            # Other answers are not kept, because Dask gives a worker group its owner only later.
            elif await self._is_any_ours(_owners_of(owner), below | {uid}):
                self._ours.add(uid)
                return True
        return False


def _created(found: Json) -> str:
    return str(found["metadata"]["creationTimestamp"])


def _owners_of(found: Json) -> list[Json]:
    """The object's controller, or all its owners if it has none."""
    owners: list[Json] = found["metadata"].get("ownerReferences") or []
    return [owner for owner in owners if owner.get("controller")] or owners
