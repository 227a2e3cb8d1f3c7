"""Turns the relative paths that a user gives for `path` parameters into what a run can read.

Only the compiler knows a parameter's type, so it is asked whenever a value names a local file.
"""

import asyncio
from pathlib import Path
from typing import Final

from nats.errors import NoRespondersError

from refloat.bus.connection import Bus
from refloat.client import uploads
from refloat.common.model import Json
from refloat.common.values import artifact
from refloat.protocol.events import RunSubmitted
from refloat.protocol.internal import Compilation, CompileRequest

_COMPILE_TIMEOUT: Final = 45


async def resolve(
    bus: Bus, submission: RunSubmitted, candidates: dict[str, str], *, is_local: bool
) -> tuple[dict[str, Json], dict[str, tuple[str, str]]]:
    """New values for the `candidates` that are paths, and a record of those that were uploaded.

    If the installation `is_local`, its executor reads the files itself.
    """
    if not candidates:
        return {}, {}
    unplaced = submission.model_copy(update={"backend": None})
    request = await bus.encode(CompileRequest(run_id=submission.run_id, submission=unplaced))
    try:
        reply = await bus.nc.request(bus.topology.check_requests, request, _COMPILE_TIMEOUT)
    except NoRespondersError:
        return {}, {}  # When a compiler comes, it refuses a relative path, and says why.
    declared = Compilation.model_validate(await bus.decode(reply.data)).declared
    paths = {name for name, each in declared.items() if each.type == "path"}
    values: dict[str, Json] = {name: path for name, path in candidates.items() if name in paths}
    uploaded = {}
    for name, path in [] if is_local else list(values.items()):
        uploaded[name] = path, await asyncio.to_thread(uploads.listing_digest, Path(path))
        values[name] = artifact(await uploads.upload(bus, submission.backend, Path(path)), {})
    return values, uploaded
