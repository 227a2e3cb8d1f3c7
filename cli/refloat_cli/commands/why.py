"""`refloat why`, which explains why a run failed or is waiting."""

from refloat.config.settings import Settings
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId
from refloat_cli.connect import open_session
from refloat_cli.display import reports
from refloat_cli.display.text import console, print_json
from refloat_cli.follow import explain, note_if_interrupted


@command()
async def why(settings: Settings, run_id: RunId, as_json: AsJson = False) -> int:
    """Tell why a run failed or waits, and what to do."""
    async with open_session(settings) as session:
        run = await session.client.get(run_id)
        if as_json:
            nodes = [node for node in run.nodes if node.state in ("failed", "waiting")]
            print_json(
                {**run.model_dump(include={"run_id", "state", "cause", "problems"}), "nodes": nodes}
            )
            return 0
        console().print(reports.headline(run))
        explain(run, run_id, console())
        note_if_interrupted(session, run)
    return 0
