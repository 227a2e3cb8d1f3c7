"""Fetches logs, manifests and artifacts from the executors, for the client and the gateway.

Only executors can reach the store, so everything is read from them, a chunk at a
time. An artifact's files are checked against their digests, and no entry can be written
outside the folder that is being saved.
"""

import asyncio
import hashlib
import json
import shutil
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

from refloat.client.transport import Transport
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import quote
from refloat.common.values import is_artifact, to_text
from refloat.plan.functions import flatten
from refloat.protocol.bundles import inner_path
from refloat.protocol.internal import FileRequest, Member
from refloat.runs.models import Run, find_attempt


class Content(Protocol):
    def __call__(self, offset: int | None = None, /) -> AsyncIterator[bytes]:
        """A file's chunks. From an `offset`, they cannot be checked against the file's digest."""


Entry: TypeAlias = tuple[Member, Content]
"""A file, folder or link of an output, and a function that reads its content."""


def read_record(
    transport: Transport,
    run: Run,
    node_id: str,
    number: int,
    offset: int = 0,
    record: Literal["log", "manifest"] = "log",
) -> AsyncGenerator[bytes, None]:
    """An attempt's log or manifest, from `offset` to where it ends at present."""
    attempt = find_attempt(run, node_id, number)
    request = _request(run, node_id, number).model_copy(update={"offset": offset, "record": record})
    # Until an attempt has ended, only the executor that runs it has its log and manifest.
    return transport.read_file(run, request, None if attempt.finished_at else attempt.executor)


async def ask_about_log(
    transport: Transport, run: Run, node_id: str, number: int, **question: Json
) -> bytes:
    """The answer to a `FileRequest` whose `wanted` is not the log's bytes."""
    attempt = find_attempt(run, node_id, number)
    request = _request(run, node_id, number).model_copy(update=question)
    executor = None if attempt.finished_at else attempt.executor
    async with aclosing(transport.read_file(run, request, executor)) as chunks:
        return await anext(chunks)


async def entries_of(
    transport: Transport, run: Run, value: Json, prefix: str = "", *, numbered: bool = False
) -> AsyncIterator[Entry]:
    """An output as files and folders, with each folder before its contents.

    A list of artifacts is a folder with an entry for each. Any other value is one file that holds
    its text. With `numbered`, as for a loop's output, those entries are named by their indexes.
    """
    value = file_behind(value) or value
    if is_artifact(value):
        async for member, content in artifact_entries(transport, run, value["uri"] or ""):
            yield member.model_copy(update={"name": f"{prefix}/{member.name}".strip("/")}), content
    elif value and isinstance(value, list) and _are_artifacts(value):
        yield Member(name=prefix, size=None), partial(as_chunks, b"")
        for name, item in zip(_names_in(value, numbered), value, strict=True):
            if item is not None:
                async for entry in entries_of(transport, run, item, f"{prefix}/{name}".strip("/")):
                    yield entry
    else:
        data = to_text(value).encode()
        yield Member(name=prefix, size=len(data)), partial(as_chunks, data)


async def artifact_entries(
    transport: Transport, run: Run, uri: str, *, only_own: bool = False
) -> AsyncIterator[Entry]:
    """With `only_own`, it raises Refused unless the run has made the artifact or was given it."""
    request = _request(run, "", 0).model_copy(update={"uri": uri, "only_own": only_own})
    listing = b"".join([chunk async for chunk in transport.read_file(run, request, None)])
    for member in map(Member.model_validate, json.loads(listing)):
        if inner_path(member.name) is None:
            raise Refused("invalid", f"the artifact's entry {quote(member.name)} leaves its folder")
        yield member, partial(_read_member, transport, run, request, member)
        await asyncio.sleep(0)  # A long listing would hold up other tasks.


def name_of(value: Json) -> str:
    """The name that an artifact's file or folder was written under, or "" for any other value."""
    name = (value["uri"] or "").rpartition("/")[2] if is_artifact(value) else ""
    return name if inner_path(name) == name != "." else ""


