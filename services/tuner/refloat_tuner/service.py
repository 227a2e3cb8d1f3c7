"""The tuner on the bus. Samplers run in a thread, so a slow one does not block the connection."""

import asyncio

import structlog

from refloat.config.settings import Settings
from refloat.protocol.internal import ProposalRequest
from refloat.service.base import Service
from refloat_tuner.propose import answer

log = structlog.get_logger()


class Tuner(Service):
    name = "tuner"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # `propose` changes the warnings filter, which all threads share.
        self._one_at_a_time = asyncio.Lock()
        self.consume(self.topology.proposals, self.on_request)

    async def on_request(self, request: ProposalRequest) -> None:
        async with self._one_at_a_time:
            proposal = await asyncio.to_thread(answer, request)
        await self.bus.report(proposal, f"{request.run_uid}.{request.seq}.proposal")
        log.info("trials proposed", count=len(proposal.points))
