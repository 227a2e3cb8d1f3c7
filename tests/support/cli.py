"""Runs the `refloat` command as a user does: in a process of its own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import TIMEOUT, wait_until

REPOSITORY = Path(__file__).parents[2]


class Command:
    """One started command. Its output goes to files, so a test can read it while it runs."""

    def __init__(self, argv, folder, output, env):
        self._out, self._err = output.with_suffix(".out"), output.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                argv,
                cwd=folder,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    @property
    def json(self):
        return json.loads(self.out)

    def finish(self, code=0):
        """Waits for the exit, and checks the exit code and that no traceback was printed."""
        assert self.process.wait(2 * TIMEOUT) == code, self.out + self.err
        assert "Traceback" not in self.err, self.err
        return self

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
    environment variables, except for `code`, the expected exit code.
    """

    def __init__(self, folder):
        self.folder, self.program = folder, Path(sys.executable).with_name("refloat")
        self._commands = []

    def start(self, *args, **env):
        output = self.folder / f"command-{len(self._commands)}"
        self._commands.append(Command([self.program, *map(str, args)], self.folder, output, env))
        return self._commands[-1]

    def __call__(self, *args, code=0, **env):
        return self.start(*args, **env).finish(code)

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
