"""Reads the Secrets and ConfigMaps that pods use, and makes digests of their values."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Final

from refloat.common.model import Json
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path
from refloat_executor.backends.kubernetes.dependencies.references import ConfigKind, Reference

ABSENT: Final = "absent"
"""The digest of an object, or of a key, that does not exist."""
PLURALS: Final[dict[ConfigKind, str]] = {"secret": "secrets", "config map": "configmaps"}


@dataclass(frozen=True)
class ConfigObject:
    """A Secret or a ConfigMap as it was at one moment."""

    found: Json = None
    """The object, or None if it does not exist or could not be read."""
    refused: bool = False
    """Whether the API server refused to let the executor read it."""

    def values(self, reference: Reference) -> dict[str, bytes]:
        """The decoded entries that the reference uses."""
        found = self.found or {}
        encoded = found.get("data" if reference.kind == "secret" else "binaryData") or {}
        values = {key: base64.b64decode(value or "") for key, value in encoded.items()}
        if reference.kind == "config map":
            values |= {key: text.encode() for key, text in (found.get("data") or {}).items()}
        return {key: value for key, value in values.items() if reference.key in (None, key)}

    def digest(self, reference: Reference, keyed_hash: Callable[[bytes], str]) -> str | None:
        """A digest of the entries that the reference uses, or None if they could not be read."""
        if self.refused:
            return None
        values = self.values(reference)
        if self.found is None or (reference.key is not None and not values):
            return ABSENT
        return keyed_hash(repr(sorted(values.items())).encode())

    def changed_after(self, moment: datetime) -> bool:
        """Whether the object's data may have been written after `moment`.

        The API server notes the time of each writer's last change in `managedFields`. A writer that
        set only metadata does not count.
        """
        if self.found is None:
            return False
        metadata = self.found["metadata"]
        writes = [
            entry["time"]
            for entry in metadata.get("managedFields") or ()
            if "time" in entry and set(entry.get("fieldsV1") or ()) != {"f:metadata"}
        ]
        return datetime.fromisoformat(max([metadata["creationTimestamp"], *writes])) > moment


async def read_config_object(
    cluster: Cluster, namespace: str, kind: ConfigKind, name: str
) -> ConfigObject:
    """Read the object. Raises ApiError only for a temporary failure."""
    try:
        return ConfigObject(
            await cluster.get(join_path("/api/v1/namespaces", namespace, PLURALS[kind], name))
        )
    except ApiError as error:
        if error.is_temporary:
            raise
        return ConfigObject(refused=True)
