"""`refloat download`, which saves one output of a node."""

from pathlib import Path
from typing import Annotated

import typer

from refloat.config.settings import Settings
from refloat.display.text import print_json
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId
from refloat_cli.connect import open_session


@command()
async def download(
    settings: Settings,
    run_id: RunId,
    node: str,
    output: str,
    to: Annotated[Path | None, typer.Option("--to", "-o", help="By default ./OUTPUT.")] = None,
    attempt: Annotated[int | None, typer.Option(help="What this failed attempt wrote.")] = None,
    as_json: AsJson = False,
) -> int:
    """Save a node's output as a file or a folder."""
    async with open_session(settings) as session:
        await session.ensure_executor((await session.client.summary(run_id)).backend)
        path = to or Path(output)
        if to and to.is_dir():
            path = to / output
        await session.client.download(run_id, node, output, path, attempt=attempt)
    if as_json:
        print_json({"path": path.resolve()})
    else:
        print(path)
    return 0
