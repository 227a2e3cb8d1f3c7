"""Keeps KFP's pipelines and their versions as stored pipelines.

A version's record names the stored version that has its source, and counts only while the catalog
has that. Two uploads with the same content are two records that name one stored version.

An id begins with a digest of the name, which is also its record's key, so a name is taken by one
compare-and-swap. The rest is random, so an old id never finds a later upload of that name.
"""

import re
import secrets
import uuid
from contextlib import suppress
from datetime import datetime
from typing import Final, TypeAlias

from refloat.client.unattended import build_request
from refloat.common.errors import Refused
from refloat.common.model import Json, utc_now
from refloat.common.problems import quote
from refloat.plan.triggers import PIPELINE_NAME_PATTERN
from refloat.protocol.catalog import Entry
from refloat.protocol.commands import run_id_stem
from refloat.protocol.pipelines import DeployRequest
from refloat_gateway.context import Context
from refloat_gateway.kfp.metadata import LABELS, MetadataStore

Record: TypeAlias = dict[str, Json]

_ID: Final = re.compile(r"[0-9a-f-]{36}")
_KEY_CHARS: Final = 23


class Uploads:
    """Its methods raise Refused."""

    def __init__(self, context: Context) -> None:
        self._context, self._store = context, MetadataStore(context)
        self._catalog = context.transport.catalog

    async def pipelines(self) -> list[Record]:
        return list((await self._store.all("pipeline")).values())

    async def pipeline(self, pipeline_id: str) -> Record:
        record = await self._store.get(_key(pipeline_id)) if _ID.fullmatch(pipeline_id) else {}
        if record.get("pipeline_id") != pipeline_id:
            raise Refused("not_found", f"there is no pipeline with the id {quote(pipeline_id)}.")
        return record

    async def pipeline_named(self, name: str, namespace: str) -> Record:
        """One that was uploaded with no namespace is shared by all."""
        for each in (namespace, ""):
            if record := await self._store.get(_key(_new_id(each, name))):
                return record
        raise Refused("not_found", f"there is no pipeline named {quote(name)}.")

    async def versions(self, pipeline: Record) -> list[Record]:
        """The oldest first."""
        entry, _ = await self._catalog.find(pipeline["stored"])
        records = (await self._store.all(f"version.{pipeline['pipeline_id']}")).values()
        found = [each for each in records if entry and _is_in(each, entry)]
        return sorted(found, key=lambda each: datetime.fromisoformat(each["created_at"]))

    async def version(self, pipeline: Record, version_id: str = "", name: str = "") -> Record:
        """The version with this id and this name. With neither, it is the latest upload."""
        for each in reversed(await self.versions(pipeline)):
            if version_id in ("", each["pipeline_version_id"]) and name in ("", each["name"]):
                return each
        which = f" {quote(version_id or name)}" if version_id or name else ""
        raise Refused("not_found", f"the pipeline {quote(pipeline['name'])} has no version{which}.")

    async def source(self, version: Record) -> str:
        return (await self._catalog.submission(version["stored"])).source

    async def add_pipeline(self, fields: Record) -> Record:
        name, namespace = fields["name"], fields["namespace"]
        pipeline_id = _new_id(namespace, name)
        is_usable = not namespace and re.fullmatch(PIPELINE_NAME_PATTERN, name)
        stored = name if is_usable else f"{run_id_stem(name)}-{pipeline_id[:8]}"
        new = fields | {"pipeline_id": pipeline_id, "created_at": utc_now(), "stored": stored}
        record = await self._store.create(_key(pipeline_id), new)
        if record.get("pipeline_id") != pipeline_id:
            fix = "Upload a version of it, or choose another name."
            raise Refused("conflict", f"a pipeline named {quote(name)} already exists. {fix}")
        return record

    async def add_pipeline_and_version(self, fields: Record, version: Record, source: str) -> None:
        pipeline = await self.add_pipeline(fields)
        try:
            await self.add_version(pipeline, version, source)
        except Exception:  # Its name must be free for the next try.
            await self._store.remove(_key(pipeline["pipeline_id"]))
            raise

    async def add_version(self, pipeline: Record, fields: Record, source: str) -> None:
        pipeline_id, name = pipeline["pipeline_id"], fields["name"]
        version_id = _new_id(pipeline_id, name)
        key = _key(pipeline_id, version_id)
        message = f"a version named {quote(name)} already exists. Choose another name."
        earlier, (entry, _) = (
            await self._store.get(key),
            await self._catalog.find(pipeline["stored"]),
        )
        if earlier and entry and _is_in(earlier, entry):
            raise Refused("conflict", message)
        if earlier:
            await self._store.remove(key)
        number = await self._deploy(pipeline, source)
        entry, _ = await self._catalog.entry(pipeline["stored"])
        record = fields | {
            "pipeline_id": pipeline_id,
            "pipeline_version_id": version_id,
            "created_at": utc_now(),
            "stored": f"{entry.name}@{number}",
            "entry_uid": entry.uid,
        }
        if (await self._store.create(key, record)).get("pipeline_version_id") != version_id:
            raise Refused("conflict", message)

    async def change(self, record: Record, fields: Record) -> None:
        """Change a pipeline's record or a version's."""
        key = _key(record["pipeline_id"], record.get("pipeline_version_id", ""))
        await self._store.change(key, **fields)

    async def remove_version(self, pipeline: Record, version: Record) -> None:
        """The catalog keeps every version. But `NAME@latest` must not go on running this one."""
        others = [each for each in await self.versions(pipeline) if each != version]
        entry, stored = await self._catalog.resolve(version["stored"])
        if stored.digest == entry.latest.digest:
            if others:
                await self._deploy(pipeline, await self.source(others[-1]))
            else:
                await self._context.change_pipeline("undeploy", entry.name)
        await self._store.remove(_key(pipeline["pipeline_id"], version["pipeline_version_id"]))

    async def remove_pipeline(self, pipeline: Record) -> None:
        if await self._owns(pipeline):
            await self._context.change_pipeline("undeploy", pipeline["stored"])
        for key in await self._store.all(f"version.{pipeline['pipeline_id']}"):
            await self._store.remove(key)
        await self._store.remove(_key(pipeline["pipeline_id"]))

    async def _deploy(self, pipeline: Record, source: str) -> int:
        name = pipeline["stored"]
        entry, _ = await self._catalog.find(name)
        if entry and not entry.deleted:
            if not await self._owns(pipeline):
                message = f"`refloat deploy` has stored another pipeline as {name}."
                raise Refused("conflict", f"{message} Undeploy it, or choose another name.")
            if entry.triggers:
                message = f"`refloat deploy` has given {name} a schedule, which this would remove."
                raise Refused("conflict", f"{message} Deploy it without one first.")
        request = build_request(
            DeployRequest,
            name=name,
            source=source,
            backend=self._context.settings.chosen_backend,
            labels={LABELS["pipeline_id"]: pipeline["pipeline_id"]},
        )
        return (await self._context.transport.change("deploy", request)).version

    async def _owns(self, pipeline: Record) -> bool:
        """Whether the stored pipeline is this one's. A label tells if an upload was cut short."""
        if await self.versions(pipeline):
            return True
        with suppress(Refused):
            labels = (await self._catalog.submission(f"{pipeline['stored']}@latest")).labels
            return _key(labels.get(LABELS["pipeline_id"], "")) == _key(pipeline["pipeline_id"])
        return False


def _new_id(within: str, name: str) -> str:
    named = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{within}/{name}"))
    return f"{named[:_KEY_CHARS]}-{secrets.token_hex(6)}"


def _key(pipeline_id: str, version_id: str = "") -> str:
    if version_id:
        return f"version.{pipeline_id}.{version_id[:_KEY_CHARS]}"
    return f"pipeline.{pipeline_id[:_KEY_CHARS]}"


def _is_in(version: Record, entry: Entry) -> bool:
    return not entry.deleted and version["entry_uid"] == entry.uid
