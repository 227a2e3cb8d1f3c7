"""What a command needs around its client: nothing with a NATS URL, and everything without."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from refloat.config.settings import Settings
from refloat.plan.model import Backend
from refloat.runs.models import RunSummary
from refloat_cli.display.text import console, plain

if TYPE_CHECKING:
    from refloat.bus.connection import Bus
    from refloat.client.asynchronous import Client


class Session:
    """A session with services that run elsewhere, which has nothing to arrange."""

    def __init__(self, client: "Client", settings: Settings) -> None:
        self.client, self.settings = client, settings

    @property
    def bus(self) -> "Bus":
        from refloat.client.asynchronous import bus_of

        return bus_of(self.client)

    async def absent(self, roles: Iterable[str]) -> list[str]:
        """Those of these services that are not running."""
        from refloat.bus.discovery import any_replica

        return [role for role in roles if await any_replica(self.bus, role) is None]

    async def clean_up(self, run_id: str, backend: Backend) -> None:
        """See to it that a deleted run's files are removed."""

    async def accept_commands(self) -> None:
        """Have every service but an executor. They start no task."""
        from refloat.bus.discovery import not_running_message

        for role in await self.absent(["scheduler"]):
            console(stderr=True).print(plain(f"Waiting: {not_running_message(role)}", "yellow"))

    async def serve_files(self, backend: Backend) -> None:
        """Have an executor that serves logs and artifacts, and starts no task."""

    async def reserve(self, run_id: str, backend: Backend) -> None:
        """Get ready to run a run's attempts, before anyone else takes them."""

    async def run_attempts(self, run_id: str, backend: Backend) -> None:
        """Run a run's attempts from now on, or as soon as no other command does."""

    async def attend_submission(self, run_id: str, backend: Backend) -> None:
        """Have an executor that checks the run and stores its data, and starts no task."""

    def backend_for(self, *, runs_it: bool) -> Backend | None:
        """The back end for a new run. None leaves it to the scheduler."""
        return self.settings.chosen_backend

    def is_alone(self, backend: Backend) -> bool:
        """Whether nothing will be running for a back end once this command has ended."""
        return False

    def is_unattended(self, run: RunSummary) -> bool:
        """Whether nothing would run this run's attempts."""
        return False
