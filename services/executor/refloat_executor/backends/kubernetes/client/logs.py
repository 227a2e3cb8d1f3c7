"""Copies a container's log to a local file as it is written, so that it outlives the pod."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import BinaryIO, Final, Protocol

from refloat.common import aio
from refloat_executor.backends.kubernetes.client.api import Api, ApiError, retry_api_call
from refloat_executor.masking import Mask, MaskedStream

_STAMP_BYTES: Final = 40
_LONGEST_LINE: Final = 1 << 20


class LogDecoder:
    """Takes the timestamps off a log's lines, and uses them to go on where a stream broke."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._sink = write
        self.stamp = b""
        """Of the last line that was written."""
        self._written = 0
        """Bytes written of the lines that have that stamp."""
        self.restart()

    def restart(self) -> None:
        """A new stream begins, which repeats some of what is written."""
        self._partial_stamp: bytes | None = b""
        self._line_stamp = b""
        self._repeating, self._to_skip = True, self._written

    def feed(self, chunk: bytes) -> None:
        while chunk:
            if self._partial_stamp is not None:
                stamp, space, chunk = (self._partial_stamp + chunk).partition(b" ")
                if not space and len(stamp) < _STAMP_BYTES:
                    self._partial_stamp = stamp
                    break
                if not stamp[:4].isdigit():  # The kubelet's own words, once the container is gone.
                    break
                self._partial_stamp, self._line_stamp = None, stamp
                self._repeating = self._repeating and stamp <= self.stamp
            text, newline, chunk = chunk.partition(b"\n")
            self._write(text + newline)
            if newline:
                self._partial_stamp = b""

    def _write(self, text: bytes) -> None:
        if self._repeating:
            if self._line_stamp < self.stamp:
                return
            text, self._to_skip = text[self._to_skip :], max(self._to_skip - len(text), 0)
        if self._line_stamp != self.stamp:
            self.stamp, self._written = self._line_stamp, 0
        self._written += len(text)
        self._sink(text)


class Secrets(Protocol):
    """What is known of the secrets that a container has."""

    mask: Mask
    withheld: str | None
    """Why the log must not be copied at all."""

    async def refresh(self) -> None: ...


class LogWriter:
    """Writes one container's log with its secrets hidden."""

    def __init__(self, file: BinaryIO, secrets: Secrets, label: str = "") -> None:
        """With a `label`, others share `file`, so only whole lines are written, each behind it."""
        self._file, self._secrets, self._label = file, secrets, label.encode()
        # The mask comes before the labels, which would otherwise cut a value of several lines.
        self._masked = MaskedStream(secrets.mask, self._write_labelled)
        self._partial = b""
        self._explained = False

    def write(self, text: bytes) -> None:
        if not (reason := self._secrets.withheld):
            self._masked.write(text)
        elif not self._explained:
            self._explained = True
            self._write_labelled(f"refloat: this log is withheld: {reason}.\n".encode())
        self._file.flush()

    def end(self, *, complete: bool) -> None:
        """Unless the log is `whole`, what may be the start of a secret waits for its rest."""
        if complete and not self._secrets.withheld:
            self._masked.close()
        if self._partial:
            self._write_labelled(b"\n")
        self._file.flush()

    def _write_labelled(self, text: bytes) -> None:
        if not self._label:
            self._file.write(text)
            return
        *lines, self._partial = (self._partial + text).split(b"\n")
        if len(self._partial) > _LONGEST_LINE:
            lines, self._partial = [*lines, self._partial], b""
        self._file.writelines(self._label + line + b"\n" for line in lines)


class LogFollower:
    """Follows one container's log, from the start and across broken streams."""

    def __init__(
        self,
        api: Api,
        pod_path: str,
        container: str,
        file: BinaryIO,
        secrets: Secrets,
        changed: asyncio.Event,
        label: str = "",
    ) -> None:
        self._api, self._path, self._container = api, f"{pod_path}/log", container
        self._secrets, self._changed = secrets, changed
        self._writer = LogWriter(file, secrets, label)
        self.listener: Callable[[bytes], object] = lambda _: None
        """It gets the text as the container wrote it, with no label and nothing hidden."""
        self._lines: list[bytes] = []
        self._decoder = LogDecoder(self._lines.append)
        self.container_ended = False
        """Whether the container seems to have ended. A pod that is being deleted does not say."""
        self._task = asyncio.create_task(self._follow())

    async def finish(self, timeout: float) -> None:
        """Copy the rest."""
        await self.close()
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(timeout) as limit:
                await retry_api_call(lambda: self._read(follow=False))
        self._writer.end(complete=not limit.expired())

    async def close(self) -> None:
        await aio.cancel_and_wait(self._task)

    async def _follow(self) -> None:
        clean_ends = 0
        while True:
            try:
                await self._read(follow=True)
                clean_ends += 1
            except ApiError as error:
                if error.status in (403, 404):
                    return
                clean_ends = 0
            # A stream can end early without an error, but not twice running.
            if clean_ends == 2:
                self.container_ended = True
                self._changed.set()
            await asyncio.sleep(0.2 if clean_ends == 1 else min(1 + clean_ends, 30))

    async def _read(self, *, follow: bool) -> None:
        decoder = self._decoder
        params = [("container", self._container), ("timestamps", "true")]
        params += [("follow", "true")] if follow else []
        params += [("sinceTime", decoder.stamp.decode()[:19] + "Z")] if decoder.stamp else []
        decoder.restart()
        async with aclosing(self._api.stream(self._path, params, None)) as stream:
            async for chunk in stream:
                await self._secrets.refresh()
                decoder.feed(chunk)
                if text := b"".join(self._lines):
                    self._lines.clear()
                    self.listener(text)
                    self._writer.write(text)
