"""Copies a container's log as it is written, so that the log outlives the pod.

The kubelet rotates a log at about 10 MiB. An open stream follows it into the new file, but a new
stream gets only that file. So a stream is kept for as long as it works, and a new one must begin
with a line that has been read already. If it does not, lines may be missing. That gap is marked in
the log, and the meter is told of it.
"""

import asyncio
import re
import time
from contextlib import aclosing, suppress
from datetime import datetime, timedelta
from typing import Final

from refloat.common import aio
from refloat.common.model import utc_now
from refloat_executor.attempts.resumable_log import Position, ResumableLog
from refloat_executor.backends.kubernetes.client.api import Api, ApiError, Params, retry_api_call
from refloat_executor.backends.kubernetes.client.log_text import (
    LONGEST_LINE,
    STAMP_BYTES,
    LogDecoder,
    LogWriter,
    Secrets,
)
from refloat_executor.metrics.meter import Meter
from refloat_executor.storage.capped_log import SOURCE_GAP_NOTE

_QUIET: Final = 20
"""Seconds of silence after which a second request checks whether a stream has died."""
_PATIENCE: Final = 5
"""Seconds in which a working stream delivers a line that the kubelet has, or the log's end."""
_READ_TIMEOUT: Final = 15
"""Seconds of silence after which a request fails, unless it follows the log."""
_LATE: Final = timedelta(seconds=60)
"""If a log is first read this long after its container's start, it may have been rotated."""
_AT_ONCE: Final = timedelta(seconds=2)
"""A line from this soon after the container's start is taken for its first."""


