"""Masks and caps a process's log on its way to the disk.

The process prints to a named pipe, and a thread masks what it reads there and appends it to the
log. So a secret never reaches the log's file, even if the executor is killed.

The event loop watches a quiet pipe, and borrows a thread only while there is output. Starting a
thread for each process would cost a fifth of all that a short task does.
"""

import asyncio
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
_LINGER_MS: Final = 50
"""How long a thread waits for more output, so that a busy task does not wake the event loop."""


class MaskedLog:
    def __init__(
        self, pipe: Path, log: Path, mask: Mask, listener: Callable[[bytes], None] | None
    ) -> None:
        """Create the pipe and follow it. A thread calls `listener` with the unmasked text."""
        self._listener = listener
        self._file = CappedLog(log)
        self._stream = MaskedStream(mask, self._file.write)
        os.mkfifo(pipe, 0o600)
        # The pipe is open for writing too, so that the reader sees no end of file between the
        # setup's process and the task's.
        self._pipe = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
        self._lock = threading.Lock()
        self._closing = self._closed = self._enlarged = False
        self._is_unused = True
        self._loop = asyncio.get_running_loop()
        self._watch()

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

    async def close(self) -> None:
        """Process what is left in the pipe, and close the log.

        It does not wait for a process that has left its group and still has the pipe open.
        """
        if not self._closing:
            self._closing = True
            self._loop.remove_reader(self._pipe)
            if self._is_unused and not self._has_output(0):
                self._finish()
        if not self._closed:
            await asyncio.to_thread(self._finish)

    def _watch(self, _: object = None) -> None:
        if not self._closing:
            self._loop.add_reader(self._pipe, self._on_output)

    def _on_output(self) -> None:
        self._is_unused = False
        self._loop.remove_reader(self._pipe)
        self._loop.run_in_executor(None, self._follow).add_done_callback(self._watch)

    def _follow(self) -> None:
        while not self._closing and self._has_output(_LINGER_MS):
            self.drain()

    def _has_output(self, milliseconds: int) -> bool:
        waiting = select.poll()
        waiting.register(self._pipe, select.POLLIN)
        return bool(waiting.poll(milliseconds))

    def _finish(self) -> None:
        self.drain()
        with self._lock:
            if not self._closed:
                self._stream.close()
                os.close(self._pipe)
                self._file.close()
                self._closed = True

    def _process(self, data: bytes) -> None:
        # Linux limits the total size of a user's pipes, so only a busy pipe is enlarged.
        if len(data) >= 32 * limits.KIB and not self._enlarged:
            self._enlarged = True
            with suppress(OSError, AttributeError):
                fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _PIECE)
        if self._listener:
            with suppress(Exception):  # The log matters more than its metrics.
                self._listener(data)
        self._stream.write(data)
