"""The lower bound for any engine: it spawns the tasks from one thread, and stores nothing."""

import os

from benchmarks import harness


def run(shape, size):
    slots = 1 if shape == "chain" else harness.SLOTS
    tasks, running = harness.task_count(shape, size), 0
    while tasks or running:
        if tasks and running < slots:
            os.posix_spawn(harness.TASK, [harness.TASK], {})
            tasks, running = tasks - 1, running + 1
        elif os.wait()[1] == 0:
            running -= 1
            harness.done.append(None)
        else:
            raise SystemExit(f"{harness.TASK} failed")


if __name__ == "__main__":
    harness.measure(run)
