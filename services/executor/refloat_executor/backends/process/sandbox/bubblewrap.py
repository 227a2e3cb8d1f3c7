"""Finds out whether this machine lets bubblewrap make a sandbox."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Final

_DEVICES: Final = (
    "nvidia*", "dri", "kfd", "dxg", "accel*", "neuron*", "vfio", "infiniband", "kvm",
)  # fmt: skip
"""The devices in /dev that a task may use, which are mostly accelerators."""
# The capabilities that a task keeps if it runs as root. They let it unpack an archive or change
# user, but not undo a mount.
_CAPABILITIES: Final = (
    "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "NET_BIND_SERVICE",
)  # fmt: skip


@dataclass(frozen=True)
class Bubblewrap:
    """How to run bubblewrap on this machine, or why that cannot be done."""

    command: list[str]
    """The program and its options. It is empty if there can be no sandbox."""
    obstacle: str = ""
    """Why there can be no sandbox, in words for the user."""
    fix: str = ""

    def command_for(self, mounts: list[str]) -> list[str]:
        """The command for a sandbox with these mounts, and with the machine's accelerators."""
        devices = [str(path) for pattern in _DEVICES for path in Path("/dev").glob(pattern)]
        return [
            *self.command,
            *mounts,
            *("--proc", "/proc", "--dev", "/dev"),
            *(word for device in devices for word in ("--dev-bind-try", device, device)),
        ]


def find_bubblewrap(path: str | None) -> Bubblewrap:
    """Look for `bwrap` in the folders of `path`, and try it out. This blocks while it runs."""
    if (program := shutil.which("bwrap", path=path)) is None:
        return Bubblewrap([], "bwrap is not on PATH", "Install the package bubblewrap")
    command = [program, "--unshare-pid", "--as-pid-1", "--unshare-ipc", "--die-with-parent"]
    choices = [command]
    if os.getuid() == 0:
        command += ["--cap-drop", "ALL"]
        command += [word for name in _CAPABILITIES for word in ("--cap-add", f"CAP_{name}")]
        # For a root user who is not allowed to mount outside a user namespace.
        choices.append([*command, "--unshare-user"])
    for choice in map(Bubblewrap, choices):
        argv = [*choice.command_for(["--ro-bind", "/", "/"]), "/bin/sh", "-c", ":"]
        try:
            result = subprocess.run(argv, capture_output=True, check=False, env={})
        except OSError as error:
            obstacle = f"{program}: {error.strerror}"
            continue
        if result.returncode == 0:
            return choice
        obstacle = result.stderr.decode(errors="replace").strip().rstrip(".") or "bwrap fails"
    return Bubblewrap([], obstacle, "Let bwrap create user namespaces")
