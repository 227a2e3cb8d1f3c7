"""A home folder of an attempt's own."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final

_FOLDERS: Final = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_CACHE_HOME": ".cache",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
    "XDG_RUNTIME_DIR": ".run",
    "PYTHONUSERBASE": ".local",
    "PIP_CACHE_DIR": ".cache/pip",
}


def move_in(home: Path, temporary: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    """Create `home`, with the user's settings for installing packages. Gives the new variables."""
    users = Path(inherited.get("HOME") or "/root")
    configuration = Path(inherited.get("XDG_CONFIG_HOME") or users / ".config")
    (home / ".run").mkdir(0o700, parents=True)
    for source, place in (
        (configuration / "pip/pip.conf", ".config/pip/pip.conf"),
        (configuration / "uv/uv.toml", ".config/uv/uv.toml"),
        (users / ".pip/pip.conf", ".pip/pip.conf"),
        (users / ".netrc", ".netrc"),  # It holds the password of a private index.
    ):
        with suppress(PermissionError):
            if source.is_file():
                (home / place).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, home / place)
    # A variable that the user has not set stays unset, and so follows a HOME that the task sets.
    moved = {name: str(home / place) for name, place in _FOLDERS.items() if name in inherited}
    moved |= {name: str(temporary) for name in ("TMP", "TEMP") if name in inherited}
    return {**inherited, **moved, "HOME": str(home), "TMPDIR": str(temporary)}


def package_settings(home: Path, prefix: str, env: Mapping[str, str]) -> list[str]:
    """The text of pip's settings, which may name folders of wheels, constraints or certificates."""
    files = [home / ".config/pip/pip.conf", home / ".pip/pip.conf", Path(prefix, "pip.conf")]
    files += [Path("/etc/pip.conf"), Path(env.get("PIP_CONFIG_FILE", ""))]
    texts = []
    for file in files:
        with suppress(OSError):
            texts.append(file.read_text(errors="replace"))
    return texts
