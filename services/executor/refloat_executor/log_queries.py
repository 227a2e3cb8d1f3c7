"""Answers questions about a log, so that nobody has to fetch all of it. Its I/O is blocking."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final

from pydantic_core import to_json

from refloat.common import limits
from refloat.protocol.attempt_names import attempt_names
from refloat.protocol.internal import FileRequest, Reports
from refloat_executor.metrics.reports import reports_in
from refloat_executor.storage.disk import read_piece
from refloat_executor.storage.file_server import PIECE
from refloat_executor.storage.store import Store

_SCANNED: Final = 2 * limits.MIB
"""How much of a log one request reads, unless its reports would not fit in the reply."""


def answer(request: FileRequest, store: Store, folder: Path) -> bytes:
    """A running attempt's log is in its local `folder`."""
    key, local = f"{attempt_names(request).folder}/log", folder / "log"
    with suppress(FileNotFoundError):
        return _answer(request, local.stat().st_size, partial(read_piece, local), is_whole=False)
    with suppress(FileNotFoundError):
        size = store.members(key)[0].size or 0
        return _answer(request, size, partial(store.read, key), is_whole=True)
    return _answer(request, 0, lambda *_: b"", is_whole=True)  # An empty log is not stored.


def _answer(
    request: FileRequest, size: int, read: Callable[[int, int], bytes], *, is_whole: bool
) -> bytes:
    if request.wanted == "size":
        return to_json(size)
    text = read(request.offset, _SCANNED) if request.offset < size else b""
    while True:
        has_more = request.offset + len(text) < size
        # An unfinished line may end in the middle of a number. It is read when it is whole.
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        end = len(text) if is_whole and not has_more else end or len(text) * has_more
        rows = list(reports_in(text[:end], request.collector))
        reply = to_json(Reports(rows=rows, offset=request.offset + end, has_more=has_more))
        if len(reply) <= PIECE:
            return reply
        text = text[: len(text) * PIECE // len(reply) // 2]
