"""`refloat audit`, which shows who did what in a project."""

from typing import Annotated

import typer

from refloat.config.settings import Settings
from refloat.display import teams
from refloat.display.text import console, print_json
from refloat.protocol.audit_trail import AuditEntry, AuditQuery
from refloat_cli.app import command
from refloat_cli.arguments import AsJson
from refloat_cli.connect import open_session


@command()
async def audit(
    settings: Settings,
    name: Annotated[
        str, typer.Argument(help="Only what was done to this run, stored pipeline or token.")
    ] = "",
    by: Annotated[str, typer.Option(help="Only what this person or token:NAME did.")] = "",
    limit: Annotated[int, typer.Option("--limit", "-n", min=0, help="0 shows it all.")] = 50,
    as_json: AsJson = False,
) -> int:
    """Show who submitted, retried, cancelled, approved, deployed or deleted what."""
    query, entries = AuditQuery(by=by, name=name), list[AuditEntry]()
    async with open_session(settings) as session:
        while True:
            query.limit = min(limit - len(entries), 1000) if limit else 1000
            page = await session.transport.audit_trail(query)
            entries, query.cursor = entries + page.entries, page.next
            if page.next is None or (limit and len(entries) >= limit):
                break
    if as_json:
        print_json({"entries": entries})
    elif entries:
        console().print(teams.audit_table(entries), soft_wrap=False)
        if page.next:
            console(stderr=True).print("There may be more; --limit 0 shows it all.")
    else:
        console().print("Nothing like that is on record in this project.")
    return 0
