"""What the commands about stored pipelines share."""

from typing import Annotated, TypeAlias

import typer

from refloat.display import pipelines, reports
from refloat.display.text import console, plain, print_json
from refloat.protocol.pipelines import StoredPipeline
from refloat_cli.session import Session

Name: TypeAlias = Annotated[str, typer.Argument(help="The stored pipeline's name.")]


def report_change(session: Session, stored: StoredPipeline, done: str, as_json: bool) -> None:
    if as_json:
        print_json(stored)
    else:
        console().print(plain(done), *pipelines.triggers(stored), sep="\n")
    for note in reports.notes(stored.notes):
        console(stderr=True).print(note)
    note_if_nothing_fires(session, [stored])


def note_if_nothing_fires(session: Session, stored: list[StoredPipeline]) -> None:
    """In embedded mode, only `refloat up` stays for long enough."""
    active = (each for each in stored if any(t.backfill or not each.paused for t in each.triggers))
    if not all(session.has_lasting_executor(each.versions[0].backend) for each in active):
        note = "note: triggers fire only while `refloat up` is running, and it is not"
        console(stderr=True).print(plain(note, "yellow"))
