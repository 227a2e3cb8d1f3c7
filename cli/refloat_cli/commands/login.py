"""`refloat login` and `refloat logout`, which sign this machine's commands in to a gateway."""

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
    url: Annotated[str, typer.Argument(help="The gateway, such as https://refloat.example.com.")],
    browser: Annotated[bool, typer.Option(help="Open the link, or only print it.")] = True,
) -> int:
    """Sign in through a browser. Commands and clients then use this gateway."""
    from refloat.client.http_transport import HttpTransport
    from refloat.client.signing_in import sign_in, sign_out

    def show(link: str, code: str) -> None:
        print(f"Open this link, and confirm that it shows the code {code}:\n{link}", flush=True)
        if browser:  # In a thread, because `open` can block until the browser is closed.
            threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()

    url = load_settings(url=url if "://" in url else f"https://{url}").url or ""
    token = await sign_in(url, show)
    with suppress(RefloatError):
        if earlier := read_login(settings.home):
            await sign_out(earlier.url, earlier.token)
    write_login(settings.home, Login(url=url, token=token, project=settings.project))
    await (transport := await HttpTransport.open(url, token, None)).close()
    caller, out = transport.caller, console()
    out.print(plain(f"Signed in to {url} as {caller.name}."))
    chosen = settings.project or caller.project
    for name, roles in caller.projects.items():
        out.print(plain(f"{'*' if name == chosen else ' '} {name}: {', '.join(roles)}"))
    notes = [f"you have no role in {chosen or 'any project'}. Ask an admin for one"]
    if chosen in caller.projects:
        notes = []
    elif caller.projects and not chosen:
        notes = ["choose a project with --project or REFLOAT_PROJECT"]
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
