"""What every engine's side shares: the workloads, the task, the clocks and a server's lifetime."""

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
"""Tasks, and runs, in flight."""
TASK = "/bin/true"
WORKLOADS = {"chain": 100, "fanout": 1000, "runs": 200}
STEPS = 3
"""Of each of the `runs`."""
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
    """Gives its pid once it is `ready`: when that port is open, or its log has that text."""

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
    """Of these processes and of all that they have started, each counted once."""
    stats = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            stats[int(path.parent.name)] = path.read_text().rpartition(")")[2].split()
    tree = set(pids)
    while more := {pid for pid, stat in stats.items() if int(stat[1]) in tree} - tree:
        tree |= more
    return sum(int(ticks) for pid in tree for ticks in stats[pid][11:15]) / os.sysconf("SC_CLK_TCK")


def megabytes(pid: int, field: str = "VmHWM") -> float:
    """By default the most that it has held."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def measure(run: Callable[[str, int], object]) -> None:
    """Time `run(shape, size)` for each `shape=size` of the command line."""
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
