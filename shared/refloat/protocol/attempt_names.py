"""The names that an attempt has everywhere. They are derived, so any service can find it."""

import hashlib
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Final

from refloat.protocol.events import Event, NodeEvent

PROJECT: Final = "default"
"""The first word of keys and store prefixes, which leaves room for further projects."""


@dataclass(frozen=True)
class AttemptNames:
    key: str
    """For claims and message ids."""
    label: str
    """For pods and working folders: a DNS label that a person can recognise."""
    suffix: str
    """For resources, whose operators build longer names on theirs."""
    folder: str
    """Its place in the store."""


def attempt_names(event: NodeEvent) -> AttemptNames:
    return _names(event.run_id, event.run_uid, event.node_id, event.attempt, run_folder(event))


@lru_cache(256)
def _names(run_id: str, run_uid: str, node_id: str, attempt: int, folder: str) -> AttemptNames:
    digest = hashlib.sha256(f"{run_uid}/{node_id}".encode()).hexdigest()[:14]
    node = f"{slug(node_id)}-{digest}"
    return AttemptNames(
        key=f"{run_uid}.{digest}.{attempt}",
        label=f"{slug(run_id)}-{node}-{attempt}",
        suffix=digest[:10],
        folder=f"{folder}/{node}/{attempt}",
    )


def run_folder(event: Event) -> str:
    return f"{event.run_id}-{event.run_uid}"


def slug(text: str, length: int = 18) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:length].strip("-") or "x"


def content_named(text: str) -> list[str]:
    """The digests of the stored content whose URIs stand in `text`."""
    return re.findall(rf"/{PROJECT}/content/([0-9a-f]{{64}})\b", text)
