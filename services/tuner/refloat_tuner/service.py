"""The tuner on the bus. Each request is answered in a thread, so a slow sampler delays no other."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import structlog

from refloat.config.settings import Settings
from refloat.protocol.internal import ProposalRequest, TrialsProposed
from refloat.service.base import Service
from refloat.service.computing import compute
from refloat_tuner import libraries
from refloat_tuner.propose import answer

log = structlog.get_logger()


def _import_and_answer(request: ProposalRequest) -> TrialsProposed:
    libraries.import_for(request.study.algorithm)
    return answer(request)


class Tuner(Service):
    name = "tuner"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._under_way = 0
        self._warnings_filter = ExitStack()
        self.consume_slow(self.topology.proposals, ProposalRequest, self.on_request)

    async def on_request(self, request: ProposalRequest) -> None:
        with self._ignoring_warnings():
            proposal = await compute(lambda: _import_and_answer(request))
        await self.bus.report(proposal)
        log.info("trials proposed", count=len(proposal.points))

    @contextmanager
    def _ignoring_warnings(self) -> Iterator[None]:
        """Ignore warnings from the start of the first proposal to the end of the last.

        `propose` does so for one, but all threads share the filter. The first to finish would turn
        warnings on for the others, and the last would leave them off for good.
        """
        if not self._under_way:
            self._warnings_filter.enter_context(warnings.catch_warnings(action="ignore"))
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1
            if not self._under_way:
                self._warnings_filter.close()
