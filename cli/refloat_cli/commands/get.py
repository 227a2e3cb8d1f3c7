"""`refloat get`, which shows a run and its nodes, or its source."""

import sys
from typing import Annotated

import typer

from refloat.config.settings import Settings
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId
from refloat_cli.connect import open_session
from refloat_cli.display import reports
from refloat_cli.display.text import console, print_json
from refloat_cli.follow import note_if_interrupted


@command()
async def get(
    settings: Settings,
    run_id: RunId,
    source: Annotated[bool, typer.Option("--source", help="Print its pipeline instead.")] = False,
    as_json: AsJson = False,
) -> int:
    """Show a run and its nodes."""
    async with open_session(settings) as session:
        if source:
            text = await session.client.source(run_id)
            if as_json:
                print_json({"run_id": run_id, "source": text})
            else:
                sys.stdout.buffer.write(text.encode())
            return 0
        run = await session.client.get(run_id)
        if as_json:
            print_json(run)
            return 0
        out = console()
        out.print(reports.headline(run), *reports.outputs(run), sep="\n")
        for note in reports.notes(run.notes):
            out.print(note)
        if run.problems:
            out.print(*reports.problems(run_id, run.problems), sep="\n")
        if run.nodes:
            out.print(reports.node_table(run.nodes), soft_wrap=False)
        note_if_interrupted(session, run)
    return 0
