"""An installation to inject faults into: NATS servers, and two replicas of each service.

Every connection goes through a proxy, also those between servers, so each can be cut alone. A server
takes new ports whenever it starts, because another test may have taken its old ones by then.
"""

import asyncio
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import nats
import psutil

from refloat.bus.connection import BUS_ERRORS
from refloat.bus.streams import MIN_VERSION_FOR_REPLICAS
from refloat.common import aio
from refloat_cli.embedded.server_program import find_server, version_of
from tests.chaos import workload
from tests.chaos.forks import SERVICES, forking, send
from tests.support.cli import REPOSITORY
from tests.support.disks import losable_disk
from tests.support.nats import Nats
from tests.support.proxies import TcpProxy
from tests.support.waiting import eventually

REPLICAS = [(name, number) for name in SERVICES for number in range(2)]
_JETSTREAM = f"jetstream {{ sync_interval: always, max_file_store: {1 << 40} }}\n"


class Server:
    """A NATS server, with the proxies through which clients and other servers reach it."""

    def __init__(self, nats):
        self.nats, self.proxies = nats, {"nats": [], "cluster": []}

    async def start(self, reachable=True):
        self.nats.port = None
        await asyncio.to_thread(self.nats.start)
        if reachable:
            self.open()

    def open(self):
        for kind, proxies in self.proxies.items():
            for proxy in proxies:
                proxy.target = "127.0.0.1", self.nats.ports[kind]

    def kill(self):
        for proxy in (*self.proxies["nats"], *self.proxies["cluster"]):
            proxy.target = None
        self.nats.kill()


