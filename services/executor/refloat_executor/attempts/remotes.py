"""Fetches an attempt's remote inputs, and delivers its exports. See `refloat.plan.remotes`."""

import asyncio
from contextlib import suppress
from typing import Final

from pydantic import ValidationError

from refloat.common.model import Json
from refloat.common.problems import Invalid, describe_errors
from refloat.common.values import artifact, is_artifact
from refloat.plan.model import Task
from refloat.plan.remotes import Remote, remote_of
from refloat.plan.terms import evaluate
from refloat.protocol.attempt_names import run_folder
from refloat.protocol.events import Dependency, Stage
from refloat_executor.attempts.backend import Backend
from refloat_executor.attempts.context import AttemptContext, ExecutorContext
from refloat_executor.failures import Failed, facts, is_lasting
from refloat_executor.masking import Mask
from refloat_executor.storage import disk
from refloat_executor.storage.remotes import transfers
from refloat_executor.storage.remotes.access import Access

_MISSING: Final = "missing"
"""The version of an optional input that does not exist."""


async def fetch_inputs(attempt: AttemptContext, backend: Backend) -> None:
    """Replace each remote input by a copy in the store, or by null. Raises Failed."""
    inputs, owner = attempt.request.inputs, run_folder(attempt.request)
    for name in attempt.request.body.artifacts:
        if not remote_of(wanted := inputs.get(name, {})):
            continue
        try:
            access = await _access(wanted, attempt.executor, backend, attempt.mask)
            uri, version = await _copy_in(access, attempt.executor, owner)
        except Failed:
            raise
        except Exception as error:  # Each fsspec driver raises its own error types.
            raise _failure("prepare", f"cannot fetch {wanted['uri']}", error) from None
        inputs[name], where = uri and artifact(uri, {}), access.remote.model_dump_json()
        attempt.dependencies.append(
            Dependency(kind="input", name=access.uri, where=where, digest=version)
        )


async def version_of(
    dependency: Dependency, executor: ExecutorContext, backend: Backend, owner: str
) -> str | None:
    """The version that a remote input has now, or None if that cannot be known."""
    with suppress(Exception):
        remote = Remote.model_validate_json(dependency.where)
        access = await _with_secrets(dependency.name, remote, executor, backend, Mask())
        return (await _copy_in(access, executor, owner))[1]
    return None


async def deliver_exports(
    attempt: AttemptContext, backend: Backend, outputs: dict[str, Json]
) -> None:
    """Copy each of `outputs` that the task exports to its place. Raises Failed."""
    request, executor = attempt.request, attempt.executor
    scope = {
        "inputs": request.inputs,
        "attempt": {"index": request.attempt - 1, "name": attempt.names.label},
    }
    for name, term in request.body.exports.items() if isinstance(request.body, Task) else ():
        if not (is_artifact(made := outputs.get(name)) and made and made["uri"]):
            continue
        what, scratch = f"cannot write the output {name}", attempt.folder / "export"
        try:
            if not remote_of(place := evaluate(term, scope)):
                raise Invalid("its address reads a value that was not produced", "Give a default.")
            what += f" to {place['uri']}"
            access = await _access(place, executor, backend, attempt.mask)
            await asyncio.to_thread(
                transfers.copy_out, access, executor.content, made["uri"], scratch
            )
        except Failed:
            raise
        except Exception as error:  # Each fsspec driver raises its own error types.
            raise _failure("collect", what, error) from None
        finally:
            await asyncio.to_thread(disk.discard, scratch)


async def _copy_in(access: Access, executor: ExecutorContext, owner: str) -> tuple[str | None, str]:
    try:
        async with executor.import_locks.setdefault(access.uri, asyncio.Lock()):
            return await asyncio.to_thread(transfers.copy_in, access, executor.importer, owner)
    except FileNotFoundError:
        if access.remote.optional:
            return None, _MISSING
        raise


async def _access(value: Json, executor: ExecutorContext, backend: Backend, mask: Mask) -> Access:
    try:
        remote = Remote.model_validate(remote_of(value))
    except ValidationError as error:
        raise Invalid(describe_errors(error), "Correct that field of the artifact.") from None
    return await _with_secrets(value["uri"], remote, executor, backend, mask)


async def _with_secrets(
    uri: str, remote: Remote, executor: ExecutorContext, backend: Backend, mask: Mask
) -> Access:
    secrets = {}
    for purpose, (name, key) in remote.secrets.items():
        secrets[purpose] = (await backend.read_secret(remote.namespace, name, key)).strip()
        if purpose != "user":  # A name such as `admin` may well be in an output by chance.
            mask.add(f"the secret {name}/{key}", secrets[purpose].encode())
    hosts = None if executor.lends_its_machine else executor.config.current.allowed_hosts
    return Access(uri, remote, secrets, executor.bounds, hosts)


def _failure(stage: Stage, what: str, error: Exception) -> Failed:
    message = getattr(error, "strerror", None) or str(error) or repr(error)
    lasting = "InputUnavailable" if stage == "prepare" else "OutputUndeliverable"
    fix = getattr(error, "fix", "") or "Check its address and its secrets, and the server."
    reason = lasting if is_lasting(error, message) else "StorageError"
    return Failed(facts(stage, reason, f"{what}: {message}", fix=fix))
