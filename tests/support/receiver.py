"""An HTTP server on loopback that takes notifications."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestServer


@asynccontextmanager
async def receiving():
    """Gives its `address`, the `taken` paths and bodies, a `status` to answer with, and its `refusals`."""
    receiver = SimpleNamespace(taken=[], status=200, refusals=0)

    async def take(request):
        if receiver.status == 200:
            receiver.taken.append((request.path, await request.json()))
        else:
            receiver.refusals += 1
        return web.Response(status=receiver.status)

    app = web.Application()
    app.router.add_post("/{name}", take)
    async with TestServer(app) as server:
        receiver.address = f"127.0.0.1:{server.port}"
        yield receiver
