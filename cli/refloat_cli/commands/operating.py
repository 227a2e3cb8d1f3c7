"""The commands that look after an installation."""

from contextlib import suppress
from typing import Annotated

import typer

from refloat.common.errors import Refused
from refloat.common.problems import count
from refloat.config.settings import Settings
from refloat_cli.app import AsJson, command
from refloat_cli.connect import open_session
from refloat_cli.display.text import console, one_line, plain, print_json

_LETTERS_SHOWN = 20


@command()
async def delete(
    settings: Settings,
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="A run that has ended.")],
    as_json: AsJson = False,
) -> int:
    """Remove a run, with its logs and artifacts."""
    async with open_session(settings) as session:
        backend = settings.backend
        with suppress(Refused):  # The scheduler has the last word on whether it exists.
            backend = (await session.client.get(run_id)).backend
        await session.accept_commands()
        await session.serve_files(backend)  # So that a store which is read-only is noticed first.
        await session.client.delete(run_id)
        await session.clean_up(run_id, backend)
    print_json({"run_id": run_id, "deleted": True}) if as_json else print(f"Deleted {run_id}.")
    return 0


@command()
async def doctor(settings: Settings, as_json: AsJson = False) -> int:
    """Check the bus, the services, the store and the cluster, and list dead letters."""
    from refloat.service import doctor

    async with open_session(settings) as session:
        if settings.nats_url is None:
            await session.accept_commands()
            await session.serve_files(settings.backend)
        findings = await doctor.examine(session.bus, settings)
        total, letters = await doctor.dead_letters(session.bus, _LETTERS_SHOWN)
    ok = all(finding.ok for finding in findings)
    if as_json:
        print_json({"ok": ok, "findings": findings, "dead_letters": letters})
        return 0 if ok else 1
    out = console()
    for finding in findings:
        mark = plain("ok    ", "green") if finding.ok else plain("FAULT ", "bold red")
        out.print(mark + plain(f"{finding.part:<10} {finding.message}"))
        if finding.fix:
            out.print(plain(f"{'':<17}{finding.fix}"))
    out.print(plain(f"\n{count(total, 'dead letter')}{':' if total else '.'}"))
    for letter in letters:
        out.print(
            plain(f"  {letter['time'][:19]} {letter['subject']}: {one_line(letter['reason'])}")
        )
    return 0 if ok else 1
