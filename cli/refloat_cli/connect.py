"""Opens the session that the settings call for: with a deployment, or in embedded mode.

It is apart from `session.py`, because `EmbeddedSession` imports that module.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from refloat.config.settings import Settings
from refloat_cli.session import Session


@asynccontextmanager
async def open_session(settings: Settings) -> AsyncIterator[Session]:
    if settings.nats_url is not None:
        from refloat.client.asynchronous import Client

        async with Client(settings.nats_url, prefix=settings.prefix) as client:
            yield Session(client, settings)
        return
    from refloat_cli.embedded.session import EmbeddedSession

    async with AsyncExitStack() as stack:
        yield await EmbeddedSession.open(settings, stack)
