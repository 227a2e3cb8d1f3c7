"""A process is named by its id and its time of birth, so a reused id is never taken for it."""

import psutil

_TOLERANCE_SECONDS = 0.05


def start_time(pid: int) -> float:
    """When the process began, in seconds after boot. Unlike the date, that never shifts."""
    return psutil.Process(pid).create_time() - psutil.boot_time()


def is_running(pid: int, since: float, *, or_earlier: bool = False) -> bool:
    """`or_earlier` is for a moment at which it was known to run, since this boot."""
    try:
        if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return False
        started_earlier_by = since - start_time(pid)
    except psutil.Error:
        return False
    if or_earlier:
        return started_earlier_by > -_TOLERANCE_SECONDS
    return abs(started_earlier_by) < _TOLERANCE_SECONDS
