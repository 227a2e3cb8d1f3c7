"""Copies a container's log to a local file as it is written, so that the log outlives the pod.

`LogFollower` reads the stream, and opens a new one whenever it breaks. `LogDecoder` drops what a
new stream repeats, so that each byte is written once. `LogWriter` masks secrets and writes the
file.
"""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Final, Protocol

from refloat.common import aio
from refloat_executor.backends.kubernetes.client.api import Api, ApiError, retry_api_call
from refloat_executor.masking import Mask, MaskedStream
from refloat_executor.storage.capped_log import CappedLog

_STAMP_BYTES: Final = 40
"""More than the length of the timestamp that the kubelet puts before each line."""
_LONGEST_LINE: Final = 1 << 20
"""A labelled line is broken after this many bytes, so that it is not held in memory for ever."""


class LogDecoder:
    """Strips the timestamps from a log's lines, and uses them to drop text that is repeated.

    The timestamps have a fixed width, so they are compared as bytes.
    """

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._sink = write
        self.stamp = b""
        """The timestamp of the last line that was written."""
        self._written = 0
        """How many bytes have been written with that timestamp, which several lines may share."""
        self.restart()

    def restart(self) -> None:
        """Prepare for a new stream, which may begin with text that has already been written."""
        self._partial_stamp: bytes | None = b""
        """What has arrived of a line's timestamp, or None while its text is being read."""
        self._line_stamp = b""
        self._repeating = True
        self._to_skip = self._written

    def feed(self, chunk: bytes) -> None:
        """Take the next piece of the stream, which may end anywhere in a line."""
        while chunk:
            if self._partial_stamp is not None:
                stamp, space, chunk = (self._partial_stamp + chunk).partition(b" ")
                if not space and len(stamp) < _STAMP_BYTES:
                    self._partial_stamp = stamp
                    break
                # Text without a timestamp is not the container's. It is an error message that the
                # kubelet sends once the container is gone.
                if not stamp[:4].isdigit():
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
            skipped = min(self._to_skip, len(text))
            text = text[skipped:]
            self._to_skip -= skipped
        if self._line_stamp != self.stamp:
            self.stamp, self._written = self._line_stamp, 0
        self._written += len(text)
        self._sink(text)


class Secrets(Protocol):
    """What is known of the secrets that a container has. `DependencyRecorder` implements it."""

    mask: Mask
    withheld: str | None
    """If the mask may lack a secret, the reason. The log is then not copied at all."""

    async def refresh(self) -> None:
        """Add to the mask any new values that the container may have been given."""


class LogWriter:
    """Writes one container's log to a file, with its secrets masked.

    A `label` is for a file that several containers share. Only whole lines are then written, each
    with the label in front.
    """

    def __init__(self, file: CappedLog, secrets: Secrets, label: str = "") -> None:
        self._file, self._secrets, self._label = file, secrets, label.encode()
        # Secrets are masked before lines are labelled, because a label would split a secret of
        # several lines, and the mask would then miss it.
        self._masked = MaskedStream(secrets.mask, self._write_labelled)
        self._partial = b""
        self._explained = False

    def write(self, text: bytes) -> None:
        if not (reason := self._secrets.withheld):
            self._masked.write(text)
        elif not self._explained:
            self._explained = True
            self._write_labelled(f"refloat: this log is withheld: {reason}.\n".encode())

    def end(self, *, complete: bool) -> None:
        """Write the text that is being held back.

        The mask holds back text that may be the start of a secret. It is written only if the log is
        `complete`, since otherwise the rest of the secret may be what is missing.
        """
        if complete and not self._secrets.withheld:
            self._masked.close()
        if self._partial:
            self._write_labelled(b"\n")

    def _write_labelled(self, text: bytes) -> None:
        if not self._label:
            self._file.write(text)
            return
        *lines, self._partial = (self._partial + text).split(b"\n")
        if len(self._partial) > _LONGEST_LINE:
            lines.append(self._partial)
            self._partial = b""
        self._file.write(b"".join(self._label + line + b"\n" for line in lines))


class LogFollower:
    """Follows one container's log from its start, in a task of its own, until it is closed."""

    def __init__(
        self,
        api: Api,
        pod_path: str,
        container: str,
        file: CappedLog,
        secrets: Secrets,
        changed: asyncio.Event,
        label: str = "",
    ) -> None:
        self._api, self._path, self._container = api, f"{pod_path}/log", container
        self._secrets, self._changed = secrets, changed
        self._writer = LogWriter(file, secrets, label)
        self.listener: Callable[[bytes], object] = lambda _: None
        """Gets the text as the container wrote it, with no label and nothing masked."""
        self._lines: list[bytes] = []
        self._decoder = LogDecoder(self._lines.append)
        self.container_ended = False
        """Whether the log has ended, which means that the container has.

        The status of a terminating pod is not updated, so this is the only sign of the container's
        end. The event `changed` is set along with it.
        """
        self._task = asyncio.create_task(self._follow())

    async def finish(self, timeout: float) -> None:
        """Stop following, and copy the rest of the log for at most `timeout` seconds."""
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
            # One stream may end early without an error. When two in a row do, the container has
            # ended.
            if clean_ends == 2:
                self.container_ended = True
                self._changed.set()
            await asyncio.sleep(0.2 if clean_ends == 1 else min(1 + clean_ends, 30))

    async def _read(self, *, follow: bool) -> None:
        decoder = self._decoder
        params = [("container", self._container), ("timestamps", "true")]
        params += [("follow", "true")] if follow else []
        # `sinceTime` has only whole seconds, so the stream repeats lines. The decoder drops them.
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
