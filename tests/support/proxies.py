"""Proxies that a test puts between a service and its server, to inject network faults."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import web


class TcpProxy:
    """A TCP proxy whose connections a test can cut or hold up.

    `cut` drops every connection, and new ones too until `is_cut` is set to False. So does a `target`
    of None, for new ones. While `flowing` is cleared, connections stay open and their data waits. If
    a client sends the bytes `late`, the proxy waits half a second before it passes them on.
    """

    def __init__(self, host=None, port=None, late=None):
        self.target, self._writers, self.is_cut = host and (host, port), set(), False
        self._late, self.has_paused = late, False
        self.flowing = asyncio.Event()
        self.flowing.set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        self.flowing.set()
        await asyncio.sleep(0)

    def cut(self):
        self.is_cut = True
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        ends = [writer]
        try:
            if self.target and not self.is_cut:
                server_reader, server_writer = await asyncio.open_connection(*self.target)
                ends.append(server_writer)
            if self.target and not self.is_cut:  # Either may have changed meanwhile.
                self._writers.update(ends)
                await asyncio.gather(
                    self._pump(reader, server_writer, self._late), self._pump(server_reader, writer)
                )
        except OSError:
            pass
        finally:
            self._writers.difference_update(ends)
            for end in ends:
                if not end.is_closing():
                    end.transport.abort()

    async def _pump(self, reader, writer, late=None):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                await self.flowing.wait()
                if late and late in data:
                    writer.write(data[: data.index(late)])
                    data, self.has_paused = data[data.index(late) :], True
                    await asyncio.sleep(0.5)
                writer.write(data)
                await writer.drain()
        writer.close()


class ApiProxy:
    """An HTTP proxy for the Kubernetes API server, which injects faults.

    Each request to create an object takes the next entry of `faults`: an HTTP status to answer
    with, or "lost reply" to create the object and then drop the connection. The first two watches
    of pods expire at once with status 410. A request without the current `token` gets 401.
    """

    def __init__(self):
        self.faults, self.token = [], "first"
        self.created, self.expired_watches = [], 0

    @asynccontextmanager
    async def serving(self, upstream, token):
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        connector = aiohttp.TCPConnector(ssl=False)
        async with aiohttp.ClientSession(
            upstream, headers=headers, connector=connector
        ) as self._session:
            runner = web.ServerRunner(
                web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1
            )
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
            await runner.cleanup()

    async def _handle(self, request):
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return web.json_response(
                {"reason": "Unauthorized", "message": "Unauthorized"}, status=401
            )
        if "watch" in request.query and request.path.endswith("/pods") and self.expired_watches < 2:
            self.expired_watches += 1
            gone = {"type": "ERROR", "object": {"code": 410, "message": "too old resource version"}}
            return web.Response(text=json.dumps(gone) + "\n")
        creates = request.method == "POST" and "dryRun" not in request.query
        fault = self.faults.pop(0) if creates and self.faults else None
        if isinstance(fault, int):
            return web.Response(
                status=fault, text="Please try again later.", headers={"Retry-After": "1"}
            )
        async with self._session.request(
            request.method, request.rel_url, data=await request.read() or None
        ) as reply:
            if creates and reply.status == 201:
                self.created.append(json.loads(await request.read())["metadata"]["name"])
            if fault == "lost reply":
                request.transport.abort()
                return web.Response()
            response = web.StreamResponse(status=reply.status)
            with suppress(ConnectionError):
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    await response.write(chunk)
            return response
