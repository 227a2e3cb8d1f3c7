"""Orders the tests so that both the start and the end of a run keep the cores busy."""

from itertools import groupby, islice

_LONG_FILES = ("test_chaos.py", "test_lease.py", "test_lower_bounds.py")


def _is_long(item):
    return item.path.name in _LONG_FILES or any(map(item.get_closest_marker, ("cluster", "docker")))


def long_ones_first(items, workers):
    """Returns the tests with the long ones at the start of the shares of all workers but one.

    xdist cuts the list into equal shares, and a worker that has finished its own takes from the end
    of another's. So the run ends with short tests. The long ones mostly wait, and meanwhile the last
    worker uses the time that they leave. A file's long tests stay together, one after the other.
    """
    shares = [[] for _ in range(max(workers - 1, 1))]
    for _, of_one_file in groupby(filter(_is_long, items), key=lambda item: item.path):
        min(shares, key=len).extend(of_one_file)
    short, ordered = (item for item in items if not _is_long(item)), []
    for number, share in enumerate(shares):
        size = (len(items) - len(ordered)) // (workers - number)
        ordered += [*share, *islice(short, max(size - len(share), 0))]
    return [*ordered, *short]
