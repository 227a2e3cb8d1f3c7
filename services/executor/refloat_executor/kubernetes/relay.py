"""Moves files in and out of a pod as tar streams through `exec` in its helpers."""

import asyncio
import json
import shutil
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final

import aiohttp

from refloat import aio
from refloat_executor.archives import BLOCK, Archive, extract
from refloat_executor.kubernetes.api import Api, ApiError
from refloat_executor.kubernetes.manifest import DRAIN, FILL, FILLED, ROOT

_STDIN, _STDOUT, _STDERR, _STATUS = range(4)
_SILENCE: Final = 120


class CommandFailed(Exception):
    """The helper ran the command, and it failed."""


async def fill(api: Api, pod: str, archive: Archive) -> None:
    """Unpack `archive` under the pod's root, and let its main container start."""
    # This protocol cannot close standard input, so the helper is told how much will come.
    script = (
        f"dd bs={BLOCK} count={archive.blocks} iflag=fullblock 2>/dev/null "
        f"| {{ tar -xo -C {ROOT} && cat >/dev/null; }}"
    )
    # Apart, so that a stream which breaks off can never release the task.
    await _exec(api, pod, FILL, script, archive.pieces(), lambda _: None)
    await _exec(api, pod, FILL, f"touch {FILLED}", None, lambda _: None)


async def drain(api: Api, pod: str, folder: Path) -> None:
    """Copy the pod's outputs to `folder`/outputs. Raises Invalid for what cannot be an output."""
    spool = folder / "outputs.tar"
    with spool.open("wb") as stream:
        await _exec(api, pod, DRAIN, f"tar -ch -C {ROOT} outputs", None, stream.write)
    await asyncio.to_thread(_unpack, spool, folder)


def _unpack(spool: Path, folder: Path) -> None:
    shutil.rmtree(folder / "outputs", ignore_errors=True)
    with spool.open("rb") as stream:
        try:
            extract(stream, folder, "outputs")
        except tarfile.TarError as error:
            raise ApiError(None, "Unreachable", f"the outputs were cut short: {error}") from None
    spool.unlink()


async def _exec(
    api: Api,
    pod: str,
    container: str,
    script: str,
    stdin: Iterator[bytes] | None,
    stdout: Callable[[bytes], object],
) -> None:
    params = [("container", container), ("stdout", "true"), ("stderr", "true")]
    params += [("stdin", "true")] if stdin else []
    params += [("command", word) for word in ("sh", "-c", script)]
    said = {_STDERR: b"", _STATUS: b""}
    async with api.socket(api.pods(pod, "exec"), params) as socket, asyncio.timeout(None) as limit:

        def progress() -> None:
            limit.reschedule(asyncio.get_running_loop().time() + _SILENCE)

        async def send() -> None:
            while stdin and (piece := await asyncio.to_thread(next, stdin, None)):
                await socket.send_bytes(bytes([_STDIN]) + piece)
                progress()

        progress()
        sending = asyncio.create_task(send())
        try:
            async for message in socket:
                if message.type is not aiohttp.WSMsgType.BINARY:
                    break
                progress()
                channel, data = message.data[0], message.data[1:]
                if channel == _STDOUT:
                    stdout(data)
                elif channel in said:
                    said[channel] = (said[channel] + data)[-4096:]
        finally:
            await aio.end(sending)
    if not said[_STATUS]:
        raise ApiError(None, "Unreachable", "the connection to the pod was cut")
    status = json.loads(said[_STATUS])
    if status.get("reason") == "NonZeroExitCode" and said[_STDERR]:
        raise CommandFailed(said[_STDERR].decode(errors="replace").strip())
    if status.get("status") != "Success":
        raise ApiError(500, "ExecFailed", status.get("message", ""))
