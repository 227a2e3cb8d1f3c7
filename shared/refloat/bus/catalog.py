"""The catalog: each stored pipeline's entry, its older versions, and its triggers' cursors.

Everything is read from the stream's leader and changed by compare-and-swap, so any number of
replicas can share it.
"""

import asyncio
import hashlib
import re
from collections.abc import AsyncIterator
from typing import Final, TypeVar

from pydantic_core import to_json

from refloat.bus.connection import Bus
from refloat.bus.lookup import if_found
from refloat.common import limits
from refloat.common.errors import Refused
from refloat.common.model import Model
from refloat.common.problems import quote, suggest
from refloat.plan.triggers import PIPELINE_NAME_PATTERN
from refloat.protocol.catalog import Entry, TriggerCursor, Version, with_params
from refloat.protocol.events import RunSubmitted

M = TypeVar("M", bound=Model)

_CONTENT: Final = ("source", "files", "pipelines", "codebase")


class Catalog:
    """One project's stored pipelines. With `*` for the project, `changes` gives those of all."""

    def __init__(self, bus: Bus, project: str) -> None:
        self._bus, self._bucket, self._project = bus, bus.topology.catalog_bucket, project
        self._stream = f"KV_{self._bucket}"

    async def find(self, name: str) -> tuple[Entry | None, int]:
        """An entry, even one that is deleted, and the revision to name when writing it."""
        if not re.fullmatch(PIPELINE_NAME_PATTERN, name):
            return None, 0
        return await self._get(f"pipelines.{name}", Entry)

    async def entry(self, name: str) -> tuple[Entry, int]:
        """Like `find`, but it raises Refused unless the pipeline is deployed."""
        entry, revision = await self.find(name)
        if entry is None or entry.deleted:
            names = [each.name async for _, each in self.changes() if not each.deleted]
            fix = (
                suggest(name, names, "stored pipelines")
                if names
                else "`refloat deploy` stores one."
            )
            raise Refused("not_found", f"there is no stored pipeline {quote(name)}. {fix}")
        return entry, revision

    async def changes(self, after: int = 0) -> AsyncIterator[tuple[int, Entry]]:
        """Each entry that was written after a position, with its own."""
        subject = self._subject("pipelines.*")
        while stored := await if_found(
            self._bus.js.get_msg(self._stream, after + 1, subject, next=True)
        ):
            after = stored.seq or 0
            yield after, Entry.model_validate_json(stored.data or b"")

    async def put_entry(self, entry: Entry, revision: int) -> None:
        await self._put(f"pipelines.{entry.name}", entry, revision)

    async def archive(self, entry: Entry) -> None:
        """Keep the latest version, which is about to be replaced in the entry."""
        await self._put(f"versions.{entry.uid}.{entry.latest.number}", entry.latest, None)

    async def version(self, entry: Entry, number: int) -> Version | None:
        if number == entry.latest.number:
            return entry.latest
        return (await self._get(f"versions.{entry.uid}.{number}", Version))[0]

    async def versions(self, entry: Entry, most: int) -> list[Version]:
        numbers = range(entry.latest.number, max(entry.latest.number - most, 0), -1)
        return [v for v in await asyncio.gather(*(self.version(entry, n) for n in numbers)) if v]

    async def resolve(self, reference: str) -> tuple[Entry, Version]:
        """Find `name@3` or `name@latest`. Raises Refused."""
        name, _, number = reference.partition("@")
        entry, _ = await self.entry(name)
        version = entry.latest if number == "latest" else await self.version(entry, int(number))
        if version is None:
            message = f"{name} has no version {number}. Its latest is {entry.reference}."
            raise Refused("not_found", message)
        return entry, version

    async def submission(self, reference: str) -> RunSubmitted:
        """What a version runs, with its number in `pipeline`. Raises Refused."""
        entry, version = await self.resolve(reference)
        data = await self._bus.fetch_blob(f"{entry.owner}/{version.digest}")
        submission = await asyncio.to_thread(RunSubmitted.model_validate_json, data)
        # The commit is no part of a version's digest, or each commit would make a new version.
        submission.pipeline, submission.git = f"{entry.name}@{version.number}", version.git
        return submission

    async def source(self, name: str) -> str | None:
        """The text of a pipeline's latest version, or None if none is stored under that name."""
        entry, _ = await self.find(name)
        if entry is None or entry.deleted:
            return None
        return (await self.submission(entry.reference)).source

    async def put_submission(self, owner: str, data: bytes) -> None:
        await self._bus.blobs.put(owner, hashlib.sha256(data).hexdigest(), data)

    async def fill(self, command: RunSubmitted) -> None:
        """Add a stored version's content to the submission that names it. Raises Refused."""
        if given := [name for name in _CONTENT if getattr(command, name)]:
            message = f"{given[0]}: a stored pipeline has its own. Leave out this or `pipeline`."
            raise Refused("invalid", message)
        stored = await self.submission(command.pipeline or "")
        for name in (*_CONTENT, "pipeline", "git"):
            setattr(command, name, getattr(stored, name))
        command.params, command.labels = (
            with_params(stored, command.params),
            stored.labels | command.labels,
        )
        if len(command.labels) > limits.LABELS:
            message = f"labels: with the stored pipeline's there are more than {limits.LABELS}."
            raise Refused("invalid", message)
        command.backend, command.cache = (
            command.backend or stored.backend,
            command.cache and stored.cache,
        )
        command.priority = stored.priority if command.priority is None else command.priority

    async def cursor(self, entry: Entry, trigger_id: str) -> tuple[TriggerCursor, int]:
        cursor, revision = await self._get(f"cursors.{entry.uid}.{trigger_id}", TriggerCursor)
        return cursor or TriggerCursor(), revision

    async def put_cursor(
        self, entry: Entry, trigger_id: str, cursor: TriggerCursor, revision: int
    ) -> int:
        return await self._put(f"cursors.{entry.uid}.{trigger_id}", cursor, revision)

    async def remove_cursor(self, entry: Entry, trigger_id: str) -> None:
        await self._bus.js.purge_stream(
            self._stream, subject=self._subject(f"cursors.{entry.uid}.{trigger_id}")
        )

    async def remove_all_of(self, entry: Entry) -> None:
        """Remove an undeployed pipeline's versions, blobs and cursors."""
        await self._bus.js.purge_stream(self._stream, subject=self._subject(f"*.{entry.uid}.*"))
        for stream, subject in await self._bus.blobs.subjects_of(entry.owner):
            await self._bus.js.purge_stream(stream, subject=subject)

    async def _get(self, key: str, kind: type[M]) -> tuple[M | None, int]:
        stored = await if_found(self._bus.js.get_last_msg(self._stream, self._subject(key)))
        return (
            (kind.model_validate_json(stored.data or b""), stored.seq or 0) if stored else (None, 0)
        )

    async def _put(self, key: str, value: Model, revision: int | None) -> int:
        return await self._bus.put(self._bucket, f"{self._project}.{key}", to_json(value), revision)

    def _subject(self, key: str) -> str:
        return f"$KV.{self._bucket}.{self._project}.{key}"
