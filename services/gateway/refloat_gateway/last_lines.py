"""What failed tasks printed last. An exit code alone does not tell one cause from another."""

from contextlib import suppress
from typing import Final

from refloat.client.reading import Reader
from refloat.common.errors import Refused
from refloat.runs.listing import Row
from refloat.runs.models import ListedRun

_RUNS: Final = 100
_CHARS: Final = 300
_REMEMBERED: Final = 10_000


class LastLines:
    def __init__(self) -> None:
        self._known: dict[tuple[str, int], str] = {}
        """By the run's uid and epoch. The front page asks every few seconds."""

    async def of(self, reader: Reader, failed: list[Row]) -> dict[str, str]:
        """By the run's id, for the first of these runs."""
        if len(self._known) > _REMEMBERED:
            self._known.clear()
        lines = {}
        for run in (row.run for row in failed[:_RUNS]):
            if (line := self._known.get(key := (run.run_uid, run.epoch))) is None:
                line = self._known[key] = await _read(reader, run)
            lines[run.run_id] = line
        return lines


async def _read(reader: Reader, run: ListedRun) -> str:
    if not (run.cause and run.cause.node_id and run.cause.rule == "exit-code"):
        return ""
    with suppress(Refused):  # It has been deleted meanwhile.
        attempts = (await reader.node(run.run_id, run.cause.node_id)).attempts
        if attempts and (facts := attempts[-1].facts):
            return facts.log_tail.rstrip().rpartition("\n")[2][-_CHARS:]
    return ""
