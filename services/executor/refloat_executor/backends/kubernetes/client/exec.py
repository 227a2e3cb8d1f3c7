"""Runs a command in one of a pod's helpers, streaming what goes in and what comes out."""

import asyncio
import json
from collections.abc import Callable, Iterator
from typing import Final

import aiohttp

from refloat.common import aio
from refloat_executor.backends.kubernetes.client.api import Api, ApiError

_STDIN, _STDOUT, _STDERR, _STATUS = range(4)
_IDLE_TIMEOUT: Final = 120


class CommandFailed(Exception):
    """The helper ran the command, and it failed."""


async def exec_script(
    api: Api,
    pod_path: str,
    container: str,
    script: str,
    stdin: Iterator[bytes] | None = None,
    stdout: Callable[[bytes], object] = lambda _: None,
) -> None:
    params = [("container", container), ("stdout", "true"), ("stderr", "true")]
    params += [("stdin", "true")] if stdin else []
    params += [("command", word) for word in ("sh", "-c", script)]
    received = {_STDERR: b"", _STATUS: b""}
    async with (
        api.websocket(f"{pod_path}/exec", params) as websocket,
        asyncio.timeout(None) as limit,
    ):

        def reset_timeout() -> None:
            limit.reschedule(asyncio.get_running_loop().time() + _IDLE_TIMEOUT)

        async def send() -> None:
            while stdin and (piece := await asyncio.to_thread(next, stdin, None)):
                await websocket.send_bytes(bytes([_STDIN]) + piece)
                reset_timeout()

        reset_timeout()
        sending = asyncio.create_task(send())
        try:
            async for message in websocket:
                if message.type is not aiohttp.WSMsgType.BINARY:
                    break
                reset_timeout()
                channel, data = message.data[0], message.data[1:]
                if channel == _STDOUT:
                    stdout(data)
                elif channel in received:
                    received[channel] = (received[channel] + data)[-4096:]
        finally:
            await aio.cancel_and_wait(sending)
    if not received[_STATUS]:
        raise ApiError(None, "Unreachable", "the connection to the pod was cut")
    status = json.loads(received[_STATUS])
    if status.get("reason") == "NonZeroExitCode" and received[_STDERR]:
        raise CommandFailed(received[_STDERR].decode(errors="replace").strip())
    if status.get("status") != "Success":
        raise ApiError(500, "ExecFailed", status.get("message", ""))
