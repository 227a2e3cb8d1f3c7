"""The checks before a run starts or resumes that need the store or the back end.

The data of each `path` parameter is copied into the content store. Every task then reads the same
data, and the data's digest becomes part of each task's identity. For a resume, this module also
finds the dependencies that have changed and the artifacts that are damaged, so that the scheduler
runs their nodes again.
"""

import asyncio
import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Problem
from refloat.common.values import artifacts_in
from refloat.plan.previous import Previous
from refloat.protocol.attempt_names import content_digests_in, given_content, run_folder
from refloat.protocol.events import UNSET, Dependency
from refloat.protocol.internal import Compilation, ResultsToCheck
from refloat.protocol.projects import SHARED
from refloat_executor.attempts import inputs, remotes
from refloat_executor.attempts.backend import Backend
from refloat_executor.attempts.context import ExecutorContext
from refloat_executor.storage import external_artifacts, owners, uploads

_LOOKUPS_AT_ONCE: Final = 16
"""A lookup may need a thread, and a run with thousands of dependencies must not take them all."""


async def check_compilation(
    compilation: Compilation, executor: ExecutorContext, backend: Backend
) -> None:
    """Store the `path` parameters, and for a resume find what is outdated.

    The results and any problems are written into `compilation`.
    """
    await asyncio.to_thread(_store_path_params, compilation, executor)
    if (revising := compilation.revising) and not compilation.problems:
        premises = revising.premises
        lookup_scope = secrets.token_hex(8)  # A new scope, so that no earlier lookup is reused.
        owner = run_folder(compilation)
        compilation.broken = ResultsToCheck(
            dependencies=await changed_dependencies(
                premises.dependencies, executor, backend, lookup_scope, owner
            ),
            artifacts=await asyncio.to_thread(_damaged_artifacts, premises.artifacts, executor),
        )
        revising.premises = ResultsToCheck()
        if not executor.embedded:
            return
        # A resume from a new terminal easily lacks a variable that the first one had. Refuse it,
        # because otherwise a good result would be replaced by one made without the variable.
        for each in compilation.broken.dependencies:
            if each.kind == "variable" and await backend.digest_of(each, lookup_scope) == UNSET:
                message = f"{each.name} was set when the run's steps ran, and is not set now"
                fix = f"Set it again. To do without it, set it to nothing: {each.name}="
                compilation.problems.append(Problem(path="", message=message, fix=fix))


async def changed_dependencies(
    dependencies: Iterable[Dependency],
    executor: ExecutorContext,
    backend: Backend,
    lookup_scope: str,
    owner: str,
) -> list[Dependency]:
    """The dependencies whose digests have changed, or cannot be known.

    Checking a local input copies it into the store. `owner` becomes the owner of that copy.
    """

    async def digest_of(dependency: Dependency) -> str | None:
        if dependency.kind != "input":
            return await backend.digest_of(dependency, lookup_scope)
        if dependency.where:
            return await remotes.version_of(dependency, executor, backend, owner)
        if external_artifacts.is_in_bucket(dependency.name):
            return await inputs.bucket_version(executor, dependency.name)
        with suppress(Exception):
            if executor.lends_its_machine or executor.store.key_of(dependency.name):
                copy_in = partial(executor.importer.copy_in, dependency.name, owner)
                return (await asyncio.to_thread(copy_in))[1]
        return None

    turns = asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    async def in_turn(dependency: Dependency) -> str | None:
        async with turns:
            return await digest_of(dependency)

    dependencies = list(dependencies)
    known = [each for each in dependencies if each.digest is not None]
    now = dict(zip(known, await asyncio.gather(*map(in_turn, known)), strict=True))
    return [each for each in dependencies if each.digest is None or now[each] != each.digest]


def _damaged_artifacts(uris: list[str], executor: ExecutorContext) -> list[str]:
    """The URIs that are missing or damaged. External artifacts are not checked."""
    content = executor.content
    # This executor cannot read content in another Refloat store, so that counts as missing.
    ours = (uri for uri in uris if content.store.key_of(uri) or content_digests_in(uri))
    return [uri for uri in ours if not content.store.key_of(uri) or not content.holds(uri)]


def _store_path_params(compilation: Compilation, executor: ExecutorContext) -> None:
    owner = run_folder(compilation)
    for name in compilation.plan.path_params if compilation.plan else ():
        for artifact in artifacts_in(compilation.params.get(name)):
            given = artifact.get("source") or artifact["uri"]
            try:
                _store_path_param(artifact, compilation, executor)
            except Exception as error:  # Each fsspec driver raises its own error types.
                message, fix = inputs.explain_error(error)
                if isinstance(error, FileNotFoundError) and not executor.embedded:
                    fix += " A relative path is uploaded from your machine."
                problem = Problem(
                    path=f"params.{name}", message=f"cannot read {given}: {message}", fix=fix
                )
                compilation.problems.append(problem)
    if (plan := compilation.plan) is None:
        return
    # The run owns all content that it is given, as a path or inside a text, and its codebase, so
    # that the content is kept for as long as the run is.
    parts = {each.part for each in plan.codebase.values()}
    for digest in {*given_content(plan, compilation.params), *parts} - {""}:
        with suppress(OSError):  # The first task to read the artifact reports the error.
            owners.acquire(executor.store, owner, digest)
            uploads.release_oldest(executor.store, digest)
    for earlier in plan.previous.values():
        with suppress(OSError):
            _own_folders(earlier, owner, executor)


def _own_folders(earlier: Previous, owner: str, executor: ExecutorContext) -> None:
    """An artifact that is not content, as one of format 1, is kept with the folder of its run."""
    keys = filter(None, map(executor.store.key_of, earlier.artifact_uris))
    for folder in {key.partition("/")[0] for key in keys} - {SHARED}:
        # A folder goes with its last owner, so the run that made it has to be one too.
        if folder.rpartition("-")[0] == earlier.found["run_id"]:
            owners.acquire(executor.store, folder, folder)
        owners.acquire(executor.store, owner, folder)


def _store_path_param(artifact: Json, compilation: Compilation, executor: ExecutorContext) -> None:
    """Point `artifact` at a copy in the content store, if the executor can read its source."""
    content, owner, uri = executor.content, run_folder(compilation), artifact["uri"] or ""
    source = artifact.get("source") or uri
    for each in (uri, source):
        executor.bounds.check_artifact(each)
    path, stored = external_artifacts.local_path(source), content.locate(uri)
    is_in_store = content.store.key_of(source) is not None
    assert compilation.plan is not None
    is_readable = path is not None and inputs.can_read(executor, source, compilation.plan)
    # A resume copies the source again, as it is now. The stored copy is used only if the source is
    # gone, cannot be read from here, or is itself in the store.
    if stored and (is_in_store or not (path and is_readable and path.exists())):
        if not content.acquire(stored[0], owner):
            raise FileNotFoundError(2, "it is not in the store any more, or is damaged")
    elif is_in_store or (
        path and is_readable and (path.exists() or executor.settings.backend == "process")
    ):
        artifact |= {"uri": executor.importer.copy_in(source, owner)[0], "source": source}
