"""`refloat publish`, which publishes an event for triggers."""

from typing import Annotated

import typer

from refloat.common.errors import Refused
from refloat.common.problems import Invalid
from refloat.common.values import from_text
from refloat.config.settings import Settings
from refloat.display.text import console, plain, print_json
from refloat_cli.app import command
from refloat_cli.arguments import AsJson
from refloat_cli.connect import open_session


@command()
async def publish(
    settings: Settings,
    name: Annotated[str, typer.Argument(help="The event's name, such as data.arrived.")],
    data: Annotated[str, typer.Argument(help="Its data, as JSON.")] = "{}",
    event_id: Annotated[
        str | None, typer.Option("--id", help="The same id again starts nothing.")
    ] = None,
    as_json: AsJson = False,
) -> int:
    """Publish an event, which fires the triggers that wait for it."""
    try:
        value = from_text(data, "json")
    except Invalid as error:
        raise Refused("invalid", f"{error.message}. {error.fix}") from None
    async with open_session(settings) as session:
        await session.client.publish(name, value, event_id=event_id)
    if as_json:
        print_json({"name": name})
    else:
        console().print(plain(f"Published {name}."))
    return 0
