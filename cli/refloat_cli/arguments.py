"""The arguments and options that several commands take, and the functions that read them."""

from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from refloat.client.loading import Loaded, add_templates, load
from refloat.client.templates import as_paths
from refloat.common.errors import Refused
from refloat.common.problems import quote
from refloat.common.values import valid_unicode
from refloat.display.text import console, one_line, plain

AsJson: TypeAlias = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]

RunId: TypeAlias = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]

File: TypeAlias = Annotated[
    Path, typer.Argument(help="A pipeline: YAML or JSON, a KFP package, file.py[:name], or NAME@3.")
]

Params: TypeAlias = Annotated[
    list[str] | None, typer.Option("--param", "-p", metavar="NAME=VALUE", help="Set a parameter.")
]

Labels: TypeAlias = Annotated[
    list[str] | None, typer.Option("--label", metavar="NAME=VALUE", help="Give the run a label.")
]

Priority: TypeAlias = Annotated[
    int | None, typer.Option(help="Runs with a higher one go first, for slots and in pools.")
]

Templates: TypeAlias = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="A file or a folder to search for Argo's templates."),
]

NewId: TypeAlias = Annotated[
    str | None, typer.Option("--id", help="The run's id. The same submission again starts nothing.")
]

Reuse: TypeAlias = Annotated[bool, typer.Option("--reuse", help="Run tasks in warm workers.")]
NoCache: TypeAlias = Annotated[
    bool, typer.Option("--no-cache", help="Neither use nor fill the cache.")
]


def load_file(file: Path, templates: list[Path] | None = None) -> Loaded:
    """Load a pipeline, and name any files that were left out because git ignores them."""
    loaded = load(file)
    add_templates(loaded, as_paths(templates))
    if names := loaded.git_ignored:
        note = f"note: git ignores {one_line(', '.join(names), 200)}, so `files` leaves that behind"
        console(stderr=True).print(plain(note, "yellow"))
    return loaded


def parse_params(pairs: list[str] | None, option: str = "-p") -> dict[str, str]:
    """Options such as `-p name=value` as a mapping. The compiler converts a parameter's text."""
    values: dict[str, str] = {}
    for pair in pairs or []:
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise Refused("invalid", f"{option} {quote(pair)}: write {option} name=value")
        if name in values:
            raise Refused("invalid", f"{option} {name} is given twice. Remove one.")
        if valid_unicode(pair) != pair:
            raise Refused("invalid", f"{option} {quote(name)}: the value is not UTF-8 text")
        values[name] = value
    return values
