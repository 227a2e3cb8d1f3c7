"""Gives back the code that a run was sent with, as a folder."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial

from refloat.client.downloads import Entry, as_chunks, entries_of
from refloat.client.transport import Transport
from refloat.common.errors import Refused
from refloat.common.problems import quote
from refloat.common.values import artifact
from refloat.plan.codebase import TOP
from refloat.protocol.bundles import inner_path
from refloat.protocol.events import RunSubmitted
from refloat.protocol.internal import Member
from refloat.runs.code import CodeFile, code_of
from refloat.runs.models import Run


@dataclass
class StoredFiles:
    """The files of a run's codebase that are in the store, for which it needs an executor."""

    transport: Transport
    run: Run
    submission: RunSubmitted
    _parts: dict[str, dict[str, Entry]] = field(default_factory=dict)

    async def entry(self, file: CodeFile) -> Entry:
        if file.part not in self._parts and (codebase := self.submission.codebase):
            stored = artifact(f"{codebase.store}/{file.part}/{TOP}", {})
            entries = entries_of(self.transport, self.run, stored)
            self._parts[file.part] = {each[0].name: each async for each in entries}
        if (entry := self._parts[file.part].get(file.name_in_part)) and entry[0].is_file:
            return entry
        message = f"the store does not have the run's file {quote(file.name_in_part)}"
        raise Refused("not_found", message)


async def code_entries(
    transport: Transport, run_id: str, epoch: int | None
) -> AsyncIterator[Entry]:
    """The folder and its files."""
    run = Run(**dict(await transport.reader.summary(run_id)))
    submission = await transport.reader.submission(run_id, epoch)
    stored = StoredFiles(transport, run, submission)
    yield Member(name="", size=None), partial(as_chunks, b"")
    for name, file in code_of(submission).files.items():
        if inner_path(name) != name:
            raise Refused("invalid", f"the run's file {quote(name)} leaves its folder")
        if file.data is None:
            member, content = await stored.entry(file)
            yield member.model_copy(update={"name": name}), content
        else:
            member = Member(name=name, size=len(file.data), executable=file.executable)
            yield member, partial(as_chunks, file.data)
