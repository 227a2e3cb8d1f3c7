"""Submits pipelines from tests, and follows their runs.

A test that needs a task to stay running puts the word HOLD in its script. The task then appends its
process id to `$SCRATCH/pids`, and waits until the test creates the file `$SCRATCH/gate`. `$SCRATCH`
is the test's `tmp_path`.
"""

import asyncio
import itertools
import json
import os
import textwrap
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path

import psutil

from refloat import Refused
from refloat.bus.journal import Journal
from tests.support.waiting import TIMEOUT, eventually, wait_until

HOLD = 'echo $$ >> "$SCRATCH/pids"; until [ -e "$SCRATCH/gate" ]; do sleep 0.05; done'


def write(folder, source, name="pipeline.yaml"):
    """Writes a source without its indentation and with HOLD expanded, and returns its path."""
    path = folder / name
    path.write_text(textwrap.dedent(source).replace("HOLD", HOLD))
    return path


def stored_files(folder):
    """Returns the files in the store of the test's home.

    It uses `os.walk`, which unlike `rglob` tolerates folders that are removed during the walk.
    """
    return [
        Path(parent, name) for parent, _, names in os.walk(folder / "home/store") for name in names
    ]


def lines(path):
    """Returns the words in a file, or none if the file does not exist."""
    return path.read_text().split() if path.exists() else []


def held_pids(folder, count=1):
    """Waits until `count` processes have reached HOLD, and returns their ids."""
    wait_until(lambda: len(lines(folder / "pids")) >= count)
    return [int(pid) for pid in lines(folder / "pids")]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def verdicts(node):
    """Returns `(verdict, rule)` for each failed attempt of a node, and None for each other one."""
    return [a.failure and (a.failure.verdict, a.failure.rule) for a in node.attempts]


class Runner:
    """A `Client` with shortcuts for tests. Its waits fail with the run's last events on a timeout."""

    def __init__(self, client, folder):
        self.client, self.folder = client, folder
        self._names = (f"pipeline-{number}.yaml" for number in itertools.count())

    async def submit(self, source, params=None, **options):
        """Submits a pipeline that is given as text, a dictionary or a path. Returns the run id."""
        source = json.dumps(source, indent=1) if isinstance(source, dict) else source
        path = write(self.folder, source, next(self._names)) if isinstance(source, str) else source
        return await self.client.submit(path, params, **options)

    async def run(self, source, params=None, **options):
        """Submits a pipeline, and returns the run once it has ended in any state."""
        return await self.wait(await self.submit(source, params, **options))

    async def wait(self, run_id):
        async with self._time_limit(run_id):
            return await self.client.wait(run_id)

    @asynccontextmanager
    async def _time_limit(self, run_id):
        try:
            async with asyncio.timeout(2 * TIMEOUT):
                yield
        except TimeoutError:
            commits = Journal(self.client._bus, run_id).read()
            events = [event.model_dump_json()[:600] async for each in commits for event in each]
            raise AssertionError(
                "\n".join(["the run made no progress after:", *events[-20:]])
            ) from None

    async def events(self, run_id):
        return [event async for event in self.client.events(run_id)]

    async def until(self, run_id, kind, **fields):
        """Waits for the run's first event of this type with these fields, and returns it."""
        async with self._time_limit(run_id), aclosing(self.client.events(run_id)) as events:
            async for event in events:
                if event.type == kind and all(getattr(event, k) == v for k, v in fields.items()):
                    return event
        raise AssertionError(f"no {kind} {fields}: {await self.client.get(run_id)}")

    async def log(self, run, node, attempt=None):
        return b"".join([chunk async for chunk in self.client.logs(run, node, attempt)]).decode()

    async def printed(self, run_id, node, text):
        """Wait until the node's latest attempt has printed `text`."""

        async def seen():
            with suppress(Refused):
                return text in await self.log(run_id, node)

        await eventually(seen)

    def configure(self, **config):
        """Write the operator's file."""
        (self.folder / "home").mkdir(exist_ok=True)
        (self.folder / "home/config.yaml").write_text(json.dumps(config))

    async def held(self, count=1):
        """Waits until `count` processes have reached HOLD, and returns their ids."""
        return await asyncio.to_thread(held_pids, self.folder, count)
