"""Runs a `refloat` command in a fork, because a short command spends most of its time on imports.

Run as a program, this file is the parent of such forks. It imports only what every command does
before it looks at its arguments, so a command goes on to import the rest in the usual order. For each
line of its input it runs one command, and prints the command's process id and then its exit code.
"""

import gc
import json
import os
import select
import signal
import subprocess
import sys
from collections import deque
from importlib import import_module
from pathlib import Path

_AT_START = dict(os.environ)
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ", "FORCE_COLOR", "NO_COLOR")
_TAKING_TURNS = 2
"""A fork has its parent's hash seed, and a test must notice if two commands rely on sharing one."""
_idle = deque()


def can_fork(env):
    """Whether the parent's Python has started as one with these variables would."""
    names = [name for name in env | _AT_START if name.startswith(_READ_AT_START)]
    return all(env.get(name) == _AT_START.get(name) for name in names)


def run(argv, folder, env, out, err, timeout):
    """Runs a command to its end, with its output in two files, and returns its exit code."""
    parent = _idle.popleft() if len(_idle) >= _TAKING_TURNS else _start_parent()
    request = json.dumps([argv, folder, env, out, err], default=str)
    parent.stdin.write(f"{request}\n".encode())
    pid = int(parent.stdout.readline())
    try:
        if not select.select([parent.stdout], [], [], timeout)[0]:
            raise subprocess.TimeoutExpired(argv, timeout)
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        parent.communicate()
        raise
    code = int(parent.stdout.readline())
    _idle.append(parent)
    return code


def stop_parents():
    while _idle:
        _idle.pop().communicate()


def _start_parent():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    return subprocess.Popen([sys.executable, "-P", __file__], cwd="/", env=_AT_START, **pipes)


def _serve():
    gc.set_threshold(50_000, 20, 20)
    entry = import_module("refloat_cli.main")
    for name in entry._COMMANDS:
        import_module(f"refloat_cli.commands.{name}")
    gc.freeze()
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, flush=True)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
            continue
        sys.argv, folder, env, out, err = json.loads(line)
        for number, path in enumerate([os.devnull, out, err]):
            with Path(path).open("wb" if number else "rb") as file:
                os.dup2(file.fileno(), number)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(env)
        sys.exit(entry.main())


if __name__ == "__main__":
    _serve()
