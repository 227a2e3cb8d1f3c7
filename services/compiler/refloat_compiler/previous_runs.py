"""Finds the earlier runs that a pipeline's `previous` asks for."""

from contextlib import suppress
from datetime import datetime
from typing import Final

from refloat.bus.connection import Bus
from refloat.client.bus_reader import BusReader
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.plan.previous import Previous
from refloat.runs.listing import Row
from refloat.service.delivery import RedeliverLater

_CHECKED: Final = 20


class PreviousRuns:
    def __init__(self, bus: Bus) -> None:
        self._reader = BusReader(bus)

    async def find(self, project: str, name: str, wanted: Previous) -> Json:
        """The `run_id` and the `outputs` of the latest such run of the pipeline, or None."""
        reader = self._reader.within(project, is_confined=True)
        rows = [row for row in await reader.every_row() if row.pipeline_name == name]
        # The index is written just after the journal, and must not lack a run that has just ended.
        for row in [row for row in rows if not row.finished_at][:_CHECKED]:
            with suppress(Refused):
                if (await reader.summary(row.run_id)).finished:
                    raise RedeliverLater(0.2)
        candidates = [(since, row.run_id) for row in rows if (since := _counts_since(row, wanted))]
        for _, run_id in sorted(candidates, reverse=True):
            with suppress(Refused):  # It has been deleted meanwhile.
                return {"run_id": run_id, "outputs": await reader.last_outputs(run_id)}
        return None


def _counts_since(run: Row, wanted: Previous) -> datetime | None:
    """A retry that changes no label does not make an old run the latest to have published."""
    if not wanted.labels.items() <= run.labels.items():
        return None
    if wanted.by_labels_alone:
        # Without that time, whoever submitted the run has given it the labels.
        return run.labelled_at or (run.finished_at if run.state == "succeeded" else None)
    return run.finished_at if run.state == "succeeded" else None
