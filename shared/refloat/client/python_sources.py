"""Compiles a pipeline that is written in Python, with the user's SDK on the user's machine.

The services only ever see the resulting YAML. `compile_script.py` does the work.
"""

import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from refloat.client import compile_script
from refloat.common.errors import Refused


def compile_object(pipeline: object) -> tuple[str, str]:
    """The name and the source of a KFP pipeline or a Hera workflow. Raises Refused."""
    if not callable(pipeline) and not compile_script.is_workflow(pipeline):
        message = (
            f"a {type(pipeline).__name__} is not a pipeline. Give a path, a KFP "
            f"pipeline or a Hera workflow."
        )
        raise Refused("invalid", message)
    try:
        source = compile_script.compile_function(pipeline)
    except compile_script.UserCodeError as error:
        raise Refused("invalid", str(error)) from error.__cause__
    names = (getattr(pipeline, key, None) for key in ("name", "generate_name", "__name__"))
    return str(next(filter(None, names), "run")), source


def compile_file(path: Path, name: str) -> tuple[str, list[Path]]:
    """The source of a file's pipeline, and the user's own modules that the file imported.

    The file is executed in another process, so that its imports and side effects stay there.
    """
    path.stat()  # A missing file raises OSError here, which the caller reports.
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "pipeline.yaml"
        argv = [_python_with_sdk(), compile_script.__file__, str(path), name, str(output)]
        # What the file prints goes to standard error, to keep it out of a command's own output.
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=2, check=False)
        written = output.read_text(encoding="utf-8") if output.exists() else ""
        listing = output.with_suffix(".modules")
        modules = json.loads(listing.read_bytes()) if listing.exists() else []
    if done.returncode != 0 or not written:
        raise Refused(
            "invalid",
            written or f"{path}: Python ended with code {done.returncode} while reading it",
        )
    return written, [Path(module) for module in modules]


def _python_with_sdk() -> str:
    """This Python if it has an SDK, or else the one on PATH, as when pipx installed Refloat."""
    if any(map(importlib.util.find_spec, ("kfp", "hera"))):
        return sys.executable
    return shutil.which("python3") or sys.executable
