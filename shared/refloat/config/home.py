"""Looks after the home folder, `REFLOAT_HOME`: keeps other users out, and says when it is full.

That folder holds logs, artifacts, journals and secrets.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Final

from platformdirs import user_data_path

from refloat.common.errors import Refused

FOLDERS: Final = (
    "attempts", "environments", "gateway", "imports", "projects", "secrets", "server", "shared",
    "store", "uploads", "variables",
)  # fmt: skip
"""Every folder that Refloat keeps directly under a home."""
_OTHER_ENTRIES: Final = ("config.yaml", "lost+found")
_HOME_IN_DOCKER_IMAGE: Final = Path("/var/lib/refloat")
_GROUP_AND_OTHER_BITS: Final = stat.S_IRWXG | stat.S_IRWXO


def make_private(home: Path) -> None:
    """Create the home if it is missing, and remove other users' permissions on it.

    That is not possible for every home: /tmp has other uses, and a Kubernetes volume belongs to
    root. In such a home, each of Refloat's own folders is created and made private instead.

    A home that cannot be written is not an error here. Several services never write to it, and the
    others report the failure when they do.
    """
    with suppress(OSError):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if home.stat().st_mode & _GROUP_AND_OTHER_BITS and _is_only_for_refloat(home):
            _restrict_to_owner(home)
    for folder in (home / name for name in FOLDERS):
        with suppress(OSError):
            if home.stat().st_mode & _GROUP_AND_OTHER_BITS:
                folder.mkdir(mode=0o700, exist_ok=True)
                _check_owner(folder)
                # The user chose a link's target, which may have other uses.
                if not folder.is_symlink():
                    _restrict_to_owner(folder)


def is_about_full_disk(error: object) -> bool:
    """Whether an error tells of a full disk. That goes by its text, as it may be the server's."""
    text = str(error).lower()
    return "no space left on device" in text or "disk quota exceeded" in text


def disk_full(place: Path | str) -> Refused:
    return Refused("full", f"the disk of {place} is full. Free some space there.")


def _is_only_for_refloat(home: Path) -> bool:
    """Whether nothing else uses the folder, so that its permissions can safely be changed."""
    if home in (_HOME_IN_DOCKER_IMAGE, user_data_path("refloat").resolve()):
        return True
    if home.stat().st_mode & stat.S_ISVTX or home == Path.home().resolve():
        return False
    return all(entry.name in FOLDERS + _OTHER_ENTRIES for entry in home.iterdir())


def _check_owner(folder: Path) -> None:
    """Refuse a folder that another user created first, as can happen in a home such as /tmp."""
    if folder.lstat().st_uid not in (os.geteuid(), folder.parent.stat().st_uid):
        raise Refused(
            "invalid",
            f"{folder} belongs to another user, who could read what Refloat keeps there. "
            "Set REFLOAT_HOME to a folder of your own.",
        )


def _restrict_to_owner(folder: Path) -> None:
    folder.chmod(stat.S_IMODE(folder.stat().st_mode) & ~_GROUP_AND_OTHER_BITS)
