"""A command's connection to Refloat, through which it says which services it needs.

With a URL the services run elsewhere, so most methods of `Session` do nothing. In embedded
mode, `EmbeddedSession` overrides them to start the services in this process. The commands are
written once, for both.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from refloat.common.errors import Unreachable
from refloat.config.settings import Settings
from refloat.display.text import console, plain
from refloat.plan.model import BackendName
from refloat.runs.models import RunSummary

if TYPE_CHECKING:
    from refloat.client.asynchronous import Client
    from refloat.client.reading import Reader
    from refloat.client.transport import Transport


class Session:
    """A session with a deployment. The docstrings also say what embedded mode does."""

    def __init__(self, client: "Client", settings: Settings) -> None:
        self.client, self.settings = client, settings

    @property
    def transport(self) -> "Transport":
        from refloat.client.asynchronous import transport_of

        return transport_of(self.client)

    @property
    def reader(self) -> "Reader":
        return self.transport.reader

    async def missing_services(self, roles: Iterable[str]) -> list[str]:
        """A message for each of these services that is not running. Raises Unreachable."""
        return await self.transport.absences(roles)

    async def wait_for_cleanup(self, run_id: str, backend: BackendName) -> None:
        """In embedded mode, wait until an executor has removed a deleted run's files."""

    async def ensure_control_services(self) -> None:
        """Call this before sending a command. It starts no task.

        In embedded mode it starts the scheduler, the compiler, the retry service and the tuner.
        With a deployment it can only warn that no scheduler is running.
        """
        with suppress(Unreachable):  # The command itself says more about that.
            for message in await self.missing_services(["scheduler"]):
                console(stderr=True).print(plain(f"Waiting: {message}", "yellow"))

    async def ensure_catalog_services(self, backend: BackendName | None = None) -> None:
        """In embedded mode, start what a change to a stored pipeline needs. No trigger fires.

        With a `backend`, that includes a compiler and an executor for its files.
        """

    async def ensure_executor(self, backend: BackendName) -> None:
        """In embedded mode, start an executor that serves logs and artifacts, but runs no task."""

    async def ensure_codebase(self, run_id: str, epoch: int | None = None) -> None:
        """Call this before reading a run's files, of which an executor may keep some."""
        submission = await self.reader.submission(run_id, epoch)
        if submission.codebase and submission.codebase.parts:
            await self.ensure_executor(submission.backend or "process")

    async def prepare_to_run(self, run_id: str, backend: BackendName) -> None:
        """In embedded mode, open the back end and try to lock the run, but start no attempt yet.

        Locking a new run before it is submitted keeps `refloat up` from taking its attempts.
        """

    async def run_attempts(self, run_id: str, backend: BackendName) -> None:
        """In embedded mode, start running a run's attempts, once no other command has its lock."""

    async def prepare_to_submit(self, run_id: str, backend: BackendName) -> None:
        """In embedded mode, have an executor running that checks a new run and stores its data.

        That is the executor of `refloat up`, or else this command's own, which starts no task.
        """

    def backend_for_new_run(self, *, will_run_it: bool) -> BackendName | None:
        """The back end to submit a run with. None leaves the choice to the scheduler."""
        return self.settings.chosen_backend

    def has_lasting_executor(self, backend: BackendName) -> bool:
        """Whether a back end's runs go on after this command ends. A deployment's do."""
        return True

    def has_executor(self, run: RunSummary) -> bool:
        return self.is_running(run.run_id, run.backend)

    def is_running(self, run_id: str, backend: BackendName) -> bool:
        """Whether any executor would take this run's attempts. A deployment's would."""
        return True
