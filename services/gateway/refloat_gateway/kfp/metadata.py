"""Stores what KFP knows and Refloat does not: ids, display names, experiments, what is archived.

Only the KFP routes read these records. They have no effect on a run.
"""

import re
from contextlib import suppress
from typing import Final

from nats.js.errors import KeyNotFoundError
from pydantic_core import to_json

from refloat.bus.connection import BUS_ERRORS, read_json
from refloat.bus.publisher import SequenceConflict
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import quote
from refloat_gateway.context import Context

LABELS: Final = {
    "recurring_run_id": "kfp/recurring-run",
    "experiment_id": "kfp/experiment",
    "namespace": "kfp/namespace",
    "pipeline_id": "kfp/pipeline",
    "pipeline_version_id": "kfp/pipeline-version",
}
"""A run that a trigger starts has no record, so these labels hold those of its fields."""


class MetadataStore:
    """A project's JSON records in a key-value bucket, by kind and id, such as `run.<uid>`.

    A run's record is removed when the run is deleted.
    """

    def __init__(self, context: Context) -> None:
        self._bus, self._name = context.bus, context.bus.topology.notes_bucket
        self._start = context.bus.topology.note(context.project, "")

    async def get(self, key: str) -> dict[str, Json]:
        """The record, or an empty one if there is none."""
        with suppress(KeyNotFoundError):
            bucket = await self._bus.bucket(self._name)
            return dict(read_json((await bucket.get(self._start + key)).value or b""))
        return {}

    async def create(self, key: str, record: dict[str, Json]) -> dict[str, Json]:
        """Store a record unless the key has one already, and return the one that is there."""
        with suppress(SequenceConflict):
            await self._bus.put(self._name, self._start + key, to_json(record), 0)
        return await self.get(key)

    async def change(self, key: str, **fields: Json) -> None:
        await self._bus.put(self._name, self._start + key, to_json(await self.get(key) | fields))

    async def remove(self, key: str) -> None:
        await self._bus.js.purge_stream(
            f"KV_{self._name}", subject=f"$KV.{self._name}.{self._start}{key}"
        )

    async def all(self, kind: str) -> dict[str, dict[str, Json]]:
        """Every record of a `kind`, such as `run` or `experiment`, by its key."""
        bucket = await self._bus.bucket(self._name)
        watcher = await bucket.watch(f"{self._start}{kind}.*")
        found = {}
        try:
            # The watcher gives None once it has delivered all the existing keys.
            while entry := await watcher.updates(timeout=10):
                found[entry.key.removeprefix(self._start)] = read_json(entry.value or b"{}")
        finally:
            with suppress(*BUS_ERRORS):
                await watcher.stop()
        return found


async def find_experiment(context: Context, experiment_id: str) -> dict[str, Json]:
    """An experiment's record. Raises Refused if there is none."""
    is_id = re.fullmatch(r"[0-9a-f-]{36}", experiment_id)
    if not is_id or not (record := await MetadataStore(context).get(f"experiment.{experiment_id}")):
        raise Refused("not_found", f"there is no experiment {quote(experiment_id)}")
    return record


def with_reference(record: dict[str, Json]) -> dict[str, Json]:
    """The record of a run or a recurring run, with its pipeline's ids where KFP has them."""
    names = ("pipeline_id", "pipeline_version_id")
    ids = {name: record[name] for name in names if record.get(name)}
    others = {name: value for name, value in record.items() if name not in names}
    return others | {"pipeline_version_reference": ids or None}
