"""A process is named by its id and its time of birth, so a reused id is never taken for it."""

import psutil


def born(pid: int) -> float:
    """When the process began, in seconds after boot. Unlike the date, that never shifts."""
    return psutil.Process(pid).create_time() - psutil.boot_time()


def is_running(pid: int, since: float) -> bool:
    try:
        alive = psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return alive and abs(born(pid) - since) < 0.05
    except psutil.Error:
        return False
