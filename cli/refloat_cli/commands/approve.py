"""`refloat approve` and `refloat reject`, which answer a node that waits for approval."""

from typing import Annotated, TypeAlias

import typer

from refloat.config.settings import Settings
from refloat.display.text import console, plain, print_json
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId, parse_params
from refloat_cli.connect import open_session
from refloat_cli.follow import note_if_interrupted
from refloat_cli.session import Session

_Node: TypeAlias = Annotated[str, typer.Argument(metavar="NODE", help="The approval's id.")]
_Comment: TypeAlias = Annotated[str, typer.Option(help="Words to record with the answer.")]


@command()
async def approve(
    settings: Settings,
    run_id: RunId,
    node_id: _Node,
    params: Annotated[
        list[str] | None,
        typer.Option("--param", "-p", metavar="NAME=VALUE", help="Give a value that it asks for."),
    ] = None,
    comment: _Comment = "",
    as_json: AsJson = False,
) -> int:
    """Approve a node that waits for that, and let its run go on."""
    values = parse_params(params)
    async with open_session(settings) as session:
        await session.ensure_control_services()
        await session.client.approve(run_id, node_id, values, comment=comment)
        await _report(session, run_id, node_id, f"Approved {node_id} of run {run_id}.", as_json)
    return 0


@command()
async def reject(
    settings: Settings,
    run_id: RunId,
    node_id: _Node,
    comment: _Comment = "",
    as_json: AsJson = False,
) -> int:
    """Reject a node that waits for approval, which fails it."""
    async with open_session(settings) as session:
        await session.ensure_control_services()
        await session.client.reject(run_id, node_id, comment=comment)
        await _report(session, run_id, node_id, f"Rejected {node_id} of run {run_id}.", as_json)
    return 0


async def _report(session: Session, run_id: str, node_id: str, done: str, as_json: bool) -> None:
    if as_json:
        print_json(await session.reader.node(run_id, node_id))
    else:
        console().print(plain(done))
        note_if_interrupted(session, await session.reader.summary(run_id))
