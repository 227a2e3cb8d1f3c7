"""The entry point."""

from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from refloat_cli.invocation import app

for _group in (
    "running",
    "retrying",
    "checking",
    "reading",
    "trials",
    "operating",
    "serving",
):  # In the order of the help.
    import_module(f"refloat_cli.commands.{_group}")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"refloat {version('refloat')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="refloat")
