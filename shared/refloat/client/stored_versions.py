"""Fetches the stored versions that stand where files do: for a whole pipeline, or in a task."""

import re
from dataclasses import replace
from typing import TypeVar

from refloat.client.loading import Loaded
from refloat.client.transport import Transport
from refloat.common.errors import Refused
from refloat.protocol.bundles import stored_path
from refloat.protocol.events import VERSION_PATTERN

T = TypeVar("T")


async def fetch(transport: Transport, loaded: Loaded) -> Loaded:
    """Return `loaded` with all that it takes from the catalog. Raises Refused."""
    if loaded.version and not loaded.stored:
        stored = await transport.stored_submission(loaded.version)
        content = {name: getattr(stored, name) for name in ("source", "files", "pipelines")}
        return replace(loaded, **content, version=stored.pipeline, stored=stored)
    for reference in sorted(loaded.named_versions):
        called = await transport.stored_submission(reference)
        if called.codebase or called.params:
            what = "has Python steps" if called.codebase else "was deployed with parameters"
            fix = f"Name its file, or start it with a trigger: {{run: {loaded.name}}}."
            raise Refused("invalid", f"{called.pipeline} {what}, so no task can call it. {fix}")
        loaded.pipelines[stored_path(reference)] = called.source
        _add(loaded.pipelines, called.pipelines, reference)
        _add(loaded.files, called.files, reference)
    loaded.named_versions = set()
    return loaded


def _add(into: dict[str, T], entries: dict[str, T], reference: str) -> None:
    """Each version's files lie in a folder of its name, even if another version calls it."""
    for name, content in entries.items():
        inner = name.partition("/")[0]
        path = name if re.fullmatch(VERSION_PATTERN, inner) else f"{reference}/{name}"
        if into.setdefault(path, content) != content or (path == name and inner == reference):
            fix = f"Name a version by its number, or deploy {reference.partition('@')[0]} again."
            raise Refused(
                "invalid", f"{reference} calls another {inner} than this pipeline does. {fix}"
            )
