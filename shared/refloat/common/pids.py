"""Tells whether a local process is still running, even if its pid has been reused.

A process is identified by its pid together with its start time. A later process with the same pid
has another start time, so it is not mistaken for the first.
"""

import psutil

_TOLERANCE_SECONDS = 0.05
"""Two start times that differ by less than this count as equal."""


def start_time(pid: int) -> float:
    """Return when the process started, in seconds after boot.

    Unlike a date, this number does not shift when the system's clock is set.
    """
    return psutil.Process(pid).create_time() - psutil.boot_time()


def is_running(pid: int, since: float, *, or_earlier: bool = False) -> bool:
    """Whether the process that had this pid and the `start_time` `since` is alive.

    A caller that does not know the exact start time sets `or_earlier`. Then `since` is any moment
    at which the process was known to be running, in seconds after the current boot.
    """
    try:
        if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return False
        started_earlier_by = since - start_time(pid)
    except psutil.Error:
        return False
    if or_earlier:
        return started_earlier_by > -_TOLERANCE_SECONDS
    return abs(started_earlier_by) < _TOLERANCE_SECONDS
