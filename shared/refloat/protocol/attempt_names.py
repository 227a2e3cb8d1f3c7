"""The names of an attempt in claims, in Kubernetes and in the store.

They are derived from the run, the node and the attempt's number. Any service can therefore find an
attempt without being told where it is, and a repeated message cannot create a second pod.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import lru_cache

from refloat.common.model import Json
from refloat.plan.model import Plan
from refloat.protocol.events import Event, NodeEvent
from refloat.protocol.projects import SHARED


@dataclass(frozen=True)
class AttemptNames:
    key: str
    """For claims and message ids."""
    label: str
    """For pods and working folders: a DNS label that a person can recognise."""
    suffix: str
    """The ending of a Kubernetes resource's name. It is the same for every attempt of a node.

    It is short, because operators build longer names from a resource's name.
    """
    folder: str
    """The attempt's folder in the store."""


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
    """The name of a run's folder. The uid keeps it apart from a deleted run with the same id."""
    return f"{event.run_id}-{event.run_uid}"


def slug(text: str, length: int = 18) -> str:
    """Shorten `text` to something that can be part of a DNS label, and is never empty."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:length].strip("-") or "x"


def content_digests_in(text: str) -> list[str]:
    """Find the URIs of the content store in `text`, and return their digests."""
    return re.findall(rf"/{SHARED}/content/([0-9a-f]{{64}})\b", text)


def given_content(plan: Plan, params: dict[str, Json]) -> list[str]:
    """The digests of the content that a run's parameters and its `previous` runs name."""
    return content_digests_in(json.dumps([params, [each.found for each in plan.previous.values()]]))
