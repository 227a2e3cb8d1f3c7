"""Runs many `refloat` commands in one process, because most of a command's time goes to imports.

It uses only the entry point, so it serves any release.
"""

import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import entry_points
from pathlib import Path


def run_all(program, commands, folder):
    """The exit code, standard output and standard error of each command, as `program` gives them."""
    results = folder / "batch.json"
    commands = [list(map(str, words)) for words in commands]
    done = subprocess.run(
        [program.with_name("python"), "-P", __file__, results],
        input=json.dumps(commands),
        cwd=folder,
        env=os.environ | {"COLUMNS": "200"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(results.read_text())


def _run(main, words):
    sys.argv, code = ["refloat", *words], 0
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        before = os.dup(2)
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        try:
            main()
        except SystemExit as end:
            code = end.code
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os.dup2(before, 2)
            os.close(before)
        out.seek(0)
        err.seek(0)
        return code, out.read(), err.read()


if __name__ == "__main__":
    target, main = Path(sys.argv[1]), entry_points(group="console_scripts")["refloat"].load()
    target.write_text(json.dumps([_run(main, words) for words in json.load(sys.stdin)]))
