"""The first process in a sandbox. It starts the task, and writes how the task ended to a file.

Bubblewrap alone has two faults. It exits on SIGTERM, which would kill the task before its grace
period is over. And its exit code does not distinguish a signal or a missing program from the task's
own code. So bubblewrap and this program run with the stop signals blocked, and only the task
receives them.

Its arguments are the file to write and the task's command. It imports nothing of Refloat's, so that
it starts quickly.
"""

# ruff: noqa: PTH123

import _signal  # type: ignore[import-not-found]  # Importing `signal` would double its start.
import os
import sys


def run(argv: list[str]) -> str:
    """Run the task. Returns its exit code, or minus its signal, or why it could not start."""
    # Python may have added a locale to `os.environ`, so read the original variables.
    with open("/proc/self/environ", "rb") as stream:
        pairs = [pair.partition(b"=") for pair in stream.read().split(b"\0") if pair]
    # The task was stopped before it could start.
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
    while (ended := os.wait())[0] != task:  # As pid 1, this process also reaps every orphan.
        pass
    return str(os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    with open(sys.argv[1], "w") as exit_file:
        exit_file.write(run(sys.argv[2:]))
