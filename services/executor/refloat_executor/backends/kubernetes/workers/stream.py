"""A lasting connection to a worker's agent, through one `exec`. It needs only a kubeconfig."""

import asyncio
from collections import deque
from typing import Final

import aiohttp

from refloat.common import aio
from refloat.common.model import Json
from refloat.steps.workers import frames
from refloat_executor.backends.kubernetes.client.api import Api, ApiError
from refloat_executor.backends.kubernetes.pods.manifest import MAIN, ROOT

_BRIDGE: Final = f"""
import _socket, _thread, os, time
agent = _socket.socket(_socket.AF_UNIX)
for _ in range(6000):
    if not agent.connect_ex("{ROOT}/scratch/agent"):
        break
    time.sleep(0.01)
def copy(source, target):
    try:
        for data in iter(lambda: os.read(source, 1 << 18), b""):
            while data:
                data = data[os.write(target, data):]
    finally:
        os._exit(0)
_thread.start_new_thread(copy, (0, agent.fileno()))
copy(agent.fileno(), 1)
"""
_STDIN, _STDOUT = b"\0", 1
_OUTAGES: Final = (None, 401, 429, 502, 503, 504)
_BACKLOG: Final = 64
"""How many frames may be unread before the agent has to wait."""


class Stream:
    """`changed` is set when a frame arrives, and when the stream is cut."""

    def __init__(self, api: Api, pod_path: str, changed: asyncio.Event) -> None:
        self.received: deque[Json] = deque()
        self.is_answered = False
        self.error: ApiError | None = None
        self._changed = changed
        self._outgoing: asyncio.Queue[bytes] = asyncio.Queue()
        self._task = asyncio.create_task(self._run(api, pod_path))
        self._task.add_done_callback(lambda _: changed.set())

    @property
    def is_cut(self) -> bool:
        return self._task.done()

    @property
    def found_no_agent(self) -> bool:
        """Whether it reached the cluster, and was cut before the agent had answered."""
        is_outage = self.error and self.error.status in _OUTAGES
        return self.is_cut and not (self.is_answered or is_outage)

    def send(self, kind: str, data: bytes = b"", **fields: Json) -> None:
        self._outgoing.put_nowait(frames.pack(kind, data, **fields))

    async def close(self) -> None:
        await aio.cancel_and_wait(self._task)

    async def _run(self, api: Api, pod_path: str) -> None:
        params = [("container", MAIN), ("stdin", "true"), ("stdout", "true")]
        params += [("command", word) for word in ("python3", "-I", "-S", "-c", _BRIDGE)]
        try:
            async with api.websocket(f"{pod_path}/exec", params) as websocket:
                sending = asyncio.create_task(self._send(websocket))
                try:
                    await self._receive(websocket)
                finally:
                    await aio.cancel_and_wait(sending)
        except ApiError as error:
            self.error = error

    async def _send(self, websocket: aiohttp.ClientWebSocketResponse) -> None:
        while True:
            await websocket.send_bytes(_STDIN + await self._outgoing.get())

    async def _receive(self, websocket: aiohttp.ClientWebSocketResponse) -> None:
        buffer = bytearray()
        while True:
            message = await websocket.receive(4 * frames.BEAT_INTERVAL)
            if message.type is not aiohttp.WSMsgType.BINARY:
                return
            if message.data[0] == _STDOUT:
                buffer += message.data[1:]
                for frame in frames.unpack(buffer):
                    self.is_answered = True
                    if frame["kind"] == "beat":
                        self.send("beat")
                    else:
                        self.received.append(frame)
                    self._changed.set()
            while len(self.received) > _BACKLOG:
                await asyncio.sleep(0.01)
