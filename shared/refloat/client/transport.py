"""`Transport`, the one interface through which clients and commands reach an installation.

`bus_transport.py` implements it on the bus, for services and trusted programs. `http_transport.py`
implements it through the gateway, whose routes call the former. A transport acts in one project.
"""

from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Protocol, Self

from refloat.client.installation import Diagnosis, Pool
from refloat.client.reading import Reader
from refloat.common.model import Json
from refloat.plan.model import BackendName
from refloat.protocol.access import ApiToken, CreatedToken, NewToken
from refloat.protocol.audit_trail import AuditPage, AuditQuery
from refloat.protocol.events import Command, CommandAccepted, RunSubmitted
from refloat.protocol.internal import Compilation, Declared, FileRequest, Upload
from refloat.protocol.pipelines import PipelineRequest, StoredPipeline
from refloat.runs.comparisons import Comparison
from refloat.runs.models import RunSummary


class Transport(Protocol):
    """Each method raises Refused, or Unreachable if the installation does not answer."""

    @property
    def reader(self) -> Reader:
        """It lists this project's runs. By its id it finds any run that the caller may see."""

    def within(self, project: str) -> Self:
        """The same connection, for another project."""

    async def close(self) -> None: ...

    async def send(self, command: Command) -> CommandAccepted:
        """Have the scheduler apply a command. Raises Unanswered if it may have, or may still."""

    async def declared(self, submission: RunSubmitted) -> dict[str, Declared]:
        """The parameters that a pipeline declares, or none if no compiler is running."""

    def read_file(
        self, run: RunSummary, request: FileRequest, executor: str | None
    ) -> AsyncGenerator[bytes, None]:
        """Ask `executor` if it is given and running, and otherwise any of the run's back end."""

    async def compare(self, run_ids: Sequence[str]) -> Comparison:
        """It asks an executor for those files of a codebase that differ."""

    async def choose_executor(self, backend: BackendName | None) -> str:
        """The id of an executor that can take all the requests of an upload."""

    async def upload(self, executor: str, request: Upload, timeout: float) -> str:
        """Returns the content's URI after the last request, and "" before that."""

    async def pipelines(self) -> list[StoredPipeline]: ...

    async def pipeline(self, name: str) -> StoredPipeline: ...

    async def stored_submission(self, reference: str) -> RunSubmitted:
        """What a version such as `name@3` runs."""

    async def stored_source(self, name: str) -> str | None:
        """Answer the compiler's question about a stored pipeline."""

    async def change(self, verb: str, request: PipelineRequest) -> StoredPipeline:
        """Have the triggers service carry out a request, such as `deploy` or `pause`."""

    async def publish(
        self, name: str, data: Json, event_id: str | None, run_id: str | None
    ) -> None:
        """Publish an event. `run_id` is that of the run whose task does so."""

    async def look_up(self, question: tuple[str, ...]) -> Json:
        """Have an executor answer one of the compiler's questions about the cluster."""

    async def dry_run(self, compilation: Compilation) -> Compilation:
        """Have an executor add what the cluster would refuse."""

    async def diagnose(self, has_executor: Callable[[RunSummary], bool] = ...) -> Diagnosis: ...

    async def absences(self, roles: Iterable[str]) -> list[str]:
        """A message for each of these services that is not running."""

    async def pools(self) -> list[Pool]:
        """The pools that some node holds or waits for, by name."""

    async def audit_trail(self, query: AuditQuery) -> AuditPage: ...

    async def create_token(self, new: NewToken) -> CreatedToken: ...

    async def tokens(self) -> list[ApiToken]: ...

    async def revoke_token(self, name: str) -> None: ...

    async def sign_out(self, name: str) -> None:
        """End all of a person's sessions, and stop their triggers until they sign in again."""
