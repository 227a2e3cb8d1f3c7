"""Fetches logs and artifacts from the executors, a piece at a time."""

import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from nats.errors import NoRespondersError
from pydantic_core import to_json

from refloat.bundles import inner_path
from refloat.bus.connection import Bus, read_json
from refloat.errors import Refused, Unreachable
from refloat.functions import flatten
from refloat.messages import FileRequest, Member
from refloat.model import Json
from refloat.problems import quote, suggest
from refloat.results import Run, find_attempt, find_node
from refloat.values import is_artifact, to_text

ERROR_HEADER: Final = "Refloat-Error"
_TIMEOUT: Final = 30


def read_log(bus: Bus, run: Run, node_id: str, number: int, offset: int) -> AsyncIterator[bytes]:
    attempt = find_attempt(run, node_id, number)
    request = _request(run, node_id, number).model_copy(update={"offset": offset})
    # Until an attempt has ended, only the executor that runs it has its log.
    return _read(bus, run, request, None if attempt.finished_at else attempt.executor)


async def save_output(bus: Bus, run: Run, node_id: str, output: str, to: Path) -> None:
    node = find_node(run, node_id)
    if node.state != "succeeded" and not node.outputs:
        raise Refused("not_found", f"{node_id} has no outputs; it is {node.state}.")
    if output not in node.outputs:
        fix = suggest(output, node.outputs, "outputs")
        raise Refused("not_found", f"{node_id} has no output {quote(output)}. {fix}")
    if to.exists() or to.is_symlink():
        raise Refused("conflict", f"{to} already exists. Remove it, or choose another place.")
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        # Written aside first, so that a download that breaks off leaves no half of an artifact.
        draft = Path(tempfile.mkdtemp(prefix=".refloat-", dir=to.parent))
        try:
            await _save(bus, run, node.outputs[output], draft / "output")
            (draft / "output").rename(to)
        finally:
            shutil.rmtree(draft)
    except (TimeoutError, ConnectionError):
        raise
    except OSError as error:
        raise Refused("invalid", f"cannot write {to}: {error.strerror}") from None


async def _save(bus: Bus, run: Run, value: Json, to: Path) -> None:
    """A list of artifacts becomes a folder, with an entry for each index."""
    if is_artifact(value):
        request = _request(run, "", 0)
        request.uri = value["uri"] or ""
        await _save_artifact(bus, run, request, to)
    elif value and isinstance(value, list) and all(map(is_artifact, flatten(value))):
        to.mkdir()
        for index, item in enumerate(value):
            await _save(bus, run, item, to / str(index))
    else:
        to.write_text(to_text(value), encoding="utf-8")


async def _save_artifact(bus: Bus, run: Run, request: FileRequest, root: Path) -> None:
    listing = b"".join([chunk async for chunk in _read(bus, run, request, None)])
    for member in map(Member.model_validate, read_json(listing)):
        if inner_path(member.name) is None:
            raise Refused("invalid", f"the artifact's entry {quote(member.name)} leaves its folder")
        path = root / member.name
        if member.size is None:
            path.mkdir(parents=True, exist_ok=True)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as stream:
            wanted = request.model_copy(update={"member": member.name})
            async for chunk in _read(bus, run, wanted, None):
                stream.write(chunk)
        if member.executable:
            path.chmod(0o755)


def _request(run: Run, node_id: str, attempt: int) -> FileRequest:
    return FileRequest(run_id=run.run_id, run_uid=run.run_uid, node_id=node_id, attempt=attempt)


async def _read(
    bus: Bus, run: Run, request: FileRequest, executor: str | None
) -> AsyncIterator[bytes]:
    subjects = [bus.topology.executor(executor, "files")] if executor else []
    subjects.append(bus.topology.files(run.backend))
    request = request.model_copy()
    while chunk := await _ask(bus, subjects, request):
        request.offset += len(chunk)
        yield chunk


async def _ask(bus: Bus, subjects: list[str], request: FileRequest) -> bytes:
    for subject in subjects:
        with suppress(NoRespondersError):
            reply = await bus.nc.request(subject, to_json(request), timeout=_TIMEOUT)
            if reply.headers and ERROR_HEADER in reply.headers:
                raise Refused(reply.headers[ERROR_HEADER], reply.data.decode())
            return reply.data
    raise Unreachable(
        "no executor of the run's back end is running, and they keep the logs and artifacts. "
        "Start one with `refloat serve executor`."
    )
