"""Gives back the code that a run was sent with, as a folder."""

from collections.abc import AsyncIterator
from functools import partial

from refloat.client.downloads import Entry, as_chunks, entries_of
from refloat.client.transport import Transport
from refloat.common.errors import Refused
from refloat.common.problems import quote
from refloat.common.values import artifact
from refloat.plan.codebase import TOP
from refloat.protocol.bundles import inner_path
from refloat.protocol.internal import Member
from refloat.runs.code import code_of
from refloat.runs.models import Run


async def code_entries(
    transport: Transport, run_id: str, epoch: int | None
) -> AsyncIterator[Entry]:
    """The folder and its files. Only those of a codebase need an executor."""
    run = Run(**dict(await transport.reader.summary(run_id)))
    submission = await transport.reader.submission(run_id, epoch)
    parts: dict[str, dict[str, Entry]] = {}
    yield Member(name="", size=None), partial(as_chunks, b"")
    for name, file in code_of(submission).files.items():
        if inner_path(name) != name:
            raise Refused("invalid", f"the run's file {quote(name)} leaves its folder")
        if file.data is not None:
            member = Member(name=name, size=len(file.data), executable=file.executable)
            yield member, partial(as_chunks, file.data)
            continue
        if file.part not in parts and submission.codebase:
            stored = artifact(f"{submission.codebase.store}/{file.part}/{TOP}", {})
            parts[file.part] = {e[0].name: e async for e in entries_of(transport, run, stored)}
        if (entry := parts[file.part].get(file.name_in_part)) is None or not entry[0].is_file:
            raise Refused("not_found", f"the store does not have the run's file {quote(name)}")
        yield entry[0].model_copy(update={"name": name}), entry[1]
