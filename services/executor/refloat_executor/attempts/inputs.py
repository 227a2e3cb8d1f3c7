"""Prepares an attempt's input artifacts, before the back end is called.

The run becomes an owner of each input that is in the content store. An input from elsewhere is
copied into the store if the task needs that, and its URI in the request is replaced by the copy's.
The version of each external input is recorded as a dependency.
"""

import asyncio
import posixpath
import re
from contextlib import suppress
from typing import Final

from refloat.common import buckets
from refloat.common.model import Json, Model
from refloat.common.problems import Invalid
from refloat.common.values import artifacts_in
from refloat.plan.model import Task
from refloat.plan.search import CHECKPOINT
from refloat.protocol.attempt_names import run_folder
from refloat.protocol.events import Dependency
from refloat_executor.attempts.context import AttemptContext, ExecutorContext
from refloat_executor.failures import Failed, facts, is_lasting
from refloat_executor.storage import external_artifacts, owners

_VERSION_TIMEOUT: Final = 30
"""Seconds to wait for a bucket to give an input's version. After that the version is unknown."""


async def prepare_inputs(attempt: AttemptContext) -> None:
    """Raises Failed if an artifact must be copied for the task, and cannot be."""
    body, inputs = attempt.request.body, attempt.request.inputs
    digests: dict[str, None] = {}
    for name in body.artifacts:
        for artifact in artifacts_in(inputs.get(name)):
            uri = artifact["uri"]
            if place := attempt.executor.content.locate(uri or ""):
                digests[place[0]] = None
            elif uri and (key := attempt.executor.store.key_of(uri)):
                # An artifact in another run's folder is deleted with that run, so copy it. A
                # trial's checkpoint is copied too, because only a copy has its links as links.
                is_own = key.startswith(f"{run_folder(attempt.request)}/")
                if not is_own or key.endswith(f"/{CHECKPOINT}"):
                    with suppress(FileNotFoundError):  # The later fetch reports that it is missing.
                        artifact["uri"] = (await _copy_in(attempt, uri))[0]
            elif uri:
                is_needed = isinstance(body, Task) and name in body.imports
                await _prepare_external(attempt, artifact, is_needed)
    if digests:
        await asyncio.to_thread(_acquire, attempt, list(digests))


def _acquire(attempt: AttemptContext, digests: list[str]) -> None:
    """Own the inputs, since a KFP importer may name content that only another run owns."""
    for digest in digests:
        owners.acquire(attempt.executor.store, run_folder(attempt.request), digest)


async def _prepare_external(attempt: AttemptContext, artifact: Json, is_needed: bool) -> None:
    """Record an external input's version, and copy it into the store if that is called for.

    `is_needed` means that the task expects a local file, and will not fetch the URI itself.
    """
    executor, uri, version = attempt.executor, str(artifact["uri"]), None
    try:
        executor.bounds.check_artifact(uri)
        if is_needed:
            buckets.check_importable(uri)
            if external_artifacts.is_in_bucket(uri):
                executor.bounds.check_bucket(uri)
    except Invalid as error:
        raise _unavailable(uri, error) from None
    if path := external_artifacts.local_path(uri):
        artifact["uri"] = str(path)  # An SDK takes only a path without `file://` for a local one.
        is_readable = isinstance(attempt.request.body, Task) and can_read(
            executor, uri, attempt.request.body
        )
        is_copied = is_readable and (path.exists() or (is_needed and _runs_processes(executor)))
    else:
        is_copied = is_needed and external_artifacts.is_in_bucket(uri)
    if is_copied:
        try:
            artifact["uri"], version = await _copy_in(attempt, uri)
        except Exception as error:  # Each fsspec driver raises its own error types.
            raise _unavailable(uri, error) from None
    elif external_artifacts.is_in_bucket(uri):
        version = await bucket_version(executor, uri)
    attempt.dependencies.append(Dependency(kind="input", name=uri, digest=version))


async def _copy_in(attempt: AttemptContext, uri: str) -> tuple[str, str]:
    executor = attempt.executor
    async with executor.import_locks.setdefault(uri, asyncio.Lock()):
        return await asyncio.to_thread(executor.importer.copy_in, uri, run_folder(attempt.request))


async def bucket_version(executor: ExecutorContext, uri: str) -> str | None:
    """The version of the objects at `uri`, or None if the executor cannot see them.

    That is not an error, because the task may have credentials or a route that the executor lacks.
    """

    def look() -> str | None:
        with suppress(Exception):
            executor.bounds.check_bucket(uri)
            return external_artifacts.bucket_version(uri, executor.store)
        return None

    with suppress(TimeoutError):
        async with executor.bucket_lookups, asyncio.timeout(_VERSION_TIMEOUT):
            return await asyncio.to_thread(look)
    return None


def can_read(executor: ExecutorContext, uri: str, users: Model) -> bool:
    """Whether the executor may read a local path on behalf of `users`, a task or a whole plan.

    For processes it always may. For pods it may only in embedded mode, where the executor is the
    user's own command, and only if no pod mounts a volume at that path. A deployed executor must
    not hand its own files, such as its token, to pods.
    """
    if _runs_processes(executor):
        return True
    mounts = re.findall(r'"mountPath":\s*"([^"]+)"', users.model_dump_json())
    path = f"{external_artifacts.local_path(uri)}/"
    return executor.lends_its_machine and not any(
        path.startswith(posixpath.join(m, "")) for m in mounts
    )


def _runs_processes(executor: ExecutorContext) -> bool:
    return executor.settings.backend == "process"


def explain_error(error: Exception) -> tuple[str, str]:
    """The message and the fix for an error in reading an artifact."""
    if isinstance(error, Invalid):
        return error.message, error.fix
    reason = getattr(error, "strerror", None) or str(error) or repr(error)
    if isinstance(error, ImportError):
        return reason, "Install that for the executor."
    return reason, "Check that it exists, and that the executor can read it."


def _unavailable(uri: str, error: Exception) -> Failed:
    message, fix = explain_error(error)
    is_permanent = is_lasting(error, message)
    reason = "InputUnavailable" if is_permanent else "StorageError"
    return Failed(facts("prepare", reason, f"cannot fetch {uri}: {message}", fix=fix))
