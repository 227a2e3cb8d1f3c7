"""Masks and caps a process's log on its way to the disk.

The process prints to a named pipe, and a thread masks what it reads there and appends it to the
log. So a secret never reaches the log's file, even if the executor is killed.
"""

import fcntl
import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final

from refloat.common import limits
from refloat_executor.masking import Mask, MaskedStream
from refloat_executor.storage.capped_log import CappedLog

_PIECE: Final = limits.MIB
"""The largest size that the pipe is given, so that one read of this size empties it."""


class MaskedLog:
    def __init__(
        self, pipe: Path, log: Path, mask: Mask, listener: Callable[[bytes], None] | None
    ) -> None:
        """Create the pipe and start the thread, which calls `listener` with the unmasked text."""
        self._listener = listener
        self._file = CappedLog(log)
        self._stream = MaskedStream(mask, self._file.write)
        os.mkfifo(pipe, 0o600)
        # The pipe is open for writing too, so that the reader sees no end of file between the
        # setup's process and the task's.
        self._pipe = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
        self._lock = threading.Lock()
        self._closing = self._closed = self._enlarged = False
        self._woken, self._wake = os.pipe()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def drain(self, *, last_for_listener: bool = False) -> None:
        """Process all that has been printed so far. It does blocking I/O.

        With `last_for_listener`, the listener is not called again afterwards.
        """
        with self._lock:
            with suppress(BlockingIOError):
                if not self._closed:
                    self._process(os.read(self._pipe, _PIECE))
            if last_for_listener:
                self._listener = None

    def close(self) -> None:
        """Process what is left in the pipe, and block until the thread has ended.

        It does not wait for a process that has left its group and still has the pipe open.
        """
        with self._lock:
            is_first, self._closing = not self._closing, True
        if is_first:
            os.close(self._wake)
        self._thread.join()

    def _follow(self) -> None:
        waiting = select.poll()
        for each in (self._pipe, self._woken):
            waiting.register(each, select.POLLIN)
        try:
            while not self._closing:
                waiting.poll()
                self.drain()
            self.drain()
        finally:
            with self._lock:
                self._stream.close()
                os.close(self._pipe)
                os.close(self._woken)
                self._file.close()
                self._closed = True

    def _process(self, data: bytes) -> None:
        # Linux limits the total size of a user's pipes, so only a busy pipe is enlarged.
        if len(data) >= 32 * limits.KIB and not self._enlarged:
            self._enlarged = True
            with suppress(OSError, AttributeError):
                fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _PIECE)
        if self._listener:
            with suppress(Exception):  # If this thread ended, the task would hang on its pipe.
                self._listener(data)
        self._stream.write(data)
