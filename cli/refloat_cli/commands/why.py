"""`refloat why`, which explains why a run failed or is waiting."""

from collections import Counter

from refloat.config.settings import Settings
from refloat.display import reports
from refloat.display.outcomes import explain
from refloat.display.text import console, print_json
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId
from refloat_cli.connect import open_session
from refloat_cli.follow import note_if_interrupted, note_interrupted_holders

_STATES = ("failed", "waiting")
_FROM_WHOLE = ("state", "epoch", "seq", "finished_at", "cause", "problems")
"""The run may have moved on between two reads, and the answer must show one moment."""


@command()
async def why(settings: Settings, run_id: RunId, as_json: AsJson = False) -> int:
    """Tell why a run failed or waits, and what to do."""
    async with open_session(settings) as session:
        run = await session.reader.explain(run_id)
        if not session.has_executor(run):  # Its services stopped with the command that ran it.
            run.findings = []
        if as_json:
            if len(run.nodes) < sum(run.counts.get(state, 0) for state in _STATES):
                whole = await session.reader.whole(run_id)  # A program must get every such node.
                run = run.model_copy(update={name: getattr(whole, name) for name in _FROM_WHOLE})
                run.nodes = [node for node in whole.nodes if node.state in _STATES]
                run.counts = Counter(node.state for node in whole.nodes)
            print_json(run)
            return 0
        out = console()
        out.print(reports.headline(run))
        explain(run, run_id, out)
        for finding in run.findings:
            out.print(*reports.stall(finding.message, finding.fix, ok=finding.ok), sep="\n")
        await note_interrupted_holders(session, run_id, out)
        note_if_interrupted(session, run)
    return 0