def _names_in(items: list[Json], numbered: bool) -> list[str]:
    """The artifacts' own names if those all differ, and otherwise their indexes."""
    names = list(map(name_of, items))
    are_distinct = len(set(names) - {""}) == len(items)
    return names if are_distinct and not numbered else list(map(str, range(len(items))))


def file_behind(value: Json) -> Json:
    """The artifact that holds a Flyte task's large value or its dataset, if it is one of those."""
    if not isinstance(value, dict):
        return None
    inner = value.get("uri") if "file_format" in value else value.get("$stored")
    return inner if is_artifact(inner) else None


def _are_artifacts(values: list[Json]) -> bool:
    """Whether a list holds only artifacts, apart from the null of a loop's failed item."""
    present = [each for each in flatten(values) if each is not None]
    return all(map(is_artifact, present)) and (bool(present) or not flatten(values))


async def save_output(transport: Transport, run: Run, value: Json, to: Path) -> None:
    await save_entries(entries_of(transport, run, value), to)


async def save_entries(entries: AsyncIterator[Entry], to: Path) -> None:
    """Write a file or a folder at the new path `to`, either whole or not at all. Raises Refused."""
    if to.exists() or to.is_symlink():
        raise Refused("conflict", f"{to} already exists. Remove it, or choose another place.")
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        # Write beside `to` and then rename, so an interrupted download leaves nothing partial.
        staging = Path(tempfile.mkdtemp(prefix=".refloat-", dir=to.parent))
        try:
            await _save(entries, staging / "output")
            (staging / "output").rename(to)
        finally:
            shutil.rmtree(staging)
    except OSError as error:
        raise Refused("invalid", f"cannot write {to}: {error.strerror}") from None


async def _save(entries: AsyncIterator[Entry], root: Path) -> None:
    links = {}
    async for member, content in entries:
        path = root / member.name
        if member.link is not None:
            links[path] = member.link
            continue
        if member.size is None:
            path.mkdir(parents=True, exist_ok=True)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as stream:
            async for chunk in content():
                stream.write(chunk)
        if member.executable:
            path.chmod(0o755)
    # Links are made last, so that no file can be written through one to outside the folder.
    for path, target in links.items():
        path.symlink_to(target)


def _read_member(
    transport: Transport, run: Run, request: FileRequest, member: Member, offset: int | None = None
) -> AsyncIterator[bytes]:
    if offset is None:
        return _read_checked(transport, run, request, member)
    return transport.read_file(
        run, request.model_copy(update={"member": member.name, "offset": offset}), None
    )


async def _read_checked(
    transport: Transport, run: Run, request: FileRequest, member: Member
) -> AsyncIterator[bytes]:
    """A file's chunks, of which the last is held back until the digest has been checked.

    So a reader that streams them onward never delivers the whole of a damaged file.
    """
    hasher = hashlib.sha256()
    previous, received = b"", 0
    # The listing has the size, so no request is spent on an empty file or on finding a file's end.
    if member.size:
        request = request.model_copy(update={"member": member.name})
        async with aclosing(transport.read_file(run, request, None)) as chunks:
            async for chunk in chunks:
                if previous:
                    yield previous
                hasher.update(chunk)
                previous, received = chunk, received + len(chunk)
                if member.digest and received >= member.size:
                    break
    if member.digest not in ("", hasher.hexdigest()):
        place = f"{request.uri}/{member.name}".rstrip("/")
        message = f"{place} is damaged. `refloat retry {run.run_id}` makes it again."
        raise Refused("store", message)
    yield previous


async def as_chunks(data: bytes, offset: int | None = None) -> AsyncIterator[bytes]:
    yield data[offset:]


def _request(run: Run, node_id: str, attempt: int) -> FileRequest:
    return FileRequest(run_id=run.run_id, run_uid=run.run_uid, node_id=node_id, attempt=attempt)
