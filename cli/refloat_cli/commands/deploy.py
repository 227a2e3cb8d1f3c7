"""`refloat deploy`, which stores a version of a pipeline and starts its triggers."""

from typing import Annotated

import typer

from refloat.config.settings import Settings
from refloat.protocol.commands import check_labels
from refloat_cli.app import command
from refloat_cli.arguments import (
    AsJson,
    File,
    Labels,
    Params,
    Priority,
    Templates,
    load_file,
    parse_params,
)
from refloat_cli.connect import open_session
from refloat_cli.stored_pipelines import report_change


@command()
async def deploy(
    settings: Settings,
    file: File,
    name: Annotated[str | None, typer.Option(help="Its name, in place of the file's own.")] = None,
    params: Params = None,
    cron: Annotated[str | None, typer.Option(help="A schedule, for a file that has none.")] = None,
    timezone: Annotated[str | None, typer.Option(help="That of --cron. By default UTC.")] = None,
    labels: Labels = None,
    priority: Priority = None,
    templates: Templates = None,
    as_json: AsJson = False,
) -> int:
    """Store a version of a pipeline, and start its triggers."""
    check_labels(named := parse_params(labels, "--label"))
    values, loaded = parse_params(params), load_file(file, templates)
    async with open_session(settings) as session:
        backend = (
            None
            if loaded.version and not settings.chosen_backend
            else session.backend_for_new_run(will_run_it=False)
        )
        await session.ensure_catalog_services(backend or settings.backend)
        stored = await session.client.deploy(
            loaded,
            values,
            name=name,
            cron=cron,
            timezone=timezone,
            backend=backend,
            labels=named,
            priority=priority,
        )
        version = f"{stored.name}@{stored.version}"
        done = (
            f"Deployed {version}." if stored.changed else f"Unchanged: this is {version} already."
        )
        report_change(session, stored, done, as_json)
    return 0
