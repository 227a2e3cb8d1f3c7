"""`exec` streams both ways over a WebSocket, and tells a failed script from a lost connection."""

import asyncio
import json
import ssl
from contextlib import asynccontextmanager

import pytest

from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.exec import CommandFailed, exec_script
from tests.support.api_server import ApiServer, open_api
from tests.support.credentials import certificate


@pytest.fixture
def executing(kubeconfig, tmp_path):
    """Starts a script over TLS. Gives its task, and the server's request and WebSocket."""

    @asynccontextmanager
    async def executing(**streams):
        cert, key = certificate(tmp_path, "server")
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(cert, key)
        async with ApiServer(tls) as server:
            server.write_kubeconfig(kubeconfig, cluster={"certificate-authority": cert})
            async with open_api() as api:
                script = asyncio.create_task(exec_script(api, "/pods/p", "fill", "cat", **streams))
                request = await server.next_request()
                yield script, request, await request.upgrade("v4.channel.k8s.io")

    return executing


async def finish(websocket, **status):
    await websocket.send_bytes(b"\3" + json.dumps(status).encode())
    await websocket.close()


async def test_input_and_output_are_streamed(executing):
    output = bytearray()
    streams = {"stdin": iter([b"one", b"two"]), "stdout": output.extend}
    async with executing(**streams) as (script, request, websocket):
        assert (request.user, request.query["container"]) == ("test", "fill")
        assert [await websocket.receive_bytes() for _ in range(2)] == [b"\0one", b"\0two"]
        for message in (b"\1first ", b"\2a warning", b"\1second"):
            await websocket.send_bytes(message)
        await finish(websocket, status="Success")
        await script
    assert output == b"first second"


async def test_a_script_that_fails_gives_its_standard_error(executing):
    async with executing() as (script, _, websocket):
        await websocket.send_bytes(b"\2\n\n\nno space left\n")
        await finish(websocket, status="Failure", reason="NonZeroExitCode")
        with pytest.raises(CommandFailed, match=r"^no space left$"):
            await script


async def test_a_connection_that_is_cut_is_no_success(executing):
    async with executing() as (script, request, _):
        request.cut()
        with pytest.raises(ApiError) as raised:
            await script
    assert raised.value.reason == "Unreachable"
