"""`refloat cancel`, which stops a run."""

from refloat.config.settings import Settings
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId
from refloat_cli.connect import open_session
from refloat_cli.display import reports
from refloat_cli.display.text import console, print_json


@command()
async def cancel(settings: Settings, run_id: RunId, as_json: AsJson = False) -> int:
    """Stop a run, and wait until its attempts have ended."""
    async with open_session(settings) as session:
        await session.accept_commands()
        await session.client.cancel(run_id)
        # By now nothing of the run can start, so driving it only ends what was left running.
        current = await session.client.get(run_id)
        if not current.finished:
            await session.run_attempts(run_id, current.backend)
        ended = await session.client.wait(run_id)
    print_json(ended) if as_json else console().print(reports.headline(ended))
    return 0