class LogFollower:
    """Follows one container's log, in a task of its own, until it is closed.

    `started_at` is the container's start, from its status. It tells the container from another of
    the same name, so that an adopting executor goes on from the right position.
    """

    def __init__(
        self,
        api: Api,
        pod_path: str,
        container: str,
        started_at: datetime,
        log: ResumableLog,
        secrets: Secrets,
        changed: asyncio.Event,
        label: str = "",
    ) -> None:
        self._api, self._path, self._container = api, f"{pod_path}/log", container
        self._secrets, self._changed, self._started_at = secrets, changed, started_at
        self._is_adopted = log.adopted_at is not None and started_at < log.adopted_at
        self._name = f"{pod_path}/{container}/{started_at.isoformat()}"
        self.meter: Meter | None = None
        """Gets the text as the container wrote it, with no label and nothing masked."""
        start = log.add_source(self._name, self._position)
        self._writer = LogWriter(log.write, secrets, label)
        self._writer.unfinished = start.unfinished
        self._pending = bytearray()
        """The text after the last line break. It is not masked yet, so no snapshot may have it."""
        self._decoder = LogDecoder(self._pending.extend, start.stamp, start.written)
        self._is_at_end, self._has_gap = start.is_at_end, start.has_gap
        self._is_streaming = False
        self._heard_at = time.monotonic()
        self.container_ended = False
        """Whether the log has ended, which means that the container has.

        The status of a terminating pod is not updated, so this is the only sign of the container's
        end. The event `changed` is set along with it.
        """
        self._task = asyncio.create_task(self._follow())

    async def finish(self, timeout: float) -> None:
        """Copy the rest of the log for at most `timeout` seconds, and stop following."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(timeout):
                await self._read_past_rotation()
                await self.close()
                await retry_api_call(lambda: self._read(follow=False))
                self._is_at_end = True
        await self.close()
        if self._is_at_end:
            self._pass_on(len(self._pending))
            self._writer.end(complete=True)
        else:
            self._mark_gap()

    async def close(self) -> None:
        await aio.cancel_and_wait(self._task)

    async def _follow(self) -> None:
        rounds_since_end = 0
        while True:
            self._is_streaming = True
            try:
                await self._read_until_dead()
                # A stream may also end early without an error.
                if await self._has_ended():
                    self._is_at_end = self.container_ended = True
                    self._changed.set()
            except ApiError as error:
                if error.status in (403, 404):
                    if not self._is_at_end:
                        self._mark_gap()
                    return
            finally:
                self._is_streaming = False
            # A container that has ended may be restarted.
            rounds_since_end = rounds_since_end + 1 if self._is_at_end else 0
            await asyncio.sleep(min(1 + rounds_since_end, 30))

    async def _read_until_dead(self) -> None:
        """Follow the log. Raises ApiError if the stream breaks, or stays silent on new lines.

        A timeout would not do. It would also end the stream of a quiet container, and if the log
        had been rotated since its last line, the next stream could not show that nothing is lost.
        """
        reading = asyncio.create_task(self._read(follow=True))
        try:
            while True:
                heard_at = self._heard_at
                await asyncio.wait([reading], timeout=_QUIET)
                if self._heard_at == heard_at and not reading.done() and await self._is_behind():
                    await asyncio.wait([reading], timeout=_PATIENCE)
                    if self._heard_at == heard_at and not reading.done():
                        raise ApiError(None, "Unreachable", "the log's stream has died")
                if reading.done():
                    return reading.result()
        finally:
            await aio.cancel_and_wait(reading)

    async def _is_behind(self) -> bool:
        with suppress(ApiError):
            return await self._first_stamp([("tailLines", "1")]) > self._decoder.stamp
        return False

    async def _has_ended(self) -> bool:
        """Whether the container has ended. A stream of only new lines then ends without any."""
        try:
            params = [("follow", "true"), ("tailLines", "0")]
            return not await self._first_stamp(params, _PATIENCE)
        except ApiError as error:  # The kubelet answers 400 for a container that it has removed.
            return error.status in (400, 404)

    async def _read_past_rotation(self) -> None:
        """Let the open stream deliver what a new one would no longer get."""
        if not (self._is_streaming and self._decoder.stamp):
            return
        oldest = b""
        with suppress(ApiError):
            oldest = await self._first_stamp([])
        began = time.monotonic()
        while self._is_streaming and not (oldest and oldest <= self._decoder.stamp):
            if time.monotonic() - max(self._heard_at, began) > _PATIENCE:
                return
            await asyncio.sleep(0.05)

    async def _first_stamp(self, params: Params, timeout: float = _READ_TIMEOUT) -> bytes:
        """The timestamp of the first line that a request gives, or b"" if it gives none."""
        params = [*self._params, *params, ("limitBytes", str(STAMP_BYTES))]
        async with aclosing(self._api.stream(self._path, params, timeout)) as stream:
            return _stamp_in(b"".join([chunk async for chunk in stream]))

    async def _read(self, *, follow: bool) -> None:
        decoder, params = self._decoder, self._params
        params += [("follow", "true")] if follow else []
        # `sinceTime` has only whole seconds, so the stream repeats lines. The decoder drops them.
        if decoder.stamp:
            params += [("sinceTime", re.sub(r"\.\d+", "", decoder.stamp.decode()))]
        decoder.restart()
        head: bytes | None = b""
        stream = self._api.stream(self._path, params, None if follow else _READ_TIMEOUT)
        opened_at = utc_now()
        async with aclosing(stream):
            async for chunk in stream:
                self._heard_at = time.monotonic()
                await self._secrets.refresh()
                if head is not None:
                    if b" " not in (head := head + chunk):
                        continue
                    self._check_for_gap(_stamp_in(head), opened_at)
                    chunk, head = head, None
                self._feed(chunk)
        if head is not None:
            self._check_for_gap(b"", opened_at)

    @property
    def _params(self) -> list[tuple[str, str]]:
        return [("container", self._container), ("timestamps", "true")]

    def _check_for_gap(self, first: bytes, opened_at: datetime) -> None:
        """Mark a gap unless a stream that begins at `first` joins on to what has been read."""
        if self._decoder.stamp:
            is_joined = bool(first) and first <= self._decoder.stamp
        elif self._is_adopted or opened_at - self._started_at > _LATE:
            # Nothing tells a container that was quiet at first from one whose log was rotated.
            began = datetime.fromisoformat(first.decode()) if first else opened_at
            is_joined = began - self._started_at <= _AT_ONCE
        else:
            is_joined = True
        if not (is_joined or self._is_at_end):
            self._mark_gap()

    def _feed(self, chunk: bytes) -> None:
        before = len(self._pending)
        self._decoder.feed(chunk)
        if len(self._pending) > before:
            self._is_at_end = self._has_gap = False
            whole = max(self._pending.rfind(b"\n"), self._pending.rfind(b"\r")) + 1
            self._pass_on(whole if len(self._pending) < LONGEST_LINE else len(self._pending))

    def _pass_on(self, length: int) -> None:
        if text := bytes(self._pending[:length]):
            del self._pending[:length]
            if self.meter:
                self.meter.feed(self._name, text)
            self._writer.write(text)

    def _mark_gap(self) -> None:
        if not self._has_gap:
            self._has_gap = True
            self._pending.clear()  # It may end in the middle of a number or of a secret.
            self._writer.end(complete=False, note=SOURCE_GAP_NOTE)
            if self.meter:
                self.meter.note_gap(self._name)

    def _position(self) -> Position | None:
        if self._writer.may_be_in_secret:
            return None
        return Position(
            stamp=self._decoder.stamp,
            written=self._decoder.written - len(self._pending),
            is_at_end=self._is_at_end and not self._pending,
            has_gap=self._has_gap,
            has_metrics=self.meter is not None,
            label=self._writer.label,
            unfinished=self._writer.unfinished,
        )


def _stamp_in(head: bytes) -> bytes:
    """The timestamp that `head` begins with. The kubelet's own error messages have none."""
    return head.partition(b" ")[0] if head[:4].isdigit() else b""
