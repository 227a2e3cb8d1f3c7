"""`refloat list`, which lists the runs."""

from datetime import datetime, timedelta
from typing import Annotated

import typer

from refloat.common.durations import parse_duration
from refloat.common.errors import Refused
from refloat.common.model import utc_now
from refloat.common.problems import Invalid, quote
from refloat.config.settings import Settings
from refloat.display import reports
from refloat.display.text import console, print_json
from refloat_cli.app import command
from refloat_cli.arguments import AsJson
from refloat_cli.connect import open_session


@command("list")
async def list_runs(
    settings: Settings,
    limit: Annotated[int, typer.Option("--limit", "-n", min=0, help="0 lists them all.")] = 50,
    name: Annotated[str, typer.Option(help="Only the runs of this pipeline.")] = "",
    state: Annotated[str | None, typer.Option(help="Only the runs in this state.")] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option("--label", metavar="NAME[=VALUE]", help="Only the runs that have this label."),
    ] = None,
    by: Annotated[str, typer.Option(help="Only the runs that they submitted.")] = "",
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="A date or a time, or an age such as 7d.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only the runs that started before it.")
    ] = None,
    sort: Annotated[
        str,
        typer.Option(
            metavar="COLUMN", help="Such as metrics.loss, or -metrics.auc for highest first."
        ),
    ] = "",
    as_json: AsJson = False,
) -> int:
    """List runs, the newest first."""
    from refloat.client.reading import every_run

    filters = {"name": name, "state": state, "label": labels or [], "by": by}
    times = {"since": _time("--since", since), "until": _time("--until", until)}
    async with open_session(settings) as session:
        shown, total = await every_run(session.reader, limit or None, sort=sort, **filters, **times)
    if as_json:
        print_json({"runs": shown, "total": total})
    elif not shown and (any(filters.values()) or any(times.values())):
        console().print("No run passes these filters.")
    elif not shown:
        where = f" in the project {settings.project}" if settings.project else ""
        where = where or (" in your usual project" if settings.url else "")
        console().print(f"There are no runs yet{where}. Start one with `refloat run FILE`.")
    else:
        table = reports.run_table(shown, with_submitters=bool(settings.url or by), column=sort)
        console().print(table, soft_wrap=False)
        if total is None and len(shown) == limit:
            console(stderr=True).print("There may be more; --limit 0 lists them all.")
        elif total and len(shown) < total:
            console(stderr=True).print(f"{total - len(shown)} more; --limit 0 lists them all.")
    return 0


def _time(option: str, text: str | None) -> datetime | None:
    """A time without a zone is this machine's."""
    if text is None:
        return None
    try:
        if "-" in text[1:]:
            return datetime.fromisoformat(text).astimezone()
        if not text.isdigit():  # That could be a year, or a date without hyphens.
            return utc_now() - timedelta(seconds=parse_duration(text))
    except (ValueError, OverflowError, Invalid):
        pass
    fix = "Write a date such as 2026-03-01, a time such as 2026-03-01T14:00, or an age such as 7d."
    raise Refused("invalid", f"{option}: {quote(text)} is not a time. {fix}")
