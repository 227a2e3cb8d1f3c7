"""Runs two replicas of each service as real processes, and injects faults into them."""

import asyncio
import random
import signal
from collections import Counter
from contextlib import AsyncExitStack, suppress

import psutil

from tests.support.proxies import TcpProxy

SERVICES = ("scheduler", "compiler", "executor", "retry", "tuner")


class FaultInjector:
    """Kills services and NATS servers, pauses schedulers and cuts connections.

    Each replica reaches each server through a proxy of its own, so that it can be cut off alone.
    """

    def __init__(self, cli, servers, seed):
        self.faults = Counter()
        self._cli, self._servers, self._rng = cli, servers, random.Random(seed)
        self._stack, self._proxies, self._replicas = AsyncExitStack(), {}, {}
        self.commands = []

    async def __aenter__(self):
        for replica in [(name, number) for name in SERVICES for number in range(2)]:
            proxies = [TcpProxy("127.0.0.1", server.port) for server in self._servers]
            self._proxies[replica] = [
                await self._stack.enter_async_context(proxy) for proxy in proxies
            ]
            self._start(replica)
        for command in self._replicas.values():
            await asyncio.to_thread(command.ready)
        return self

    async def __aexit__(self, *_):
        for command in self._replicas.values():
            command.kill()
        await self._stack.aclose()

    async def inject_until(self, stop):
        """Injects each kind of fault in a shuffled order, again and again, until `stop` is set."""
        kinds = [*SERVICES, "scheduler", "executor", "pause", "server", "cut"]
        while True:
            self._rng.shuffle(kinds)
            for kind in kinds:
                if stop.is_set():
                    return
                await self._inject(kind, self._rng.randrange(2), self._rng.uniform(0.1, 1))
                self.faults[kind] += 1
                await asyncio.sleep(self._rng.uniform(0.5, 2))

    async def _inject(self, kind, number, share):
        """Injects one fault into replica `number`. `share`, from 0 to 1, scales how long it lasts."""
        if kind == "executor":
            number = await self._busy_executor(number)
        if kind in SERVICES:
            self._replicas[kind, number].kill()
            self._start((kind, number))
        elif (
            kind == "pause"
        ):  # The pause is often long enough for the other scheduler to take over.
            paused = self._replicas["scheduler", number].signal(signal.SIGSTOP)
            await asyncio.sleep(2 + 5 * share)
            paused.signal(signal.SIGCONT)
        elif kind == "server":
            server = self._rng.choice(self._servers)
            server.kill()
            await asyncio.sleep(2 * share * len(self._servers))
            await asyncio.to_thread(server.start)
        else:
            proxies = self._proxies[self._rng.choice(SERVICES), number]
            for proxy in proxies:
                proxy.cut()
            await asyncio.sleep(3 * share)
            for proxy in proxies:
                proxy.is_cut = False

    async def _busy_executor(self, first):
        """Prefers an executor that is running a task, because killing an idle one proves little."""
        for number in [first, 1 - first] * 30:
            executor = psutil.Process(self._replicas["executor", number].process.pid)
            with suppress(psutil.Error):
                if any(each.name() == "sleep" for each in executor.children(recursive=True)):
                    return number
            await asyncio.sleep(0.05)
        return first

    def _start(self, replica):
        pairs = zip(self._servers, self._proxies[replica], strict=True)
        url = ",".join(
            server.url.replace(f":{server.port}", f":{proxy.port}") for server, proxy in pairs
        )
        settings = {
            "REFLOAT_NATS_URL": url,
            "REFLOAT_NATS_REPLICAS": str(len(self._servers)),
            "REFLOAT_SLOTS": "8",
        }
        self._replicas[replica] = self._cli.start("serve", replica[0], **settings)
        self.commands.append(self._replicas[replica])
