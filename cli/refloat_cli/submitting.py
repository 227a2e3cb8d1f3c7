"""What `refloat run` and `refloat submit` share: loading a pipeline and submitting it."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from refloat.client.loading import Loaded
from refloat.common.credentials import credentials_in
from refloat.common.errors import Refused
from refloat.common.model import utc_now
from refloat.config.settings import Settings
from refloat.display.text import console, plain
from refloat.protocol.commands import check_labels, check_run_id, new_run_id
from refloat_cli.arguments import load_file, parse_params
from refloat_cli.connect import open_session
from refloat_cli.session import Session


@asynccontextmanager
async def open_submission(
    settings: Settings,
    file: Path,
    params: list[str] | None,
    run_id: str | None,
    labels: list[str] | None,
    priority: int | None,
    no_cache: bool,
    templates: list[Path] | None,
    *,
    reuse: bool,
    will_run_it: bool,
) -> AsyncIterator[tuple[Session, str, bool]]:
    """Submit a pipeline. Yields the open session, the run's id, and whether the run is new.

    `will_run_it` says whether this command goes on to run the attempts, as `refloat run` does.
    """
    from refloat.client import stored_versions  # It imports NATS, which `--help` can do without.

    check_labels(named := parse_params(labels, "--label"))
    values, loaded = parse_params(params), load_file(file, templates)
    run_id = new_run_id(loaded.name, utc_now()) if run_id is None else check_run_id(run_id)
    async with open_session(settings) as session:
        await session.ensure_control_services()
        backend = session.backend_for_new_run(will_run_it=will_run_it)
        loaded = await stored_versions.fetch(session.transport, loaded)
        if loaded.stored and not settings.chosen_backend:
            backend = loaded.stored.backend
        is_new = not await _exists(session, run_id)
        if is_new and will_run_it:
            await session.prepare_to_run(run_id, backend or settings.backend)
        elif is_new:
            await session.prepare_to_submit(run_id, backend or settings.backend)
        else:  # The codebase is uploaded before the scheduler compares the two submissions.
            await session.ensure_executor(backend or settings.backend)
        session.client.leaves_variables = not will_run_it
        if is_new and not will_run_it and settings.is_embedded and backend == "process":
            _note_credentials(loaded)
        await session.client.submit(
            loaded,
            values,
            run_id=run_id,
            backend=backend,
            cache=not no_cache,
            reuse=reuse,
            labels=named,
            priority=priority,
        )
        yield session, run_id, is_new


def _note_credentials(loaded: Loaded) -> None:
    """Warn of each credential variable that the pipeline mentions, since none is saved."""
    files = (each if isinstance(each, str) else str(each.base64) for each in loaded.files.values())
    text = "\n".join([loaded.source, *loaded.pipelines.values(), *files])
    for name in filter(text.__contains__, credentials_in(os.environ)):
        note = f"note: {name} is not stored, so tasks get it from the command that runs them"
        console(stderr=True).print(plain(note, "yellow"))


async def _exists(session: Session, run_id: str) -> bool:
    try:
        await session.client.summary(run_id)
    except Refused:
        return False
    return True
