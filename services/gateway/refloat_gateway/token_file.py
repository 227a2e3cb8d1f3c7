"""Keeps a gateway's token and address in its home, in files that only their owner can read.

`refloat ui` reads the address to find a gateway that is running already.
"""

import os
from contextlib import suppress
from pathlib import Path

from refloat.common.errors import Refused
from refloat.common.model import Model
from refloat.common.pids import is_running, start_time
from refloat.config.embedded_endpoint import create_secret, write_private


class Address(Model):
    """Where a gateway listens, and the process that it runs in."""

    url: str
    token: str
    pid: int
    born: float
    """When the process started. It tells the process from a later one with the same pid."""


def token_file(home: Path) -> Path:
    return home / "gateway" / "token"


def load_or_create_token(home: Path) -> str:
    """The home's token, which is generated on first use.

    It is kept on disk, so that browsers and scripts stay signed in when the gateway restarts.
    """
    path = token_file(home)
    try:
        _make_folder(home)
        create_secret(path)
        _make_private(path)
        token = path.read_text().strip()
    except OSError as error:
        raise Refused(
            "invalid", f"cannot keep a token in {path}: {error.strerror}. Set REFLOAT_HTTP_TOKEN."
        ) from None
    if not token:
        raise Refused("invalid", f"{path} is empty. Remove it, to have a new token made.")
    return token


def write_address(home: Path, url: str, token: str) -> None:
    """Record that this process is the home's gateway."""
    _make_folder(home)
    address = Address(url=url, token=token, pid=os.getpid(), born=start_time(os.getpid()))
    write_private(home / "gateway" / "address.json", address.model_dump_json())


def running_gateway(home: Path) -> Address | None:
    """The address of the home's gateway, if its process is still alive."""
    with suppress(OSError, ValueError):
        found = Address.model_validate_json((home / "gateway" / "address.json").read_bytes())
        return found if is_running(found.pid, found.born) else None
    return None


def _make_folder(home: Path) -> None:
    # `mkdir` applies its mode neither to parent folders nor to a folder that exists already.
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / "gateway").mkdir(mode=0o700, exist_ok=True)
    _make_private(home / "gateway")


def _make_private(path: Path) -> None:
    if (mode := path.stat().st_mode) & 0o077:
        path.chmod(mode & 0o700)
