"""`refloat retry`, which resumes a run.

In embedded mode a run can also be interrupted: it has not ended, but the command that ran it is
gone. Such a run needs no resume, only an executor. If the user asks for changes, or some of its
results are outdated, it is cancelled first and then resumed.
"""

import asyncio
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from refloat.client.local_files import edited_file, own
from refloat.common.errors import Refused
from refloat.config.settings import Settings
from refloat.display import reports
from refloat.display.text import console, plain, print_json
from refloat.protocol.events import Forecast
from refloat.runs.models import RunSummary
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, NoCache, Params, RunId, load_file, parse_params
from refloat_cli.connect import open_session
from refloat_cli.follow import follow_with_interrupt_hint, report_outcome
from refloat_cli.session import Session

if TYPE_CHECKING:
    from refloat.client.asynchronous import RetryOptions

Nodes: TypeAlias = list[str] | None


@command()
async def retry(
    settings: Settings,
    run_id: RunId,
    params: Params = None,
    file: Annotated[
        Path | None, typer.Option(help="A corrected pipeline, in place of the run's.")
    ] = None,
    from_nodes: Annotated[
        Nodes, typer.Option("--from", metavar="NODE", help="Rerun it, and what depends on it.")
    ] = None,
    keep_nodes: Annotated[
        Nodes, typer.Option("--keep", metavar="NODE", help="Keep its result, though it changed.")
    ] = None,
    only_nodes: Annotated[
        Nodes,
        typer.Option("--node", metavar="NODE", help="Retry only it, even while the run goes on."),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(min=1, help="A new number of trials for its searches.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would run, and why.")
    ] = False,
    as_submitted: Annotated[
        bool,
        typer.Option("--as-submitted", help="Use the run's own code, though its files changed."),
    ] = False,
    no_cache: NoCache = False,
    as_json: AsJson = False,
) -> int:
    """Resume a run. Each result whose definition and inputs are unchanged is kept."""
    options: RetryOptions = {
        "params": parse_params(params),
        "from_nodes": from_nodes or [],
        "keep_nodes": keep_nodes or [],
        "only_nodes": only_nodes or [],
        "as_submitted": as_submitted,
    }
    if file:
        options["pipeline"] = load_file(file)
    if trials:
        options["trials"] = trials
    if no_cache:
        options["cache"] = False
    async with open_session(settings) as session:
        client = session.client
        current = await client.summary(run_id)
        interrupted = not current.finished and not session.has_executor(current)
        if not (file or as_submitted or only_nodes):
            mine = own(submission := await session.reader.submission(run_id), settings.home)
            if submission.local and submission.local.file and not mine.local:
                note = (
                    "note: it was submitted elsewhere, and keeps its code. For yours, give --file"
                )
                console(stderr=True).print(plain(note, "yellow"))
            if edited := await asyncio.to_thread(edited_file, mine):
                file, options["pipeline"] = Path(edited), load_file(Path(edited))
                note = f"note: using {os.path.relpath(edited)} as it is now, not --as-submitted"
                console(stderr=True).print(plain(note, "yellow"))
        has_changes = bool(file or params or trials or from_nodes or keep_nodes or no_cache)
        had_failed = interrupted and await _has_failed_node(session, run_id)
        await session.ensure_control_services()
        await session.prepare_to_run(run_id, current.backend)
        if dry_run:
            _print_forecast(run_id, await client.forecast(run_id, **options), as_json)
            return 0
        if interrupted and not only_nodes:
            has_changes |= await _is_outdated(session, current, options)
        if interrupted and has_changes:
            current = await _cancel_and_wait(session, current)
        if has_changes or only_nodes or not interrupted:
            await client.retry(run_id, **options | {"if_epoch": current.epoch})
        await session.run_attempts(run_id, current.backend)
        ended = await follow_with_interrupt_hint(
            session, settings, run_id, as_json, after=current.seq
        )
        if had_failed and not (has_changes or only_nodes) and ended.state == "failed":
            # Some nodes had failed before the interruption. They run again only in a new epoch.
            await client.retry(run_id, if_epoch=ended.epoch, as_submitted=as_submitted)
            ended = await follow_with_interrupt_hint(
                session, settings, run_id, as_json, after=ended.seq
            )
        return report_outcome(ended, run_id, as_json)


async def _has_failed_node(session: Session, run_id: str) -> bool:
    nodes = (await session.reader.explain(run_id)).nodes
    return any(node.state == "failed" and not node.tolerated for node in nodes)


async def _is_outdated(session: Session, run: RunSummary, options: "RetryOptions") -> bool:
    """Whether an interrupted run has results that no longer hold.

    It asks for a forecast, which the scheduler refuses with the outdated results as its problems. A
    fix that does not compile raises here, before the run has been cancelled for it.
    """
    try:
        await session.client.forecast(run.run_id, **options)
    except Refused as refusal:
        if refusal.code != "not_finished":
            raise
        return bool(refusal.problems)
    return False


async def _cancel_and_wait(session: Session, run: RunSummary) -> RunSummary:
    """End an interrupted run, because only a run that has ended can be changed."""
    await session.client.cancel(run.run_id)
    await session.run_attempts(run.run_id, run.backend)
    async for _ in session.reader.follow(run.run_id, run.seq):
        pass
    return await session.client.summary(run.run_id)


def _print_forecast(run_id: str, forecast: list[Forecast], as_json: bool) -> None:
    if as_json:
        print_json({"run_id": run_id, "nodes": forecast})
        return
    tally = Counter[str]()
    for each in forecast:
        tally[each.action] += 1 if each.tasks is None else each.tasks
    counts = f"{tally['run']} to run, {tally['keep']} kept, {tally['undecided']} undecided"
    console().print(reports.forecast_table(forecast), soft_wrap=False)
    console().print(f"{counts}. Nothing was changed.")
