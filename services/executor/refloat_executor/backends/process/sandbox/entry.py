"""The first process in a sandbox. It starts the task, and writes down how that ended.

Bubblewrap alone would end at a SIGTERM and so cut the task's grace short, and its exit code tells
neither a signal nor a missing program from the task's own code. So bubblewrap and this program run
with the signals that stop a task blocked, and only the task gets them.

It imports nothing of Refloat's, so that it starts at once.
"""

# ruff: noqa: PTH123

import _signal  # type: ignore[import-not-found]  # Importing `signal` would double its start.
import os
import sys


def run(argv: list[str]) -> str:
    """Gives the task's exit code, minus its signal, or the reason why it cannot start."""
    # Python may have added a locale to its own variables, so these are the original ones.
    with open("/proc/self/environ", "rb") as stream:
        pairs = [pair.partition(b"=") for pair in stream.read().split(b"\0") if pair]
    if _signal.SIGTERM in _signal.sigpending():
        return str(-_signal.SIGTERM)
    try:
        task = os.posix_spawnp(
            argv[0],
            argv,
            {name: value for name, _, value in pairs},
            setsigmask=(),
            setsigdef=(_signal.SIGPIPE, _signal.SIGXFSZ),
        )
    except OSError as error:
        return str(error.strerror)
    while (ended := os.wait())[0] != task:  # The first process inherits every orphan.
        pass
    return str(os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    with open(sys.argv[1], "w") as exit_file:
        exit_file.write(run(sys.argv[2:]))
