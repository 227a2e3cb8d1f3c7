"""`refloat login` and `refloat logout`, which sign this machine's commands in to a gateway."""

import re
import threading
import webbrowser
from contextlib import suppress
from typing import Annotated

import typer

from refloat.common.errors import RefloatError, Refused
from refloat.config.login import Login, login_file, read_login, write_login
from refloat.config.settings import Settings, load_client_settings, load_settings
from refloat.display.text import console, plain
from refloat_cli.app import command
from refloat_cli.connect import open_session


@command(is_client=False)
async def login(
    settings: Settings,
    url: Annotated[
        str | None,
        typer.Argument(help="The gateway. Without it, show who is signed in, or change --project."),
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the link, or only print it.")] = True,
) -> int:
    """Sign in through a browser. Commands and clients then use this gateway."""
    from refloat.client.http_transport import HttpTransport
    from refloat.client.signing_in import sign_in, sign_out

    def show(link: str, code: str) -> None:
        print(f"Open this link, and confirm that it shows the code {code}:\n{link}", flush=True)
        if browser:  # In a thread, because `open` can block until the browser is closed.
            threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()

    earlier = None
    with suppress(Refused):
        earlier = read_login(settings.home)
    if url:
        address = re.split("[?#]", url if "://" in url else f"https://{url}")[0]  # As it is pasted.
        url = load_settings(url=address).url or ""
        current = Login(url=url, token=await sign_in(url, show), project=None)
        write_login(settings.home, current)
        with suppress(RefloatError):
            if earlier:
                await sign_out(earlier.url, earlier.token)
    elif earlier:
        current, url = earlier, earlier.url
    else:
        raise Refused("invalid", "nobody is signed in. Run `refloat login URL`.")
    await (transport := await HttpTransport.open(url, current.token, None)).close()
    caller, out, notes = transport.caller, console(), []
    if settings.project in caller.projects:
        current.project = settings.project
        write_login(settings.home, current)
    elif settings.project:
        notes.append(f"you have no role in {settings.project}, so it is not chosen")
    out.print(plain(f"Signed in to {url} as {caller.name}."))
    chosen = current.project or caller.project
    for name, roles in caller.projects.items():
        out.print(plain(f"{'*' if name == chosen else ' '} {name}: {', '.join(roles)}"))
    if not caller.projects:
        notes.append("you have no role in any project. Ask an admin for one")
    elif not chosen:
        notes.append("choose a project with `refloat login --project NAME`")
    if settings.nats_url or settings.token or settings.url not in (None, url):
        notes.append("REFLOAT_NATS_URL, REFLOAT_URL or REFLOAT_TOKEN is set, and goes before this")
    for note in notes:
        console(stderr=True).print(plain(f"note: {note}", "yellow"))
    return 0


@command(is_client=False)
async def logout(
    settings: Settings,
    user: Annotated[
        str | None, typer.Option(help="As an admin, sign this person out everywhere instead.")
    ] = None,
) -> int:
    """End the session of `refloat login`. Commands and clients then use this machine again."""
    from refloat.client.signing_in import sign_out

    if user is not None:
        async with open_session(
            load_client_settings(**settings.model_dump(exclude_unset=True))
        ) as session:
            await session.transport.sign_out(user)
        console().print(plain(f"Signed {user} out. Their triggers stop until they sign in again."))
        return 0
    found = None
    with suppress(Refused):
        found = read_login(settings.home)
    login_file(settings.home).unlink(missing_ok=True)
    try:
        if found:
            await sign_out(found.url, found.token)
    except RefloatError as error:
        note = f"note: the session is forgotten here, but lasts until it expires: {error}"
        console(stderr=True).print(plain(note, "yellow"))
    console().print(plain(f"Signed out of {found.url}." if found else "Nobody was signed in."))
    return 0
