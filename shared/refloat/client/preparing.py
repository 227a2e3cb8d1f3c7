"""Prepares a pipeline and its parameters for a submission, a resume or a deploy."""

import asyncio
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from refloat.client import flyte_sources, git, loading, path_params, stored_versions, uploads
from refloat.client.local_paths import local_paths
from refloat.client.templates import TemplatePaths, as_paths
from refloat.client.transport import Transport
from refloat.common.credentials import check_params
from refloat.common.model import Json
from refloat.common.values import is_artifact
from refloat.config.settings import Settings
from refloat.protocol.events import RunSubmitted


class HeraWorkflow(Protocol):
    """A workflow of the Hera SDK, described without importing Hera."""

    def to_yaml(self) -> str: ...


Pipeline: TypeAlias = (
    str
    | os.PathLike[str]
    | Mapping[str, Json]
    | Callable[..., object]
    | HeraWorkflow
    | loading.Loaded
)


async def load(
    transport: Transport,
    pipeline: Pipeline,
    params: Mapping[str, Json] | None,
    templates: TemplatePaths | None = None,
) -> loading.Loaded:
    if callable(pipeline) or isinstance(pipeline, loading.Loaded):
        # An SDK builds a pipeline in global state, so it must not run in a worker thread.
        loaded = loading.load(pipeline, params)
    else:
        loaded = await asyncio.to_thread(loading.load, pipeline)
    if templates:
        await asyncio.to_thread(loading.add_templates, loaded, as_paths(templates))
    if loaded.file or loaded.codebase:
        file = Path(re.sub(r"(?<=\.py):\w+$", "", loaded.file)).resolve() if loaded.file else None
        folder = file.parent if file else Path.cwd()
        loaded.git = await asyncio.to_thread(git.state_of, folder, file)
    return await stored_versions.fetch(transport, loaded)


async def upload(
    transport: Transport,
    settings: Settings,
    submission: RunSubmitted,
    loaded: loading.Loaded | None,
    params: Mapping[str, Json],
) -> tuple[dict[str, Json], dict[str, tuple[str, str]]]:
    """Refuse parameters that hold credentials, and upload the codebase and the data.

    Returns what `path_params.resolve` does.
    """
    check_params(submission.params, os.environ)
    backend = submission.backend
    paths, uploaded = await path_params.resolve(
        transport, submission, local_paths(params), is_local=settings.is_embedded
    )
    if loaded and loaded.codebase:
        await uploads.upload_codebase(transport, backend, loaded.codebase)
    for name, value in loaded.given.items() if loaded else ():
        # A large pickle's file is temporary, so even a local executor is sent a copy.
        if name in params and params[name] is value and is_artifact(value) and value["uri"]:
            uri = await uploads.upload(transport, backend, Path(value["uri"]))
            paths[name] = value | {"uri": uri}
    return paths, uploaded


def code_of(loaded: loading.Loaded) -> dict[str, Any]:
    """The fields of a command that hold a pipeline."""
    codebase = (
        loaded.codebase.codebase if loaded.codebase else loaded.stored and loaded.stored.codebase
    )
    return {
        "source": loaded.source,
        "files": loaded.files,
        "pipelines": loaded.pipelines,
        "codebase": codebase,
        "git": loaded.stored.git if loaded.stored else loaded.git,
    }


def with_given(
    loaded: loading.Loaded, params: Mapping[str, Json], before: RunSubmitted | None = None
) -> tuple[dict[str, Json], list[str]]:
    """Add the values that tracing has made. Also returns the names of those that the code implies.

    In a resume, what the old code implied is replaced, and what the user gave stays.
    """
    was_implied = set(before.local.implied if before and before.local else ())
    chosen = {*params, *(before.params.keys() - was_implied if before else ())}
    implied = sorted(loaded.given.keys() - chosen)
    values = dict.fromkeys(was_implied & loaded.declared)
    values |= flyte_sources.read_params(params, loaded.source)
    for name in (*implied, *loaded.converted):
        is_path = is_artifact(value := loaded.given[name]) and not value["metadata"]
        values[name] = Path(value["uri"]) if is_path else value
    return values, sorted({*implied, *(was_implied & loaded.declared - params.keys())})


def paths_as_text(params: Mapping[str, Json]) -> dict[str, Json]:
    return {n: os.fspath(v) if isinstance(v, os.PathLike) else v for n, v in params.items()}
