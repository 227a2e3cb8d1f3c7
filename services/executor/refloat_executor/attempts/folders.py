"""Removes the attempts' folders that no executor will come back for.

A runner removes its attempt's folder, and if it dies, the one that adopts the attempt does. But
nobody adopts an attempt whose run has ended meanwhile, or whose message a power cut has lost. So a
runner holds a lock on its folder, and each executor looks for unlocked folders of runs that have
no attempt on a queue.
"""

import asyncio
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final, get_args

from refloat.bus.connection import BUS_ERRORS
from refloat.bus.queues import count_by_run
from refloat.plan.model import BackendName
from refloat.protocol.attempt_names import slug
from refloat_executor.attempts.backend import Backend
from refloat_executor.attempts.context import ExecutorContext

SWEEP_INTERVAL: Final = 10


@contextmanager
def locked_folder(folder: Path, kind: int = fcntl.LOCK_SH) -> Iterator[None]:
    """Hold a lock that the kernel releases if this process dies. Raises OSError."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


async def sweep_forever(executor: ExecutorContext, backend: Backend) -> None:
    while True:
        with suppress(*BUS_ERRORS):
            await sweep(executor, backend)
        await asyncio.sleep(SWEEP_INTERVAL)


async def sweep(executor: ExecutorContext, backend: Backend) -> None:
    # The queues are read second, so they cover a folder that was made and is not yet locked.
    if not (unlocked := await asyncio.to_thread(_unlocked_folders, executor.attempts)):
        return
    bus, awaited = executor.bus, list[str]()
    for name in get_args(BackendName):  # Executors of both kinds may share a home.
        run_ids = await count_by_run(bus.js, bus.topology.attempts(name))
        awaited += (f"{slug(run_id)}-" for run_id in run_ids)
    for folder in unlocked:
        if not folder.name.startswith(tuple(awaited)):
            await backend.remove_folder(folder)


def _unlocked_folders(parent: Path) -> list[Path]:
    found = []
    for folder in parent.glob("*"):
        with suppress(OSError), locked_folder(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            found.append(folder)
    return found
