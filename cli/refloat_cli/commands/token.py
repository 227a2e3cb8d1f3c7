"""`refloat token`, whose commands manage a project's API tokens."""

from typing import Annotated, TypeAlias, get_args

import typer
from pydantic import ValidationError

from refloat.common.errors import Refused
from refloat.common.problems import quote, suggest
from refloat.common.teams import Role
from refloat.config.settings import Settings
from refloat.display import teams
from refloat.display.text import console, plain, print_json
from refloat.protocol.access import NewToken
from refloat_cli.app import app, command
from refloat_cli.arguments import AsJson
from refloat_cli.connect import open_session

_Name: TypeAlias = Annotated[str, typer.Argument(help="The token's name, such as ci.")]

tokens = typer.Typer(help="Create, list and revoke API tokens for programs.", no_args_is_help=True)
app.add_typer(tokens, name="token")


@command(group=tokens)
async def create(
    settings: Settings,
    name: _Name,
    role: Annotated[str, typer.Option(help="viewer, runner, approver or admin.")],
    expires: Annotated[str, typer.Option(help="How long it is valid.")] = "90d",
    as_json: AsJson = False,
) -> int:
    """Create a token for one project, and print it. It cannot be shown again."""
    if role not in (roles := get_args(Role)):
        raise Refused(
            "invalid", f"--role: there is no {quote(role)}. {suggest(role, roles, 'roles')}"
        )
    try:
        new = NewToken.model_validate({"name": name, "role": role, "expires": expires})
    except ValidationError:
        fix = "Use up to 63 letters, digits, _ and -, starting with a letter or a digit."
        raise Refused("invalid", f"{quote(name)} cannot name a token. {fix}") from None
    async with open_session(settings) as session:
        created = await session.transport.create_token(new)
    if as_json:
        print_json(created)
    else:
        what = f"{name} is a {role} of {created.project} until {teams.time(created.expires_at)}"
        console(stderr=True).print(plain(f"{what}. Its token is shown only now:"))
        print(created.token)
    return 0


@command("list", group=tokens)
async def list_tokens(settings: Settings, as_json: AsJson = False) -> int:
    """List a project's tokens, without their secrets."""
    async with open_session(settings) as session:
        found = await session.transport.tokens()
    if as_json:
        print_json({"tokens": found})
    elif found:
        console().print(teams.token_table(found), soft_wrap=False)
    else:
        console().print("This project has no tokens. `refloat token create` makes one.")
    return 0


@command(group=tokens)
async def revoke(settings: Settings, name: _Name, as_json: AsJson = False) -> int:
    """Revoke a token at once. That also ends its open streams, and stops its triggers."""
    async with open_session(settings) as session:
        await session.transport.revoke_token(name)
    if as_json:
        print_json({"name": name, "revoked": True})
    else:
        console().print(plain(f"Revoked {name}."))
    return 0
