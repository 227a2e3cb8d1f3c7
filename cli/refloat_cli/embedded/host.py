"""Embedded mode for a program that has called `refloat.run`. See refloat/client/hosting.py.

Like a command, it runs only the runs that it is asked to, and holds each one's lock until it ends.
"""

import asyncio
import gc
import json
import signal
import sys
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING

import uvloop

from refloat.common import aio
from refloat.common.errors import RefloatError, Refused
from refloat.common.model import Json
from refloat.config.settings import load_settings
from refloat_cli.app import configure_logging, import_nats_without_aiohttp, on_loop_error

if TYPE_CHECKING:
    from refloat_cli.embedded.session import EmbeddedSession


class Host:
    def __init__(self, session: "EmbeddedSession") -> None:
        self._session = session
        self._releases: dict[str, asyncio.Task[None]] = {}
        """For each run that is locked, the task that unlocks it when it has ended."""
        self._changing = asyncio.Lock()
        """Keeps a new request for a run from cancelling its release half way."""

    async def serve(self) -> None:
        """Answer requests until the program has ended, or has moved on to another host."""
        requests = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(requests)
        await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
        ending: list[asyncio.Future[Json]] = []
        try:
            async for line in requests:
                request = json.loads(line)
                try:
                    await self._handle(request)
                    _answer(request["number"])
                except RefloatError as error:
                    _answer(request["number"], error)
                if request["verb"] == "retire":
                    ending += (
                        asyncio.create_task(requests.read()),
                        asyncio.gather(*self._releases.values()),
                    )
                    await asyncio.wait(ending, return_when=asyncio.FIRST_COMPLETED)
                    return
        finally:
            await aio.cancel_and_wait(*self._releases.values())

    async def _handle(self, request: Json) -> None:
        session = self._session
        if request["verb"] not in ("prepare", "run"):
            return
        run_id, backend = request["run_id"], request["backend"]
        if backend != session.settings.backend and session.has_lasting_executor(backend):
            return
        async with self._changing:
            if earlier := self._releases.pop(run_id, None):
                await aio.cancel_and_wait(earlier)
        if request["verb"] == "prepare":
            await session.prepare_to_run(run_id, backend)
        else:
            await session.run_attempts(run_id, backend)
            self._releases[run_id] = asyncio.create_task(self._release_at_end(run_id))

    async def _release_at_end(self, run_id: str) -> None:
        with suppress(Refused):  # Its command was refused, or it has been deleted.
            seq = (await self._session.client.summary(run_id)).seq
            async for _ in self._session.reader.follow(run_id, seq):
                pass
        async with self._changing:
            await self._session.release(run_id)


def _answer(number: int | None, error: RefloatError | None = None) -> None:
    fault = {"code": getattr(error, "code", "absent"), "message": str(error)} if error else {}
    with suppress(BrokenPipeError):
        print(json.dumps({"number": number, **fault}), flush=True)


async def main() -> None:
    from refloat_cli.embedded.session import EmbeddedSession

    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    loop.set_exception_handler(on_loop_error)
    loop.add_signal_handler(signal.SIGTERM, task.cancel)
    try:
        async with AsyncExitStack() as stack:
            session = await EmbeddedSession.open(load_settings(), stack)
            await session.ensure_control_services()
            await session.ensure_executor(session.settings.backend)
            await Host(session).serve()
    except RefloatError as error:
        _answer(None, error)


if __name__ == "__main__":
    gc.set_threshold(50_000, 20, 20)
    configure_logging(service=False)
    import_nats_without_aiohttp()
    with suppress(asyncio.CancelledError):
        uvloop.run(main())
    gc.freeze()
