"""`refloat cancel`, which stops a run."""

from contextlib import aclosing
from typing import Annotated

import typer

from refloat.config.settings import Settings
from refloat.display import reports
from refloat.display.text import console, plain, print_json
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId
from refloat_cli.connect import open_session
from refloat_cli.session import Session


@command()
async def cancel(
    settings: Settings,
    run_id: RunId,
    force: Annotated[
        bool,
        typer.Option("--force", help="End it at once: do not wait for attempts, or run `finally`."),
    ] = False,
    as_json: AsJson = False,
) -> int:
    """Stop a run, and wait until its attempts have ended."""
    async with open_session(settings) as session:
        await session.ensure_control_services()
        await session.client.cancel(run_id, force=force)
        # A run ends only when an executor has stopped its attempts, and an interrupted run has no
        # executor. Taking it now starts nothing, because the cancel is committed.
        current = await session.reader.summary(run_id)
        if not current.finished:
            await session.run_attempts(run_id, current.backend)
            await _wait_for_end(session, run_id, current.seq)
        if force:
            note = "Its attempts were told to stop, and may take some seconds to do so."
            console(stderr=True).print(plain(note, "yellow"))
        if as_json:
            print_json(await session.reader.whole(run_id))
        else:
            console().print(reports.headline(await session.reader.overview(run_id)))
    return 0


async def _wait_for_end(session: Session, run_id: str, after: int) -> None:
    """If something keeps the run from ending, say so once."""
    has_told = False
    async with aclosing(session.reader.follow(run_id, after)) as events:
        async for event in events:
            if event is not None or has_told:
                continue
            findings = (await session.reader.explain(run_id)).findings
            if fault := next((each for each in findings if not each.ok), None):
                has_told = True
                fix = f"Press Ctrl-C and run `refloat cancel --force {run_id}` to end it at once."
                console(stderr=True).print(*reports.stall(fault.message, fix, ok=False), sep="\n")
