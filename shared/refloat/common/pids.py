"""A process is named by its id and its time of birth, so a reused id is never taken for it."""

import psutil


def start_time(pid: int) -> float:
    """When the process began, in seconds after boot. Unlike the date, that never shifts."""
    return psutil.Process(pid).create_time() - psutil.boot_time()


def is_running(pid: int, since: float, *, or_earlier: bool = False) -> bool:
    """`or_earlier` is for a moment at which it was known to run, since this boot."""
    try:
        alive, lead = psutil.Process(pid).status() != psutil.STATUS_ZOMBIE, since - start_time(pid)
        return alive and lead > -0.05 and (or_earlier or lead < 0.05)
    except psutil.Error:
        return False
