"""The executor's side of entry.py: the command that starts it, and the ending that it records."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from refloat_executor.backends.process.sandbox import entry
from refloat_executor.failures import Failed, facts

ENTRY: Final = os.path.realpath(entry.__file__)
PYTHON: Final = os.path.realpath(sys.executable)


@dataclass
class Supervision:
    exit_file: Path
    sandbox: list[str]
    """The command that makes the sandbox, if there is one."""
    fork_request: str = ""

    def command_for(self, argv: list[str]) -> list[str]:
        own = [PYTHON, "-I", "-S", ENTRY, str(self.exit_file), self.fork_request]
        return [*self.sandbox, *own, *argv]

    def exit_code(self, code: int, program: str) -> int:
        """The task's exit code or minus its signal, from the file that entry.py wrote.

        `code` is that of the whole command. Raises Failed if the task could not start.
        """
        recorded = self.exit_file.read_text() if self.exit_file.exists() else None
        if recorded is None and code > 0:
            message = "its sandbox could not be made, as its log tells"
            raise Failed(facts("start", "StartError", message))
        if not recorded:  # The whole group was killed.
            return 128 - code if code > 128 else code
        if not recorded.lstrip("-").isdigit():
            raise Failed(facts("start", "StartError", f"cannot start {program!r}: {recorded}"))
        return int(recorded)
