"""`refloat why`, which explains why a run failed or is waiting."""

from refloat.config.settings import Settings
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId
from refloat_cli.connect import open_session
from refloat_cli.display import reports
from refloat_cli.display.text import console, print_json
from refloat_cli.follow import explain, note_if_interrupted

_STATES = ("failed", "waiting")


@command()
async def why(settings: Settings, run_id: RunId, as_json: AsJson = False) -> int:
    """Tell why a run failed or waits, and what to do."""
    from refloat.client.reading import EXPLAINED

    async with open_session(settings) as session:
        run = await session.reader.explain(run_id)
        if not session.has_executor(run):  # Its services stopped with the command that ran it.
            run.findings = []
        if as_json:
            if max(run.counts.get(state, 0) for state in _STATES) > EXPLAINED:
                whole = await session.reader.whole(run_id)  # A program must get every such node.
                run.nodes = [node for node in whole.nodes if node.state in _STATES]
            print_json(run)
            return 0
        out = console()
        out.print(reports.headline(run))
        explain(run, run_id, out)
        for finding in run.findings:
            out.print(*reports.stall(finding.message, finding.fix, ok=finding.ok), sep="\n")
        note_if_interrupted(session, run)
    return 0
