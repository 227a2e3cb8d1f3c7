"""Connecting to NATS with a token, TLS or a creds file, and refusals for lack of room or version."""

import pytest

from refloat import Client, Refused, Unreachable
from tests.support.credentials import certificate, operator_mode
from tests.support.nats import Nats
from tests.support.pipelines import Runner
from tests.support.waiting import eventually

PRINT_ENV = "tasks: {t: {command: [env]}}"


# nats-py never closes the plain writer beneath TLS, which warns if it is collected while the TLS
# layer is still closing their socket.
@pytest.mark.filterwarnings("ignore:unclosed <StreamWriter:ResourceWarning")
async def test_tls_with_a_client_certificate_and_a_token(start, tmp_path, monkeypatch):
    (cert, key), (own_cert, own_key) = (
        certificate(tmp_path, "server"),
        certificate(tmp_path, "client"),
    )
    config = f'authorization {{ token: hush }}\ntls {{ cert_file: "{cert}", key_file: "{key}", ca_file: "{own_cert}", verify: true }}'
    with Nats(tmp_path / "secure", config) as server:
        for name, value in (
            ("CA", own_cert),
            ("CERT", own_cert),
            ("KEY", own_key),
            ("TOKEN", "wrong"),
        ):
            monkeypatch.setenv(f"REFLOAT_NATS_{name}", str(value))
        for name, right in (("CA", cert), ("TOKEN", "hush")):
            with pytest.raises(Unreachable, match=f"REFLOAT_NATS_{name}"):
                await start("retry", nats_url=server.url)
            with pytest.raises(Unreachable, match=f"REFLOAT_NATS_{name}"):
                await Client(server.url).__aenter__()
            monkeypatch.setenv(f"REFLOAT_NATS_{name}", str(right))
        await start(nats_url=server.url)
        async with Client(server.url) as client:
            runner = Runner(client, tmp_path)
            seen = await runner.log(await runner.run(PRINT_ENV), "t")
        await start.stop()
    assert ("REFLOAT_RUN_ID" in seen, "hush" in seen) == (True, False)


async def test_a_server_without_tls_is_refused_if_tls_is_asked_for(start, tmp_path):
    with pytest.raises(Unreachable, match="secure connection"):
        await start("retry", nats_ca=certificate(tmp_path, "server")[0])


async def test_a_creds_file_and_an_account_that_fills_up(start, tmp_path, monkeypatch):
    config, creds = operator_mode(tmp_path, storage=8 << 20)
    monkeypatch.setenv("REFLOAT_NATS_CREDS", str(creds))
    with Nats(tmp_path / "operated", config) as server:
        await start(nats_url=server.url)
        async with Client(server.url) as client:
            runner = Runner(client, tmp_path)
            held = await runner.submit("tasks: {t: {script: 'HOLD'}}")
            await runner.held()
            store = await client._bus.js.create_object_store("BALLAST")
            await store.put("ballast", bytes(6450 << 10))

            async def refused():
                try:
                    await runner.run(PRINT_ENV)
                except Refused as refusal:
                    return refusal

            refusal = await eventually(refused)
            (tmp_path / "gate").touch()
            assert (await runner.wait(held)).state == "succeeded"
            await store.delete("ballast")
            assert (await runner.run(PRINT_ENV)).state == "succeeded"
        await start.stop()
    assert (refusal.code, "7 of its 8 MiB" in refusal.message) == ("full", True)


async def test_an_executor_with_a_full_disk_refuses_new_runs(start, runner):
    await start(min_free="1000Ti")
    with pytest.raises(Refused, match=r"no room for a new run: an executor has \d+ MiB left"):
        await runner.submit(PRINT_ENV)


async def test_replicas_are_refused_on_a_server_that_is_too_old(start, monkeypatch):
    monkeypatch.setattr("refloat.bus.streams.MIN_VERSION_FOR_REPLICAS", (9, 0, 0))
    with pytest.raises(Refused, match=r"replicated streams need nats-server 9\.0\.0"):
        await start("scheduler", nats_replicas=3)
