"""Starts `refloat` commands by forking a parent that has imported Refloat, which is much cheaper.

Run as a program, this file is that parent. It reads a request from each line of its input, and
answers with the id of the new process.
"""

import gc
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib import import_module

import psutil

SERVICES = ("scheduler", "compiler", "executor", "retry", "tuner", "triggers")


@contextmanager
def forking():
    """Yields `fork(arguments, environment, log)`, which returns a `psutil.Process`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", __file__], text=True, **pipes) as parent:

        def fork(arguments, environment, log):
            print(json.dumps([arguments, environment, str(log)]), file=parent.stdin, flush=True)
            return psutil.Process(int(parent.stdout.readline()))

        parent.stdout.readline()
        yield fork


def send(process, number):
    """Sends a signal to a process, unless it has ended."""
    with suppress(psutil.NoSuchProcess):
        process.send_signal(number)


def _serve():
    import_module("refloat_cli.app").import_nats_without_aiohttp()
    for name in SERVICES:
        import_module(f"refloat_{name}.service")
    import_module("refloat_executor.backends.process.execution")
    import_module("refloat_cli.commands.serve")
    gc.set_threshold(50_000, 20, 20)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    print("ready", flush=True)
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, flush=True)
            continue
        arguments, environment, log = json.loads(line)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.environ.update(environment)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        import_module("refloat_cli.app").app(arguments, prog_name="refloat")  # This never returns.


if __name__ == "__main__":
    _serve()
