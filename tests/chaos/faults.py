"""The kinds of fault, how often each comes, and the injector that deals them out."""

import asyncio
import random
import signal
from collections import Counter
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial

import psutil

from tests.chaos.forks import SERVICES, send
from tests.chaos.installation import REPLICAS
from tests.chaos.losses import STREAMS, Losses
from tests.support.disks import fill, sync

_ACK_WAITS = {
    "scheduler": 5,
    "compiler": 10,
    "executor": 6,
    "retry": 5,
    "tuner": 15,
    "triggers": 10,
}
_KILLS = {"scheduler": 10, "compiler": 5, "executor": 8, "retry": 5, "tuner": 4, "triggers": 8}
_INTERVAL = 0.65
"""The mean number of seconds from one fault to the next. Most last longer, so they overlap."""


class _Busy(Exception):
    """Another fault has the target. This one has done nothing, and comes again later."""


class FaultInjector:
    """Deals faults from a shuffled deck, so that every kind occurs in each round.

    A fault counts only if some run is under way when it begins.
    """

    def __init__(self, installation, seed, has_live_runs, only=""):
        """With `only`, the deck has just the kinds whose names contain one of its words."""
        self._site, self._rng, self._has_live_runs = (
            installation,
            random.Random(seed),
            has_live_runs,
        )
        self.faults, self.losses = Counter(), Losses(installation.servers[0])
        self._busy = set()
        kinds = {f"kill {name}": (_KILLS[name], partial(self._kill, name)) for name in SERVICES}
        kinds |= {f"pause {name}": (1, partial(self._pause, name)) for name in SERVICES}
        kinds |= {"slow a service": (4, self._slow), "stall a service briefly": (20, self._stall)}
        kinds["cut a service off"] = 30, self._cut
        if len(installation.servers) > 1:
            kinds |= {"kill a server": (1, self._kill_server), "partition": (2, self._partition)}
        else:
            kinds["kill a server"] = 2, self._kill_server
            kinds |= {"power cut": (1, self._cut_power), "full disk": (1, self._fill_disk)}
            kinds |= {f"damage {name}": (1, partial(self._damage, name)) for name in STREAMS}
        self.kinds = {
            name: kind
            for name, kind in kinds.items()
            if not only or any(word in name for word in only.split(","))
        }

    async def inject(self, rounds):
        """Returns when the deck has been dealt so many times, and the last fault is over."""
        deck = [name for name, (count, _) in self.kinds.items() for _ in range(count)]
        async with asyncio.TaskGroup() as group:
            for _ in range(rounds):
                for name in self._rng.sample(deck, len(deck)):
                    await asyncio.sleep(self._rng.uniform(0, 2 * _INTERVAL))
                    group.create_task(self._inject(name, random.Random(self._rng.random())))

    async def _inject(self, name, rng):
        while True:
            if self._has_live_runs():
                with suppress(_Busy):
                    await self.kinds[name][1](rng, partial(self._begin, name))
                    return
            await asyncio.sleep(0.2)

    @asynccontextmanager
    async def _begin(self, name, target, how=""):
        """Keeps other faults away from the target, and counts this one."""
        if target in self._busy:
            raise _Busy
        self._busy.add(target)
        self.faults[name] += 1
        self._note("begin", name, target, how)
        yield
        self._note("end", name, target)
        self._busy.remove(target)

    def _note(self, *words):
        with (self._site.logs / "faults").open("a") as log:
            print(f"{datetime.now(UTC):%T.%f}", *words, file=log)

    def _running(self, replica):
        if replica not in self._site.processes:
            raise _Busy
        return self._site.processes[replica]

    async def _kill(self, name, rng, begin):
        replica = name, rng.randrange(2)
        if name == "executor":
            replica = await self._busy_executor(replica[1])
        self._running(replica)
        async with begin(replica):
            self._site.kill(replica)
            self._site.start(replica)

    async def _busy_executor(self, first):
        """Waits a while for one that is running a task, because killing an idle one proves little."""
        for number in [first, 1 - first] * 20:
            with suppress(psutil.Error):
                below = self._running(("executor", number)).children(recursive=True)
                if any(each.name() == "sleep" for each in below) and self._has_live_runs():
                    return "executor", number
            await asyncio.sleep(0.25)
        if not self._has_live_runs():
            raise _Busy
        return "executor", first

    async def _pause(self, name, rng, begin):
        """The pause outlasts the ack wait, so the server gives the replica's messages to another."""
        process = self._running(replica := (name, rng.randrange(2)))
        async with begin(replica):
            send(process, signal.SIGSTOP)
            await asyncio.sleep(_ACK_WAITS[name] + rng.uniform(0.5, 3))
            send(process, signal.SIGCONT)

    async def _stall(self, rng, begin):
        """This is too short for a takeover, and only changes which of two replicas wins a race."""
        process = self._running(replica := rng.choice(REPLICAS))
        async with begin(replica):
            send(process, signal.SIGSTOP)
            await asyncio.sleep(rng.uniform(0.2, 2))
            send(process, signal.SIGCONT)

    async def _slow(self, rng, begin):
        """The replica runs for 5 ms in each second, so it keeps taking messages that it is late for."""
        process = self._running(replica := rng.choice(REPLICAS))
        async with begin(replica):
            for _ in range(_ACK_WAITS[replica[0]] + 2):
                send(process, signal.SIGSTOP)
                await asyncio.sleep(1)
                send(process, signal.SIGCONT)
                await asyncio.sleep(0.005)

    async def _cut(self, rng, begin):
        self._running(replica := rng.choice(REPLICAS))
        async with begin(("connections", replica)):
            await _sever(self._site.proxies[replica], rng.uniform(0.1, 3), rng.random() < 0.5)

    async def _partition(self, rng, begin):
        """One server loses both others, or only one of them. Its clients still reach it."""
        alone, other = rng.sample(range(3), 2)
        ends = {alone} if rng.random() < 0.7 else {alone, other}
        routes = [proxy for pair, proxy in self._site.routes.items() if ends <= set(pair)]
        async with begin("servers", ends):
            await _sever(routes, rng.uniform(4, 12), rng.random() < 0.5)

    async def _kill_server(self, rng, begin):
        server = rng.choice(self._site.servers)
        async with begin("servers", server.nats.folder.name):
            server.kill()
            await asyncio.sleep(rng.uniform(0.1, 1.5) * len(self._site.servers))
            await server.start()

    async def _cut_power(self, _, begin):
        """The server, the services and the tasks die at once, and the disk loses what is not synced.

        `losable_disk` says how. The server syncs each write, so this excuses nothing.
        """
        async with begin("servers"):
            await self._site.cut_power()

    async def _fill_disk(self, rng, begin):
        """Afterwards the server is restarted if a write of its own has failed, as the manual says."""
        server = self._site.servers[0]
        log = server.nats.folder / "log"
        async with begin("servers"):
            known = log.stat().st_size
            filler = await asyncio.to_thread(fill, self._site.disk)
            await asyncio.sleep(rng.uniform(1, 5))
            filler.unlink()
            sync(self._site.disk)  # Or a power cut would bring the filler back.
            if b"no space left" in log.read_bytes()[known:]:
                server.kill()
                await server.start()

    async def _damage(self, name, rng, begin):
        """The stream is rolled back by some seconds, with or without its consumers, or truncated."""
        how = rng.choice(["roll back", "roll back with consumers", "truncate"])
        restarts = rng.random() < 0.3
        async with begin("servers", f"{how}, {restarts=}"):
            if how == "truncate":
                damage = partial(self.losses.truncate, name, rng.random())
            else:
                damage = partial(self.losses.back_up(name), how != "roll back")
                await asyncio.sleep(rng.uniform(1, 4))
            if restarts:
                async with self._site.services_down():
                    await self.losses.inflict(name, damage)
            else:
                await self.losses.inflict(name, damage)


async def _sever(proxies, seconds, is_silent):
    """Drops the connections. If that `is_silent`, their data goes nowhere, and they are told last."""
    for proxy in proxies:
        proxy.flowing.clear() if is_silent else proxy.cut()
    await asyncio.sleep(seconds)
    for proxy in proxies:
        proxy.cut()
        proxy.is_cut = False
        proxy.flowing.set()
