"""Runs the `refloat` command as a user does: in a process of its own."""

import itertools
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import forked_commands
from tests.support.waiting import TIMEOUT, wait_until

REPOSITORY = Path(__file__).parents[2]
PROGRAM = Path(sys.executable).with_name("refloat")


class Output:
    """What a command prints. It goes to files, so a test can read it while the command runs."""

    def __init__(self, stem):
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    @property
    def json(self):
        return json.loads(self.out)

    def check(self, code, expected):
        """Checks the exit code, and that no traceback was printed."""
        assert code == expected, self.out + self.err
        assert "Traceback" not in self.err, self.err
        return self


class Command(Output):
    """One started command."""

    def __init__(self, argv, folder, stem, env):
        super().__init__(stem)
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                argv,
                cwd=folder,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    def finish(self, code=0):
        """Waits for the exit, and checks it."""
        return self.check(self.process.wait(2 * TIMEOUT), code)

    def signal(self, number):
        self.process.send_signal(number)
        return self

    def kill(self):
        self.signal(signal.SIGKILL).process.wait()

    def ready(self):
        """Waits until a service has logged that it is ready."""
        wait_until(lambda: '"ready"' in self.err or self.process.poll() is not None)
        assert self.process.poll() is None, self.err
        return self


class Cli:
    """Runs the installed `refloat` command in a test's folder.

    Calling it runs a command to its end, and `start` returns at once. Keyword arguments are
    environment variables, except for `code`, the expected exit code. A call is forked where that is
    possible, and `start` always starts a new Python.
    """

    def __init__(self, folder):
        self.folder, self.program = folder, PROGRAM
        self._commands = []
        self._stems = map(folder.joinpath, map("command-{}".format, itertools.count()))

    def start(self, *args, **env):
        argv = [self.program, *map(str, args)]
        self._commands.append(Command(argv, self.folder, next(self._stems), env))
        return self._commands[-1]

    def __call__(self, *args, code=0, **env):
        variables = os.environ | env
        if self.program != PROGRAM or not forked_commands.can_fork(variables):
            return self.start(*args, **env).finish(code)
        argv, output = [self.program, *map(str, args)], Output(next(self._stems))
        files = output._out, output._err
        ended = forked_commands.run(argv, self.folder, variables, *files, 2 * TIMEOUT)
        return output.check(ended, code)

    def survivors(self):
        """Returns the processes that this test's commands started and that are still running.

        They are recognised by the `$SCRATCH` that they inherit. The commands themselves do not
        count.
        """
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get("SCRATCH") == str(self.folder)
                # A spawner does not count either while the command that started it is running.
                is_spawner = ours and "spawner.py" in "".join(process.cmdline())
                if ours and (process.parent() if is_spawner else process).ppid() != os.getpid():
                    found.append(process)
        return found

    def close(self):
        for command in self._commands:
            command.kill()
        for process in self.survivors():
            with suppress(psutil.Error):
                process.kill()
