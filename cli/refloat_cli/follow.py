"""Follows a run to its end, and prints how it ended.

While the run makes no progress, the user is told which of the services that it needs are not
running.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Final

from rich.console import Console

from refloat.common import aio
from refloat.common.errors import Refused, Unreachable
from refloat.config.settings import Settings
from refloat.display import reports
from refloat.display.outcomes import explain, services_needed
from refloat.display.progress import progress
from refloat.display.text import console, plain, print_json
from refloat.protocol.events import Event
from refloat.runs.models import Run, RunSummary
from refloat.runs.projection import RunProjection
from refloat_cli.session import Session

_EXIT_CODES: Final = {"failed": 1, "cancelled": 1, "rejected": 2}
_CHECK_INTERVAL: Final = 0.5
_QUIET_SECONDS: Final = 2
_WENT_BACK: Final = "The server has lost some of this run's events. This is the run as it is now:"


def no_executor_message(run_id: str) -> str:
    return f"nothing is running {run_id}. It goes on with `refloat retry {run_id}` or `refloat up`."


async def follow(
    session: Session, run_id: str, out: Console, is_shown: Callable[[Event], bool]
) -> Run:
    """Show a run's progress, and return the run once it has ended.

    Where progress is printed as lines, `is_shown` selects the events. Raises Unreachable in
    embedded mode if no command is left to run the attempts.
    """
    projection = RunProjection(run_id)

    async def read() -> None:
        nonlocal projection, is_shown
        async with aclosing(session.client.events(run_id)) as events:
            event: Event | None = await anext(events)
            while event:
                with progress(out, projection) as show:
                    while event and event.seq > projection.run.seq:
                        projection.apply(event)
                        if is_shown(event):
                            show(event)
                        event = await anext(events, None)
                if event:
                    out.print(plain(_WENT_BACK, "yellow"))
                    projection, is_shown = RunProjection(run_id), lambda _: True

    reading = asyncio.create_task(read())
    reported: list[str] = []
    told = set[str]()
    last_seq = -1
    try:
        while True:
            await asyncio.wait([reading], timeout=_CHECK_INTERVAL)
            if reading.done():
                break
            run = projection.run
            is_stalled = run.seq == last_seq
            last_seq = run.seq
            if is_stalled:
                needed = services_needed(run)
                reported = await _report_missing_services(session, needed, reported, out)
                await _report_pools(session, run, told, out)
            # A command also releases a run's lock when the run ends, and that event may not have
            # arrived here yet. So the journal is asked before giving up.
            if (
                run.seq
                and not session.has_executor(run)
                and not (await session.client.summary(run_id)).finished
            ):
                raise Unreachable(no_executor_message(run_id))
        await reading
    finally:
        await aio.cancel_and_wait(reading)
    return projection.sorted_run()


async def _report_missing_services(
    session: Session, roles: list[str], reported: list[str], out: Console
) -> list[str]:
    """Print a line for each missing service not yet `reported`. Returns all that are missing."""
    try:
        missing = await session.missing_services(roles)
    except Unreachable:
        missing = ["Refloat does not answer. This goes on once it does."]
    for message in missing:
        if message not in reported:
            out.print(plain(f"Waiting: {message}", "yellow"))
    return missing


@asynccontextmanager
async def reporting_outages(session: Session) -> AsyncIterator[None]:
    """Say on stderr when Refloat stops answering, since a client waits for it in silence."""

    async def watch() -> None:
        reported, out = list[str](), console(stderr=True)
        while True:
            await asyncio.sleep(_QUIET_SECONDS)
            reported = await _report_missing_services(session, ["scheduler"], reported, out)

    watching = asyncio.create_task(watch())
    try:
        yield
    finally:
        await aio.cancel_and_wait(watching)


async def _report_pools(session: Session, run: Run, told: set[str], out: Console) -> None:
    """Say once for each pool who holds it, which the run's own events do not tell."""
    waiting = {node.reason: node.id for node in run.nodes if node.waits_for == "pool"}
    for reason in waiting.keys() - told:
        told.add(reason)
        with suppress(Unreachable):
            node = await session.reader.node(run.run_id, waiting[reason])
            if node.waits_for == "pool":
                out.print(plain(f"{node.id} is {node.reason}", "yellow"))
            await note_interrupted_holders(session, run.run_id, out)


async def note_interrupted_holders(session: Session, run_id: str, out: Console) -> None:
    """In embedded mode, a run keeps its pools when the command that ran it is stopped."""
    project = (await session.reader.summary(run_id)).project
    pools = await session.transport.within(project).pools()
    wanted = (pool for pool in pools if any(each.run_id == run_id for each in pool.waiters))
    for holder in sorted({each.run_id for pool in wanted for each in pool.holders} - {run_id}):
        with suppress(Refused):  # It has been deleted.
            if not session.has_executor(await session.client.summary(holder)):
                fix = f"Use `refloat retry {holder}` or `refloat cancel {holder}`."
                out.print(plain(f"No command is running {holder}, which holds it. {fix}", "yellow"))


async def wait_until_compiled(session: Session, run_id: str, timeout: float | None) -> Run:
    """Return a run once it has started or been rejected, or as it is after `timeout` seconds."""

    async def read() -> None:
        async with aclosing(session.client.events(run_id)) as events:
            async for event in events:
                if event.type == "RunStarted":
                    return

    reading, reported = asyncio.create_task(read()), list[str]()
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not (await asyncio.wait([reading], timeout=_QUIET_SECONDS))[0]:
                    needed = services_needed(await session.client.get(run_id))
                    out = console(stderr=True)
                    reported = await _report_missing_services(session, needed, reported, out)
                await reading
    finally:
        await aio.cancel_and_wait(reading)
    return await session.client.get(run_id)


def report_outcome(run: Run, source: str, as_json: bool) -> int:
    """Print how a run ended, and return the exit code. `source` names its file in problems."""
    out = console(stderr=as_json or run.state == "rejected")
    if run.state != "rejected":
        out.print(reports.headline(run))
    for line in reports.outputs(run):
        out.print(line)
    explain(run, source, out)
    if as_json:
        print_json(run)
    return _EXIT_CODES.get(run.state, 0)


async def follow_with_interrupt_hint(
    session: Session, settings: Settings, run_id: str, as_json: bool, after: int
) -> Run:
    """Follow a run that this command started or resumed, showing the events past `after`.

    On Ctrl-C it says what becomes of the run: an embedded one stops, and a deployment's goes on.
    """
    try:
        return await follow(session, run_id, console(stderr=as_json), lambda e: e.seq > after)
    except asyncio.CancelledError:
        note = f"Stopping. To go on from here: refloat retry {run_id}"
        if not settings.is_embedded:
            note = f"The run goes on. To stop it: refloat cancel {run_id}"
        console(stderr=True).print(plain(f"\n{note}"))
        raise


def note_if_interrupted(session: Session, run: RunSummary) -> None:
    """If the run has not ended and no command is running it, say how to make it go on."""
    if not run.finished and not session.has_executor(run):
        console().print(plain(f"Interrupted: {no_executor_message(run.run_id)}", "yellow"))
