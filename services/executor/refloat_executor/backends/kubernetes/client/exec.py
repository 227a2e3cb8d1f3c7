"""Runs a shell script in one of a pod's helpers, as `kubectl exec` does.

Input and output are streamed over one WebSocket. The first byte of each message names its channel:
standard input, standard output, standard error, or the command's final status.
"""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Iterator
from typing import Final

import aiohttp

from refloat.common import aio
from refloat_executor.backends.kubernetes.client.api import Api, ApiError

_STDIN, _STDOUT, _STDERR, _STATUS = range(4)
_IDLE_TIMEOUT: Final = 120
"""Seconds without data in either direction after which the connection counts as dead."""
_KEPT_BYTES: Final = 4096
"""How much of the end of standard error is kept for the error's message."""


class CommandFailed(Exception):
    """The script ran and exited with an error. The message is its standard error."""


async def exec_script(
    api: Api,
    pod_path: str,
    container: str,
    script: str,
    stdin: Iterator[bytes] | None = None,
    stdout: Callable[[bytes], object] = lambda _: None,
) -> None:
    """Run `script` to its end, and pass each piece of its output to `stdout`.

    `stdin` is read in a thread, so it may block. If `stdout` returns an awaitable, no more is
    read until that is done. Raises CommandFailed if the script fails and says why on standard
    error, and ApiError for any other failure.
    """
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
                    if inspect.isawaitable(taken := stdout(data)):
                        await taken
                elif channel in received:
                    # Empty lines only show that a script is alive, and must not push an error out.
                    text = re.sub(rb"\n+", b"\n", received[channel] + data)
                    received[channel] = text[-_KEPT_BYTES:]
        finally:
            await aio.cancel_and_wait(sending)
    if not received[_STATUS]:
        raise ApiError(None, "Unreachable", "the connection to the pod was cut")
    status = json.loads(received[_STATUS])
    if status.get("reason") == "NonZeroExitCode" and received[_STDERR].strip():
        raise CommandFailed(received[_STDERR].decode(errors="replace").strip())
    if status.get("status") != "Success":
        raise ApiError(500, "ExecFailed", status.get("message", ""))
