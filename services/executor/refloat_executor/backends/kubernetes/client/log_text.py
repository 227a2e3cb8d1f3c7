"""Turns the kubelet's stream of a container's log into the text of an attempt's log.

`LogDecoder` drops what a new stream repeats, so that each byte is written once. `LogWriter` masks
secrets and labels lines.
"""

from collections.abc import Callable
from typing import Final, Protocol

from refloat_executor.masking import Mask, MaskedStream

STAMP_BYTES: Final = 40
"""More than the length of the timestamp that the kubelet puts before each line."""
LONGEST_LINE: Final = 1 << 20
"""A line is broken after this many bytes, so that it is not held in memory for ever."""


class LogDecoder:
    """Strips the timestamps from a log's lines, and uses them to drop text that is repeated.

    The timestamps have a fixed width, so they are compared as bytes.
    """

    def __init__(
        self, write: Callable[[bytes], object], stamp: bytes = b"", written: int = 0
    ) -> None:
        self._sink = write
        self.stamp = stamp
        """The timestamp of the last line that was written."""
        self.written = written
        """How many bytes have been written with that timestamp, which several lines may share."""
        self.restart()

    def restart(self) -> None:
        """Prepare for a new stream, which may begin with text that has already been written."""
        self._partial_stamp: bytes | None = b""
        """What has arrived of a line's timestamp, or None while its text is being read."""
        self._line_stamp = b""
        self._repeating = True
        self._to_skip = self.written

    def feed(self, chunk: bytes) -> None:
        """Take the next piece of the stream, which may end anywhere in a line."""
        while chunk:
            if self._partial_stamp is not None:
                stamp, space, chunk = (self._partial_stamp + chunk).partition(b" ")
                if not space and len(stamp) < STAMP_BYTES:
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
            self.stamp, self.written = self._line_stamp, 0
        self.written += len(text)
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

    def __init__(self, write: Callable[[bytes], object], secrets: Secrets, label: str = "") -> None:
        self._sink, self._secrets, self.label = write, secrets, label.encode()
        # Secrets are masked before lines are labelled, because a label would split a secret of
        # several lines, and the mask would then miss it.
        self._masked = MaskedStream(secrets.mask, self._write_labelled)
        self.unfinished = b""
        self._is_in_line = self._explained = False

    @property
    def may_be_in_secret(self) -> bool:
        """Whether text is held back, because the next line may show it to be part of a secret."""
        return self._masked.is_holding

    def write(self, text: bytes) -> None:
        if not (reason := self._secrets.withheld):
            self._masked.write(text)
        elif not self._explained:
            self._explained = True
            self._write_labelled(f"refloat: this log is withheld: {reason}.\n".encode())

    def end(self, *, complete: bool, note: bytes = b"") -> None:
        """Write the text that is being held back, and then any `note` on a line of its own.

        The mask holds back text that may be the start of a secret. It is written only if the log is
        `complete`, since otherwise the rest of the secret may be what is missing.
        """
        if complete and not self._secrets.withheld:
            self._masked.close()
        self._masked = MaskedStream(self._secrets.mask, self._write_labelled)
        if self.unfinished or (note and self._is_in_line):
            self._write_labelled(b"\n")
        if note:
            self._write_labelled(note)

    def _write_labelled(self, text: bytes) -> None:
        if not self.label:
            self._is_in_line = not text.endswith(b"\n")
            self._sink(text)
            return
        *lines, self.unfinished = (self.unfinished + text).split(b"\n")
        if len(self.unfinished) > LONGEST_LINE:
            lines.append(self.unfinished)
            self.unfinished = b""
        self._sink(b"".join(self.label + line + b"\n" for line in lines))
