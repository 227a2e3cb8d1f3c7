"""`refloat watch`, which follows a run, without running its attempts."""

from refloat.config.settings import Settings
from refloat.display.text import console
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId
from refloat_cli.connect import open_session
from refloat_cli.follow import follow, report_outcome


@command()
async def watch(settings: Settings, run_id: RunId, as_json: AsJson = False) -> int:
    """Follow a run to its end."""
    async with open_session(settings) as session:
        epoch = (await session.client.summary(run_id)).epoch
        ended = await follow(session, run_id, console(stderr=as_json), lambda e: e.epoch >= epoch)
        return report_outcome(ended, run_id, as_json)
