"""Moves a forked child to its client: into its process group and, if it has one, its sandbox.

Whatever stops, kills or confines the client's group then does so to the child too.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import resource
import signal

_GET_OWNER = 0xB701
"""The ioctl NS_GET_USERNS."""
_CAPABILITIES_V3, _DROP_FROM_BOUNDING_SET, _NO_NEW_PRIVILEGES = 0x20080522, 24, 38
_LIBC = ctypes.CDLL(None, use_errno=True)


def join(client: int) -> None:
    os.setpgid(0, os.getpgid(client))
    with open(f"/proc/{client}/status", encoding="utf-8", errors="replace") as stream:
        status = dict(line.partition(":")[::2] for line in stream)
    if int(status["ShdPnd"], 16) >> signal.SIGTERM - 1 & 1:  # It was stopped while it waited.
        os.kill(os.getpid(), signal.SIGTERM)
    if os.path.samefile("/proc/self/ns/mnt", f"/proc/{client}/ns/mnt"):
        return
    mounts, *others = (os.open(f"/proc/{client}/ns/{n}", 0) for n in ("mnt", "ipc", "pid", "user"))
    # Bubblewrap may have put the task in a second user namespace, inside the one with its mounts.
    current = os.stat("/proc/self/ns/user").st_ino
    for space in (owner := fcntl.ioctl(mounts, _GET_OWNER), mounts, *others):
        if (identity := os.fstat(space).st_ino) != current:
            _call("setns", space, 0)
        current = identity if space == owner else current
        os.close(space)
    _drop_capabilities(int(status["CapEff"], 16))
    go_on_in_a_child([])  # Only a new process can be in the sandbox's namespace of pids.


def _drop_capabilities(kept: int) -> None:
    for number in (number for number in range(64) if not kept >> number & 1):
        _LIBC.prctl(_DROP_FROM_BOUNDING_SET, number, 0, 0, 0)  # The kernel knows fewer than 64.
    low, high = kept & 0xFFFFFFFF, kept >> 32
    header = (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0)
    _call("capset", header, (ctypes.c_uint32 * 6)(low, low, 0, high, high, 0))
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)


def go_on_in_a_child(then: list[str]) -> None:
    """The parent ends as the child does, but after a success it becomes the command `then`."""
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if (child := os.fork()) == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
        return
    status = os.waitpid(child, 0)[1]
    if then and not status:
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
        os.execvp(then[0], then)
    if os.WIFSIGNALED(status):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if (number := os.WTERMSIG(status)) != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os._exit(os.WEXITSTATUS(status))


def _call(name: str, *arguments: object) -> None:
    if getattr(_LIBC, name)(*arguments) != 0:
        raise OSError(f"cannot enter the sandbox: {name}: {os.strerror(ctypes.get_errno())}")
