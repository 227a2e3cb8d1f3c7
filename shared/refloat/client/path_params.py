"""Turns the relative paths that a user gives for `path` parameters into what a run can read.

A value such as `data` may be a path or just text, and only the compiler knows a parameter's type.
So the compiler is asked whenever a value names a local file.
"""

import asyncio
from pathlib import Path

from refloat.client import uploads
from refloat.client.local_paths import listing_digest
from refloat.client.transport import Transport
from refloat.common.model import Json
from refloat.common.values import artifact
from refloat.protocol.events import RunSubmitted


async def resolve(
    transport: Transport, submission: RunSubmitted, candidates: dict[str, str], *, is_local: bool
) -> tuple[dict[str, Json], dict[str, tuple[str, str]]]:
    """Return new values for the `candidates` that are paths, and a record of the uploads.

    If the installation `is_local`, a new value is an absolute path, which the executor reads
    itself. Otherwise the data is uploaded, and the new value is an artifact. The record has the
    shape of `LocalFiles.uploads`.
    """
    if not candidates:
        return {}, {}
    declared = await transport.declared(submission)
    paths = {name for name, each in declared.items() if each.type == "path"}
    values: dict[str, Json] = {name: path for name, path in candidates.items() if name in paths}
    if is_local:
        return values, {}
    uploaded = {}
    for name, path in list(values.items()):
        uploaded[name] = path, await asyncio.to_thread(listing_digest, Path(path))
        values[name] = artifact(await uploads.upload(transport, submission.backend, Path(path)), {})
    return values, uploaded
