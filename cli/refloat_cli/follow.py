"""Follows a run to its end, and says how it ended."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Final

from rich.console import Console

from refloat.common import aio
from refloat.common.errors import Unreachable
from refloat.common.problems import count
from refloat.config.settings import Settings
from refloat.protocol.events import Event
from refloat.runs.models import Run
from refloat.runs.projection import RunProjection
from refloat_cli.display import reports
from refloat_cli.display.progress import progress
from refloat_cli.display.text import console, plain, print_json
from refloat_cli.session import Session

EXIT_CODES: Final = {"failed": 1, "cancelled": 1, "rejected": 2}
_FAILURES_SHOWN: Final = 3


def unattended(run_id: str) -> str:
    return f"nothing is running {run_id}. It goes on with `refloat retry {run_id}` or `refloat up`."


async def follow(
    session: Session, run_id: str, out: Console, shown: Callable[[Event], bool]
) -> Run:
    """The run once it has ended. Of its events, those that are `shown` are printed as lines."""
    projection = RunProjection(run_id)
    run = projection.run

    async def read() -> None:
        with progress(out, projection) as show:
            async for event in session.client.events(run_id):
                projection.apply(event)
                if shown(event):
                    show(event)

    reading = asyncio.create_task(read())
    told, seq = list[str](), -1
    try:
        while not (await asyncio.wait([reading], timeout=0.5))[0]:
            if seq == (seq := run.seq):
                told = await _tell_of_absences(session, _needed(run), told, out)
            # Its owner may have let go because it ended, and the news is on its way.
            if (
                run.seq
                and session.is_unattended(run)
                and not (await session.client.get(run_id)).finished
            ):
                raise Unreachable(unattended(run_id))
        await reading
    finally:
        await aio.cancel_and_wait(reading)
    return projection.sorted_run()


async def _tell_of_absences(
    session: Session, roles: list[str], told: list[str], out: Console
) -> list[str]:
    from refloat.bus.connection import BUS_ERRORS
    from refloat.bus.discovery import not_running_message

    with suppress(*BUS_ERRORS):
        absent = await session.absent(roles) if session.bus.nc.is_connected else told
        for role in absent:
            if role not in told:
                out.print(plain(f"Waiting: {not_running_message(role)}", "yellow"))
        return absent
    return told


def _needed(run: Run) -> list[str]:
    """The services that it may be waiting for."""
    unfinished = [node for node in run.nodes if node.state in ("pending", "running", "waiting")]
    needs = {
        "scheduler": True,
        "compiler": run.state == "pending",
        f"executor.{run.backend}": run.state != "pending" or run.backend == "kubernetes",
        "retry": any(
            n.state == "waiting" or (n.attempts and n.attempts[-1].facts) for n in unfinished
        ),
        "tuner": any(node.objective for node in unfinished),
    }
    return [role for role, needed in needs.items() if needed]


async def await_compilation(session: Session, run_id: str, timeout: float | None) -> Run:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout), aclosing(session.client.events(run_id)) as events:
            async for event in events:
                if event.type == "RunStarted":
                    break
    return await session.client.get(run_id)


def conclude(run: Run, source: str, as_json: bool) -> int:
    """Print how a run ended, and give the exit code for it."""
    out = console(stderr=as_json or run.state == "rejected")
    if run.state != "rejected":
        out.print(reports.headline(run))
    for line in reports.outputs(run):
        out.print(line)
    explain(run, source, out)
    if as_json:
        print_json(run)
    return EXIT_CODES.get(run.state, 0)


def explain(run: Run, source: str, out: Console) -> None:
    """Print why a run did not succeed, or what holds it up."""
    if run.problems:
        out.print(*reports.problems(source, run.problems), sep="\n")
    first = run.cause and run.cause.node_id
    failed = [
        n
        for n in run.nodes
        if n.state == "failed" and n.attempts and (not n.tolerated or n.id == first)
    ]
    failed.sort(key=lambda node: not run.cause or node.id != run.cause.node_id)
    for node in (n for n in run.nodes if n.objective and n.state == "failed"):
        out.print(plain(f"{node.id}: {node.reason}"))
    for node in failed[:_FAILURES_SHOWN]:
        out.print()
        out.print(*reports.failure(node, node.attempts[-1], run.run_id), sep="\n")
    if others := failed[_FAILURES_SHOWN:]:
        out.print(plain(f"\n{count(len(others), 'more node')} failed: `refloat get {run.run_id}`"))
    if run.cause and first not in [node.id for node in failed]:
        out.print(plain(f"{run.cause.message}\n    {run.cause.advice}"))
    for node in run.nodes:
        if node.state == "waiting":
            out.print(*reports.waiting(node), sep="\n")
    if run.state in ("failed", "cancelled"):
        out.print(plain(f"\nTo resume, keeping what succeeded: refloat retry {run.run_id}"))


async def follow_own(
    session: Session, settings: Settings, run_id: str, as_json: bool, after: int
) -> Run:
    try:
        return await follow(session, run_id, console(stderr=as_json), lambda e: e.seq > after)
    except asyncio.CancelledError:
        note = f"Stopping. To go on from here: refloat retry {run_id}"
        if settings.nats_url:
            note = f"The run goes on. To stop it: refloat cancel {run_id}"
        console(stderr=True).print(plain(f"\n{note}"))
        raise


def note_if_unattended(session: Session, run: Run) -> None:
    if not run.finished and session.is_unattended(run):
        console().print(plain(f"Interrupted: {unattended(run.run_id)}", "yellow"))
