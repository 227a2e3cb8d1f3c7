"""A migration loses nothing when its service or its server is killed, however often.

REFLOAT_TEST_CHAOS_SEED and REFLOAT_TEST_CHAOS_ROUNDS give other moments, or more migrations.
"""

import asyncio
import json
import os
import random
import signal
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from refloat.bus.connect import connect
from refloat.bus.journal import Journal
from refloat.bus.stored_format import stored_format
from refloat.config.settings import load_settings
from refloat.protocol.events import FORMAT_VERSION
from tests.chaos.forks import forking, send
from tests.compatibility.old_home import STATES
from tests.support.nats import Nats
from tests.support.waiting import eventually

SEED = int(os.environ.get("REFLOAT_TEST_CHAOS_SEED", 1))
ROUNDS = int(os.environ.get("REFLOAT_TEST_CHAOS_ROUNDS", 1))


@asynccontextmanager
async def connected(server):
    bus = await connect(load_settings(nats_url=server.url), migrating=True)
    try:
        yield bus
    finally:
        await bus.nc.close()


async def journals(server):
    async with connected(server) as bus:
        return {
            run: [e async for commit in Journal(bus, run).read() for e in commit] for run in STATES
        }


def restart(server):
    server.kill()
    server.port = None  # Another test may take the old one meanwhile.
    server.start()


async def migrate_until_killed(server, fork, writes, kills_server):
    """Starts a service, and kills it after so many writes. Returns whether the migration is over."""
    async with connected(server) as bus:
        seen, log = 0, server.folder / "service.log"

        async def count(_):
            nonlocal seen
            if (seen := seen + 1) == writes:
                if kills_server:
                    server.process.kill()
                send(service, signal.SIGKILL)

        for subject in (bus.topology.journal("*"), "$JS.API.STREAM.PURGE.*"):
            await bus.nc.subscribe(subject, cb=count)
        await bus.js.account_info()  # After this round trip, the server knows the subscriptions.
        log.write_text("")
        # The tuner writes to no journal, apart from migrating it.
        service = fork(["serve", "tuner"], {"REFLOAT_NATS_URL": server.url}, log)
        try:
            await eventually(lambda: not service.is_running() or '"ready"' in log.read_text())
        finally:
            send(service, signal.SIGKILL)
        assert seen >= writes or '"ready"' in log.read_text(), log.read_text()
        if kills_server and seen >= writes:
            await bus.nc.close()
            restart(server)
    async with connected(server) as bus:
        return await stored_format(bus) == FORMAT_VERSION


@pytest.mark.slow
@pytest.mark.timeout(600 + 60 * ROUNDS)
async def test_a_migration_that_is_killed_again_and_again_loses_nothing(old_home, cli, tmp_path):
    rng, kills = random.Random(SEED), Counter()
    with forking() as fork:
        for _ in range(ROUNDS):
            old_home.restore()
            with Nats(tmp_path / "nats", store=old_home.path / "server") as server:
                before = await journals(server)
                while True:
                    victim = rng.choice(["service", "service and server"])
                    writes = rng.randint(1, 60)
                    if await migrate_until_killed(server, fork, writes, "server" in victim):
                        break
                    kills[f"kill the {victim}"] += 1
                restart(server)  # What the migration has removed must not come back.
                after = await journals(server)
            for run, events in after.items():
                assert [(e.seq, e.type, e.time, e.version) for e in events] == [
                    (e.seq, e.type, e.time, FORMAT_VERSION) for e in before[run]
                ]
    assert kills, "no kill came in the middle of a migration"
    assert await asyncio.to_thread(old_home.differences, cli, ["failed", "kfp", "orphan"]) == []
    totals = {"faults in migrations": kills, "work": {"migrations": ROUNDS}}
    (tmp_path / "totals.json").write_text(json.dumps(totals))
