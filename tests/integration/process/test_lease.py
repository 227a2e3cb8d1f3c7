"""An attempt never runs beside its replacement, and a short outage costs no work."""

import asyncio
import signal

import pytest

from refloat_executor.attempts import claims
from tests.support.pipelines import held_pids, is_alive, verdicts, write
from tests.support.proxies import TcpProxy
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

# A later attempt fails if the first is still running.
TRAINING = """
    tasks:
      train:
        script: |
          if [ $REFLOAT_ATTEMPT = 1 ]; then HOLD; else test ! -e /proc/$(cat "$SCRATCH/pids"); fi
"""
LOST = [("system", "executor-lost"), None]


async def test_an_executor_that_is_cut_off_loses_its_process_first(
    nats, start, runner, tmp_path, monkeypatch
):
    # The lease is longer than the silence after which a holder counts as dead, so a takeover that
    # ignored the lease would find the first attempt still running.
    monkeypatch.setattr(claims, "LEASE", 20)
    await start("compiler", "scheduler", "retry")
    async with TcpProxy("127.0.0.1", nats.port) as proxy:
        # With a home of its own, it is as far out of reach as on another machine.
        far = {"nats_url": nats.url.replace(str(nats.port), str(proxy.port))}
        await start("executor", home=tmp_path / "far", **far)
        run_id = await runner.submit(TRAINING)
        await runner.held()
        await start("executor")
        proxy.cut()
        run = await runner.wait(run_id)
        proxy.is_cut = False
        await start.stop()
    assert verdicts(run.node("train")) == LOST


async def test_a_paused_executor_loses_its_process_first(nats, start, runner, cli, tmp_path):
    await start("compiler", "scheduler", "retry")
    far = {"REFLOAT_NATS_URL": nats.url, "REFLOAT_HOME": str(tmp_path / "far")}
    executor = await asyncio.to_thread(cli.start("serve", "executor", **far).ready)
    run_id = await runner.submit(TRAINING)
    await runner.held()
    await start("executor")
    executor.signal(signal.SIGSTOP)
    run = await runner.wait(run_id)
    executor.signal(signal.SIGCONT)
    assert verdicts(run.node("train")) == LOST


async def test_only_an_outage_longer_than_the_lease_costs_an_attempt(
    nats, start, runner, tmp_path, monkeypatch
):
    monkeypatch.setattr(claims, "LEASE", 15)
    await start()
    run_id = await runner.submit(TRAINING)
    [pid] = await runner.held()
    nats.kill()
    nats.start()
    await asyncio.sleep(claims.LEASE + 2)  # The lease would have ended by now.
    assert is_alive(pid)

    nats.kill()
    await eventually(lambda: not is_alive(pid))
    nats.start()
    await eventually(lambda: runner.client._bus.nc.is_connected)
    run = await runner.wait(run_id)
    assert verdicts(run.node("train")) == LOST
    assert "lost touch with the bus" in run.node("train").attempts[0].failure.message


async def test_a_paused_command_loses_nothing(cli, tmp_path):
    command = cli.start("run", write(tmp_path, TRAINING), "--json")
    await asyncio.to_thread(held_pids, tmp_path)
    command.signal(signal.SIGSTOP)
    await asyncio.sleep(claims.LEASE + 2)
    command.signal(signal.SIGCONT)
    (tmp_path / "gate").touch()
    assert len(command.finish().json["nodes"][0]["attempts"]) == 1
