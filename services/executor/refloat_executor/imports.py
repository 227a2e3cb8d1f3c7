"""Brings artifacts from other buckets into the store, from where either route can deliver them."""

import asyncio
import shutil
from pathlib import Path
from typing import Final

from refloat.bundles import inner_path
from refloat.identity import digest
from refloat.model import Json
from refloat.plan import Task
from refloat_executor.attempt import Attempt
from refloat_executor.render import map_artifacts

_PROTOCOLS: Final = {"s3": "s3", "minio": "s3", "gs": "gs"}


async def import_artifacts(attempt: Attempt) -> None:
    """What cannot be fetched keeps its URI, since the task may have its own way to it."""
    task, inputs = attempt.request.body, attempt.request.inputs
    wanted = (
        {name: inputs[name] for name in task.imports if name in inputs}
        if isinstance(task, Task)
        else {}
    )
    found: list[Json] = []
    map_artifacts(wanted, found.append)
    for artifact in found:
        uri = str(artifact["uri"])
        if attempt.workplace.store.key_of(uri) is not None:
            continue
        if uri.startswith("file:///"):  # To the SDK, only a bare path is a local one.
            artifact["uri"] = uri.removeprefix("file://")
        elif uri.partition("://")[0] in _PROTOCOLS:
            try:
                artifact["uri"] = await asyncio.to_thread(_import, attempt, uri)
            except Exception as error:  # Each fsspec store has errors of its own.
                attempt.remarks.append(f"{uri} could not be fetched: {error!r}")


def _import(attempt: Attempt, uri: str) -> str:
    import fsspec

    store, (scheme, _, rest) = attempt.workplace.store, uri.rstrip("/").partition("://")
    node, name = attempt.names.folder.rpartition("/")[0], Path(rest).name.strip(".") or "data"
    key = f"{node}/imports/{digest(uri)}"
    if "whole" not in store.names(key):
        files, draft = fsspec.filesystem(_PROTOCOLS[scheme]), attempt.folder / "importing"
        shutil.rmtree(draft, ignore_errors=True)
        if not (paths := files.find(rest)):
            raise FileNotFoundError(uri)
        for path in paths:
            inner = inner_path(path.removeprefix(rest).lstrip("/"))
            if inner is not None and not path.endswith("/"):
                (draft / inner).parent.mkdir(parents=True, exist_ok=True)
                files.get_file(path, str(draft / inner))
        store.take(draft, f"{key}/data/{name}")
        store.write(f"{key}/whole", b"")
    return f"{store.url}/{key}/data/{name}"
