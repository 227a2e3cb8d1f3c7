"""Formats stored pipelines, their triggers and their firings for people."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Final

from rich.table import Table
from rich.text import Text

from refloat.common.values import shown
from refloat.display.text import new_table, one_line, plain, state
from refloat.protocol.pipelines import Firing, StoredPipeline

_STYLES: Final = {"failed": "red", "skipped": "yellow"}


def pipeline_table(pipelines: Sequence[StoredPipeline]) -> Table:
    table = new_table("PIPELINE", "NEXT", "LAST FIRING", "")
    for each in pipelines:
        times = [
            time for trigger in each.triggers if not trigger.backfill for time in trigger.next_times
        ]
        upcoming = plain("paused", "yellow") if each.paused else _local(min(times)) if times else ""
        last = _outcome(each.firings[0]) if each.firings else ""
        triggers = one_line("; ".join(trigger.description for trigger in each.triggers), 100)
        table.add_row(f"{each.name}@{each.version}", upcoming, last, plain(triggers))
    return table


def triggers(pipeline: StoredPipeline) -> Iterator[Text]:
    if pipeline.paused:
        yield plain(
            f"It is paused. `refloat unpause {pipeline.name}` starts its triggers.", "yellow"
        )
    for trigger in pipeline.triggers:
        yield plain(f"  {trigger.description}")
        if trigger.queued:
            yield plain(f"    queued: {trigger.queued}", "dim")
        for time in trigger.next_times:
            yield plain(f"    next: {time:%a} {time.isoformat(' ', 'seconds')}", "dim")


def version_table(pipeline: StoredPipeline) -> Table:
    table = new_table("VERSION", "DEPLOYED", "BY", "")
    for each in pipeline.versions:
        params = one_line(
            ", ".join(f"{name}={shown(value)}" for name, value in each.params.items()), 100
        )
        table.add_row(
            str(each.number), _local(each.deployed_at), plain(one_line(each.by, 40)), plain(params)
        )
    return table


def firing_table(firings: Sequence[Firing]) -> Table:
    table = new_table("TIME", "TRIGGER", "OUTCOME", "")
    for each in firings:
        trigger = one_line(f"{'backfill' if each.backfill else each.kind} {each.source}", 80)
        table.add_row(
            _local(each.time),
            plain(trigger),
            _outcome(each),
            plain(each.reason or each.run_id or ""),
        )
    return table


def _outcome(firing: Firing) -> Text:
    if firing.run_state:
        return plain("run: ") + state(firing.run_state)
    return plain(firing.state, _STYLES.get(firing.state, ""))


def _local(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S %Z}"
