"""A container's log is masked and capped, while its listener gets all of it."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

from refloat_executor.backends.kubernetes.client.logs import LogFollower
from refloat_executor.masking import Mask
from refloat_executor.storage import capped_log
from tests.support.api_server import ApiServer, open_api
from tests.support.waiting import TIMEOUT, eventually


async def test_a_long_log_keeps_its_ends_and_its_metrics(kubeconfig, tmp_path, monkeypatch):
    monkeypatch.setattr(capped_log, "START_BYTES", 1000)
    monkeypatch.setattr(capped_log, "END_BYTES", 1000)
    lines = [f"hunter2 step={number}\n" for number in range(5000)]
    stream = "".join(f"2030-01-01T00:00:00.{n:09}Z {line}" for n, line in enumerate(lines)).encode()
    secrets = SimpleNamespace(mask=Mask(), withheld=None, refresh=lambda: asyncio.sleep(0))
    secrets.mask.add("a password", b"hunter2")
    path, heard = tmp_path / "log", bytearray()
    async with ApiServer() as server:
        server.write_kubeconfig(kubeconfig)
        async with open_api() as api:
            with closing(capped_log.CappedLog(path)) as file:
                log = LogFollower(api, "/pod", "main", file, secrets, asyncio.Event(), "[a] ")
                log.listener = heard.extend
                await (await server.next_request()).write(stream[:100_000])
                await eventually(lambda: b"step=1000" in heard)
                finishing = asyncio.create_task(log.finish(TIMEOUT))
                request = await server.next_request()
                await request.write(stream)
                request.end()
                await finishing
    capped_log.complete_log(path)

    kept = path.read_text()
    assert heard.decode() == "".join(lines)
    assert kept.startswith("[a] *** step=0\n")
    assert kept.endswith("[a] *** step=4999\n")
    assert "hunter2" not in kept
    assert len(kept) < len(heard) / 2
