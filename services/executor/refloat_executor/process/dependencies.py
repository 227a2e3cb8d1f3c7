"""What stands in for a process's image: the programs, packages and variables that it names."""

from collections.abc import Mapping

from refloat.events import Dependency
from refloat_executor.attempt import Attempt, Workplace
from refloat_executor.render import Launch


class Dependencies:
    def __init__(self, workplace: Workplace, inherited: Mapping[str, str]) -> None:
        self._workplace, self._inherited = workplace, inherited

    async def record(self, attempt: Attempt, launch: Launch) -> None:
        """Note on the attempt what it depends on."""

    async def digest_of(self, dependency: Dependency, occasion: str) -> str | None:
        return None
