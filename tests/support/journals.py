"""Journals that the scheduler's core makes with no services, for tests of reading them."""

import json

from pydantic_core import to_json

from refloat.bus.journal import Journal
from refloat.bus.scan import scan
from refloat.protocol import internal
from refloat.runs.projection import RunProjection
from refloat_compiler.compile import compile_source
from tests.support.simulation import Simulation


class Compiled(Simulation):
    """A simulated run of a pipeline, each of whose tasks gives the outputs `written`."""

    def __init__(self, pipeline, fate=lambda *_: "ok", written=None):
        super().__init__(None, fate)
        self.source, self.written, self.commits = json.dumps(pipeline), written or {}, []
        self.in_flight[0].source = self.source

    def compile(self, request):
        compiled = compile_source(self.source, params={}, backend="process")
        assert not compiled.problems
        return internal.Compilation(run_id="r", run_uid="u", plan=compiled.plan)

    def outputs(self, request):
        return self.written

    def deliver(self, message, crash_after=None):
        before = len(self.journal)
        super().deliver(message, crash_after)
        self.commits += filter(None, [self.journal[before:]])


def loop(size, **task):
    return {"tasks": {"each": {"for_each": f"${{{{ range({size}) }}}}", "command": ["x"], **task}}}


def replayed(events):
    """The run as a replay of all its events shows it."""
    projection = RunProjection("r")
    for event in events:
        projection.apply(internal.parse(json.loads(to_json(event))))
    return projection.sorted_run()


async def store(bus, commits):
    """Appends commits to the journal of the run `r`."""
    journal = Journal(bus, "r")
    journal.position = await journal.end()
    for commit in commits:
        await journal.append([await bus.encode(event) for event in commit])


async def endings_on(bus):
    """Returns all that the feed of endings has."""
    return [json.loads(each.data) async for each in scan(bus, bus.topology.ended_stream, 1, 500)]
