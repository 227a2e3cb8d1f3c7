"""Compiles a pipeline that is Python, with the user's own SDK and on the user's own machine."""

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
    """The pipeline's name and source."""
    if not callable(pipeline) and not compile_script.is_workflow(pipeline):
        message = (
            f"a {type(pipeline).__name__} is not a pipeline. Give a path, a KFP "
            f"pipeline or a Hera workflow."
        )
        raise Refused("invalid", message)
    try:
        source = compile_script.compile_function(pipeline)
    except compile_script.Mistake as error:
        raise Refused("invalid", str(error)) from error.__cause__
    names = (getattr(pipeline, key, None) for key in ("name", "generate_name", "__name__"))
    return str(next(filter(None, names), "run")), source


def compile_file(path: Path, name: str) -> tuple[str, list[Path]]:
    """The source, and the user's own modules that the file imported.

    It runs in a process of its own, so that the file's imports and side effects stay there.
    """
    path.stat()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "pipeline.yaml"
        argv = [_python(), compile_script.__file__, str(path), name, str(output)]
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=2, check=False)
        said = output.read_text(encoding="utf-8") if output.exists() else ""
        listing = output.with_suffix(".modules")
        modules = json.loads(listing.read_bytes()) if listing.exists() else []
    if done.returncode != 0 or not said:
        raise Refused(
            "invalid", said or f"{path}: Python ended with code {done.returncode} while reading it"
        )
    return said, [Path(module) for module in modules]


def _python() -> str:
    """This one if it has an SDK. Refloat may also be installed apart, as pipx does it."""
    return (
        sys.executable
        if any(map(importlib.util.find_spec, ("kfp", "hera")))
        else shutil.which("python3") or sys.executable
    )
