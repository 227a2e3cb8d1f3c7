"""What the modules under engines/ share: the workloads, the task, the timing and starting a server.

A workload is a shape and a size. A `chain` runs that many tasks one after another, a `fanout` runs
them in parallel, and `runs` is that many short chains. Other engines' environments import this
module, so it uses only the standard library.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

SLOTS = 32
"""How many tasks, and how many runs, an engine may have in progress at once."""
TASK = "/bin/true"
WORKLOADS = {"chain": 100, "fanout": 1000, "runs": 200}
STEPS = 3
"""The length of each chain in the `runs` workload."""
_WARM_UP = {"chain": 10, "fanout": 20, "runs": 5}

done: list[None] = []
"""One entry for each task that has run."""


def task() -> None:
    subprocess.run([TASK], check=True)
    done.append(None)


def task_count(shape: str, size: int) -> int:
    return STEPS * size if shape == "runs" else size


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def scratch() -> Iterator[Path]:
    """A throw-away folder. Keep TMPDIR on a real disk, so that writing costs what it costs."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwind, so that servers are stopped.
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        yield Path(folder)


@contextmanager
def server(command: Sequence[str], log: Path, ready: int | str, **env: str) -> Iterator[int]:
    """Runs a server for the length of the block, and yields its process id once it is ready.

    `ready` is a port that must be open, or a text that its log must contain.
    """

    def is_ready() -> bool:
        if isinstance(ready, str):
            return ready in log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ready)) == 0

    with log.open("w") as out:
        child = subprocess.Popen(command, stdout=out, stderr=out, env=os.environ | env)
    try:
        deadline = time.monotonic() + 90
        while not is_ready():
            if child.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{command[0]} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.01)
        yield child.pid
    finally:
        child.terminate()
        try:
            child.wait(20)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


def cpu_seconds(*pids: int) -> float:
    """Returns the CPU time of these processes and all their descendants, each counted once."""
    stats = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            stats[int(path.parent.name)] = path.read_text().rpartition(")")[2].split()
    tree = set(pids)
    while more := {pid for pid, stat in stats.items() if int(stat[1]) in tree} - tree:
        tree |= more
    # These fields are the user and system time of a process, and of the children it has reaped.
    ticks = sum(int(field) for pid in tree for field in stats[pid][11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def megabytes(pid: int, field: str = "VmHWM") -> float:
    """Returns a process's resident memory: by default its peak, and with VmRSS its current size."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def measure(run: Callable[[str, int], object]) -> None:
    """Times `run(shape, size)` for each `shape=size` on the command line, and prints JSON lines.

    With the one argument `cold`, it runs a single task without a warm-up, for start.py.
    """
    if sys.argv[1:] == ["cold"]:
        run("chain", 1)
        print("done", flush=True)
        return
    for shape, size in _WARM_UP.items():
        run(shape, size)
    for shape, _, size in (word.partition("=") for word in sys.argv[1:]):
        before, tasks = len(done), task_count(shape, int(size))
        cpu, start = cpu_seconds(os.getpid()), time.perf_counter()
        run(shape, int(size))
        seconds, cpu = time.perf_counter() - start, cpu_seconds(os.getpid()) - cpu
        if len(done) - before != tasks:
            raise SystemExit(f"{len(done) - before} tasks ran, and not {tasks}")
        print(json.dumps({"shape": shape, "seconds": seconds, "cpu": cpu}), flush=True)
