"""Reads what a worker's agent says of an attempt: its log, and how it has ended."""

import copy
import math
from contextlib import suppress
from typing import Final

from refloat.common.model import Json
from refloat.protocol.events import Facts
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.kubernetes.client.api import Api, ApiError
from refloat_executor.backends.kubernetes.client.exec import CommandFailed, exec_script
from refloat_executor.backends.kubernetes.client.log_text import LogWriter
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN, MAIN, ROOT
from refloat_executor.backends.kubernetes.pods.status import container_statuses, read_pod
from refloat_executor.backends.kubernetes.workers.worker import Worker
from refloat_executor.storage.capped_log import SOURCE_GAP_NOTE

_SOURCE: Final = "worker"
_KEPT: Final = f"{ROOT}/scratch/log"
"""Each file in there is named after its offset in the log."""


class AttemptLog:
    """The agent keeps the log from its start, so an executor that adopts it reads it all again."""

    def __init__(self, attempt: AttemptContext, worker: Worker) -> None:
        self.offset, self._is_complete = 0, False
        self._writer = LogWriter(attempt.resumable_log.write, worker.recorder)
        self._meter = attempt.meter if attempt.meter and not attempt.meter.collector.path else None

    def add(self, offset: int, data: bytes) -> None:
        if offset > self.offset:
            self.mark_gap()
            self.offset = offset
        if data := data[self.offset - offset :]:
            self.offset += len(data)
            self._writer.write(data)
            if self._meter:
                self._meter.feed(_SOURCE, data)

    def end(self) -> None:
        self._is_complete = True
        self._writer.end(complete=True)

    def mark_gap(self) -> None:
        if self._is_complete:  # Its worker may be asked again while that is removed.
            return
        self._writer.end(complete=False, note=SOURCE_GAP_NOTE)
        if self._meter:
            self._meter.note_gap(_SOURCE)

    async def recover(self, api: Api, worker: Worker) -> None:
        """Read the rest through the helper, as the agent is dead."""
        if self._is_complete:
            return
        await worker.recorder.refresh()
        with suppress(ApiError, CommandFailed):
            await exec_script(
                api, worker.path, DRAIN, f"ls {_KEPT}", None, (listing := bytearray()).extend
            )
            starts = sorted(map(int, filter(bytearray.isdigit, listing.split())))
            for start, end in zip(starts, [*starts[1:], math.inf], strict=False):
                if end > self.offset:
                    offset, data = max(start, self.offset), bytearray()
                    script = f"tail -c +{offset - start + 1} {_KEPT}/{start}"
                    await exec_script(api, worker.path, DRAIN, script, None, data.extend)
                    self.add(offset, bytes(data))
            self.end()
            return
        self.mark_gap()


def failure_of(ending: Json, worker: Worker) -> Facts | None:
    """It is read from the status that a pod of its own would have, so the verdict is the same."""
    if not (ending["code"] or ending["out_of_memory"]):
        return None
    reason = (
        "StartError" if ending["refusal"] else "OOMKilled" if ending["out_of_memory"] else "Error"
    )
    pod = copy.deepcopy(worker.latest)
    state = container_statuses(pod)[MAIN]["state"]
    began = state.pop("running", None) or state["terminated"]
    state["terminated"] = {
        "startedAt": None if ending["refusal"] else began.get("startedAt"),
        "exitCode": ending["code"],
        "reason": reason,
        "message": ending["refusal"] or ending["declared"],
    }
    return read_pod(pod, gone=worker.is_gone, withheld=worker.recorder.withheld).failure
