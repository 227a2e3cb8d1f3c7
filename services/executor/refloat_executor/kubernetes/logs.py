"""Copies a container's log to a local file as it is written, so that it outlives the pod."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from pathlib import Path
from typing import BinaryIO, Final

from refloat_executor.kubernetes.api import Api, ApiError

_STAMP_BYTES: Final = 40


class LogCopy:
    """Takes the timestamps off a log's lines, and uses them to go on where a stream broke."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.stamp = b""
        """Of the last line that was written."""
        self._written = 0
        """Bytes written of the lines that have that stamp."""
        self.restart()

    def restart(self) -> None:
        """A new stream begins, which repeats some of what is written."""
        self._head: bytes | None = b""
        self._line_stamp = b""
        self._repeating, self._to_skip = True, self._written

    def feed(self, chunk: bytes) -> None:
        while chunk:
            if self._head is not None:
                stamp, space, chunk = (self._head + chunk).partition(b" ")
                if not space and len(stamp) < _STAMP_BYTES:
                    self._head = stamp
                    break
                self._head, self._line_stamp = None, stamp
                self._repeating = self._repeating and stamp <= self.stamp
            text, newline, chunk = chunk.partition(b"\n")
            self._write(text + newline)
            if newline:
                self._head = b""
        self._file.flush()

    def _write(self, text: bytes) -> None:
        if self._repeating:
            if self._line_stamp < self.stamp:
                return
            text, self._to_skip = text[self._to_skip :], max(self._to_skip - len(text), 0)
        if self._line_stamp != self.stamp:
            self.stamp, self._written = self._line_stamp, 0
        self._written += len(text)
        self._file.write(text)


async def copy_log(api: Api, pod: str, container: str, to: Path, ended: Callable[[], bool]) -> None:
    """Return once the container has ended and all of its log is copied, or the pod is gone."""
    with to.open("wb") as file:
        log = LogCopy(file)
        while True:
            # A stream can end early without an error, so only one begun after the end is trusted.
            last = ended()
            params = [("container", container), ("timestamps", "true"), ("follow", "true")]
            params += [("sinceTime", log.stamp.decode()[:19] + "Z")] if log.stamp else []
            log.restart()
            try:
                async with aclosing(api.stream(api.pods(pod, "log"), params, None)) as stream:
                    async for chunk in stream:
                        log.feed(chunk)
                if last:
                    return
            except ApiError as error:
                if error.status in (403, 404) or (last and not error.may_pass):
                    return
            for _ in range(20):
                if ended() and not last:
                    break
                await asyncio.sleep(0.05)
