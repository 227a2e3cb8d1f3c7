"""Replaces the values of secrets by `***` in an attempt's log, messages and manifest.

A `Mask` holds the values, each in the forms in which programs commonly print it. A `MaskedStream`
applies a mask to a log that arrives in pieces.
"""

import base64
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Final
from urllib.parse import quote, unquote_to_bytes

from refloat.common.credentials import credentials_in, passwords_in
from refloat.common.model import Json

HIDDEN: Final = b"***"
SHORTEST: Final = 4
"""The length of the shortest value that is masked.

A shorter one occurs in any log by chance, and masking it in ordinary words would reveal it.
"""


def _printed_forms(value: bytes) -> Iterator[bytes]:
    """The forms in which programs commonly print a secret, or the sensitive parts of it."""
    yield base64.b64encode(value)
    yield (value := value.strip())
    yield from (line.strip() for line in value.splitlines())
    yield unquote_to_bytes(value)
    yield quote(value, safe="").encode()
    yield value.replace(b"'", b"'\\''")  # As `set -x` quotes it.
    text = value.decode(errors="replace")
    for quoted in (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text)):
        yield quoted[1:-1].encode()
    for password in passwords_in(text):
        yield password.encode()
        yield unquote_to_bytes(password)
    # A secret may be a JSON document, of which a program prints only the credentials.
    fields = dict(re.findall(r'"([\w-]+)"\s*:\s*"((?:[^"\\]|\\.)+)"', text))
    for field in credentials_in(fields).values():
        yield from (line.encode() for line in field.split("\\n"))


class Mask:
    """The values to hide in one attempt. A mask with no values is falsy."""

    def __init__(self) -> None:
        self._sources: dict[bytes, str] = {}
        """Maps each form of each value to the name of its source."""

    def __bool__(self) -> bool:
        return bool(self._sources)

    def add(self, source: str, value: bytes) -> None:
        """Hide `value`. `source` names it for users, as in "the secret warehouse/dsn"."""
        if len(value.strip()) >= SHORTEST:
            # The dictionary is replaced and not changed, because a thread may be reading it.
            forms = {form: source for form in _printed_forms(value) if len(form) >= SHORTEST}
            self._sources = forms | self._sources

    def data(self, data: bytes) -> bytes:
        return _hide(data, self.spans(data), 0, len(data))[0]

    def text(self, text: str) -> str:
        return self.data(text.encode(errors="replace")).decode(errors="replace") if self else text

    def json(self, value: Json) -> Json:
        if isinstance(value, dict):
            return {self.text(key): self.json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.json(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def found_in(self, text: str, shortest: int, ignored: Collection[str] = ()) -> str | None:
        """The source of a secret that `text` holds, or None. Sources in `ignored` do not count.

        A secret that is shorter than `shortest` counts only if it is the whole text.
        """
        data = text.encode(errors="replace").strip()
        for value, source in self._sources.items():
            if source not in ignored and (
                value == data or (len(value) >= shortest and value in data)
            ):
                return source
        return None

    def spans(self, data: bytes) -> list[tuple[int, int]]:
        """The start and end of each secret in `data`. Two spans may overlap."""
        found = []
        for value in self._sources:
            at = -1
            while (at := data.find(value, at + 1)) >= 0:
                found.append((at, at + len(value)))
        return found

    def partial_match_start(self, data: bytes) -> int:
        """The offset from which the rest of `data` could be the beginning of a secret.

        It is `len(data)` if there is no such offset.
        """
        start = len(data)
        for value in self._sources:
            at = data.find(value[:1], max(len(data) - len(value) + 1, 0))
            while 0 <= at < start and not value.startswith(data[at:]):
                at = data.find(value[:1], at + 1)
            start = at if 0 <= at < start else start
        return start


class MaskedStream:
    """Masks bytes that arrive in pieces, where a piece may end in the middle of a secret.

    Bytes that could be the beginning of a secret are held back until the next piece decides it.
    """

    def __init__(self, mask: Mask, write: Callable[[bytes], object]) -> None:
        self._mask, self._write = mask, write
        self._held = b""
        self._covered = 0
        """How many of the held bytes belong to a secret whose `***` has been written already."""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def write(self, data: bytes) -> None:
        data = self._held + data
        self._write_masked(data, self._mask.spans(data), self._mask.partial_match_start(data))

    def close(self) -> None:
        """Flush the held bytes, masked: a killed task may have printed a part of a secret."""
        held = self._held
        unfinished = [(0, len(held))] if len(held) >= SHORTEST else []
        self._write_masked(held, unfinished, len(held))

    def _write_masked(self, data: bytes, spans: list[tuple[int, int]], cut: int) -> None:
        masked, reached = _hide(data, spans, self._covered, cut)
        self._held, self._covered = data[cut:], reached - cut
        if masked:
            self._write(masked)


def _hide(data: bytes, spans: list[tuple[int, int]], at: int, cut: int) -> tuple[bytes, int]:
    """Mask `data[at:cut]`, with one `***` for each run of overlapping spans.

    Also returns the offset up to which `data` is dealt with. That is beyond `cut` if a span crosses
    it.
    """
    parts = []
    for start, end in sorted(spans):
        if start >= cut:
            break
        if start >= at:
            parts += [data[at:start], HIDDEN]
        at = max(at, end)
    return b"".join([*parts, data[at:cut]]), max(at, cut)
