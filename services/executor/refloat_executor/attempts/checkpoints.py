"""An attempt's checkpoint folder, saved to the store and given to the next attempt.

Each save has a key of its own, and counts only once a marker stands beside it. So a save that was
cut short is never restored, and never spoils the one before it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final, TypeAlias

import structlog

from refloat.common import aio
from refloat.common.credentials import credentials_in
from refloat.plan.identity import digest
from refloat.plan.model import Task
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.storage.store import Store

Upload: TypeAlias = Callable[[str, str], Awaitable[str]]
"""Given a key and the fingerprint last saved, stores the folder if it differs. Gives the
fingerprint of what the store now has."""

_MARKER: Final = ".saved"

log = structlog.get_logger()


class Checkpoints:
    def __init__(self, attempt: AttemptContext, upload: Upload) -> None:
        self._attempt, self._upload = attempt, upload
        self._store, self._prefix = attempt.executor.store, _prefix(attempt)
        self._fingerprint = ""
        self._saving = asyncio.Lock()
        self._stopping = asyncio.Event()
        self._loop: asyncio.Task[None] | None = None

    async def latest(self) -> str | None:
        """The URI of the last whole save, unless it was made from other data or code."""
        names = await asyncio.to_thread(self._store.names, self._prefix)
        saved = [name.removesuffix(_MARKER) for name in names if name.endswith(_MARKER)]
        if not saved:
            return None
        key = f"{self._prefix}/{max(saved)}"
        made_from = await asyncio.to_thread(self._store.read, f"{key}{_MARKER}")
        return (
            f"{self._store.url}/{key}"
            if made_from in (b"", _dependencies_digest(self._attempt))
            else None
        )

    def start(self) -> None:
        self._loop = self._loop or asyncio.create_task(self._save_at_intervals())

    async def stop(self) -> None:
        """A save that is under way is finished, since its thread cannot be cancelled."""
        self._stopping.set()
        if self._loop:
            await asyncio.shield(self._loop)

    async def save(self) -> None:
        async with self._saving:
            name = f"{self._attempt.request.attempt:09}-{time.time_ns()}"
            try:
                fingerprint = await self._upload(f"{self._prefix}/{name}", self._fingerprint)
                if fingerprint != self._fingerprint:
                    await asyncio.to_thread(
                        _commit,
                        self._store,
                        self._prefix,
                        name,
                        _dependencies_digest(self._attempt),
                    )
                    self._fingerprint = fingerprint
            except Exception as error:  # The task goes on, and the last good save stands.
                hint = f"a checkpoint could not be saved: {error}"
                if hint not in self._attempt.remarks:
                    self._attempt.remarks.append(hint)
                log.warning(
                    "cannot save a checkpoint", attempt=self._attempt.names.label, error=repr(error)
                )

    async def _save_at_intervals(self) -> None:
        while True:
            await aio.wait_for_event(self._stopping, self._attempt.task.checkpoint_every or 0)
            if self._stopping.is_set():
                return
            await self.save()


async def clear_checkpoints(attempt: AttemptContext) -> None:
    """After a success there is nothing to go on from."""
    if isinstance(attempt.request.body, Task) and attempt.task.checkpoint_every:
        with suppress(Exception):  # They only take up room.
            await asyncio.to_thread(attempt.executor.store.remove, _prefix(attempt))


def _prefix(attempt: AttemptContext) -> str:
    return f"{attempt.names.folder.rpartition('/')[0]}/checkpoints/{attempt.request.identity}"


def _dependencies_digest(attempt: AttemptContext) -> bytes:
    """What the work in a checkpoint was made from, besides the task's identity.

    A new credential, image or package is the usual fix for a crash, and must not cost that work.
    """
    found = sorted(
        [each.kind, each.name, each.digest or ""]
        for each in attempt.dependencies
        if each.kind in ("input", "module")
        or (each.kind == "variable" and not _may_be_credential(each.name))
    )
    return digest(found).encode()


def _may_be_credential(name: str) -> bool:
    """A name that ends in a star stands for all variables with its prefix."""
    return name.endswith("*") or bool(credentials_in({name: ""}))


def _commit(store: Store, base: str, name: str, made_from: bytes) -> None:
    store.write(f"{base}/{name}{_MARKER}", made_from)
    older = [other for other in store.names(base) if other < name]
    for other in sorted(older, key=lambda each: not each.endswith(_MARKER)):
        store.remove(f"{base}/{other}")
