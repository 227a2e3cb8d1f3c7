"""The commands that only look."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from refloat.common.errors import Refused
from refloat.config.settings import Settings
from refloat.protocol.node_ids import ancestors
from refloat.runs.models import Run, find_attempt
from refloat_cli.app import AsJson, RunId, command
from refloat_cli.connect import open_session
from refloat_cli.display import reports
from refloat_cli.display.text import console, plain, print_json
from refloat_cli.follow import explain, unattended
from refloat_cli.session import Session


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
            print_json({"run_id": run_id, "source": text}) if as_json else sys.stdout.buffer.write(
                text.encode()
            )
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
        _note_if_unattended(session, run)
    return 0


@command("list")
async def list_runs(
    settings: Settings,
    limit: Annotated[int, typer.Option("--limit", "-n", min=0, help="0 lists them all.")] = 50,
    as_json: AsJson = False,
) -> int:
    """List runs, the newest first."""
    from refloat.bus.run_index import RunIndex

    async with open_session(settings) as session:
        shown, total = await session.client.list(limit or None), await RunIndex(session.bus).count()
    if as_json:
        print_json({"runs": shown, "total": total})
    elif not shown:
        console().print("There are no runs yet. Start one with `refloat run FILE`.")
    else:
        console().print(reports.run_table(shown), soft_wrap=False)
        if len(shown) < total:
            console(stderr=True).print(f"{total - len(shown)} more; --limit 0 lists them all.")
    return 0


@command()
async def why(settings: Settings, run_id: RunId, as_json: AsJson = False) -> int:
    """Tell why a run failed or waits, and what to do."""
    async with open_session(settings) as session:
        run = await session.client.get(run_id)
        if as_json:
            nodes = [node for node in run.nodes if node.state in ("failed", "waiting")]
            print_json(
                {**run.model_dump(include={"run_id", "state", "cause", "problems"}), "nodes": nodes}
            )
            return 0
        console().print(reports.headline(run))
        explain(run, run_id, console())
        _note_if_unattended(session, run)
    return 0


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
        inside = [pair for pair in wanted if node and node in ancestors(pair[0])]
        if inside and not follow and attempt is None:
            wanted, node = inside, None
        elif node is not None:
            wanted = [(node, find_attempt(run, node, attempt).number)]
        await session.serve_files(run.backend)
        follow = follow and not session.is_unattended(run)
        collected, out = [], sys.stdout.buffer
        for node_id, number in wanted:
            chunks = session.client.logs(run, node_id, number, follow=follow)
            if as_json:
                text = b"".join([chunk async for chunk in chunks]).decode(errors="replace")
                collected.append({"node_id": node_id, "attempt": number, "text": text})
                continue
            chunk = b"\n"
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
        await session.serve_files((await session.client.get(run_id)).backend)
        path = to / output if to and to.is_dir() else to or Path(output)
        await session.client.download(run_id, node, output, path, attempt=attempt)
    print_json({"path": path.resolve()}) if as_json else print(path)
    return 0


def _note_if_unattended(session: Session, run: Run) -> None:
    if not run.finished and session.is_unattended(run):
        console().print(plain(f"Interrupted: {unattended(run.run_id)}", "yellow"))
