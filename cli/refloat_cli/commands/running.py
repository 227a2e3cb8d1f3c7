"""The commands that start, follow, resume and stop runs."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Final, TypeAlias

import typer

from refloat.client.loading import Loaded, load
from refloat.common.credentials import credentials_in
from refloat.common.errors import Refused
from refloat.common.model import utc_now
from refloat.common.problems import quote
from refloat.common.values import valid_unicode
from refloat.config.settings import Settings
from refloat.protocol.commands import check_run_id, new_run_id
from refloat.runs.models import Run
from refloat_cli.app import AsJson, RunId, command
from refloat_cli.connect import open_session
from refloat_cli.display import reports
from refloat_cli.display.text import console, one_line, plain, print_json
from refloat_cli.follow import await_compilation, conclude, follow, unattended
from refloat_cli.session import Session

File: TypeAlias = Annotated[
    Path, typer.Argument(help="A pipeline: YAML or JSON, a KFP package, or file.py[:name].")
]
Params: TypeAlias = Annotated[
    list[str] | None, typer.Option("--param", "-p", metavar="NAME=VALUE", help="Set a parameter.")
]
NewId: TypeAlias = Annotated[
    str | None, typer.Option("--id", help="The run's id. The same submission again starts nothing.")
]

NoCache: TypeAlias = Annotated[
    bool, typer.Option("--no-cache", help="Neither use nor fill the cache.")
]

_COMPILE_TIMEOUT: Final = 30


@command()
async def run(
    settings: Settings,
    file: File,
    params: Params = None,
    run_id: NewId = None,
    no_cache: NoCache = False,
    as_json: AsJson = False,
) -> int:
    """Submit a pipeline and follow it to its end."""
    submission = _submitted(settings, file, params, run_id, no_cache, runs_it=True)
    async with submission as (session, run_id, is_new):
        if is_new:
            await session.run_attempts(run_id, settings.backend)
        ended = await follow_own(session, settings, run_id, as_json, after=0)
        return conclude(ended, str(file), as_json)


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
    submission = _submitted(settings, file, params, run_id, no_cache, runs_it=False)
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


@command()
async def watch(settings: Settings, run_id: RunId, as_json: AsJson = False) -> int:
    """Follow a run to its end."""
    async with open_session(settings) as session:
        epoch = (await session.client.get(run_id)).epoch
        ended = await follow(session, run_id, console(stderr=as_json), lambda e: e.epoch >= epoch)
        return conclude(ended, run_id, as_json)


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


async def follow_own(
    session: Session, settings: Settings, run_id: str, as_json: bool, after: int
) -> Run:
    try:
        return await follow(session, run_id, console(stderr=as_json), lambda e: e.seq > after)
    except asyncio.CancelledError:
        note = f"Stopping. To go on from here: refloat retry {run_id}"
        if settings.nats_url:
            note = f"The run goes on. To stop it: refloat cancel {run_id}"
        console(stderr=True).print(plain(f"\n{note}"))
        raise


@asynccontextmanager
async def _submitted(
    settings: Settings,
    file: Path,
    params: list[str] | None,
    run_id: str | None,
    no_cache: bool,
    *,
    runs_it: bool,
) -> AsyncIterator[tuple[Session, str, bool]]:
    """The session, the run's id, and whether the run is new."""
    values, loaded = parse_params(params), load_file(file)
    run_id = new_run_id(loaded.name, utc_now()) if run_id is None else check_run_id(run_id)
    async with open_session(settings) as session:
        await session.accept_commands()
        backend = session.backend_for(runs_it=runs_it)
        if is_new := not await _exists(session, run_id):
            get_ready = session.reserve if runs_it else session.attend_submission
            await get_ready(run_id, backend or settings.backend)
        session.client.leaves_variables = not runs_it
        if is_new and not runs_it and settings.nats_url is None and backend == "process":
            _note_credentials(loaded)
        await session.client.submit(
            loaded, values, run_id=run_id, backend=backend, cache=not no_cache
        )
        yield session, run_id, is_new


def _note_credentials(loaded: Loaded) -> None:
    files = (each if isinstance(each, str) else str(each.base64) for each in loaded.files.values())
    text = "\n".join([loaded.source, *loaded.pipelines.values(), *files])
    for name in filter(text.__contains__, credentials_in(os.environ)):
        note = f"note: {name} is not stored, so tasks get it from the command that runs them"
        console(stderr=True).print(plain(note, "yellow"))


async def _exists(session: Session, run_id: str) -> bool:
    try:
        await session.client.get(run_id)
    except Refused:
        return False
    return True


def load_file(file: Path) -> Loaded:
    loaded = load(file)
    if names := loaded.left_behind:
        note = f"note: git ignores {one_line(', '.join(names), 200)}, so `files` leaves that behind"
        console(stderr=True).print(plain(note, "yellow"))
    return loaded


def parse_params(pairs: list[str] | None) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs or []:
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise Refused("invalid", f"-p {quote(pair)}: write -p name=value")
        if name in values:
            raise Refused("invalid", f"-p {name} is given twice. Remove one.")
        if valid_unicode(pair) != pair:
            raise Refused("invalid", f"-p {quote(name)}: the value is not UTF-8 text")
        values[name] = value
    return values
