"""`refloat logs`, which prints the logs of a run's attempts."""

import sys
from typing import Annotated

import typer

from refloat.common.errors import Refused
from refloat.config.settings import Settings
from refloat.protocol.node_ids import ancestors
from refloat.runs.models import find_attempt
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId
from refloat_cli.connect import open_session
from refloat_cli.display.text import print_json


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
    if node is None and (follow or attempt is not None):
        raise Refused("invalid", "--attempt and --follow need a node: refloat logs RUN NODE")
    async with open_session(settings) as session:
        run = await session.client.get(run_id)
        wanted = [(each.id, one.number) for each in run.nodes for one in each.attempts]
        # For a group or a loop, print the logs of all the nodes in it, each under a heading.
        inside = [pair for pair in wanted if node and node in ancestors(pair[0])]
        if inside and not follow and attempt is None:
            wanted, node = inside, None
        elif node is not None:
            wanted = [(node, find_attempt(run, node, attempt).number)]
        await session.ensure_executor(run.backend)
        # The attempt of an interrupted run would never end.
        follow = follow and session.has_executor(run)
        collected = []
        out = sys.stdout.buffer
        for node_id, number in wanted:
            chunks = session.client.logs(run, node_id, number, follow=follow)
            if as_json:
                text = b"".join([chunk async for chunk in chunks]).decode(errors="replace")
                collected.append({"node_id": node_id, "attempt": number, "text": text})
                continue
            chunk = b"\n"  # So that an empty log gets no extra line break below.
            if node is None:
                out.write(f"==> {node_id}, attempt {number} <==\n".encode())
            async for chunk in chunks:
                out.write(chunk)
                out.flush()
            if node is None and not chunk.endswith(b"\n"):
                out.write(b"\n")
    if as_json:
        print_json({"run_id": run_id, "logs": collected})
    return 0
