"""The client connects as its kubeconfig says: whom it trusts, and who it claims to be."""

import asyncio
import json
import ssl
import subprocess

import pytest

from refloat_executor.backends.kubernetes.client.api import ApiError
from tests.support.api_server import ApiServer, open_api
from tests.support.credentials import certificate
from tests.support.waiting import eventually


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


async def test_an_authority_without_modern_extensions_is_trusted(kubeconfig, tmp_path, monkeypatch):
    """Python 3.13 makes strict checks the default, which this test does for any version."""

    def strict_context(create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict_context)
    authority, authority_key = certificate(tmp_path, "authority")  # It has no key usage.
    cert, key = certificate(tmp_path, "server")
    request = ["-key", key, "-subj", "/CN=server", "-addext", "subjectAltName=IP:127.0.0.1"]
    signing = ["-CA", authority, "-CAkey", authority_key, "-out", cert]
    subprocess.run(["openssl", "req", "-x509", *request, *signing], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    async with ApiServer(tls) as server:
        server.write_kubeconfig(kubeconfig, cluster={"certificate-authority": authority})
        async with open_api() as api:
            assert (await call(server, api)).headers["Authorization"] == "Bearer test"


def plug_in(folder, **status):
    """Returns a kubeconfig's user whose exec plug-in gives `status` from now on."""
    version = "client.authentication.k8s.io/v1"
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": status}
    (folder / "answer").write_text(json.dumps(answer))
    return {"exec": {"apiVersion": version, "command": "cat", "args": [folder / "answer"]}}


def certificate_plug_in(folder, name):
    cert, key = certificate(folder, name)
    return plug_in(folder, clientCertificateData=cert.read_text(), clientKeyData=key.read_text())


@pytest.mark.parametrize("kind", ["token", "certificate"])
async def test_what_a_plug_in_gives_is_renewed_unnoticed(tls, kubeconfig, tmp_path, kind):
    def issue(name):
        if kind == "token":
            return plug_in(tmp_path, token=name)
        user = certificate_plug_in(tmp_path, name)
        tls.verify_mode = ssl.CERT_REQUIRED
        tls.load_verify_locations(tmp_path / f"{name}.pem")
        return user

    async with ApiServer(tls) as server:
        trust = {"certificate-authority": tmp_path / "server.pem"}
        server.write_kubeconfig(kubeconfig, trust, issue("first"))
        async with open_api() as api:
            issue("second")
            asking = asyncio.create_task(api.call("GET", "/version"))
            for name, status in (("first", 401), ("second", 200)):
                request = await server.next_request()
                assert request.user == name
                await request.reply({"message": name}, status)
            assert await asking == {"message": "second"}


async def test_a_certificate_that_the_handshake_refuses_is_renewed(tls, kubeconfig, tmp_path):
    async def is_accepted():
        try:
            return (await call(server, api)).user == "second"
        except ApiError:
            return False

    async with ApiServer(tls) as server:
        trust = {"certificate-authority": tmp_path / "server.pem"}
        server.write_kubeconfig(kubeconfig, trust, certificate_plug_in(tmp_path, "first"))
        async with open_api() as api:
            certificate_plug_in(tmp_path, "second")
            tls.verify_mode = ssl.CERT_REQUIRED
            tls.load_verify_locations(tmp_path / "second.pem")
            await eventually(is_accepted)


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
