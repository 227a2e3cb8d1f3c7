"""Hides the values of secrets in whatever an attempt says, before it is stored or shown."""

import re
from collections.abc import Callable, Mapping
from typing import Final

from refloat.model import Json

HIDDEN: Final = b"***"
SHORTEST: Final = 4
"""A shorter value occurs in any log by chance, and hiding it there would show what it is."""
_CREDENTIAL_NAME: Final = re.compile(
    r"SECRET|TOKEN(?!IZER|S)|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY"
    r"|(^|_)(KEY|KEY_ID|PASS|AUTH|PAT|DSN|COOKIE|CONNECTION_STRING)$|_PWD$"
)
_PASSWORD_IN_URL: Final = re.compile(r"://[^/@:\s]*:([^/@\s]+)@")


def credentials_in(variables: Mapping[str, str]) -> dict[str, str]:
    """The values to hide among inherited variables, by the variable's name."""
    found = {}
    for name, value in variables.items():
        # A variable such as GOOGLE_APPLICATION_CREDENTIALS holds only the place of a secret.
        is_setting = value.lower() in ("true", "false", "none") or name.endswith(
            ("_FILE", "_PATH", "_DIR", "_URL", "_APPLICATION_CREDENTIALS")
        )
        if _CREDENTIAL_NAME.search(name.upper()) and not is_setting:
            found[name] = value
        elif in_url := _PASSWORD_IN_URL.search(value):
            found[name] = in_url[1]
    return found


class Mask:
    """The values to hide in one attempt. It is false for as long as it has none."""

    def __init__(self) -> None:
        self._sources: dict[bytes, str] = {}
        self._pattern: re.Pattern[bytes] | None = None

    def __bool__(self) -> bool:
        return bool(self._sources)

    def add(self, source: str, value: bytes) -> None:
        """`source` names the value for users, as in "the secret warehouse/dsn"."""
        # A program may print a value line by line, or quote it as JSON or for a shell.
        escaped = value.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
        lines = (line.strip() for line in value.splitlines())
        for form in (value.strip(), escaped, value.replace(b"'", b"'\\''"), *lines):
            if len(form) >= SHORTEST:
                self._sources.setdefault(form, source)
        self._pattern = None

    def data(self, data: bytes) -> bytes:
        return self.pattern.sub(HIDDEN, data) if self else data

    def text(self, text: str) -> str:
        return self.data(text.encode(errors="replace")).decode(errors="replace") if self else text

    def json(self, value: Json) -> Json:
        if isinstance(value, dict):
            return {self.text(key): self.json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.json(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def found_in(self, text: str, shortest: int) -> str | None:
        """The source of a value that is the whole of `text`, or that is long enough and in it."""
        data = text.encode(errors="replace").strip()
        for value, source in self._sources.items():
            if value == data or (len(value) >= shortest and value in data):
                return source
        return None

    @property
    def pattern(self) -> re.Pattern[bytes]:
        if self._pattern is None:
            longest_first = sorted(self._sources, key=len, reverse=True)
            self._pattern = re.compile(b"|".join(map(re.escape, longest_first)))
        return self._pattern

    def undecided(self, data: bytes) -> int:
        """Where the end of `data` begins that might be the start of a value."""
        start = len(data)
        for value in self._sources:
            at = data.find(value[:1], max(len(data) - len(value) + 1, 0))
            while 0 <= at < start and not value.startswith(data[at:]):
                at = data.find(value[:1], at + 1)
            start = at if 0 <= at < start else start
        return start


class MaskedStream:
    """Masks bytes that arrive in pieces, where a piece may end in the middle of a value."""

    def __init__(self, mask: Mask, write: Callable[[bytes], object]) -> None:
        self._mask, self._write = mask, write
        self._held = b""

    def write(self, data: bytes) -> None:
        data = self._held + data
        cut = self._mask.undecided(data)
        for match in self._mask.pattern.finditer(data) if cut < len(data) else ():
            if match.start() < cut < match.end():
                cut = match.start()
        self._held = data[cut:]
        if cut:
            self._write(self._mask.data(data[:cut]))

    def close(self) -> None:
        """A task that was killed may have printed only the start of a value. That is hidden too."""
        held, self._held = self._mask.data(self._held), b""
        cut = self._mask.undecided(held)
        if held:
            self._write(held[:cut] + HIDDEN if len(held) - cut >= SHORTEST else held)
