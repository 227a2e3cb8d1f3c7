"""Saves an attempt's checkpoint folder to the store, and finds it for the next attempt.

Each save goes to a new key, and counts only once a marker file has been written beside it. Older
saves are removed after that. So an interrupted save is never restored, and never damages the one
before it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final, TypeAlias

import structlog

from refloat.common import aio, limits
from refloat.common.credentials import credentials_in
from refloat.common.model import Json
from refloat.common.values import artifact
from refloat.plan.identity import digest
from refloat.plan.model import Task
from refloat.plan.search import CHECKPOINT, PARENTS_CHECKPOINT
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.failures import Failed, facts
from refloat_executor.render import Launch
from refloat_executor.storage.store import Store

Upload: TypeAlias = Callable[[str, str], Awaitable[str]]
"""The back end's function that copies the checkpoint folder to the store.

It takes a key and the fingerprint of the last save, and stores the folder under the key unless its
fingerprint is still that one. It returns the fingerprint of what the store then has.
"""

_MARKER: Final = ".saved"
"""The suffix of the file that marks a save as complete. It holds `_dependencies_digest`."""
_FIRST_RETRY_DELAY: Final[float] = 30
"""Seconds until a failed save is tried again. The task may just have been writing a large file."""
_PIECE: Final = 4 * limits.MIB

log = structlog.get_logger()


class Checkpoints:
    """The checkpoints of one attempt. A failed save is logged, and does not fail the attempt."""

    def __init__(self, attempt: AttemptContext, upload: Upload) -> None:
        self._attempt, self._upload = attempt, upload
        self._store, self._prefix = attempt.executor.store, _prefix(attempt)
        self._fingerprint = ""
        self.saving = asyncio.Lock()
        """Held during a save, which removes the one before it."""
        self._stopping = asyncio.Event()
        self._loop: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Start saving at the task's `checkpoint_every` interval. It may be called repeatedly."""
        self._loop = self._loop or asyncio.create_task(self._save_at_intervals())

    async def stop(self) -> None:
        """Stop saving at intervals.

        This waits for a running save, whose thread cannot be cancelled.
        """
        self._stopping.set()
        if self._loop:
            await asyncio.shield(self._loop)

    async def save(self) -> bool:
        """Save the folder now, if it has changed since the last save. Returns False on failure."""
        if self._attempt.task.hands_on:  # From its own, a retry would train for longer than others.
            return True
        async with self.saving:
            # The names sort by attempt and then by time, so the greatest is the newest.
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
            except Exception as error:  # The task goes on, and the last good save remains.
                hint = f"a checkpoint could not be saved: {error}"
                if hint not in self._attempt.failure_hints:
                    self._attempt.failure_hints.append(hint)
                log.warning(
                    "cannot save a checkpoint", attempt=self._attempt.names.label, error=repr(error)
                )
                with suppress(Exception):
                    await asyncio.to_thread(_remove_unfinished, self._store, self._prefix, name)
                return False
            return True

    async def hand_on(self, upload: Upload | None = None) -> dict[str, Json]:
        """The output that a trial's children go on from, if it is to have any. Raises Failed."""
        attempt = self._attempt
        if not attempt.task.hands_on:
            return {}
        attempt.cacheable, key = False, f"{attempt.names.folder}/{CHECKPOINT}"
        try:
            await (upload or self._upload)(key, "")
            members = await asyncio.to_thread(self._store.members, key)
            parents = self._store.key_of(attempt.request.inputs.get(PARENTS_CHECKPOINT, ""))
            is_unchanged = parents is not None and await asyncio.to_thread(
                _are_alike, self._store, key, parents
            )
        except Failed:
            raise
        except Exception as error:  # Each fsspec driver raises its own error types.
            message = f"its last checkpoint could not be saved: {error}"
            raise Failed(facts("collect", "StorageError", message)) from None
        if is_unchanged or not any(member.is_file for member in members):
            message = (
                "its checkpoint is still its parent's, so its children would lose its training"
                if is_unchanged
                else "it wrote no checkpoint, so its children would start from nothing"
            )
            place = attempt.task.checkpoint_path or "$REFLOAT_CHECKPOINT"
            fix = f"Load its state from {place} if that has any, and save it there before it ends."
            raise Failed(facts("collect", "OutputMissing", message, fix=fix))
        return {CHECKPOINT: artifact(f"{self._store.url}/{key}", {})}

    async def _save_at_intervals(self) -> None:
        every = self._attempt.task.checkpoint_every or 0
        pause, retry_delay = every, _FIRST_RETRY_DELAY
        while True:
            await aio.wait_for_event(self._stopping, pause)
            if self._stopping.is_set():
                return
            if await self.save():
                pause, retry_delay = every, _FIRST_RETRY_DELAY
            else:
                pause = min(retry_delay, every)
                retry_delay = 2 * pause


