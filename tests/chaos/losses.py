"""Rolls back or truncates one stream's files, and keeps account of exactly what that destroys."""

import json
import os
import shutil
import signal
from collections import Counter
from contextlib import suppress

from refloat.bus.connect import connect
from refloat.bus.scan import scan
from refloat.bus.topology import Topology
from refloat.config.settings import load_settings
from tests.support.disks import sync

_TOPOLOGY = Topology("refloat")
STREAMS = {
    "journal": _TOPOLOGY.journal_stream,
    "work": _TOPOLOGY.work_stream,
    "reports": _TOPOLOGY.reports(0).stream,
    "timers": _TOPOLOGY.timers.stream,
    "commands": _TOPOLOGY.commands.stream,
    "claims": f"KV_{_TOPOLOGY.claims_bucket}",
    "index": f"KV_{_TOPOLOGY.index_bucket}",
    "blobs": f"OBJ_{_TOPOLOGY.blobs_bucket}",
}
_MOST_CUT = {"claims": 4_000, "blobs": 300_000}
"""How many bytes a truncation takes at most, where that is not 20,000."""


class Losses:
    """The checks excuse what is listed here, and nothing else."""

    def __init__(self, server):
        self._server = server
        self.claims = Counter()
        """How often the claim with each key was destroyed, after its attempt could have started."""
        self.commits = Counter()
        """For each run, how often its journal lost its last commits."""
        self.journals = Counter()
        """For each run, how often its journal lost all commits."""
        self.blobs = set()
        """The runs that lost a blob."""

    def back_up(self, name):
        """Copies a stream's files, and returns the damage that puts the copy back."""
        copy = self._server.nats.folder / f"backup-{name}"
        shutil.rmtree(copy, ignore_errors=True)
        process = self._server.nats.process
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        try:
            shutil.copytree(self._folder(name), copy)
        finally:
            process.send_signal(signal.SIGCONT)

        def roll_back(with_consumers):
            part = "." if with_consumers else "msgs"
            shutil.rmtree(self._folder(name) / part)
            shutil.copytree(copy / part, self._folder(name) / part)

        return roll_back

    def truncate(self, name, share):
        """Cuts the end off the stream's last file, at any byte. Its consumers stay as they are."""
        files = [
            each for each in (self._folder(name) / "msgs").glob("*.blk") if each.stat().st_size
        ]
        if last := max(files, key=lambda path: int(path.stem), default=None):
            size = last.stat().st_size
            os.truncate(last, size - 1 - int(share * min(size / 2, _MOST_CUT.get(name, 20_000))))

    async def inflict(self, name, damage):
        """Kills the server, and damages a stream. Nobody reaches it until the loss is known."""
        server = self._server
        server.kill()
        before = {}
        if name in (
            "journal",
            "claims",
            "blobs",
        ):  # No loss from any other stream excuses anything.
            await server.start(reachable=False)
            before = await self._records(name)
            server.kill()
        damage()
        sync(server.nats.store)  # Or a later power cut would take more than is accounted for here.
        await server.start(reachable=False)
        after = await self._records(name) if before else {}
        for key, value in before.items():
            if name == "claims" and value and not after.get(key):
                self.claims[key] += 1
            elif name == "journal" and after.get(key, 0) < value:
                self.commits[key] += 1
                self.journals[key] += key not in after
            elif name == "blobs" and key not in after:
                self.blobs.add(value)
        server.open()

    async def _records(self, name):
        settings = load_settings(nats_url=self._server.nats.url)
        bus, stream, found = await connect(settings, migrating=True), STREAMS[name], {}
        try:
            if name == "journal":
                counts = (await bus.js.stream_info(stream, ">")).state.subjects or {}
                return {subject.rpartition(".")[2]: count for subject, count in counts.items()}
            subject = "$O.*.M.>" if name == "blobs" else None
            async for message in scan(bus, stream, 1, 500, subject):
                with suppress(ValueError, KeyError, TypeError):  # The bucket has other keys too.
                    record = json.loads(message.data)
                    if name == "blobs":
                        found[record["name"]] = record["name"].split("/")[-2]
                    else:
                        found[message.subject.split(".", 2)[2]] = record["state"] != "parked"
            return found
        finally:
            await bus.nc.close()

    def _folder(self, name):
        return self._server.nats.store / "jetstream/$G/streams" / STREAMS[name]
