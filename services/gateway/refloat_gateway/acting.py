"""The transport with which the gateway acts for one caller, in one project.

Every command and every change goes through it, whichever route it comes from. So this is where a
request gets its project and the name of its sender, which the caller cannot choose.
"""

from contextlib import suppress
from typing import Final

from refloat.bus.connection import Bus
from refloat.client.bus_reader import BusReader
from refloat.client.bus_transport import BusTransport
from refloat.common.errors import Refused
from refloat.config.identities import Identity
from refloat.config.operator_file import OperatorConfig
from refloat.config.settings import Settings
from refloat.protocol.access import CreatedToken, NewToken
from refloat.protocol.events import (
    ApprovalAnswered,
    Command,
    CommandAccepted,
    RunDeleteRequested,
    RunRetryRequested,
)
from refloat.protocol.pipelines import PipelineRequest, StoredPipeline

_CODE: Final = ("source", "files", "codebase")


class CallersTransport(BusTransport):
    def __init__(
        self, bus: Bus, settings: Settings, reader: BusReader, config: OperatorConfig, who: Identity
    ) -> None:
        super().__init__(bus, settings, reader)
        self._config, self._who = config, who

    async def send(self, command: Command) -> CommandAccepted:
        command.project = self.project
        if isinstance(command, ApprovalAnswered):
            command.principals = None if self._who.is_trusted else sorted(self._who.principals)
        if isinstance(command, RunDeleteRequested):
            await self.check_may_delete(command.run_id)
        if isinstance(command, RunRetryRequested) and command.pipeline:
            # A run that names a stored version must really have that one's code.
            stored = await self.stored_submission(command.pipeline)
            if any(getattr(command, name) != getattr(stored, name) for name in _CODE):
                command.pipeline = None
        return await super().send(command)

    async def change(self, verb: str, request: PipelineRequest) -> StoredPipeline:
        verified = request.model_copy(update={"is_verified": not self._who.is_trusted})
        return await super().change(verb, verified)

    async def create_token(self, new: NewToken) -> CreatedToken:
        if self._who.grant:  # Its child would outlive its expiry, and its revocation.
            raise Refused("forbidden", "an API token cannot create another. Sign in as a person.")
        return await super().create_token(new)

    async def check_may_delete(self, run_id: str) -> None:
        """A runner may delete their own runs. The scheduler answers for a run that is not there."""
        if "admin" in self._who.roles_in(self.project, self._config):
            return
        submitter = None
        with suppress(Refused):
            submitter = (await self.reader.summary(run_id)).submitted_by
        if submitter != self._who.name and await self.reader.project_of(run_id) == self.project:
            raise Refused(
                "forbidden",
                f"deleting somebody else's run needs the role admin in the project {self.project}, "
                f"and {run_id} was not submitted by {self._who.name}.",
            )

    def _sender(self, claimed: str) -> str:
        if claimed not in ("", self._who.name) and not self._who.is_trusted:
            raise Refused(
                "invalid", f"by: you are {self._who.name}, and nobody else. Leave it out."
            )
        return claimed or self._who.name
