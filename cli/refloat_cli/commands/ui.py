"""`refloat ui`, which opens the dashboard, and starts a gateway if none is running."""

import threading
import webbrowser
from typing import Annotated, get_args

import typer

from refloat.config.settings import Settings
from refloat.plan.model import BackendName
from refloat.protocol.commands import check_run_id
from refloat_cli.app import command
from refloat_cli.connect import open_session


@command()
async def ui(
    settings: Settings,
    run_id: Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run to show.")] = None,
    browser: Annotated[bool, typer.Option(help="Open it, or only print the link.")] = True,
) -> int:
    """Open the dashboard, signed in.

    If no gateway is running for this home, run one until Ctrl-C.
    """
    from refloat_gateway.auth.tickets import ticket
    from refloat_gateway.token_file import running_gateway

    def show(url: str, token: str | None) -> None:
        page = f"runs/{check_run_id(run_id)}" if run_id else ""
        link = f"{url}/{f'?project={settings.project}' if settings.project else ''}#/{page}"
        if token:
            link += f"?signin={ticket(token, '/api/v1/token')}"
        how = ", with a sign-in that is good for two minutes" if token else ""
        print(f"The dashboard{how}:\n{link}", flush=True)
        if browser:  # In a thread, because `open` can block until the browser is closed.
            threading.Thread(target=webbrowser.open, args=[link]).start()

    if settings.url:
        from refloat.client.http_transport import HttpTransport

        await (gateways := await HttpTransport.open(settings.url, settings.token, None)).close()
        show(settings.url, settings.token if gateways.caller.is_trusted else None)
        return 0
    if found := running_gateway(settings.home):
        show(found.url, found.token)
        return 0
    from refloat_gateway.service import Gateway

    async with open_session(settings) as session:
        await session.ensure_control_services()
        await session.ensure_executor(settings.backend)
        await session.ensure_catalog_services()

        def may_fire() -> bool:
            return any(map(session.has_lasting_executor, get_args(BackendName)))

        hooks = session.run_attempts, may_fire, session.is_running
        async with Gateway(session.settings, *hooks) as gateway:
            show(gateway.url, gateway.token)
            print("Ctrl-C closes it.", flush=True)
            await gateway.closed.wait()
            raise gateway.why_closed()
