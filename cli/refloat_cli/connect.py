"""Opens the session that the settings call for: with a deployment, or in embedded mode.

It is apart from `session.py`, because `EmbeddedSession` imports that module.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from refloat.common.errors import Refused
from refloat.config.settings import Settings
from refloat_cli.session import Session


@asynccontextmanager
async def open_session(settings: Settings) -> AsyncIterator[Session]:
    if not settings.is_embedded:
        from refloat.client.asynchronous import client_for

        async with client_for(settings) as client:
            yield Session(client, settings)
        return
    from refloat.config.operator_file import OperatorFile
    from refloat_cli.embedded.session import EmbeddedSession

    if settings.project and settings.project not in OperatorFile(settings).current.projects:
        fix = "If a gateway has it, run `refloat login URL`."
        raise Refused("not_found", f"this machine has no project {settings.project}. {fix}")
    async with AsyncExitStack() as stack:
        yield await EmbeddedSession.open(settings, stack)
