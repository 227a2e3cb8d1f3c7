"""`refloat logs`, which prints the logs of a run's attempts."""

import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Annotated

import typer

from refloat.common.errors import Refused
from refloat.config.settings import Settings
from refloat.display.text import print_json
from refloat.runs.models import Run, RunSummary, find_attempt
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId
from refloat_cli.connect import open_session
from refloat_cli.session import Session


@command()
async def logs(
    settings: Settings,
    run_id: RunId,
    node: Annotated[str | None, typer.Argument(help="Without it, every node and attempt.")] = None,
    attempt: Annotated[int | None, typer.Option(help="By default the node's last.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the attempt ends.")] = False,
    as_json: AsJson = False,
) -> int:
    """Print what a run's attempts printed."""
    from refloat.client.reading import run_with_node
    from refloat_cli.follow import reporting_outages

    if node is None and (follow or attempt is not None):
        raise Refused("invalid", "--attempt and --follow need a node: refloat logs RUN NODE")
    async with open_session(settings) as session, AsyncExitStack() as stack:
        run = await session.client.summary(run_id)
        wanted = _attempts_inside(session, run, node)
        one = None if node is None else await run_with_node(session.reader, run_id, node)
        # For a group or a loop, print the logs of all the nodes in it, each under a heading.
        if one and len(one.nodes) > 1 and not follow and attempt is None:
            one = None
        elif one:
            wanted = _only(one, find_attempt(one, one.nodes[0].id, attempt).number)
        await session.ensure_executor(run.backend)
        # The attempt of an interrupted run would never end.
        if follow := follow and session.has_executor(run):
            await stack.enter_async_context(reporting_outages(session))
        collected = []
        out = sys.stdout.buffer
        async for part, number in wanted:
            node_id = part.nodes[0].id
            chunks = session.client.logs(part, node_id, number, follow=follow)
            if as_json:
                text = b"".join([chunk async for chunk in chunks]).decode(errors="replace")
                collected.append({"node_id": node_id, "attempt": number, "text": text})
                continue
            chunk = b"\n"  # So that an empty log gets no extra line break below.
            if one is None:
                out.write(f"==> {node_id}, attempt {number} <==\n".encode())
            async for chunk in chunks:
                out.write(chunk)
                out.flush()
            if one is None and not chunk.endswith(b"\n"):
                out.write(b"\n")
    if as_json:
        print_json({"run_id": run_id, "logs": collected})
    return 0


async def _attempts_inside(
    session: Session, run: RunSummary, parent: str | None
) -> AsyncIterator[tuple[Run, int]]:
    """Each attempt's number, with a run that has only the attempt's node."""
    from refloat.client.reading import every_node

    async for node in every_node(session.reader, run.run_id, parent, deep=True):
        for attempt in node.attempts:
            yield Run(**dict(run), nodes=[node]), attempt.number


async def _only(run: Run, number: int) -> AsyncIterator[tuple[Run, int]]:
    yield run, number