async def latest_checkpoint(attempt: AttemptContext) -> str | None:
    """The URI of the last complete save, or None if it was made from other data or code."""
    if attempt.task.hands_on:
        return attempt.request.inputs.get(PARENTS_CHECKPOINT)
    store, prefix = attempt.executor.store, _prefix(attempt)
    names = await asyncio.to_thread(store.names, prefix)
    saved = [name.removesuffix(_MARKER) for name in names if name.endswith(_MARKER)]
    if not saved:
        return None
    key = f"{prefix}/{max(saved)}"
    made_from = await asyncio.to_thread(store.read, f"{key}{_MARKER}")
    return f"{store.url}/{key}" if made_from in (b"", _dependencies_digest(attempt)) else None


async def add_latest_checkpoint(attempt: AttemptContext, launch: Launch) -> None:
    """Make the last save one of the inputs that are copied into the task's pod."""
    if attempt.task.checkpoint_every and (saved := await latest_checkpoint(attempt)):
        launch.inputs["checkpoint"] = saved


async def clear_checkpoints(attempt: AttemptContext) -> None:
    """Remove a node's checkpoints after it has succeeded, since no attempt will need them."""
    if isinstance(attempt.request.body, Task) and attempt.task.checkpoint_every:
        with suppress(Exception):  # If this fails, they only waste space.
            await asyncio.to_thread(attempt.executor.store.remove, _prefix(attempt))


def _prefix(attempt: AttemptContext) -> str:
    """Where a node's checkpoints are. All its attempts with the same identity share them."""
    return f"{attempt.names.folder.rpartition('/')[0]}/checkpoints/{attempt.request.identity}"


def _dependencies_digest(attempt: AttemptContext) -> bytes:
    """A digest of the inputs, modules and variables that the work in a checkpoint came from.

    Credentials, images and packages are left out. Changing one of them is the usual fix for a
    crash, and must not discard the checkpoint.
    """
    found = sorted(
        [each.kind, each.name, each.digest or ""]
        for each in attempt.dependencies
        if each.kind in ("input", "module")
        or (each.kind == "variable" and not _may_be_credential(each.name))
    )
    return digest(found).encode()


def _may_be_credential(name: str) -> bool:
    """A name that ends in `*` stands for all variables with that prefix, so it may include one."""
    return name.endswith("*") or bool(credentials_in({name: ""}))


def _are_alike(store: Store, one: str, other: str) -> bool:
    """Whether two checkpoints have the same files.

    A model keeps its size as it trains. So this compares contents, but stops at the first piece
    that differs, as a checkpoint may be large and far away.
    """
    own, others = (
        sorted((each.size or 0, each.name) for each in store.members(key) if each.is_file)
        for key in (one, other)
    )
    return own == others and all(
        store.read(f"{one}/{name}", at, _PIECE) == store.read(f"{other}/{name}", at, _PIECE)
        for size, name in own
        for at in range(0, size, _PIECE)
    )


def _remove_unfinished(store: Store, base: str, name: str) -> None:
    """Remove what a failed save has stored, which may be all the room that the store had."""
    if not store.exists(f"{base}/{name}{_MARKER}"):
        store.remove(f"{base}/{name}")


def _commit(store: Store, base: str, name: str, made_from: bytes) -> None:
    """Mark the save `name` as complete, and remove the older ones."""
    store.write(f"{base}/{name}{_MARKER}", made_from)
    older = [other for other in store.names(base) if other < name]
    # Markers go first, so that a half-removed save never counts as complete.
    for other in sorted(older, key=lambda each: not each.endswith(_MARKER)):
        store.remove(f"{base}/{other}")
