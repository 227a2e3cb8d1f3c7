"""The client connects as its kubeconfig says: whom it trusts, and who it claims to be."""

import asyncio
import ssl

import pytest

from refloat_executor.backends.kubernetes.client.api import ApiError
from tests.support.api_server import ApiServer, open_api
from tests.support.credentials import certificate


@pytest.fixture
def tls(tmp_path):
    """The server's side, with the certificate in server.pem."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate(tmp_path, "server"))
    return context


async def call(server, api):
    """Make one call, and return the request as the server got it."""

    async def answer():
        request = await server.next_request()
        await request.reply({})
        return request

    answering = asyncio.create_task(answer())
    try:
        await api.call("GET", "/version")
        return await answering
    finally:
        answering.cancel()


async def test_the_authority_and_the_client_certificate_are_used(tls, kubeconfig, tmp_path):
    cert, key = certificate(tmp_path, "client")
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_verify_locations(cert)
    async with ApiServer(tls) as server:
        server.write_kubeconfig(
            kubeconfig,
            cluster={"certificate-authority": tmp_path / "server.pem"},
            user={"client-certificate": cert, "client-key": key},
        )
        async with open_api() as api:
            assert "Authorization" not in (await call(server, api)).headers


async def test_a_server_that_the_authority_did_not_sign_is_refused(tls, kubeconfig, tmp_path):
    other, _ = certificate(tmp_path, "other")
    async with ApiServer(tls) as server:
        server.write_kubeconfig(kubeconfig, cluster={"certificate-authority": other})
        async with open_api() as api:
            with pytest.raises(ApiError) as raised:
                await call(server, api)
    assert (raised.value.reason, raised.value.may_have_taken_effect) == ("BadCertificate", False)


async def test_a_kubeconfig_can_turn_verification_off(tls, kubeconfig):
    async with ApiServer(tls) as server:
        server.write_kubeconfig(kubeconfig, cluster={"insecure-skip-tls-verify": True})
        async with open_api() as api:
            assert (await call(server, api)).headers["Authorization"] == "Bearer test"


@pytest.mark.parametrize("is_websocket", [False, True])
async def test_closing_leaves_no_socket_of_a_cancelled_request(
    tls, kubeconfig, tmp_path, is_websocket
):
    async def ask(api):
        if is_websocket:
            async with api.websocket("/exec", ()):
                pass
        else:
            await api.call("GET", "/version")

    async with ApiServer(tls) as server:
        server.write_kubeconfig(
            kubeconfig, cluster={"certificate-authority": tmp_path / "server.pem"}
        )
        async with open_api() as api:
            asking = asyncio.create_task(ask(api))
            request = await server.next_request()
            request.stop_reading()
            [connection] = api._session.connector._acquired
            socket = connection.transport.get_extra_info("socket")
            asking.cancel()
            await asyncio.wait([asking])
        descriptor = socket.fileno()
        request.cut()
    assert descriptor == -1
