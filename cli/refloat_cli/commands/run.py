"""`refloat run`, which submits a pipeline and follows its run to the end."""

from refloat.config.settings import Settings
from refloat_cli.app import command
from refloat_cli.arguments import (
    AsJson,
    File,
    Labels,
    NewId,
    NoCache,
    Params,
    Priority,
    Reuse,
    Templates,
)
from refloat_cli.follow import follow_with_interrupt_hint, report_outcome
from refloat_cli.submitting import open_submission


@command()
async def run(
    settings: Settings,
    file: File,
    params: Params = None,
    run_id: NewId = None,
    labels: Labels = None,
    priority: Priority = None,
    no_cache: NoCache = False,
    reuse: Reuse = False,
    templates: Templates = None,
    as_json: AsJson = False,
) -> int:
    """Submit a pipeline and follow it to its end."""
    submission = open_submission(
        settings,
        file,
        params,
        run_id,
        labels,
        priority,
        no_cache,
        templates,
        reuse=reuse,
        will_run_it=True,
    )
    async with submission as (session, run_id, is_new):
        if is_new:
            await session.run_attempts(run_id, (await session.reader.summary(run_id)).backend)
        ended = await follow_with_interrupt_hint(session, settings, run_id, as_json, after=0)
        return report_outcome(ended, str(file), as_json)
