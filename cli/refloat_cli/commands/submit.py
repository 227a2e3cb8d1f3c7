"""`refloat submit`, which submits a pipeline, and returns once it has compiled."""

from typing import Final

from refloat.config.settings import Settings
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, File, NewId, NoCache, Params
from refloat_cli.display.text import console, plain, print_json
from refloat_cli.follow import await_compilation, conclude, unattended
from refloat_cli.submitting import open_submission

_COMPILE_TIMEOUT: Final = 30


@command()
async def submit(
    settings: Settings,
    file: File,
    params: Params = None,
    run_id: NewId = None,
    no_cache: NoCache = False,
    as_json: AsJson = False,
) -> int:
    """Submit a pipeline, and print its run's id once it has compiled."""
    submission = open_submission(settings, file, params, run_id, no_cache, runs_it=False)
    async with submission as (session, run_id, is_new):
        # With nobody else to do it, this command must stay until the run's data is stored.
        is_alone = session.is_alone(session.backend_for(runs_it=False) or settings.backend)
        timeout = None if is_new and is_alone else _COMPILE_TIMEOUT
        submitted = await await_compilation(session, run_id, timeout)
        if submitted.state == "rejected":
            return conclude(submitted, str(file), as_json)
        if not submitted.finished and (
            session.is_alone(submitted.backend) if is_new else session.is_unattended(submitted)
        ):
            console(stderr=True).print(plain(f"Submitted, but {unattended(run_id)}"))
    print_json(submitted) if as_json else print(run_id)
    return 0
