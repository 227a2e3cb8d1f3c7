"""Fires the triggers that wait for a run's end or for an event.

A message is acked only when every such trigger has decided on it or queued it, so none is lost.
"""

import asyncio
import re
from contextlib import suppress
from typing import Final

from nats.aio.msg import Msg

from refloat.bus.catalog_copy import CatalogCopy
from refloat.bus.connection import Bus, Malformed, read_json
from refloat.bus.publisher import SequenceConflict
from refloat.bus.run_index import RunIndex
from refloat.client.reading import Reader
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import Json, utc_now
from refloat.common.teams import DEFAULT_PROJECT
from refloat.protocol.catalog import ArmedTrigger, Entry, Occasion
from refloat.protocol.endings import RunEnded
from refloat.protocol.events import RUN_ID_PATTERN
from refloat.protocol.pipelines import RUN_HEADER
from refloat.protocol.projects import PROJECT_HEADER
from refloat.runs.models import RunSummary
from refloat.service.delivery import RedeliverLater
from refloat_triggers.decisions import is_late
from refloat_triggers.firing import Firer

_AGAIN_AFTER: Final = 2
_OF_RUN: Final = {"run_id", "name", "state", "labels", "cause"}


class MessageTriggers:
    def __init__(self, bus: Bus, reader: Reader, known: CatalogCopy, firer: Firer) -> None:
        self._bus, self._reader, self._known, self._firer = bus, reader, known, firer

    async def on_ending(self, message: Msg) -> None:
        ending = RunEnded.model_validate_json(message.data)
        await self._known.refresh()
        found = self._known.waiting_for(ending.project, "run", ending.pipeline_name)
        if found := [each for each in found if ending.state in each[1].trigger.states]:
            run = ending.model_dump(mode="json", include=_OF_RUN)
            run |= {"pipeline": ending.stored_version, "outputs": await self._outputs_of(ending)}
            key, time = f"{ending.run_uid}.{ending.epoch}", ending.finished_at
            occasion = Occasion(key=key, time=time, source=ending.run_id, chain=_chain(ending))
            occasion.values = {"run": run}
            await self._fire(found, occasion)

    async def on_event(self, message: Msg) -> None:
        name = message.subject.removeprefix(self._bus.topology.event(""))
        await self._known.refresh()
        time, headers = message.metadata.timestamp, message.headers or {}
        project = headers.get(PROJECT_HEADER, DEFAULT_PROJECT)
        if not (found := self._known.waiting_for(project, "event", name)):
            return
        # A publisher's own id makes its repeats count once, beyond the stream's two minutes too.
        key = headers.get("Nats-Msg-Id") or f"{message.metadata.sequence.stream} {time.isoformat()}"
        run_id, chain = headers.get(RUN_HEADER, ""), list[str]()
        if re.fullmatch(RUN_ID_PATTERN, run_id) and (run := await RunIndex(self._bus).get(run_id)):
            chain = _chain(run) if run.project == project else []
        occasion = Occasion(key=key, time=time, source=name, chain=chain)
        try:
            occasion.values = {"data": read_json(message.data or b"{}")}
        except Malformed as error:
            occasion.fault = f"the event is {error}"
        await self._fire(found, occasion)

    async def _outputs_of(self, ending: RunEnded) -> dict[str, Json]:
        """The feed leaves out large outputs. If the run is gone, a firing that reads one fails."""
        with suppress(Refused):
            if ending.omitted_outputs:
                try:
                    run = await self._reader.overview(ending.run_id)
                except Unreachable:
                    raise RedeliverLater(_AGAIN_AFTER) from None
                if (run.run_uid, run.epoch) == (ending.run_uid, ending.epoch):
                    return run.outputs
        return ending.outputs

    async def _fire(self, found: list[tuple[Entry, ArmedTrigger]], occasion: Occasion) -> None:
        occasion.is_late = is_late(occasion.time, utc_now())
        firing = (
            self._fire_one(*each, occasion) for each in found if occasion.time > each[1].since
        )
        results = await asyncio.gather(*firing, return_exceptions=True)
        for each in results:
            if isinstance(each, BaseException) and not isinstance(each, Unreachable):
                raise each
        if not all(each is True for each in results):
            raise RedeliverLater(_AGAIN_AFTER)

    async def _fire_one(self, entry: Entry, armed: ArmedTrigger, occasion: Occasion) -> bool:
        while True:
            with suppress(SequenceConflict):
                async with self._firer.open(entry, armed) as trigger:
                    is_taken = await trigger.receive(occasion)
                    if trigger.cursor.queued:  # This makes the clock look at the queue.
                        self._known.changed.add(entry.key)
                    return is_taken


def _chain(run: RunEnded | RunSummary) -> list[str]:
    return [*(run.trigger.chain if run.trigger else ()), run.pipeline_name]