class Installation:
    """With one server, its streams and the executors' home share a small disk of their own."""

    def __init__(self, cli, count):
        self._cli, self._count, self._stack = cli, count, AsyncExitStack()
        self.folder, self.disk = cli.folder, cli.folder / "disk"
        self.home, self.logs = self.disk / "home", self.folder / "logs"
        self.servers, self.processes, self.proxies, self.routes = [], {}, {}, {}
        self.exits = Counter()
        """The services that ended by themselves, and were started again."""

    async def __aenter__(self):
        async with AsyncExitStack() as self._stack:
            await self._start()
            self._stack = self._stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def _start(self):
        self.logs.mkdir()
        if self._count == 1:
            self._cut_disk_power = self._stack.enter_context(losable_disk(self.disk, 160))
            self._stack.callback(self._keep_streams)
        await self._create_servers()
        (self.folder / "config.yaml").write_text(workload.CONFIG)
        for user in (*REPLICAS, "user"):
            self.proxies[user] = [await self._proxy(each, "nats") for each in self.servers]
        self._fork = self._stack.enter_context(forking())
        self._stack.push_async_callback(self._kill_everything)
        await eventually(self._form_cluster)
        for replica in REPLICAS:
            self.start(replica)
        self._stack.push_async_callback(aio.cancel_and_wait, asyncio.create_task(self._supervise()))
        await eventually(lambda: all('"ready"' in self.log(each) for each in REPLICAS))

    async def _form_cluster(self):
        """A new cluster sometimes leaves one server out for good. It is then made anew."""
        for server in self.servers:
            await server.start(reachable=False)
        for server in self.servers:  # Together, so that no two form the cluster without the third.
            server.open()
        async with await nats.connect(self.servers[0].nats.url) as nc:
            js, deadline = nc.jetstream(timeout=2), time.monotonic() + 20
            while time.monotonic() < deadline:
                with suppress(*BUS_ERRORS):
                    await js.add_stream(name="PROBE", num_replicas=self._count)
                    return await js.delete_stream("PROBE")
                await asyncio.sleep(0.2)
        for server in self.servers:
            server.kill()
            shutil.rmtree(server.nats.store / "jetstream")
        return False

    async def _create_servers(self):
        program, count = find_server(), self._count
        if count > 1 and version_of(program) < MIN_VERSION_FOR_REPLICAS:
            program = subprocess.check_output([REPOSITORY / "scripts/lab/nats"], text=True).strip()
        self.version = ".".join(map(str, version_of(program)))
        pairs = [(a, b) for a in range(count) for b in range(count) if a != b]
        self.routes = {pair: await self._stack.enter_async_context(TcpProxy()) for pair in pairs}
        # Servers tell each other their addresses. This one leads nowhere, so none avoids the proxies.
        dead_end = await self._stack.enter_async_context(TcpProxy())
        for number in range(count):
            own = (proxy for (a, _), proxy in self.routes.items() if a == number)
            routes = ", ".join(f'"nats://127.0.0.1:{proxy.port}"' for proxy in own)
            cluster = (
                f'server_name: n{number}\ncluster {{ name: test, listen: "127.0.0.1:-1", '
                f'advertise: "127.0.0.1:{dead_end.port}", no_advertise: true, routes: [{routes}] }}'
            )
            config, name = _JETSTREAM + cluster * (count > 1), f"nats-{number}"
            server = Server(Nats(self.folder / name, config, program, store=self.disk / name))
            server.proxies["cluster"] = [p for (_, b), p in self.routes.items() if b == number]
            self.servers.append(server)

    async def _proxy(self, server, kind):
        server.proxies[kind].append(await self._stack.enter_async_context(TcpProxy()))
        return server.proxies[kind][-1]

    def url(self, user):
        return ",".join(f"nats://127.0.0.1:{proxy.port}" for proxy in self.proxies[user])

    def log(self, replica):
        path = self._log_path(replica)
        return path.read_text() if path.exists() else ""

    def _log_path(self, replica):
        return self.logs / "{}-{}".format(*replica)

    def start(self, replica):
        settings = {
            "REFLOAT_HOME": str(self.home),
            "REFLOAT_NATS_URL": self.url(replica),
            "REFLOAT_NATS_REPLICAS": str(self._count),
            "REFLOAT_CONFIG": str(self.folder / "config.yaml"),
            "REFLOAT_SLOTS": "16",
            "REFLOAT_MIN_FREE": "16Mi",
        }
        self.processes[replica] = self._fork(
            ["serve", replica[0]], settings, self._log_path(replica)
        )

    def kill(self, replica):
        send(self.processes.pop(replica), signal.SIGKILL)

    @asynccontextmanager
    async def services_down(self):
        for replica in REPLICAS:
            self.kill(replica)
        yield
        for replica in REPLICAS:
            self.start(replica)

    async def cut_power(self):
        await self._kill_everything()
        await asyncio.to_thread(self._cut_disk_power)
        for server in self.servers:
            await server.start()
        for replica in REPLICAS:
            self.start(replica)

    def folders(self):
        return {each.name for each in self.home.glob("attempts/*")}

    def strays(self):
        """Returns the processes that are neither a service nor its spawner, such as tasks."""
        services = {process.pid for process in self.processes.values()}
        found = []
        for process in self._cli.survivors():
            with suppress(psutil.Error):
                is_spawner = "spawner.py" in "".join(process.cmdline())
                if (process.ppid() if is_spawner else process.pid) not in services:
                    found.append(process)
        return found

    async def _kill_everything(self):
        """All are stopped before any is killed, so that none reacts to the death of another."""
        found, self.processes = [*self.processes.values()], {}
        for process in found:
            send(process, signal.SIGSTOP)
        for server in self.servers:
            if hasattr(server.nats, "process"):
                server.kill()
        while found := found + self.strays():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in found:
                    send(process, number)
            found = []
            await asyncio.sleep(0.05)

    async def _supervise(self):
        """Starts a service again if it has ended by itself, as Kubernetes or systemd would."""
        while True:
            await asyncio.sleep(1)
            for replica, process in list(self.processes.items()):
                if not process.is_running():
                    self.exits[replica[0]] += 1
                    self.start(replica)

    def _keep_streams(self):
        """Copies the streams off the disk before it goes, for whoever looks into a failure."""
        with suppress(OSError):
            shutil.copytree(self.disk / "nats-0", self.folder / "nats-0/streams")
