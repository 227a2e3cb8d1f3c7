"""The file that tells commands how to reach the NATS server of embedded mode.

The command that starts the server writes this file under the home folder, and later commands read
it to use the same server. Only its owner can read it, because it holds the server's token.
"""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Final

from refloat.common.model import Model
from refloat.common.pids import is_running

SYNCING_VERSION: Final = (2, 10)
"""The first nats-server that can sync each write before it acknowledges it."""


class Endpoint(Model):
    port: int
    token: str
    pid: int
    born: float
    """The `start_time` of the server's process, which tells it from a later one with its pid."""

    @property
    def url(self) -> str:
        return f"nats://{self.token}@127.0.0.1:{self.port}"

    @property
    def alive(self) -> bool:
        return is_running(self.pid, self.born)


def endpoint_file(home: Path) -> Path:
    return home / "server" / "endpoint.json"


def read_endpoint(home: Path) -> Endpoint | None:
    """Return the recorded endpoint, or None. Its server may have ended, so check `alive`."""
    try:
        return Endpoint.model_validate_json(endpoint_file(home).read_bytes())
    except (OSError, ValueError):
        return None


def write_private(path: Path, text: str) -> None:
    """Replace a file atomically with one that only its owner can read."""
    temporary = path.with_suffix(".draft")
    with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as stream:
        stream.write(text)
    temporary.replace(path)


def create_secret(path: Path) -> None:
    """Put random text in a private file, unless it exists. Of several processes, the first wins."""
    if not path.exists():
        # A hard link makes the whole file appear at once, and fails if it exists already.
        write_private(draft := path.with_suffix(f".{secrets.token_hex(4)}"), secrets.token_hex(24))
        with suppress(FileExistsError):
            path.hardlink_to(draft)
        draft.unlink()
