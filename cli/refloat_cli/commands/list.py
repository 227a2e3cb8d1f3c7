"""`refloat list`, which lists the runs."""

from typing import Annotated

import typer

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
    labels: Annotated[
        list[str] | None,
        typer.Option("--label", metavar="NAME[=VALUE]", help="Only the runs that have this label."),
    ] = None,
    as_json: AsJson = False,
) -> int:
    """List runs, the newest first."""
    from refloat.client.reading import every_run, newest_first

    async with open_session(settings) as session:
        found, total = await every_run(session.reader, limit or None, labels or ())
    shown = newest_first(found)
    if as_json:
        print_json({"runs": shown, "total": total})
    elif labels and not shown:
        console().print("No run has all of these labels.")
    elif not shown:
        where = f" in the project {settings.project}" if settings.project else ""
        where = where or (" in your usual project" if settings.url else "")
        console().print(f"There are no runs yet{where}. Start one with `refloat run FILE`.")
    else:
        console().print(
            reports.run_table(shown, with_submitters=bool(settings.url)), soft_wrap=False
        )
        if (labels or total is None) and len(shown) == limit:
            console(stderr=True).print("There may be more; --limit 0 lists them all.")
        elif total and len(shown) < total and not labels:
            console(stderr=True).print(f"{total - len(shown)} more; --limit 0 lists them all.")
    return 0
