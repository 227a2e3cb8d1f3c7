"""A stand-in for the Kubernetes API server, on loopback. The test writes each reply by hand."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web

from refloat_executor.backends.kubernetes.client.api import Api
from tests.support.waiting import TIMEOUT


class Request:
    """A request that stays open until the test ends it."""

    def __init__(self, request):
        self.query, self.headers = dict(request.query), request.headers
        self.response, self.ended = web.StreamResponse(), asyncio.Event()
        self._request = request
        self.user = self.headers.get("Authorization", "").removeprefix("Bearer ")
        """The name in the client's certificate, or else its token."""
        if certificate := request.get_extra_info("peercert"):
            self.user = certificate["subject"][0][0][1]

    async def write(self, data):
        await self.response.prepare(self._request)
        await self.response.write(data)

    async def reply(self, body, status=200):
        self.response.set_status(status)
        await self.write(json.dumps(body).encode())
        self.end()

    async def upgrade(self, protocol):
        """Accept the request as a WebSocket, and return that."""
        self.response = web.WebSocketResponse(protocols=[protocol])
        await self.response.prepare(self._request)
        return self.response

    def end(self):
        self.ended.set()

    def stop_reading(self):
        """Read nothing more from the socket, so that a TLS shutdown gets no answer."""
        self._request.transport._ssl_protocol._transport.pause_reading()

    def cut(self):
        """Drop the connection without ending the reply."""
        self._request.transport.abort()


class ApiServer:
    def __init__(self, tls=None):
        self._tls, self._requests = tls, asyncio.Queue()

    async def __aenter__(self):
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._tls).start()
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def next_request(self):
        async with asyncio.timeout(TIMEOUT):
            return await self._requests.get()

    def write_kubeconfig(self, path, cluster=None, user=None):
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": self.url, **(cluster or {})}}],
            "users": [{"name": "test", "user": user or {"token": "test"}}],
        }
        path.write_text(json.dumps(config, default=str))

    async def _answer(self, request):
        self._requests.put_nowait(request)

    async def _handle(self, raw):
        request = Request(raw)
        try:
            await self._answer(request)
            await request.ended.wait()
        finally:  # The client may hang up first.
            request.end()
        return request.response


@asynccontextmanager
async def open_api():
    """The executor's own client, for the server that $KUBECONFIG names."""
    api = Api()
    await api.open(None)
    try:
        yield api
    finally:
        await api.close()
