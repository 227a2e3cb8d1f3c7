"""What a back end must provide."""

from pathlib import Path
from typing import Protocol

from refloat.bus.discovery import Finding
from refloat.common.model import Json
from refloat.protocol.events import Dependency, Leftover
from refloat.protocol.internal import Compilation
from refloat_executor.attempts.context import AttemptContext, ExecutorContext


class Execution(Protocol):
    """One attempt on one back end. `run` and `adopt` may be cancelled at any point."""

    async def run(self) -> dict[str, Json]:
        """Launch it, follow it to its end and give its outputs; or raise Failed or Blocked."""

    async def adopt(self) -> dict[str, Json]:
        """The same for an attempt whose executor is gone. It must launch nothing."""

    async def remove(self) -> None:
        """Return once nothing of the attempt is running, whoever launched it."""

    async def measure(self, *, final: bool) -> None:
        """Give the attempt's meter what is new in its source."""

    async def close(self) -> None:
        """Stop following it."""


class Backend(Protocol):
    default_slots: int
    place: str
    """What sets its results apart from those of another back end of its kind."""
    outlives_executor: bool
    """Whether another executor can adopt what this one leaves running."""

    async def open(self, executor: ExecutorContext) -> None: ...

    async def close(self) -> None: ...

    def execution(self, attempt: AttemptContext) -> Execution: ...

    async def discard(self, folder: Path) -> None:
        """Remove an attempt's folder."""

    async def dry_run(self, compilation: Compilation) -> None:
        """Add what the back end would refuse."""

    async def digest_of(self, dependency: Dependency, occasion: str) -> str | None:
        """The digest that a dependency would have for an attempt that started now.

        It is None if that cannot be known. Calls with the same `occasion`, which is one epoch of a
        run or one retry, may share an answer that is costly to get.
        """

    async def look_up(self, question: list[str]) -> Json: ...

    async def check_up(self) -> list[Finding]: ...

    async def remove(self, leftover: Leftover) -> None: ...
