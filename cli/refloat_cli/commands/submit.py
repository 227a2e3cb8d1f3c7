"""`refloat submit`, which submits a pipeline, and returns once it has compiled."""

from typing import Final

from refloat.config.settings import Settings
from refloat.display.text import console, plain, print_json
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
from refloat_cli.follow import no_executor_message, report_outcome, wait_until_compiled
from refloat_cli.submitting import open_submission

_COMPILE_TIMEOUT: Final = 30


@command()
async def submit(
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
    """Submit a pipeline, and print its run's id once it has compiled."""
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
        will_run_it=False,
    )
    async with submission as (session, run_id, is_new):
        # Without `refloat up`, this command's own executor stores the run's data. The command must
        # then stay until that is done, however long it takes.
        backend = session.backend_for_new_run(will_run_it=False) or settings.backend
        must_stay = is_new and not session.has_lasting_executor(backend)
        timeout = None if must_stay else _COMPILE_TIMEOUT
        submitted = await wait_until_compiled(session, run_id, timeout)
        if submitted.state == "rejected":
            return report_outcome(submitted, str(file), as_json)
        if not submitted.finished:
            if is_new:  # This command may hold the run's lock, but is about to release it.
                will_run = session.has_lasting_executor(submitted.backend)
            else:
                will_run = session.has_executor(submitted)
            if not will_run:
                console(stderr=True).print(plain(f"Submitted, but {no_executor_message(run_id)}"))
    if as_json:
        print_json(submitted)
    else:
        print(run_id)
    return 0
