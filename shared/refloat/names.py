"""The names that an attempt has everywhere. They are derived, so any service can find it."""

import hashlib
import re
from dataclasses import dataclass

from refloat.events import NodeEvent


@dataclass(frozen=True)
class AttemptNames:
    key: str
    """For claims and message ids."""
    label: str
    """For pods and working folders: a DNS label that a person can recognise."""
    folder: str
    """Its place in the store."""


def attempt_names(event: NodeEvent) -> AttemptNames:
    digest = hashlib.sha256(f"{event.run_uid}/{event.node_id}".encode()).hexdigest()[:14]
    node = f"{_slug(event.node_id)}-{digest}"
    return AttemptNames(
        key=f"{event.run_uid}.{digest}.{event.attempt}",
        label=f"{_slug(event.run_id)}-{node}-{event.attempt}",
        folder=f"{event.run_id}-{event.run_uid}/{node}/{event.attempt}",
    )


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:18].strip("-") or "x"
