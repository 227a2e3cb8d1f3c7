"""`refloat get`, which shows a run and its nodes, or gives its code back."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

import typer

from refloat.common.errors import Refused
from refloat.config.settings import Settings
from refloat.display import reports
from refloat.display.text import console, plain, print_json
from refloat.runs.models import Node
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId
from refloat_cli.connect import open_session
from refloat_cli.follow import note_if_interrupted
from refloat_cli.session import Session

if TYPE_CHECKING:
    from refloat.client.reading import Reader

_ALL_SHOWN: Final = 1000
"""The table of a run with more nodes than this has only some of them."""
_SOME_SHOWN: Final = 20
_SEARCHES_SHOWN: Final = 5


@command()
async def get(
    settings: Settings,
    run_id: RunId,
    source: Annotated[bool, typer.Option("--source", help="Print its pipeline instead.")] = False,
    files: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save its code in this new folder instead.")
    ] = None,
    epoch: Annotated[
        int | None, typer.Option(help="With --files, the code before a retry. The first is 1.")
    ] = None,
    as_json: AsJson = False,
) -> int:
    """Show a run and its nodes."""
    from refloat.client.reading import run_with_trials
    from refloat.display.results import facts

    if (files and source) or (epoch is not None and not files):
        raise Refused("invalid", "give either --source, or --files with or without --epoch")
    async with open_session(settings) as session:
        if files:
            await _save_code(session, run_id, epoch, files)
            print_json({"path": files.resolve()}) if as_json else print(files)
            return 0
        if source:
            text = await session.client.source(run_id)
            if as_json:
                print_json({"run_id": run_id, "source": text})
            else:
                sys.stdout.buffer.write(text.encode())
            return 0
        if as_json:
            print_json(await session.client.get(run_id))
            return 0
        run = await session.reader.overview(run_id)
        total = sum(run.counts.values())
        if total <= _ALL_SHOWN:
            shown = await session.client.get(run_id)
            nodes = shown.nodes
        else:
            shown = await run_with_trials(session.reader, run, run.searches[:_SEARCHES_SHOWN])
            nodes = await _most_telling(session.reader, run_id)
        out = console()
        out.print(reports.headline(shown), *reports.outputs(shown), *facts(shown), sep="\n")
        if settings.url:
            out.print(plain(f"Submitted by {run.submitted_by or 'a program'} in {run.project}."))
        for note in reports.notes(shown.notes):
            out.print(note)
        if shown.problems:
            out.print(*reports.problems(run_id, shown.problems), sep="\n")
        if nodes:
            out.print(reports.node_table(nodes), soft_wrap=False)
        if total > _ALL_SHOWN:
            tally = ", ".join(f"{number} {state}" for state, number in run.counts.items())
            out.print(f"{len(nodes)} of {total} nodes are shown, and --json has all: {tally}.")
        note_if_interrupted(session, shown)
    return 0


async def _save_code(session: Session, run_id: str, epoch: int | None, to: Path) -> None:
    from refloat.client.code_download import code_entries
    from refloat.client.downloads import save_entries

    await session.ensure_codebase(run_id, epoch)
    with suppress(OSError):  # An empty folder is as good as a new one.
        to.rmdir()
    await save_entries(code_entries(session.transport, run_id, epoch), to)


async def _most_telling(reader: "Reader", run_id: str) -> list[Node]:
    """Of a large run, the first nodes at its top, and the first that failed, wait or run."""
    from refloat.runs.views import NodeQuery

    queries = [NodeQuery(limit=_SOME_SHOWN)] + [
        NodeQuery(deep=True, attempted=False, state=state, limit=_SOME_SHOWN)
        for state in ("failed", "waiting", "running")
    ]
    pages = [await reader.nodes(run_id, query) for query in queries]
    return list({node.id: node for page in pages for node in page.nodes}.values())
